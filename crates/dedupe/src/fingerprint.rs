//! Telling a duplicate from another request under the same key.
//!
//! Fingerprints are stored, so what is hashed here may never change.

use std::{fmt, ops::Range};

use jiter::{Jiter, Peek};
use sha2::{Digest, Sha256};

/// Deeper JSON is compared byte for byte.
const MAX_DEPTH: usize = 128;
/// A longer part or object is replaced by its hash, so nothing long is ever copied twice.
const FOLD_ABOVE: usize = 1024;
/// Ends a string or number. UTF-8 never uses it.
const END: u8 = 0xff;

/// On inputs this short, SHA-256 in hardware takes a third of BLAKE3's time.
pub(crate) fn digest(bytes: &[u8]) -> [u8; 16] {
    *Sha256::digest(bytes).first_chunk().expect("a hash has 32 bytes")
}

/// A hash of what an operation asks for. The default one suits operations that their key alone
/// describes.
///
/// ```
/// # use tower_steady_dedupe::Fingerprint;
/// let of = |json: &str| Fingerprint::builder().bytes("/charges").json(json).finish();
/// assert_eq!(of(r#"{"a":1,"b":2}"#), of(r#"{ "b": 2, "a": 1 }"#));
/// assert_ne!(of("0.1"), of("0.10000000000000000001"));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint(pub [u8; 16]);

impl Fingerprint {
    /// Starts a fingerprint of a list of parts.
    pub fn builder() -> Fingerprinter {
        Fingerprinter(Canonical { text: Vec::with_capacity(256), members: Vec::new() })
    }
}

/// Gathers the parts of a [`Fingerprint`].
pub struct Fingerprinter(Canonical);

/// The parts, in the form that is hashed.
struct Canonical {
    text: Vec<u8>,
    /// The members of the objects now open.
    members: Vec<Member>,
}

struct Member {
    name_end: usize,
    whole: Range<usize>,
}

impl Fingerprinter {
    /// Adds a part in which every byte matters.
    pub fn bytes(&mut self, part: impl AsRef<[u8]>) -> &mut Self {
        let (part, text) = (part.as_ref(), &mut self.0.text);
        if part.len() > FOLD_ABOVE {
            text.push(b'*');
            text.extend(digest(part));
        } else {
            let [low, high] = (part.len() as u16).to_le_bytes();
            text.extend([b'=', low, high]);
            text.extend_from_slice(part);
        }
        self
    }

    /// Adds a JSON document. The order of members, white space and the spelling of escapes do not
    /// matter; every digit does. If it is not JSON, every byte matters.
    pub fn json(&mut self, part: impl AsRef<[u8]>) -> &mut Self {
        let (part, start) = (part.as_ref(), self.0.text.len());
        let mut json = Jiter::new(part);
        let read = json.peek().ok().and_then(|first| self.0.value(&mut json, first, MAX_DEPTH));
        if read.is_some() && json.finish().is_ok() {
            return self;
        }
        self.0.text.truncate(start);
        self.0.members.clear();
        self.bytes(part)
    }

    /// The fingerprint of the parts so far.
    pub fn finish(&self) -> Fingerprint {
        Fingerprint(digest(&self.0.text))
    }
}

impl Canonical {
    fn value(&mut self, json: &mut Jiter<'_>, first: Peek, depth: usize) -> Option<()> {
        match first {
            Peek::Object => self.object(json, depth.checked_sub(1)?)?,
            Peek::Array => {
                self.text.push(b'[');
                let mut next = json.known_array().ok()?;
                while let Some(first) = next {
                    self.value(json, first, depth.checked_sub(1)?)?;
                    next = json.array_step().ok()?;
                }
                self.text.push(b']');
            }
            Peek::String => self.scalar(b'"', json.known_str().ok()?.as_bytes()),
            Peek::Null | Peek::True | Peek::False => {
                json.known_skip(first).ok()?;
                self.text.push(first.into_inner());
            }
            _ => self.scalar(b'0', json.known_number_bytes(first).ok()?),
        }
        Some(())
    }

