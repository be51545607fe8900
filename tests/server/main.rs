//! The server's half: the dedupe layer, its engine and its stores.

mod client;
mod crash;
mod duplicates;
mod encodings;
mod engine;
mod evidence;
mod grpc;
mod leases;
mod outages;
mod payments;
mod pools;
mod replies;
mod requests;
mod stores;
mod streams;
mod transactions;

use tower_steady_tests::{databases, server as support};
