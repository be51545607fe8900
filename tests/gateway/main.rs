//! The settings format, the registry, and the gateway as a real process.

mod access_log;
mod admin;
mod callers;
mod dedupe;
mod failures;
mod forwarding;
mod frameworks;
mod http2;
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
mod routing;
mod servers;
mod settings;
mod soak;
mod streams;
mod support;
mod tls;
mod wire;
