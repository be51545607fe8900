//! The part of a response's body that its verdict rests on.

use std::{borrow::Cow, io::Read, time::Duration};

use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http::{
    Response,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE},
};
use tower_steady_core::{Safety, internal::CallScope};
use tower_steady_wire::headers;

use super::{rules::Rules, saved::SavedRequest, status};
use crate::body::Buffered;

/// How much of a body is read, to judge it or to free its connection.
pub(super) const READ_LIMIT: usize = 64 << 10;
/// How long a verdict waits for a body that may be a stream.
const READ_TIME: Duration = Duration::from_secs(1);

/// How long to wait for the body of a response with this head, if its verdict or a call log
/// needs the body.
#[inline]
pub(super) fn read_time<B>(
    rules: &Rules,
    saved: &SavedRequest,
    response: &Response<B>,
) -> Option<Duration> {
    let (code, head) = (response.status(), response.headers());
    let has_reader = || rules.classifiers.iter().any(|classifier| classifier.reads_body);
    if status::is_failure(code) {
        let is_needed = has_reader()
            || rules.preset.is_some_and(|preset| preset.reads_body(code))
            || saved.info.has_key && status::may_explain_key(code, head)
            || saved.safety != Safety::Read && CallScope::current().call_log().is_some();
        return is_needed.then_some(READ_TIME);
    }
    let is_write = saved.safety != Safety::Read;
    let is_events =
        || headers::text(head, CONTENT_TYPE).is_some_and(|media| media.contains("event-stream"));
    if saved.info.grpc_web {
        is_write.then_some(READ_TIME)
    } else if saved.info.grpc || saved.info.endless || !code.is_success() {
        None
    } else if is_write && rules.preset.is_some_and(|preset| preset.may_hide_error(code, head)) {
        Some(Duration::MAX)
    } else if has_reader() && !is_events() {
        Some(if head.contains_key(CONTENT_LENGTH) { Duration::MAX } else { READ_TIME })
    } else {
        None
    }
}

/// What has been read of a body, decoded.
pub(super) struct BodyEvidence<'a> {
    pub(super) bytes: Cow<'a, [u8]>,
    /// Whether `bytes` is the whole body, or at least its first [`READ_LIMIT`] bytes.
    pub(super) is_enough: bool,
}

impl<'a> BodyEvidence<'a> {
    pub(super) fn of<B>(response: &'a Response<Buffered<B>>) -> Self {
        let (body, read) = (response.body(), response.body().data());
        let is_enough =
            read.len() > READ_LIMIT || body.is_drained() && !matches!(body.end(), Some(Err(_)));
        let encoding = headers::text(response.headers(), CONTENT_ENCODING).unwrap_or("identity");
        let decoded = match encoding.to_ascii_lowercase().as_str() {
            _ if read.is_empty() => Some(read.into()),
            "" | "identity" => Some(read.into()),
            "gzip" | "x-gzip" => decode(MultiGzDecoder::new(read)),
            "deflate" => decode(ZlibDecoder::new(read)),
            _ => None,
        };
        Self { is_enough: is_enough && decoded.is_some(), bytes: decoded.unwrap_or_default() }
    }
}

fn decode(decoder: impl Read) -> Option<Cow<'static, [u8]>> {
    let mut bytes = Vec::new();
    decoder.take(READ_LIMIT as u64).read_to_end(&mut bytes).ok()?;
    Some(bytes.into())
}
