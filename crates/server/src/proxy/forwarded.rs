//! Telling the upstream who called: `X-Forwarded-*` and `Via`.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, HeaderValue, Uri, Version, header::VIA, request::Parts};
use tower_steady_wire::headers;

const FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// A request extension that tells a [`ProxyLayer`](super::ProxyLayer) which connection the request
/// came over. Make one for each connection, and put a clone in each of its requests.
///
/// ```
/// # use tower_steady_server::Caller;
/// # let peer = std::net::SocketAddr::from(([192, 0, 2, 1], 50_000));
/// let request = http::Request::get("/").extension(Caller::https(peer.ip())).body(())?;
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Caller {
    address: IpAddr,
    written: HeaderValue,
    scheme: &'static str,
}

impl Caller {
    /// A caller that connected from `address` without TLS.
    pub fn http(address: IpAddr) -> Self {
        // A socket that listens on both families gives IPv4 callers IPv6 addresses.
        let address = address.to_canonical();
        let written = address.to_string().try_into().expect("an address is visible ASCII");
        Self { address, written, scheme: "http" }
    }

    /// A caller that connected from `address` with TLS.
    pub fn https(address: IpAddr) -> Self {
        Self { scheme: "https", ..Self::http(address) }
    }

    /// Its address.
    pub fn address(&self) -> IpAddr {
        self.address
    }
}

/// The scheme and the host that a caller says it asked for. No proxy has vouched for them.
#[cfg_attr(not(feature = "dedupe"), expect(dead_code, reason = "only the dedupe layer asks"))]
pub(crate) fn claimed_origin(head: &Parts) -> Option<Uri> {
    let text = |name| headers::text(&head.headers, name);
    let scheme = text(PROTO).or(head.extensions.get().map(|caller: &Caller| caller.scheme));
    let host =
        text(HOST).or(head.uri.authority().map(|it| it.as_str())).or(text(http::header::HOST));
    Uri::builder().scheme(scheme?).authority(host?).path_and_query("/").build().ok()
}

/// Whether a header makes a claim about the original caller. CGI and WSGI servers read `_` as `-`.
pub(super) fn is_claim(name: &HeaderName) -> bool {
    let starts_with = |prefix: &str| {
        let bytes = name.as_str().bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
        bytes.take(prefix.len()).eq(prefix.bytes())
    };
    name == http::header::FORWARDED || starts_with("x-forwarded-") || starts_with("x-real-ip")
}

/// Whether a header holds the address or name of the caller, or of a proxy on its way.
pub(super) fn names_a_hop(name: &HeaderName) -> bool {
    // Load balancers and CDNs each have their own, such as `True-Client-IP` and `CF-Connecting-IP`.
    const ENDINGS: [&str; 4] = ["client-ip", "connecting-ip", "-forwarded-for", "-original-host"];
    is_claim(name) || name == VIA || ENDINGS.iter().any(|ending| name.as_str().ends_with(ending))
}

/// Adds this hop. Any claim still in `fields` is a trusted proxy's.
pub(super) fn add(
    fields: &mut HeaderMap,
    caller: Option<Caller>,
    host: Option<HeaderValue>,
    version: Version,
) {
    let mut set_unless_claimed = |name, value| {
        if !headers::has(fields, &name) {
            headers::set(fields, name, value);
        }
    };
    set_unless_claimed(HOST, host);
    if let Some(caller) = caller {
        set_unless_claimed(PROTO, Some(HeaderValue::from_static(caller.scheme)));
        append(fields, FOR, caller.written);
    }
    let via = match version {
        Version::HTTP_10 => const { HeaderValue::from_static("1.0 tower-steady") },
        Version::HTTP_2 => const { HeaderValue::from_static("2 tower-steady") },
        Version::HTTP_3 => const { HeaderValue::from_static("3 tower-steady") },
        _ => const { HeaderValue::from_static("1.1 tower-steady") },
    };
    append(fields, VIA, via);
}

/// Leaves the list on one line, since many servers read only the first.
fn append(fields: &mut HeaderMap, name: HeaderName, mut last: HeaderValue) {
    if headers::has(fields, &name) {
        let lines = fields.get_all(&name).iter().chain([&last]).filter(|line| !line.is_empty());
        last = super::request::join(lines, ", ");
    }
    headers::set(fields, name, Some(last));
}
