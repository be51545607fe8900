use std::{fmt, str::FromStr, sync::Arc};

use uuid::fmt::Hyphenated;

/// The name of one operation: 1 to 255 printable ASCII characters, case-sensitive.
///
/// A key can fetch a recorded reply, so it has no `Display`, and `Debug` shows only its
/// [`OperationId`].
///
/// ```
/// # use tower_steady_core::IdempotencyKey;
/// let charge = IdempotencyKey::derive("charge", "order-17");
/// assert_eq!(charge, IdempotencyKey::derive("charge", "order-17"));
/// assert_ne!(charge, IdempotencyKey::derive("refund", "order-17"));
/// assert_eq!(IdempotencyKey::new(charge.as_str())?, charge);
/// # Ok::<(), tower_steady_core::InvalidKey>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct IdempotencyKey(Repr);

/// The length alone picks the variant, so the derived comparisons hold.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Repr {
    UuidSized(Inline),
    Other(Arc<str>),
}

/// Aligned, so that it is copied in whole words.
#[derive(Clone, PartialEq, Eq, Hash)]
#[repr(align(8))]
struct Inline([u8; Hyphenated::LENGTH]);

impl IdempotencyKey {
    /// The most bytes in a key.
    pub const MAX_LEN: usize = 255;

    /// Takes `text` as a key.
    ///
    /// # Errors
    ///
    /// If it is empty, too long, or not printable ASCII. [`derive`](Self::derive) takes any id.
    pub fn new(text: &str) -> Result<Self, InvalidKey> {
        if text.is_empty() || text.len() > Self::MAX_LEN {
            return Err(InvalidKey::Length(text.len()));
        }
        if !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Err(InvalidKey::Character);
        }
        let inline = text.as_bytes().try_into().map(Inline);
        Ok(Self(inline.map_or_else(|_| Repr::Other(text.into()), Repr::UuidSized)))
    }

    /// A new random key, in the form of a version 4 UUID.
    #[inline]
    pub fn random() -> Self {
        Self::from_uuid(uuid::Builder::from_random_bytes(rand::random::<u128>().to_ne_bytes()))
    }

    /// The key for doing `action` to the thing called `id`. It is the same in every process and
    /// every release.
    pub fn derive(action: &str, id: impl AsRef<[u8]>) -> Self {
        Self::from_parts(&[b"derive", action.as_bytes(), id.as_ref()])
    }

    /// The key for the part of this operation called `name`, as stable as [`derive`](Self::derive).
    pub fn child(&self, name: &str) -> Self {
        Self::from_parts(&[b"child", self.as_bytes(), name.as_bytes()])
    }

    /// The key's text.
    pub fn as_str(&self) -> &str {
        str::from_utf8(self.as_bytes()).expect("keys are ASCII")
    }

    /// The key's text, as bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        match &self.0 {
            Repr::UuidSized(Inline(bytes)) => bytes,
            Repr::Other(text) => text.as_bytes(),
        }
    }

    /// A short hash that is safe to log, and the same on client and server.
    pub fn operation_id(&self) -> OperationId {
        OperationId(u64::from_be_bytes(digest(&[b"operation", self.as_bytes()])))
    }

    pub(crate) fn from_parts(parts: &[&[u8]]) -> Self {
        Self::from_uuid(uuid::Builder::from_custom_bytes(digest(parts)))
    }

    #[inline]
    fn from_uuid(uuid: uuid::Builder) -> Self {
        let mut text = [0; Hyphenated::LENGTH];
        uuid.into_uuid().hyphenated().encode_lower(&mut text);
        Self(Repr::UuidSized(Inline(text)))
    }
}

/// Hashes each part behind its length, so that no two lists of parts collide.
pub(crate) fn digest<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    let mut output = [0; N];
    hasher.finalize_xof().fill(&mut output);
    output
}

impl FromStr for IdempotencyKey {
    type Err = InvalidKey;

    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        Self::new(text)
    }
}

/// Writes the key's own text, so keep the output as private as the key.
#[cfg(feature = "serde")]
impl serde::Serialize for IdempotencyKey {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for IdempotencyKey {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl fmt::Debug for IdempotencyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IdempotencyKey(operation {})", self.operation_id())
    }
}

/// Stands for a key in logs and traces. Displays as 16 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct OperationId(u64);

impl fmt::Debug for OperationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OperationId({self})")
    }
}

impl fmt::Display for OperationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Why a text is not an [`IdempotencyKey`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidKey {
    /// The key has this many bytes.
    #[error("an idempotency key has 1 to 255 bytes, not {0}")]
    Length(usize),
    /// The key has a control character or one outside ASCII.
    #[error("an idempotency key has only printable ASCII characters")]
    Character,
}
