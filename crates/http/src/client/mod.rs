//! The client's side: what the four layers need to know of HTTP.

mod adapter;
mod collect;
mod endpoint;
mod grpc;
mod head;
mod hint;
mod options;
mod outcome;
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
pub use outcome::{OutcomeExt, reported};
pub(crate) use request::KeySource;
pub use rules::{Classifier, Reply, Route, Rules};
pub(crate) use saved::SavedRequest;
#[cfg(feature = "tonic")]
pub(crate) use trailers::StreamReport;
pub use transport::is_timeout;
