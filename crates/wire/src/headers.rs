//! The headers that carry keys, deadlines and outcomes between services.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header::CONTENT_TYPE};
use tower_steady_core::{IdempotencyKey, InvalidKey};

/// Request: the operation's key, quoted or bare.
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
/// Request: the milliseconds that this attempt has.
pub const REQUEST_TIMEOUT_MS: HeaderName = HeaderName::from_static("request-timeout-ms");
/// Request: how many attempts came before this one.
pub const RETRY_ATTEMPT: HeaderName = HeaderName::from_static("retry-attempt");
/// Response: `false` forbids a retry, and `true` says that the failure is transient.
pub const SHOULD_RETRY: HeaderName = HeaderName::from_static("should-retry");
/// Response: `not-sent`, `failed` or `unknown`.
pub const REQUEST_OUTCOME: HeaderName = HeaderName::from_static("request-outcome");
/// Response: `true` on a recorded reply.
pub const IDEMPOTENT_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// Response: the name of a [`Problem`](crate::Problem), since gRPC has no body to put it in.
pub(crate) const STEADY_PROBLEM: HeaderName = HeaderName::from_static("steady-problem");

/// Response: [`SHOULD_RETRY`], as Stripe's SDKs read it.
pub const STRIPE_SHOULD_RETRY: HeaderName = HeaderName::from_static("stripe-should-retry");
/// Response: [`SHOULD_RETRY`], as the SDKs of OpenAI and Anthropic read it.
pub const X_SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
/// gRPC request: the time that this attempt has.
pub const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
/// gRPC request: how many attempts came before this one.
pub const GRPC_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");
/// gRPC response: the milliseconds to wait, or a negative number to forbid a retry.
pub const GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
/// gRPC response: the status code.
pub const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
/// gRPC response: the status's text.
pub const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");

/// Why a header does not hold a key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MalformedKey {
    /// The text is no key.
    #[error(transparent)]
    Invalid(#[from] InvalidKey),
    /// It opens a quote but is not a structured-field string.
    #[error("a quoted idempotency key must be closed, and may escape only a quote or a backslash")]
    Quoting,
    /// The header comes more than once, with different keys.
    #[error("the request has two different idempotency keys")]
    Conflicting,
}

/// Reads the key in the header called `name`. `"abc"` and `abc` are the same key.
///
/// ```
/// # use tower_steady_wire::headers::{IDEMPOTENCY_KEY, read_key};
/// let headers = [(IDEMPOTENCY_KEY, "\"op-1\"".parse()?)].into_iter().collect();
/// assert_eq!(read_key(&headers, &IDEMPOTENCY_KEY)?, Some("op-1".parse()?));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// If the header is present but holds no single valid key.
pub fn read_key(
    headers: &HeaderMap,
    name: &HeaderName,
) -> Result<Option<IdempotencyKey>, MalformedKey> {
    headers.get_all(name).iter().try_fold(None, |earlier, value| {
        let key = parse_key(value.as_bytes().trim_ascii())?;
        match earlier {
            Some(earlier) if earlier != key => Err(MalformedKey::Conflicting),
            _ => Ok(Some(key)),
        }
    })
}

fn parse_key(text: &[u8]) -> Result<IdempotencyKey, MalformedKey> {
    if !text.starts_with(b"\"") {
        return Ok(str::from_utf8(text).map_err(|_| InvalidKey::Character)?.parse()?);
    }
    let item = sfv::Parser::new(text).parse_item::<sfv::BareItemFromInput>().ok();
    let string = item.as_ref().and_then(|item| item.as_string()).ok_or(MalformedKey::Quoting)?;
    Ok(IdempotencyKey::new(string.as_str())?)
}

/// Writes a key bare, as most servers expect, unless only quotes would keep it whole. The value is
/// marked sensitive, so `Debug` hides it.
#[inline]
pub fn key_value(key: &IdempotencyKey) -> HeaderValue {
    write_key(key, false)
}

