//! Reading gRPC's statuses and frames.

use std::iter;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use crate::headers::{self, GRPC_MESSAGE, GRPC_STATUS};

/// The code of a success.
pub const OK: u8 = 0;
/// The code `CANCELLED`.
pub const CANCELLED: u8 = 1;
/// The code `UNKNOWN`.
pub const UNKNOWN: u8 = 2;
/// The code `DEADLINE_EXCEEDED`.
pub const DEADLINE_EXCEEDED: u8 = 4;
/// The code `RESOURCE_EXHAUSTED`.
pub const RESOURCE_EXHAUSTED: u8 = 8;
/// The code `ABORTED`.
pub const ABORTED: u8 = 10;
/// The code `OUT_OF_RANGE`.
pub const OUT_OF_RANGE: u8 = 11;
/// The code `UNAVAILABLE`.
pub const UNAVAILABLE: u8 = 14;
/// The code `UNAUTHENTICATED`.
pub const UNAUTHENTICATED: u8 = 16;

/// The `grpc-status` among these headers or trailers.
pub fn code(fields: &HeaderMap) -> Option<u8> {
    headers::text(fields, GRPC_STATUS).map(|code| code.parse().unwrap_or(UNKNOWN))
}

/// Whether these last fields may be a gRPC library's refusal to send the reply of a handler that
/// succeeded. That comes in trailers, which have no content type; only grpc-go's comes in the head.
pub fn may_be_oversized_reply(last: &HeaderMap) -> bool {
    let from_go = || {
        headers::text(last, GRPC_MESSAGE)
            .is_some_and(|text| text.contains("to send message larger"))
    };
    matches!(code(last), Some(RESOURCE_EXHAUSTED | OUT_OF_RANGE))
        && (!headers::is_grpc(last) || from_go())
}

/// The code that stands for an answer with no `grpc-status`, such as a proxy's.
pub fn code_for(status: StatusCode) -> u8 {
    match status.as_u16() {
        400 => 13,
        401 => UNAUTHENTICATED,
        403 => 7,
        404 => 12,
        429 | 502..=504 => UNAVAILABLE,
        _ => UNKNOWN,
    }
}

/// Whether a gRPC response with this head has its status still to come.
#[inline]
pub fn is_open(status: StatusCode, head: &HeaderMap) -> bool {
    status == StatusCode::OK && !headers::has(head, &GRPC_STATUS)
}

/// A frame starts with a byte of flags and four of length.
const PREFIX: usize = 5;

/// A frame's flags, and the length of its content.
fn read_prefix([flags, length @ ..]: [u8; PREFIX]) -> (u8, usize) {
    (flags, u32::from_be_bytes(length) as usize)
}

/// Each frame's flags and content. Bytes that make no whole frame are a last `None`.
pub fn frames(mut body: &[u8]) -> impl Iterator<Item = Option<(u8, &[u8])>> {
    iter::from_fn(move || {
        body.first()?;
        let frame = body.split_first_chunk().and_then(|(prefix, rest)| {
            let (flags, length) = read_prefix(*prefix);
            Some((flags, rest.split_at_checked(length)?))
        });
        body = frame.map_or(&[], |(_, (_, rest))| rest);
        Some(frame.map(|(flags, (content, _))| (flags, content)))
    })
}

/// Whether a body that starts with `chunks` has not yet gone past its first message.
pub fn is_within_one_message(chunks: &[Bytes]) -> bool {
    let mut bytes = chunks.iter().flatten().copied();
    let (_, length) = read_prefix([(); PREFIX].map(|()| bytes.next().unwrap_or_default()));
    chunks.iter().map(Bytes::len).sum::<usize>().saturating_sub(PREFIX) <= length
}

/// Whether a binary gRPC-Web body ends in trailers that say `OK`.
pub fn web_body_is_ok(body: &[u8]) -> bool {
    const TRAILERS: u8 = 0x80;
    let trailers = frames(body).flatten().find(|&(flags, _)| flags == TRAILERS);
    let text = trailers.and_then(|(_, text)| str::from_utf8(text).ok()).unwrap_or_default();
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields
        .any(|(name, value)| name.eq_ignore_ascii_case(GRPC_STATUS.as_str()) && value.trim() == "0")
}

/// The name of each status code, by its number.
#[rustfmt::skip]
pub const CODE_NAMES: [&str; 17] = [
    "OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND",
    "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED",
    "OUT_OF_RANGE", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED",
];

/// A status code's name. One that gRPC does not define is `UNKNOWN`.
pub fn code_name(code: u8) -> &'static str {
    CODE_NAMES.get(usize::from(code)).unwrap_or(&"UNKNOWN")
}
