use tower::Layer;
use tower_steady_http::tonic::{TonicLayer, TonicService, Transport};

use crate::{Stack, Steady};

/// The tonic channel `S` inside a [`Stack`].
pub type SteadyChannel<S> = TonicService<Steady<Transport<S>>>;

impl Stack {
    /// Wraps a tonic `Channel`, for any generated client. Each failure is a `Status`, from which
    /// [`OutcomeExt`](crate::OutcomeExt) reads the call's report.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tonic::{client::Grpc as LedgerClient, transport::Channel};
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
    /// use tower_steady::{Policy, Safety};
    ///
    /// let stack = Policy::new("ledger")
    ///     .safety("/ledger.Ledger/Get", Safety::Read)
    ///     .keyed("/ledger.Ledger/Post")
    ///     .dedupe_window(Duration::from_secs(24 * 3600))
    ///     .build()?;
    /// let channel = Channel::from_static("http://127.0.0.1:50051").connect_lazy();
    /// let ledger = LedgerClient::new(stack.tonic(channel));
    /// # Ok(()) }
    /// ```
    pub fn tonic<S: Clone>(&self, channel: S) -> SteadyChannel<S> {
        TonicLayer::new(self).layer(channel)
    }
}
