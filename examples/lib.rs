//! What the example programs share.

pub use tower_steady_demo as payments;
