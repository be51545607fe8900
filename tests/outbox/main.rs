//! The outbox: its tables on each database, its relay, both under crashes, and the inbox.

mod adding;
mod admin;
#[path = "../server/databases.rs"]
#[allow(dead_code, reason = "the server's tests use the rest")]
mod databases;
mod delivering;
mod destinations;
mod fairness;
mod inbox;
mod kills;
mod model;
mod order;
#[path = "../once/process.rs"]
#[allow(dead_code, reason = "the tests of `once` use the rest")]
mod process;
mod relay;
mod simulation;
mod stacks;
mod support;
mod tables;
mod trace;
mod upgrade;
