//! Errors that hyper would turn into a false claim.

use std::fmt::Debug;

/// Whether HTTP/2's `REFUSED_STREAM` is among the causes of a handler's error. hyper would reset
/// the caller's stream with that code, which says that the handler never ran.
///
/// A service's error can be of any type, so only its `Debug` text shows its causes. The second
/// form is how `anyhow` prints them.
#[cold]
pub(crate) fn is_refused_stream(error: &impl Debug) -> bool {
    let text = format!("{error:?}");
    text.contains("REFUSED_STREAM") || text.contains("refused stream")
}
