//! A dependency's replicas: which one each attempt goes to, and which are left out for now.
//!
//! Give [`Endpoints`] to a `Policy` or a retry layer. Each attempt then goes to an [`Endpoint`]
//! chosen by load and latency, and a retry or hedge to one that its call has not tried. An endpoint
//! that does clearly worse than the others is ejected, probed, and eased back in.
//!
//! # Choosing and ejecting
//!
//! - Choice is the better of two at random, by attempts in flight times latency. Neither a failure
//!   nor a refusal, such as a 404, makes an endpoint look quicker or less busy than a success would.
//!   After a refused connection, the retry goes at once.
//! - An attempt lasts until its response's body ends, and fails if that breaks or runs out of time.
//!   The time that the caller takes to read is left out. A declared stream is judged by its head.
//! - Ejection follows a run of failures that the others' failure rate makes very unlikely: five,
//!   beside others that never fail. Nothing is ejected for what all do alike, nor is the last.
//! - A write that cannot be repeated avoids an endpoint from its first failure, until that endpoint
//!   answers another call or 10 s pass.
//! - Probes are real calls, after 0.5 s and slowing to every 30 s, or 2 s while it refuses
//!   connections. A probe waits up to 10 s for a call that is safe to repeat, and that call is also
//!   sent elsewhere if the probe is slow. After a success, the endpoint's share grows back over 10 s.
//! - The budget judges the dependency by the endpoints in use.
//!
//! # Backups
//!
//! - [Backups](Endpoints::set_backups) are in use only while every other endpoint is ejected. A run
//!   of failures ejects the last of the others once it has lasted 1 s, or a backup has answered a
//!   retry. A 429 never does.
//! - Before that, a retry goes to a backup at once if all the others are failing, or if its call has
//!   failed at two and none has answered since. A 503's `Retry-After` does not hold it back.
//! - Such a retry is a probe. If it is slow, its call also tries the others again, and a backup
//!   that has failed gets no more retries until it has been in use and answered.
//! - If the backups all fail too, calls go back to the others.
//! - A name's IPv6 addresses stand by for its IPv4 ones in the same way, for connections that fail.
//!
//! A name that stops resolving keeps its last addresses. An empty list, a name that never resolved
//! and a list whose endpoints all refuse each give `Outcome::NotSent`, with the cause, and recover by
//! themselves.
//!
//! # Lost connections
//!
//! A NAT or a crashed host can leave connections that reset, or stay silent, while a new one would
//! work.
//!
//! - A [`PerEndpoint`] replaces such a transport, even if there is only one endpoint.
//! - On a shared hyper client, up to 8 retries that a pooled connection resets do not count against
//!   the call's attempts. A connection on which a retry timed out is not used again.
//! - A shared reqwest client or tonic channel may meet the same connections again, so turn on its
//!   HTTP/2 keep-alive.

mod balancer;
mod dns;
mod endpoint;
mod endpoints;
mod per_endpoint;
mod replica;
mod retry;

pub use balancer::EndpointStatus;
pub use endpoint::Endpoint;
pub use endpoints::{Endpoints, NoEndpoints};
pub use per_endpoint::{PerEndpoint, ResponseFuture};
