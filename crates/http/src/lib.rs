//! HTTP and gRPC for tower-steady.

pub mod headers;
mod problem;

pub use problem::Problem;
