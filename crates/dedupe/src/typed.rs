//! Typed values as they are stored: one byte of version, then JSON.

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

const VERSION: u8 = 1;
const MAX_LEN: usize = 2 << 20;

/// Why a typed value was not stored, or cannot be read back. It never quotes the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unreadable {
    /// The result's JSON has this many bytes, and the limit is 2 MiB.
    #[error("the value takes {0} bytes as JSON, and at most 2 MiB are stored")]
    TooLarge(usize),
    /// The result's type could not be written as JSON.
    #[error("the value cannot be written as JSON")]
    NotJson,
    /// The record says that there was a result, but does not hold it.
    #[error("the value was not kept: it was over 2 MiB, or could not be written as JSON")]
    NotKept,
    /// A later release wrote the result, in this version of the format.
    #[error("the value is stored in version {0} of the format, and this release reads {VERSION}")]
    Version(u8),
    /// The result does not fit the type of this name, or is nested more than 127 deep.
    #[error("the stored value cannot be read as a `{0}`")]
    Type(&'static str),
}

/// The stored form of `value`.
pub fn encode(value: &impl Serialize) -> Result<Bytes, Unreadable> {
    let mut data = vec![VERSION];
    serde_json::to_writer(&mut data, value).map_err(|_| Unreadable::NotJson)?;
    match data.len() - 1 {
        ..=MAX_LEN => Ok(data.into()),
        length => Err(Unreadable::TooLarge(length)),
    }
}

/// What has already happened must be recorded, even if its value cannot be.
pub fn or_omitted(encoded: Result<Bytes, Unreadable>) -> Bytes {
    encoded.unwrap_or_else(|problem| {
        tracing::warn!(%problem, "a result is recorded without its value");
        Bytes::from_static(&[VERSION])
    })
}

/// Reads back what [`encode`] gave.
pub fn decode<T: DeserializeOwned>(data: &[u8]) -> Result<T, Unreadable> {
    match data {
        [] | [VERSION] => Err(Unreadable::NotKept),
        [VERSION, json @ ..] => {
            serde_json::from_slice(json).map_err(|_| Unreadable::Type(std::any::type_name::<T>()))
        }
        [version, ..] => Err(Unreadable::Version(*version)),
    }
}
