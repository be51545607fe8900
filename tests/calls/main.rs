//! Handlers, messages and steps that call out.

#[allow(dead_code, reason = "shared with the server's tests")]
#[path = "../server/databases.rs"]
mod databases;
#[allow(dead_code, reason = "shared with the server's tests")]
#[path = "../server/support.rs"]
mod support;

mod admin;
mod bank;
mod clients;
mod lost_context;
mod reruns;
mod storage;
mod unresolved;
