//! The headers, statuses and problem documents that tower-steady's clients and servers read alike.
//!
//! **Only what `tower_steady::http` re-exports from here is stable.** Any release may change the
//! rest, and the other crates pin this one's exact version.

pub mod grpc;
pub mod headers;
mod problem;
pub mod status;
pub mod trace_context;

pub use problem::Problem;
