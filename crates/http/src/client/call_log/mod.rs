//! An HTTP write and its reply, as its operation's call log sees them.

mod header_kinds;
mod reply;

use http::{HeaderMap, HeaderName, header::CONTENT_TYPE};
use tower_steady_core::internal::RequestSummary;
use tower_steady_wire::headers;

use self::header_kinds::HeaderKind;
pub(super) use self::reply::{record_status, restore};
use super::{options::CallOptions, rules::Rules, saved::SavedRequest};

/// A path segment this long may be a secret, as in a webhook's URL.
const SECRET_LENGTH: usize = 16;

/// The headers of one kind, in a fixed order.
fn sorted(
    all: &HeaderMap,
    kind: HeaderKind,
    skip: impl Fn(&HeaderName) -> bool,
) -> Vec<(String, Vec<u8>)> {
    let chosen =
        all.iter().filter(|(name, value)| HeaderKind::of(name, value) == kind && !skip(name));
    let mut chosen: Vec<_> =
        chosen.map(|(name, value)| (name.to_string(), value.as_bytes().into())).collect();
    chosen.sort_by(|(a, _), (b, _)| a.cmp(b));
    chosen
}

impl SavedRequest {
    pub(super) fn summarize(&self, rules: &Rules) -> RequestSummary {
        let (method, uri, headers) = (&self.head.method, &self.head.uri(), &self.head.headers());
        let options = self.head.extensions.get::<CallOptions>();
        let mask = |part| if str::len(part) < SECRET_LENGTH || self.info.grpc { part } else { "*" };
        let masked = uri.path().split('/').map(mask).collect::<Vec<_>>().join("/");
        // A multipart body's boundary is random.
        let is_multipart = headers::text(headers, CONTENT_TYPE)
            .is_some_and(|media| media.to_ascii_lowercase().starts_with("multipart/"));
        let skip = |name: &_| name == rules.key_header || is_multipart && name == CONTENT_TYPE;
        let credentials = sorted(headers, HeaderKind::Credential, skip).into_iter();
        let origin = uri.authority().map(|authority| {
            let (scheme, port) = (uri.scheme_str().unwrap_or_default(), authority.port_u16());
            format!("{scheme}://{}:{}", authority.host().to_ascii_lowercase(), port.unwrap_or(0))
        });
        RequestSummary {
            dependency: rules.name.clone(),
            label: format!("{method} {masked}"),
            name: options.and_then(|options| options.step.as_deref()).map(Into::into),
            is_idempotent: method.is_idempotent(),
            is_harmless: options.is_some_and(|options| options.harmless),
            is_resend: self.info.is_resend,
            origin: origin.unwrap_or_default(),
            target: format!("{method} {}", uri.path()),
            parameters: uri.query().unwrap_or_default().into(),
            headers: sorted(headers, HeaderKind::Significant, skip),
            credentials: credentials.flat_map(|(_, value)| value).collect(),
            body: self.body.in_memory().filter(|_| !is_multipart),
        }
    }
}
