//! An HTTP write, as its operation's call log sees it.

use http::header::CONTENT_TYPE;
use tower_steady_core::internal::RequestSummary;
use tower_steady_wire::headers;

use super::{options::CallOptions, rules::Rules, saved::SavedRequest};

/// A path segment this long may be a secret, as in a webhook's URL.
const SECRET_LENGTH: usize = 16;

impl SavedRequest {
    pub(super) fn summarize(&self, rules: &Rules) -> RequestSummary {
        let (method, uri) = (&self.head.method, &self.head.uri);
        let name = self.head.extensions.get::<CallOptions>().and_then(|it| it.step.as_deref());
        let mask = |part| if str::len(part) < SECRET_LENGTH || self.info.grpc { part } else { "*" };
        let masked = || uri.path().split('/').map(mask).collect::<Vec<_>>().join("/");
        // Its boundary is random.
        let is_multipart = headers::text(&self.head.headers, CONTENT_TYPE)
            .is_some_and(|media| media.to_ascii_lowercase().starts_with("multipart/"));
        RequestSummary {
            dependency: rules.name.clone(),
            label: name.map_or_else(|| format!("{method} {}", masked()), str::to_owned),
            is_named: name.is_some(),
            is_idempotent: method.is_idempotent(),
            target: format!("{method} {}", uri.path()),
            parameters: uri.query().unwrap_or_default().into(),
            body: self.body.in_memory().filter(|_| !is_multipart),
        }
    }
}
