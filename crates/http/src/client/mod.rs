//! The client's side: what the four layers need to know of HTTP.

mod collect;
mod facts;
mod grpc;
mod head;
mod hint;
mod judge;
mod options;
mod outcome;
mod prepare;
mod prepared;
mod replay;
mod rules;
mod status;
mod tail;
mod trace;
mod transport;

pub use options::CallOptions;
pub use outcome::OutcomeExt;
pub use outcome::reported;
pub use prepared::{Prepared, Unpack};
pub use rules::{Classifier, Http, Reply, Route, Rules};
#[cfg(feature = "tonic")]
pub(crate) use tail::Tail;
pub(crate) use tail::Watch;
pub use transport::is_timeout;
