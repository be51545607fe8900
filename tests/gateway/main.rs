//! The settings format, the registry, and the `gateway` example as a real process.

mod admin;
mod failures;
mod forwarding;
mod lifecycle;
mod payments;
mod prometheus;
mod registry;
mod settings;
mod support;
