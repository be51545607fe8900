//! What the example programs share.

#[path = "shared/payments.rs"]
pub mod payments;
