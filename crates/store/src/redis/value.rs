//! A record as a Redis key and string.
//!
//! The string is: version (1 byte), state (1), token (8), fingerprint (16), the id's length (4),
//! the id, the data, and the age at which the key expires (8, a double). Numbers are big-endian,
//! and times are milliseconds.
//!
//! The key's own countdown is the record's clock, so a claim needs no script. A finished record
//! expires with its key. A running one must outlast its lease, so its key gets a century more.

use std::io::Write;

use bytes::{Buf, BufMut, Bytes};
use tower_steady_dedupe::{Record, RecordId, State, StoreError};

use crate::format::{StoredRecord, VERSION, check_version, damaged};

const HEAD: usize = 30;
const TAIL: usize = 8;
pub(super) const CENTURY: i64 = Record::MAX_TTL.as_millis() as i64;

/// The start of a namespace's keys, for `SCAN` to match. It keeps only the characters that are
/// literal in a pattern, and that cannot choose a cluster slot.
fn prefix(namespace: &str) -> Vec<u8> {
    let plain = |byte: u8| if byte.is_ascii_alphanumeric() { byte } else { b'-' };
    let mut prefix = Vec::with_capacity(64);
    prefix.extend(b"steady:".iter().copied().chain(namespace.bytes().map(plain)).chain(*b":"));
    prefix
}

pub(super) fn key(id: &RecordId) -> Vec<u8> {
    let mut key = prefix(id.namespace());
    write!(key, "{:032x}", u128::from_be_bytes(*id.digest())).expect("a vector takes any write");
    key
}

pub(super) fn pattern(namespace: &str) -> Vec<u8> {
    [&prefix(namespace)[..], b"*"].concat()
}

/// How long the record's key is to live.
pub(super) fn life(record: &Record) -> i64 {
    (record.ttl_millis() + extra_life(record.state as i64)).max(1)
}

fn extra_life(state: i64) -> i64 {
    if state == State::Running as i64 { CENTURY } else { 0 }
}

/// All but the last field.
pub(super) fn encode(id: &RecordId, record: &Record) -> Vec<u8> {
    let mut body = Vec::with_capacity(HEAD + id.as_bytes().len() + record.data.len() + TAIL);
    body.put_slice(&[VERSION, record.state as u8]);
    body.put_u64(record.token);
    body.put_slice(&record.fingerprint.0);
    body.put_u32(id.as_bytes().len() as u32);
    body.put_slice(id.as_bytes());
    body.put_slice(&record.data);
    body
}

/// Decodes the bytes of a `RecordId`, and its record. The record's age is worked out from `left`,
/// the key's time to live in milliseconds. With `None`, the age is zero.
pub(super) fn decode(mut value: Bytes, left: Option<i64>) -> Result<(Bytes, Record), StoreError> {
    let version = (*value.first().ok_or_else(damaged)?).into();
    check_version("a record", version, VERSION.into())?;
    if value.len() < HEAD + TAIL {
        return Err(damaged());
    }
    let final_age = value.split_off(value.len() - TAIL).get_f64() as i64;
    value.advance(1);
    let (state, token) = (value.get_u8().into(), value.get_i64());
    let left = left.unwrap_or(final_age);
    let (ttl, age) = (left.saturating_sub(extra_life(state)), final_age.saturating_sub(left));
    let fingerprint = &value.split_to(16);
    let id_length = value.get_u32() as usize;
    if id_length > value.len() {
        return Err(damaged());
    }
    let id = value.split_to(id_length);
    Ok((
        id,
        StoredRecord { version, state, token, ttl, age, fingerprint, data: value }.into_record()?,
    ))
}
