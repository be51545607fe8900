//! The errors of a reqwest call.

use std::error::Error as _;

use tower_steady_core::{BoxError, Error, Stop};

pub(super) fn unsendable(cause: impl Into<BoxError>) -> Error {
    Error::not_sent(cause, Stop::NotRetryable)
}

/// A URL may hold a credential, in its query or before its host.
pub(super) fn without_url(error: reqwest::Error) -> BoxError {
    match error.source().and_then(|cause| cause.downcast_ref::<reqwest::Error>()) {
        Some(cause) if cause.url().is_some() => "redirected to a URL that is not allowed".into(),
        _ => error.without_url().into(),
    }
}

/// The cause of an error when a request's credentials could follow a redirect to another host.
#[derive(Debug, thiserror::Error)]
#[error(
    "reqwest would send the credentials' header to any host that it is redirected to; give it \
     `redirect::Policy::none()`, and call `Credentials::trust_redirects`"
)]
pub(super) struct ForbiddenRedirect;
