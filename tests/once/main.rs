//! Messages, workflow steps, slots, the client's journal, and retried closures.

mod broker;
mod closures;
#[path = "../server/databases.rs"]
#[allow(dead_code, reason = "the server's tests use the rest")]
mod databases;
mod formats;
mod journal;
mod killed_client;
mod messages;
mod process;
mod results;
mod slots;
mod support;
mod transactions;
mod workflow;
