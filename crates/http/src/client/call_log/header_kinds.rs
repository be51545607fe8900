//! Which headers say what a request asks, and which may change from one run to the next.
//!
//! Only the first kind is hashed, so these lists are stored data: a header that moves between kinds
//! stops the unfinished operations that sent it.

use http::{HeaderName, HeaderValue};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum HeaderKind {
    /// The header is part of what is requested.
    Significant,
    /// The header says who is calling.
    Credential,
    /// The header describes one attempt, or the program that makes it.
    Incidental,
}

/// Parts of names. A name is searched with a `-` at each end, and with `-` for each `_`.
const CREDENTIALS: &[&str] = &[
    "-auth-",
    "-sign-",
    "access-key",
    "api-key",
    "apikey",
    "authenticat",
    "authorization",
    "cookie",
    "dpop",
    "hmac",
    "jwt",
    "passphrase",
    "password",
    "secret",
    "signature",
    "subscription-key",
    "token",
];

const INCIDENTAL: &[&str] = &[
    "-b3-",
    "-date-",
    "-salt-",
    "accept-encoding",
    "app-version",
    "attempt",
    "baggage",
    "client-version",
    "content-length",
    "correlation",
    "datadog",
    "idempotency",
    "interaction-id",
    "invocation-id",
    "newrelic",
    "nonce",
    "request-id",
    "requestid",
    "retry",
    "timeout",
    "timestamp",
    "trace",
    "transfer-encoding",
    "user-agent",
    "x-stainless-",
];

impl HeaderKind {
    pub(super) fn of(name: &HeaderName, value: &HeaderValue) -> Self {
        if name == http::header::CONNECTION || has_any(name.as_str(), INCIDENTAL) {
            Self::Incidental
        } else if is_credential(name, value) {
            Self::Credential
        } else {
            Self::Significant
        }
    }
}

pub(super) fn is_credential(name: &HeaderName, value: &HeaderValue) -> bool {
    value.is_sensitive() || has_any(name.as_str(), CREDENTIALS)
}

/// Whether a query's parameter or a body's field of this name holds a credential.
pub(super) fn names_credential(name: &str) -> bool {
    matches!(name, "key" | "sig") || has_any(&name.to_ascii_lowercase(), CREDENTIALS)
}

fn has_any(name: &str, parts: &[&str]) -> bool {
    let name = format!("-{}-", name.replace('_', "-"));
    parts.iter().any(|part| name.contains(part))
}
