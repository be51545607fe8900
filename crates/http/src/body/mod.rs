//! Bodies that can be sent again, read ahead, and timed.

mod buffered;
mod probe;
mod recording;
mod request;
mod timed;

pub use buffered::Buffered;
pub(crate) use buffered::FrameObserver;
pub(crate) use probe::{End, Progress};
pub(crate) use recording::Quota;
pub use request::Body;
pub(crate) use request::SavedBody;
pub use timed::Timed;
