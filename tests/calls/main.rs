//! Handlers, messages and steps that call out.

mod admin;
mod bank;
mod branches;
mod clients;
mod endings;
mod generated;
mod identity;
mod leases;
mod load;
mod lost_context;
mod rehearsal;
mod reruns;
mod resolving;
mod service;
mod steps;
mod storage;
mod unresolved;
mod upgrade;

use tower_steady_tests::{databases, server as support};
