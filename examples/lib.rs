//! What the example programs share with each other and with the tests.

#![allow(missing_docs, missing_debug_implementations, reason = "parts of programs, not an API")]

pub use tower_steady_demo as payments;

pub mod consumer {
    pub mod jetstream;
}

pub mod reconcile {
    pub mod client;
}
