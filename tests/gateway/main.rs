//! The settings format, the registry, and the gateway as a real process.

mod access_log;
mod admin;
mod dedupe;
mod failures;
mod forwarding;
mod isolation;
mod kills;
mod lifecycle;
mod payments;
mod peers;
mod pool;
mod prometheus;
mod protocols;
mod rate_limit;
mod registry;
mod settings;
mod support;
mod tls;
mod wire;
