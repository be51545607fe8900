//! HTTP and gRPC for tower-steady.
//!
//! [`Http`] adapts the client layers to HTTP, and [`InboundLayer`] carries deadlines and keys
//! through a server. Most programs use both through the `tower-steady` crate.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod body;
mod client;
pub mod headers;
mod inbound;
#[cfg(feature = "server")]
pub mod journal;
mod problem;
mod proxy;
mod scope;
#[cfg(feature = "server")]
pub mod server;
#[cfg(feature = "tonic")]
pub mod tonic;

pub use body::{Body, Buffered, Timed};
pub use client::{CallOptions, Classifier, Http, OutcomeExt, Reply, Route, Rules};
#[doc(hidden)]
pub use client::{Prepared, Unpack};
pub use inbound::{InboundFuture, InboundLayer, InboundService};
pub use problem::Problem;
pub use proxy::{ProxyBody, ProxyFuture, ProxyLayer, ProxyService};
pub use scope::Scope;
