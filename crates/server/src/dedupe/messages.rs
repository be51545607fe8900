//! The messages in a gRPC request's body.

use std::{borrow::Cow, io::Read, iter};

use flate2::read::MultiGzDecoder;
use http::{HeaderMap, HeaderName};
use tower_steady_http::headers;

const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");

/// Each message as it was sent, and whether it is compressed. A message is framed by that flag (1
/// byte) and its length (4). Bytes that make no whole frame are a last `None`.
pub(super) fn split(mut body: &[u8]) -> impl Iterator<Item = Option<(bool, &[u8])>> {
    iter::from_fn(move || {
        let (flag, rest) = body.split_first()?;
        let framed = rest
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u32::from_be_bytes(*length) as usize));
        body = framed.map_or(&[], |(_, rest)| rest);
        Some(framed.map(|(message, _)| (*flag != 0, message)))
    })
}

/// Each message, decompressed. It is `None` if it is cut short, is compressed with anything but
/// gzip, or takes the decompressed total past `limit` bytes.
pub(super) fn decompressed<'a>(
    head: &HeaderMap,
    body: &'a [u8],
    mut limit: usize,
) -> impl Iterator<Item = Option<Cow<'a, [u8]>>> {
    let gzip = headers::says(head, GRPC_ENCODING, "gzip");
    split(body).map(move |framed| match framed? {
        (false, message) => Some(message.into()),
        (true, compressed) if gzip => {
            let mut message = Vec::new();
            let mut decoder =
                MultiGzDecoder::new(compressed).take((limit as u64).saturating_add(1));
            limit = limit.checked_sub(decoder.read_to_end(&mut message).ok()?)?;
            Some(message.into())
        }
        (true, _) => None,
    })
}
