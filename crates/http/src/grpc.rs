//! Reading a gRPC status from a response's headers or trailers.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use crate::headers::{self, GRPC_MESSAGE, GRPC_STATUS};

/// The code of a success.
pub const OK: u8 = 0;
pub(crate) const CANCELLED: u8 = 1;
pub(crate) const UNKNOWN: u8 = 2;
pub(crate) const DEADLINE_EXCEEDED: u8 = 4;
pub(crate) const RESOURCE_EXHAUSTED: u8 = 8;
pub(crate) const ABORTED: u8 = 10;
pub(crate) const OUT_OF_RANGE: u8 = 11;
pub(crate) const UNAVAILABLE: u8 = 14;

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
        401 => 16,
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

/// A message starts with a byte of flags and four of length.
const PREFIX: usize = 5;

/// Whether a body that starts with `chunks` has not yet gone past its first message.
pub(crate) fn is_within_one_message(chunks: &[Bytes]) -> bool {
    let prefix = chunks.iter().flatten().take(PREFIX).skip(1);
    let length = prefix.fold(0_usize, |length, &byte| length << 8 | usize::from(byte));
    chunks.iter().map(Bytes::len).sum::<usize>().saturating_sub(PREFIX) <= length
}

/// Whether a binary gRPC-Web body ends in trailers that say `OK`.
pub(crate) fn web_body_is_ok(mut body: &[u8]) -> bool {
    const TRAILERS: u8 = 0x80;
    while let Some((&[flags, length @ ..], rest)) = body.split_first_chunk::<PREFIX>()
        && let Some((frame, rest)) = rest.split_at_checked(u32::from_be_bytes(length) as usize)
    {
        if flags == TRAILERS {
            let lines = str::from_utf8(frame).unwrap_or_default().lines();
            return lines.filter_map(|line| line.split_once(':')).any(|(name, value)| {
                name.eq_ignore_ascii_case(GRPC_STATUS.as_str()) && value.trim() == "0"
            });
        }
        body = rest;
    }
    false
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
