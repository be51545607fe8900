//! The messages in a gRPC request's body.

use std::{borrow::Cow, io::Read};

use flate2::read::MultiGzDecoder;
use http::{HeaderMap, HeaderName};
use tower_steady_wire::{grpc, headers};

const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");

/// Each message as it was sent, and whether it is compressed. Bytes that make no whole frame are a
/// last `None`.
pub(super) fn split(body: &[u8]) -> impl Iterator<Item = Option<(bool, &[u8])>> {
    grpc::frames(body).map(|frame| frame.map(|(flags, message)| (flags != 0, message)))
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
