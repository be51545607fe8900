//! Whose key a request has, and who may be given its reply.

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
/// So is one whose name has one of these endings.
const ACCOUNT_ENDINGS: &[&str] = &["client-id", "forwarded-host", "stripe-context"];
/// A header whose name has one of these words describes the attempt or the program that made it.
const OTHER_WORDS: &[&str] = &["agent", "idempotency", "trace"];

pub(super) fn is_credential(name: &HeaderName) -> bool {
    has_word(name, CREDENTIAL_WORDS) && !has_word(name, OTHER_WORDS)
}

/// A wrong yes costs a retry its replay, and a wrong no could give it to another account.
fn names_caller(name: &HeaderName) -> bool {
    let names_account = has_word(name, ACCOUNT_WORDS) && !has_word(name, OTHER_WORDS);
    names_account
        || is_credential(name)
        || ACCOUNT_ENDINGS.iter().any(|it| name.as_str().ends_with(it))
}

fn has_word(name: &HeaderName, words: &[&str]) -> bool {
    name.as_str().split(['-', '_']).any(|word| words.contains(&word))
}

/// The headers that a duplicate must repeat to be given the reply, apart from the `ignored` ones.
pub(super) fn identity(head: &Parts, ignored: &[HeaderName]) -> HeaderMap {
    let fields =
        head.headers.iter().filter(|(name, _)| names_caller(name) && !ignored.contains(name));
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
