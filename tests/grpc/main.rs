//! gRPC through the stack: tonic's clients and servers, and Python's `grpcio`.

mod call_log;
mod calls;
mod collection;
mod deadlines;
mod grpcio;
mod service_config;
mod streams;
mod support;
