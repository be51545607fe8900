//! The retry budget, through the real layers on a paused clock.

mod allowance;
mod attempt_limit;
mod backups;
mod breaker;
mod by_hand;
mod dial;
mod exporter;
mod gate;
mod health;
mod limits;
mod log;
mod neighbours;
mod nesting;
mod orders;
mod rate_limit;
mod replica_faults;
mod replicas;
mod runtimes;
mod support;
mod waiting;
