//! What the benchmarks share.

pub mod storms;
