//! What a record keeps of its request's head, so that no other caller is given its reply.
//!
//! It is stored beside the reply, and is no part of the record's id or fingerprint. So a record
//! that has none still replays, and a release that knows nothing of it finds the same records.

use std::collections::BTreeSet;

use http::{HeaderMap, HeaderValue, Method};
use tower_steady_dedupe::{Fingerprint, RecordId};

/// The method, and then `name=hash` for each bound header, with spaces between. This is stored data.
#[derive(Clone)]
pub(super) struct Binding(pub(super) HeaderValue);

impl Binding {
    pub(super) fn new(id: &RecordId, method: &Method, bound: &HeaderMap) -> Self {
        let mut text = method.to_string();
        for name in bound.keys() {
            // The record's id salts the hash, so one credential has a different hash in each
            // record.
            let mut hash = Fingerprint::builder();
            hash.bytes(id.digest());
            for line in bound.get_all(name) {
                hash.bytes(line.as_bytes());
            }
            text.extend([" ", name.as_str(), "=", &hex::encode(hash.finish().0)]);
        }
        Self(text.try_into().expect("names and hex digits are visible ASCII"))
    }

    pub(super) fn method(&self) -> Option<Method> {
        self.words().next()?.parse().ok()
    }

    /// The name of a header that the two requests do not have alike.
    pub(super) fn difference<'a>(&'a self, other: &'a Self) -> Option<&'a str> {
        let [ours, theirs] = [self, other].map(|it| it.words().skip(1).collect::<BTreeSet<_>>());
        ours.symmetric_difference(&theirs).next()?.split('=').next()
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        self.0.to_str().unwrap_or_default().split(' ')
    }
}
