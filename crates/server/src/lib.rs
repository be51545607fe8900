//! The server's side of tower-steady, for HTTP and gRPC.
//!
//! [`InboundLayer`] carries deadlines and keys through a server, [`ProxyLayer`] forwards requests
//! through a client stack, and the `dedupe` module runs each keyed request once. Most programs use
//! them through the `tower-steady` crate.
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "dedupe")]
pub mod admin;
#[cfg(feature = "dedupe")]
pub mod dedupe;
mod inbound;
#[cfg(feature = "dedupe")]
pub mod journal;
#[cfg(feature = "dedupe")]
pub mod outbox;
mod proxy;
mod reset;
mod scope;

pub use inbound::{InboundBody, InboundFuture, InboundLayer, InboundService};
pub use proxy::{
    Caller, Proxied, ProxyBody, ProxyFuture, ProxyLayer, ProxyService, await_continue,
};
pub use scope::Scope;
