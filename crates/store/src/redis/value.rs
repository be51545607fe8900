//! A record as a Redis key and string.
//!
//! The string is: version (1 byte), state (1), token (8), fingerprint (16), the id's length (4),
//! the id, the data, and then the times of creation and expiry. The script writes those two, and
//! adds the present time when it returns a record. Each is a double, in milliseconds since 1970.
//! Numbers are big-endian.

use std::io::Write;

use bytes::{Buf, BufMut, Bytes};
use tower_steady_dedupe::{Record, RecordId, StoreError};

use crate::format::{Stored, VERSION, check_version, damaged};

const HEAD: usize = 30;
const TIMES: usize = 24;

/// The namespace is there for `SCAN` to match, so it keeps only what is plain in a pattern and
/// cannot choose a cluster slot.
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

pub(super) fn encode(id: &RecordId, record: &Record) -> Vec<u8> {
    let mut body = Vec::with_capacity(HEAD + id.as_bytes().len() + record.data.len());
    body.put_slice(&[VERSION, record.state as u8]);
    body.put_u64(record.token);
    body.put_slice(&record.fingerprint.0);
    body.put_u32(id.as_bytes().len() as u32);
    body.put_slice(id.as_bytes());
    body.put_slice(&record.data);
    body
}

pub(super) fn decode(value: Bytes) -> Result<Record, StoreError> {
    Ok(split(value)?.1)
}

pub(super) fn decode_with_id(value: Bytes) -> Result<(RecordId, Record), StoreError> {
    let (id, record) = split(value)?;
    Ok((RecordId::from_bytes(&id).ok_or_else(damaged)?, record))
}

fn split(mut value: Bytes) -> Result<(Bytes, Record), StoreError> {
    let version = (*value.first().ok_or_else(damaged)?).into();
    check_version("a record", version, VERSION.into())?;
    if value.len() < HEAD + TIMES {
        return Err(damaged());
    }
    let mut times = value.split_off(value.len() - TIMES);
    let [created, expires, now] = [(); 3].map(|()| times.get_f64());
    let (ttl, age) = ((expires - now) as i64, (now - created) as i64);
    value.advance(1);
    let (state, token) = (value.get_u8().into(), value.get_i64());
    let fingerprint = &value.split_to(16);
    let id_length = value.get_u32() as usize;
    if id_length > value.len() {
        return Err(damaged());
    }
    let id = value.split_to(id_length);
    Ok((id, Stored { version, state, token, ttl, age, fingerprint, data: value }.into_record()?))
}
