//! The HTTP client stack: on real sockets through every adapter, and on a paused clock.

#[macro_use]
mod adapters;
mod mock;
mod scene;
mod support;
mod wire;

mod bodies;
mod deadlines;
mod headers;
mod hints;
mod late;
mod layering;
mod outcomes;
mod overlaps;
mod repeats;
mod reqwest;
mod resends;
mod settings;
mod statuses;
mod transient;
mod unsent;
mod waits;
