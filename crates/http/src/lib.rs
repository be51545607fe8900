//! HTTP and gRPC for tower-steady's client stack.
//!
//! [`Http`] adapts the four layers to HTTP. [`headers`], [`status`] and [`grpc`] hold what clients
//! and servers must read alike. Most programs use this crate through `tower-steady`.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod body;
mod client;
mod credentials;
pub mod grpc;
pub mod headers;
mod problem;
#[cfg(feature = "reqwest")]
pub mod reqwest;
mod stack;
pub mod status;
#[cfg(feature = "tonic")]
pub mod tonic;
pub mod trace_context;

pub use body::{Body, Buffered, Timed};
pub use client::{CallOptions, Classifier, Http, OutcomeExt, Preset, Reply, Route, Rules};
pub use client::{is_timeout, reported};
pub use credentials::{Authorized, Credentials};
pub use problem::Problem;
pub use stack::{Reloadable, ResponseBody, Stack, Steady, SteadyFuture};
