//! The retry budget, through the real layers on a paused clock.

mod allowance;
mod breaker;
mod by_hand;
mod dial;
mod exporter;
mod gate;
mod limits;
mod log;
mod neighbours;
mod orders;
mod runtimes;
mod support;
