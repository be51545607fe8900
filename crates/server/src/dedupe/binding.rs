//! What a record keeps of its request's head, so that no other caller is given its reply.
//!
//! It is stored beside the reply, and is no part of the record's id or fingerprint. So a record
//! that has none still replays, and a release that knows nothing of it finds the same records.

use std::collections::BTreeSet;

use http::{HeaderMap, HeaderValue, Method, request::Parts};
use tower_steady_dedupe::{Fingerprint, RecordId};

/// The method, and then `name=hash` for each bound header, with spaces between. This is stored data.
pub(super) struct Binding(pub(super) HeaderValue);

impl Binding {
    pub(super) fn method(&self) -> Option<Method> {
        self.words().next()?.parse().ok()
    }

    /// The `name=hash` of each bound header.
    fn hashes(&self) -> BTreeSet<&str> {
        self.words().skip(1).collect()
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        self.0.to_str().unwrap_or_default().split(' ')
    }
}

/// A request's own binding, and what is needed to compare the request with a stored one.
pub(super) struct BoundRequest {
    pub(super) binding: Binding,
    /// The record's id salts each hash, so one credential has a different hash in each record.
    salt: [u8; 16],
    /// All of the request's headers. A record that was stored under earlier settings may hold the
    /// hash of a header that today's settings ignore.
    headers: HeaderMap,
}

impl BoundRequest {
    pub(super) fn new(id: &RecordId, head: &Parts, bound: &HeaderMap) -> Self {
        let (salt, mut text) = (*id.digest(), head.method.to_string());
        for name in bound.keys() {
            text.extend([" ", &hash(&salt, name.as_str(), bound)]);
        }
        let binding = Binding(text.try_into().expect("names and hex digits are visible ASCII"));
        Self { binding, salt, headers: head.headers.clone() }
    }

    /// The name of a header in which this request differs from the `first` with its key.
    pub(super) fn difference<'a>(&'a self, first: &'a Binding) -> Option<&'a str> {
        let (ours, theirs) = (self.binding.hashes(), first.hashes());
        let name = |word: &'a str| word.split('=').next().unwrap_or(word);
        let is_repeated = |word: &'a str| word == hash(&self.salt, name(word), &self.headers);
        let missing = theirs.difference(&ours).filter(|word| !is_repeated(word));
        ours.difference(&theirs).chain(missing).next().map(|word| name(word))
    }
}

/// The `name=hash` of one header.
fn hash(salt: &[u8; 16], name: &str, headers: &HeaderMap) -> String {
    let mut hash = Fingerprint::builder();
    hash.bytes(salt);
    for line in headers.get_all(name) {
        hash.bytes(line.as_bytes());
    }
    format!("{name}={}", hex::encode(hash.finish().0))
}
