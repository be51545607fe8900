//! Metrics, spans and logs: what they say, and what they never do.

mod client_metrics;
mod durations;
mod log;
mod secrets;
mod server_metrics;
mod spans;
mod support;
