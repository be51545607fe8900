//! Stores and servers through freezes, failovers and overload.

mod admission;
mod backends;
mod connections;
mod engine;
mod faults;
mod isolation;
mod libraries;
mod relay;
mod sessions;
mod support;
