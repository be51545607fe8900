//! gRPC through the stack: tonic's clients and servers, and Python's `grpcio`.

mod calls;
mod collection;
mod deadlines;
mod streams;
mod support;
