//! HTTP and gRPC for tower-steady.

pub mod headers;
mod problem;
#[cfg(feature = "server")]
pub mod server;

pub use problem::Problem;