/// As [`key_value`], but always in quotes if `quoted`.
#[inline]
pub fn write_key(key: &IdempotencyKey, quoted: bool) -> HeaderValue {
    let bytes = key.as_bytes();
    let value = if quoted || bytes.starts_with(b"\"") || bytes.trim_ascii().len() != bytes.len() {
        let string = sfv::StringRef::from_str(key.as_str()).expect("keys are printable ASCII");
        sfv::ItemSerializer::new().bare_item(string).finish().try_into()
    } else {
        HeaderValue::from_bytes(bytes)
    };
    let mut value = value.expect("keys are printable ASCII");
    value.set_sensitive(true);
    value
}

/// Whether these are the headers of a gRPC request or response.
#[inline]
pub fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(is_grpc_type)
}

/// Whether this content type is gRPC's, and not gRPC-Web's.
#[inline]
pub fn is_grpc_type(content_type: &HeaderValue) -> bool {
    let subtype = content_type.as_bytes().strip_prefix(b"application/grpc");
    subtype.is_some_and(|subtype| matches!(subtype.first(), None | Some(b'+' | b';')))
}

/// Whether these are the headers of a gRPC-Web request or response.
pub fn is_grpc_web(headers: &HeaderMap) -> bool {
    text(headers, CONTENT_TYPE).is_some_and(|media| media.starts_with("application/grpc-web"))
}

/// Whether these are the headers of a stream of server-sent events.
pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let media = text(headers, CONTENT_TYPE).and_then(|text| text.split(';').next());
    media.is_some_and(|media| media.trim_ascii().eq_ignore_ascii_case("text/event-stream"))
}

/// Tells every client that we know of not to retry this response.
pub fn forbid_retry(headers: &mut HeaderMap) {
    if is_grpc(headers) || headers.contains_key(GRPC_STATUS) {
        headers.insert(GRPC_PUSHBACK, HeaderValue::from_static("-1"));
    } else {
        for name in [SHOULD_RETRY, STRIPE_SHOULD_RETRY, X_SHOULD_RETRY] {
            headers.insert(name, HeaderValue::from_static("false"));
        }
    }
}

/// Takes from a handler's reply what may be a child's word on its own request. A child that was
/// not run, or was replayed, says nothing of what the handler did first; only its doubt carries.
pub fn disown(fields: &mut HeaderMap) {
    if !has(fields, &IDEMPOTENT_REPLAYED) && !has(fields, &REQUEST_OUTCOME) {
        return;
    }
    fields.remove(IDEMPOTENT_REPLAYED);
    if !admits_doubt(fields) {
        fields.remove(REQUEST_OUTCOME);
    }
}

/// Tells the caller that its request may have applied.
pub fn admit_doubt(headers: &mut HeaderMap) {
    headers.insert(REQUEST_OUTCOME, HeaderValue::from_static("unknown"));
}

/// "It may have applied" is believed from anyone.
pub fn admits_doubt(headers: &HeaderMap) -> bool {
    says(headers, REQUEST_OUTCOME, "unknown")
}

/// Whether the header is there. In maps of the usual size, a scan is cheaper than hashing a name.
#[inline]
pub fn has(headers: &HeaderMap, name: &HeaderName) -> bool {
    headers.keys().any(|each| each == name)
}

/// A header's text, without the white space around it.
#[inline]
pub fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    let (_, value) = headers.iter().find(|(each, _)| **each == name)?;
    Some(value.to_str().unwrap_or_default().trim_ascii())
}

/// Whether any line of the header is `word`, in any case.
pub fn says(headers: &HeaderMap, name: HeaderName, word: &str) -> bool {
    words(headers, name).any(|said| said.eq_ignore_ascii_case(word.as_bytes()))
}

/// Whether the header is present and every line of it is `word`, in any case.
pub fn says_only(headers: &HeaderMap, name: HeaderName, word: &str) -> bool {
    headers.contains_key(&name)
        && words(headers, name).all(|said| said.eq_ignore_ascii_case(word.as_bytes()))
}