    fn scalar(&mut self, kind: u8, text: &[u8]) {
        self.text.push(kind);
        self.text.extend_from_slice(text);
        self.text.push(END);
    }

    fn object(&mut self, json: &mut Jiter<'_>, depth: usize) -> Option<()> {
        let (start, outer_members) = (self.text.len(), self.members.len());
        self.text.push(b'{');
        let mut next = json.known_object().ok()?;
        while let Some(name) = next {
            let member_start = self.text.len();
            self.scalar(b'"', name.as_bytes());
            let name_end = self.text.len() - 1;
            let first = json.peek().ok()?;
            self.value(json, first, depth)?;
            self.members.push(Member { name_end, whole: member_start..self.text.len() });
            next = json.next_key().ok()?;
        }
        self.sort_members(outer_members, start + 1);
        self.text.push(b'}');
        if self.text.len() - start > FOLD_ABOVE {
            let folded = digest(&self.text[start..]);
            self.text.truncate(start);
            self.text.push(b'#');
            self.text.extend(folded);
        }
        Some(())
    }

    /// Repeated names keep their order, since parsers differ on which one wins.
    fn sort_members(&mut self, first: usize, start: usize) {
        let Self { text, members } = self;
        let name = |member: &Member| &text[member.whole.start..member.name_end];
        if !members[first..].is_sorted_by_key(name) {
            members[first..].sort_by_key(name);
            let end = text.len();
            for member in &members[first..] {
                text.extend_from_within(member.whole.clone());
            }
            text.drain(start..end);
        }
        members.truncate(first);
    }
}

impl fmt::Debug for Fingerprinter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fingerprinter").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(json: &str) -> Fingerprint {
        Fingerprint::builder().json(json).finish()
    }

    #[test]
    fn the_spelling_of_json_does_not_matter() {
        let long = "x".repeat(2 * FOLD_ABOVE);
        for (one, other) in [
            (
                r#"{"a":{"x":1,"y":[{"p":1,"q":2}]},"b":2}"#,
                r#"{"b":2,"a":{"y":[{"q":2,"p":1}],"x":1}}"#,
            ),
            ("[1,true,null]", "\r\n[ 1,\ttrue, null ]\n"),
            (r#"{"é":"/😀"}"#, r#"{"\u00e9":"\/\ud83d\ude00"}"#),
            (&format!(r#"[{{"a":"{long}","b":1}}]"#), &format!(r#"[{{"b":1,"a":"{long}"}}]"#)),
        ] {
            assert_eq!(of(one), of(other), "{other}");
        }
    }

    #[test]
    fn every_difference_in_meaning_matters() {
        let documents = [
            "[1,2]",
            "[2,1]",
            "[12]",
            "[1 2]",
            "[[1],2]",
            "[[1,2]]",
            r#"["1",2]"#,
            "[1,2]]",
            "1",
            "1.0",
            "9007199254740992",
            "9007199254740993",
            "1e400",
            "1e401",
            r#""a b""#,
            r#""ab""#,
            "{}",
            "[]",
            r#"{"a":1,"a":2}"#,
            r#"{"a":2,"a":1}"#,
            r#"{"a":2}"#,
            "true",
            "false",
            "null",
            "",
            " ",
        ];
        for (index, one) in documents.iter().enumerate() {
            for other in &documents[..index] {
                assert_ne!(of(one), of(other), "{one} and {other}");
            }
        }
    }

    #[test]
    fn bottomless_json_is_compared_as_bytes() {
        for opening in ["[", r#"{"a":"#] {
            let deep = opening.repeat(1_000_000);
            assert_eq!(of(&deep), Fingerprint::builder().bytes(&deep).finish());
        }
    }

    #[test]
    fn parts_do_not_run_together() {
        let of = |one, other| Fingerprint::builder().bytes(one).bytes(other).finish();
        assert_ne!(of("ab", "c"), of("a", "bc"));
    }
}
