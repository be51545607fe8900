//! The client's side: what the four layers need to know of HTTP.

mod adapter;
mod call_log;
mod collect;
mod connection;
mod endpoint;
mod evidence;
mod grpc;
mod head_copy;
mod hint;
mod options;
mod outcome;
mod preset;
mod rate_limit;
mod request;
mod response;
mod rules;
mod saved;
mod status;
mod trace;
mod trailers;
mod transport;

pub use adapter::Http;
pub use options::CallOptions;
#[cfg(feature = "reqwest")]
pub(crate) use outcome::Origin;
pub use outcome::{OutcomeExt, reported};
pub use preset::Preset;
pub(crate) use request::KeySource;
pub use rules::{Classifier, Reply, Route, Rules};
pub(crate) use saved::SavedRequest;
#[cfg(feature = "tonic")]
pub(crate) use trailers::StreamReport;
pub use transport::is_timeout;
