//! Deadlines, keys, outcomes and retries across a chain of services.

mod buffers;
mod deadlines;
mod derived;
mod doubts;
mod health;
mod keys;
mod outcomes;
mod resets;
mod retries;
mod shedding;
mod support;