fn words(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

/// Tells which names describe only the connection that `headers` came over.
pub fn hop_by_hop(headers: &HeaderMap) -> impl Fn(&HeaderName) -> bool + use<> {
    // Most messages name only `keep-alive`, and an empty set costs nothing.
    let words = words(headers, http::header::CONNECTION);
    let others = words.filter(|word| !word.eq_ignore_ascii_case(b"keep-alive"));
    let named: std::collections::HashSet<_> =
        others.filter_map(|word| HeaderName::from_bytes(word).ok()).collect();
    move |name| {
        matches!(
            name.as_str(),
            "connection" | "keep-alive" | "te" | "transfer-encoding" | "upgrade"
        ) || name.as_str().starts_with("proxy-")
            || named.contains(name)
    }
}

/// Replaces or removes a header. A map that is full is left as it is.
pub fn set(headers: &mut HeaderMap, name: HeaderName, value: Option<impl Into<HeaderValue>>) {
    match value {
        Some(value) => drop(headers.try_insert(name, value.into())),
        None => drop(headers.remove(name)),
    }
}

const GRPC_UNITS: [(char, u64); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];

/// A `grpc-timeout`: the finest unit that fits eight digits, rounded down but never to zero.
pub fn grpc_timeout_value(timeout: Duration) -> HeaderValue {
    let in_unit = |&(unit, nanos): &(char, u64)| {
        let fits = timeout < Duration::from_nanos(nanos).saturating_mul(100_000_000);
        fits.then(|| (unit, (timeout.as_nanos() / u128::from(nanos)) as u32))
    };
    let (unit, amount) = GRPC_UNITS.iter().find_map(in_unit).unwrap_or(('H', 99_999_999));
    let (mut digits, mut text) = (itoa::Buffer::new(), [unit as u8; 9]);
    let digits = digits.format(amount.max(1)).as_bytes();
    text[..digits.len()].copy_from_slice(digits);
    HeaderValue::from_bytes(&text[..=digits.len()]).expect("digits and a letter")
}

/// Reads a `grpc-timeout`: one to eight digits and a unit.
pub fn parse_grpc_timeout(text: &str) -> Option<Duration> {
    let (digits, nanos) =
        GRPC_UNITS.iter().find_map(|&(unit, nanos)| Some((text.strip_suffix(unit)?, nanos)))?;
    let legal = digits.len() <= 8 && digits.bytes().all(|byte| byte.is_ascii_digit());
    Some(Duration::from_nanos(nanos) * digits.parse().ok().filter(|_| legal)?)
}

/// Reads a count of `unit`s, which may have a fraction. Too many to represent is the longest
/// duration; a sign, an exponent or `nan` is no duration.
pub fn parse_decimal(text: &str, unit: Duration) -> Option<Duration> {
    let plain = text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.'));
    if let (true, Ok(whole)) = (plain, text.parse()) {
        return Some(unit.saturating_mul(whole));
    }
    let amount: f64 = text.parse().ok().filter(|_| plain)?;
    Some(Duration::try_from_secs_f64(amount * unit.as_secs_f64()).unwrap_or(Duration::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grpc_timeouts_are_written_in_eight_digits_and_never_zero() {
        for (timeout, written) in [
            (Duration::ZERO, "1n"),
            (Duration::from_micros(400), "400000n"),
            (Duration::from_millis(100), "100000u"),
            (Duration::from_secs(100_000), "100000S"),
            (Duration::from_secs(100_000_000), "1666666M"),
            (Duration::MAX, "99999999H"),
        ] {
            assert_eq!(grpc_timeout_value(timeout), written);
        }
    }

    #[test]
    fn grpc_timeouts_are_read_strictly() {
        assert_eq!(parse_grpc_timeout("99999999H"), Some(Duration::from_secs(99_999_999 * 3600)));
        assert_eq!(parse_grpc_timeout("0n"), Some(Duration::ZERO));
        for malformed in ["-1S", "+1S", "1s", "S", "", "100000000S", "1.5S", "1é"] {
            assert_eq!(parse_grpc_timeout(malformed), None, "{malformed}");
        }
    }

    #[test]
    fn every_key_survives_its_header() {
        for text in ["op-1", " padded ", "\"quoted\"", "a\\b", "\"", "a, b", " "] {
            let key = IdempotencyKey::new(text).unwrap();
            let headers = [(IDEMPOTENCY_KEY, key_value(&key))].into_iter().collect();
            assert_eq!(read_key(&headers, &IDEMPOTENCY_KEY), Ok(Some(key)), "{text}");
        }
    }
}
