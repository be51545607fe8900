//! How much is buffered, for callers and for dependencies alike.

/// The most that is buffered each way for an HTTP/1.1 connection, and so the largest head.
pub(crate) const BUFFER: usize = 128 << 10;
/// The most that is buffered for an HTTP/2 stream.
pub(crate) const STREAM_WINDOW: u32 = 512 << 10;
/// The largest that HTTP/2 allows, so that stalled streams leave room for the others.
pub(crate) const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
