//! Whose key a request has, and who may be given its reply.

use std::iter;

use http::{HeaderMap, HeaderName, HeaderValue, header::HOST, request::Parts};

use crate::host;

/// A header whose name has one of these words is taken for a credential.
const CREDENTIAL_WORDS: &[&str] = &[
    "apikey",
    "assertion",
    "auth",
    "authentication",
    "authorization",
    "cert",
    "clientcert",
    "cookie",
    "credential",
    "credentials",
    "jwt",
    "key",
    "password",
    "secret",
    "session",
    "token",
];
/// A header whose name has one of these words is taken to choose an account.
const ACCOUNT_WORDS: &[&str] = &[
    "account",
    "behalf",
    "client-id",
    "company",
    "customer",
    "merchant",
    "org",
    "organisation",
    "organization",
    "project",
    "realm",
    "shop",
    "store",
    "subscription",
    "team",
    "tenant",
    "user",
    "username",
    "workspace",
];
/// A header whose name has one of these words is about the attempt, even if it also has one of the
/// words above, as `user-agent` and `idempotency-key` do.
const ATTEMPT_WORDS: &[&str] = &["idempotency", "user-agent"];
/// A header whose name has one of these words, and none above, may differ in a retry.
#[rustfmt::skip]
const VARYING_WORDS: &[&str] = &[
    "attempt", "attempts", "b3", "baggage", "correlation", "datadog", "date", "deadline",
    "encoding", "invocation-id", "ip", "nonce", "request-id", "requestid", "retry", "signature",
    "span", "telemetry", "timeout", "timestamp", "trace",
];
/// A header whose name starts with one of these, and has no credential or account word, may differ
/// in a retry. They are HTTP's own headers, and those that SDKs, proxies and CDNs add.
#[rustfmt::skip]
const VARYING_PREFIXES: &[&str] = &[
    "accept", "amz-sdk", "cache-control", "cdn", "cf", "cloudfront", "connection", "content",
    "expect", "fastly", "fly", "forwarded", "host", "keep-alive", "l5d", "newrelic", "pragma",
    "priority", "referer", "request-context", "sec", "te", "traceparent", "tracestate", "trailer",
    "via", "x-amz-cf", "x-arr", "x-azure", "x-envoy", "x-forwarded-for", "x-forwarded-port",
    "x-forwarded-proto", "x-forwarded-scheme", "x-forwarded-server", "x-original-forwarded-for",
    "x-queue-start", "x-request-start", "x-stainless", "x-varnish",
];

pub(super) fn is_credential(name: &HeaderName) -> bool {
    let name = name.as_str().replace('_', "-");
    has_word(&name, CREDENTIAL_WORDS) && !has_word(&name, ATTEMPT_WORDS)
}

/// Whether a header may say who is calling. An unknown name may. A wrong yes only refuses a retry,
/// with a message that names the header, while a wrong no gives one account another's reply.
fn may_name_caller(name: &HeaderName) -> bool {
    let name = name.as_str().replace('_', "-");
    let may_vary = || starts_with_word(&name, VARYING_PREFIXES) || has_word(&name, VARYING_WORDS);
    !has_word(&name, ATTEMPT_WORDS)
        && (has_word(&name, CREDENTIAL_WORDS) || has_word(&name, ACCOUNT_WORDS) || !may_vary())
}

fn starts_with_word(name: &str, words: &[&str]) -> bool {
    let mut rests = words.iter().filter_map(|word| name.strip_prefix(word));
    rests.any(|rest| rest.is_empty() || rest.starts_with('-'))
}

fn has_word(name: &str, words: &[&str]) -> bool {
    let later_words = name.match_indices('-').map(|(hyphen, _)| &name[hyphen + 1..]);
    iter::once(name).chain(later_words).any(|rest| starts_with_word(rest, words))
}

/// The headers that a duplicate must repeat to be given the reply, apart from the `ignored` ones.
pub(super) fn identity(head: &Parts, ignored: &[HeaderName]) -> HeaderMap {
    let fields =
        head.headers.iter().filter(|(name, _)| may_name_caller(name) && !ignored.contains(name));
    let mut identity: HeaderMap =
        fields.map(|(name, value)| (name.clone(), value.clone())).collect();
    // A retry may go to another gateway by its address, which names no site.
    let site = host::name(&head.uri, &head.headers);
    if !ignored.contains(&HOST)
        && !host::is_address(site)
        && let Ok(site) = HeaderValue::try_from(site.to_ascii_lowercase())
    {
        identity.insert(HOST, site);
    }
    identity
}

/// A hash in hex, which is the scope of a tenant's records.
#[derive(Clone, Copy)]
pub(super) struct Tenant(pub(super) [u8; 64]);

impl Tenant {
    /// Hashes every line of these headers, of which the request must have one. With no `names`, all
    /// callers are one tenant. It names stored records, so it may never change.
    pub(super) fn of(head: &Parts, names: &[HeaderName]) -> Option<Self> {
        let (mut hasher, mut is_named) = (blake3::Hasher::new(), names.is_empty());
        hasher.update(b"steady-gateway tenant 1");
        for name in names {
            if names.len() > 1 {
                hasher.update(b"\0").update(name.as_ref());
            }
            // HTTP/2 has the host in its target.
            let authority =
                head.uri.authority().filter(|_| name == HOST && !head.headers.contains_key(HOST));
            let lines = head.headers.get_all(name).iter().map(HeaderValue::as_bytes);
            for line in
                lines.chain(authority.map(|it| it.as_str().as_bytes())).filter(|it| !it.is_empty())
            {
                hasher.update(b"\n").update(line);
                is_named = true;
            }
        }
        hasher.finalize().to_hex().as_bytes().try_into().ok().filter(|_| is_named).map(Self)
    }
}
