//! The retry budget, through the real layers on a paused clock.

mod allowance;
mod breaker;
mod dial;
mod gate;
mod limits;
mod log;
mod neighbours;
mod orders;
mod support;
