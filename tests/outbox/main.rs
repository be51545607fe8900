//! The outbox: its tables on each database, its relay, and a simulation of both under crashes.

mod adding;
mod admin;
#[path = "../server/databases.rs"]
#[allow(dead_code, reason = "the server's tests use the rest")]
mod databases;
mod delivering;
mod model;
mod relay;
mod simulation;
mod support;
mod tables;
