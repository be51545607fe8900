//! An HTTP write, as its operation's call log sees it.

use http::header::CONTENT_TYPE;
use tower_steady_core::{IdempotencyKey, layer::RequestSummary};

use super::{options::CallOptions, rules::Rules, saved::SavedRequest};
use crate::headers;

/// A path segment this long may be a secret, as in a webhook's URL.
const SECRET_LENGTH: usize = 16;

impl SavedRequest {
    pub(super) fn summarize(&self, rules: &Rules) -> RequestSummary {
        let Some(request) = &self.next else { return RequestSummary::default() };
        let (method, uri) = (request.method(), request.uri());
        let name = request.extensions().get::<CallOptions>().and_then(|it| it.step.as_deref());
        let mask = |part| if str::len(part) < SECRET_LENGTH || self.info.grpc { part } else { "*" };
        let masked = || uri.path().split('/').map(mask).collect::<Vec<_>>().join("/");
        // Its boundary is random.
        let is_multipart = headers::text(request.headers(), CONTENT_TYPE)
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

    pub(super) fn replace_key(&mut self, rules: &Rules, key: &IdempotencyKey) {
        let Some(request) = &mut self.next else { return };
        request.headers_mut().insert(&rules.key_header, headers::write_key(key, rules.quote_keys));
        self.head.clear();
        self.head.start(request);
        request.headers().iter().for_each(|(name, value)| self.head.push(name.as_str(), value));
    }
}
