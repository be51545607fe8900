//! The outbox: its tables on each database, its relay, both under crashes, and the inbox.

mod adding;
mod admin;
mod delivering;
mod destinations;
mod fairness;
mod inbox;
mod kills;
mod model;
mod order;
mod relay;
mod simulation;
mod stacks;
mod support;
mod tables;
mod trace;
mod upgrade;

use tower_steady_tests::{databases, process};
