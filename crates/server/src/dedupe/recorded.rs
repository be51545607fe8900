//! A reply as it is stored.
//!
//! The form is: version (1 byte), flags (1), status (2), the headers, the trailers if flagged,
//! and the body to the end. Each field is its name's length (2), the name, its value's length (4)
//! and the value; a name of length zero ends the list. Numbers are big-endian. The request's
//! [`Binding`], if it has one, is the first of the headers.

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};

use super::binding::Binding;

const BINDING: HeaderName = HeaderName::from_static("steady-request");
const VERSION: u8 = 1;
const HAS_TRAILERS: u8 = 1;
const BODY_NOT_KEPT: u8 = 2;

pub(super) struct Recorded {
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    /// `None` if it was too large to keep.
    pub(super) body: Option<Bytes>,
    pub(super) trailers: Option<Box<HeaderMap>>,
    pub(super) binding: Option<Binding>,
}

pub(super) fn encode(
    status: StatusCode,
    headers: &HeaderMap,
    body: Option<&[u8]>,
    trailers: Option<&HeaderMap>,
) -> Bytes {
    let fields = || headers.iter().chain(trailers.into_iter().flatten());
    let size: usize = fields().map(|(name, value)| 6 + name.as_str().len() + value.len()).sum();
    let ends = if trailers.is_some() { 4 } else { 2 };
    let mut data = Vec::with_capacity(4 + size + ends + body.map_or(0, <[u8]>::len));
    let flags = trailers.map_or(0, |_| HAS_TRAILERS) | body.map_or(BODY_NOT_KEPT, |_| 0);
    data.put_slice(&[VERSION, flags]);
    data.put_u16(status.as_u16());
    for fields in [Some(headers), trailers].into_iter().flatten() {
        put_fields(&mut data, fields);
    }
    data.put_slice(body.unwrap_or_default());
    data.into()
}

fn put_fields(data: &mut Vec<u8>, fields: &HeaderMap) {
    let is_hop_by_hop = tower_steady_wire::headers::hop_by_hop(fields);
    for (name, value) in fields {
        if name != header::SET_COOKIE && name != BINDING && !is_hop_by_hop(name) {
            put_field(data, name, value);
        }
    }
    data.put_u16(0);
}

fn put_field(data: &mut Vec<u8>, name: &HeaderName, value: &HeaderValue) {
    data.put_u16(name.as_str().len() as u16);
    data.put_slice(name.as_str().as_bytes());
    data.put_u32(value.len() as u32);
    data.put_slice(value.as_bytes());
}

/// Adds `binding` to what [`encode`] made. Data with no reply in it is left as it is.
pub(super) fn bind(data: Bytes, binding: Option<&Binding>) -> Bytes {
    let (Some(Binding(value)), Some((start, rest))) = (binding, data.split_at_checked(4)) else {
        return data;
    };
    let mut bound = Vec::with_capacity(data.len() + 6 + BINDING.as_str().len() + value.len());
    bound.put_slice(start);
    put_field(&mut bound, &BINDING, value);
    bound.put_slice(rest);
    bound.into()
}

/// What stands in the record while its request runs, and after a crash.
pub(super) fn note(binding: &Binding) -> Bytes {
    bind(encode(StatusCode::PROCESSING, &HeaderMap::new(), None, None), Some(binding))
}

/// `None` if it is damaged, or of a later version.
pub(super) fn decode(mut data: Bytes) -> Option<Recorded> {
    let [VERSION, flags] = data.try_get_u16().ok()?.to_be_bytes() else { return None };
    let status = StatusCode::from_u16(data.try_get_u16().ok()?).ok()?;
    let mut headers = take_fields(&mut data)?;
    let binding = headers.remove(BINDING).map(Binding);
    let trailers =
        if flags & HAS_TRAILERS == 0 { None } else { Some(take_fields(&mut data)?.into()) };
    let body = (flags & BODY_NOT_KEPT == 0).then_some(data);
    Some(Recorded { status, headers, body, trailers, binding })
}

fn take_fields(data: &mut Bytes) -> Option<HeaderMap> {
    let mut fields = HeaderMap::new();
    while let length @ 1.. = data.try_get_u16().ok()?.into() {
        let name = HeaderName::from_bytes(data.get(..length)?).ok()?;
        data.advance(length);
        let length = data.try_get_u32().ok().map(|length| length as usize);
        let value = data.split_to(length.filter(|&length| length <= data.len())?);
        fields.try_append(name, HeaderValue::from_maybe_shared(value).ok()?).ok()?;
    }
    Some(fields)
}
