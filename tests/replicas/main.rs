//! Endpoints and their transports, on real sockets.

mod connections;
mod support;
mod transports;
