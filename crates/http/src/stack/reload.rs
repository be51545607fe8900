//! Replacing the settings of a stack that clients have already been built from.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::{Stack, StackSettings};

/// A [`Stack`] that can be replaced. Clients that are built from it follow, from their next call
/// on, and keep their connections. The `tower-steady` crate's `Registry` keeps one for each dependency.
///
/// ```
/// # use tower_steady::{Policy, http::Reloadable};
/// let payments = Reloadable::new(Policy::new("payments").build()?);
/// let client = payments.stack().reqwest_middleware();
///
/// let budget = payments.stack().budget().clone();
/// payments.replace(Policy::new("payments").max_attempts(5).budget(budget).build()?);
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Reloadable(Arc<ArcSwap<StackSettings>>);

impl Reloadable {
    /// Starts with `stack`.
    pub fn new(stack: Stack) -> Self {
        Self(Arc::new(ArcSwap::new(stack.latest_settings())))
    }

    /// Puts `stack` in force. Calls under way end by their old settings.
    pub fn replace(&self, stack: Stack) {
        self.0.store(stack.latest_settings());
    }

    /// A stack that always has the latest settings.
    pub fn stack(&self) -> Stack {
        Stack { settings: self.0.load_full(), reloads: Some(self.0.clone()) }
    }
}
