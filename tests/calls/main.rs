//! Handlers, messages and steps that call out.

#[allow(dead_code, reason = "shared with the server's tests")]
#[path = "../server/databases.rs"]
mod databases;
#[allow(dead_code, reason = "shared with the server's tests")]
#[path = "../server/support.rs"]
mod support;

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
