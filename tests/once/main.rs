//! Messages, workflow steps, slots, the client's journal, and retried closures.

mod broker;
mod closures;
mod formats;
mod journal;
mod killed_client;
mod messages;
mod results;
mod slots;
mod support;
mod transactions;
mod workflow;

use tower_steady_tests::{databases, process};
