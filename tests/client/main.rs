//! The HTTP client stack: on real sockets through every adapter, and on a paused clock.

#[macro_use]
mod adapters;
mod scene;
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

use tower_steady_tests::{client as support, mock};
