//! A dependency's replicas: which one each attempt goes to, and which are left out for now.
//!
//! Give [`Endpoints`] to a `Policy` or a retry layer. Each attempt then goes to an [`Endpoint`]
//! chosen by load and latency, and a retry or hedge to one that its call has not tried. An endpoint
//! that does clearly worse than the others is ejected, probed, and eased back in.

mod balancer;
mod dns;
mod endpoint;
mod endpoints;
mod per_endpoint;
mod replica;

pub use balancer::EndpointStatus;
pub use endpoint::Endpoint;
pub use endpoints::{Endpoints, Lease, NoEndpoints};
pub use per_endpoint::{PerEndpoint, ResponseFuture};
