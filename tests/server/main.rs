//! The server's half: the dedupe layer, its engine and its stores.

mod client;
mod crash;
mod databases;
mod duplicates;
mod engine;
mod grpc;
mod leases;
mod outages;
mod payments;
mod pools;
mod replies;
mod requests;
mod stores;
mod support;
mod transactions;
