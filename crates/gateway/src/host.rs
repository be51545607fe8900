//! The host that a request asks for.

use std::net::IpAddr;

use http::{HeaderMap, Request, Uri, Version, header::HOST};

/// Checks that the request names one host, so that the gateway and its dependency cannot read two.
pub(crate) fn check<B>(request: &Request<B>) -> Result<(), &'static str> {
    let mut lines = request.headers().get_all(HOST).iter().map(|line| line.as_bytes());
    let is_legal = |byte: &u8| byte.is_ascii_graphic() && !b"/\\@,?#".contains(byte);
    match (lines.next(), lines.next()) {
        (_, Some(_)) => Err("The request has more than one `Host` header.\n"),
        (Some(host), _) if host.is_empty() || !host.iter().all(is_legal) => {
            Err("The `Host` header must be a host and perhaps a port.\n")
        }
        (None, _) if request.version() == Version::HTTP_11 => {
            Err("An HTTP/1.1 request needs a `Host` header.\n")
        }
        _ => Ok(()),
    }
}

/// The host, without its port or a final period. The target's authority overrules `Host`.
pub(crate) fn name<'a>(target: &'a Uri, headers: &'a HeaderMap) -> &'a str {
    let in_header = || {
        let text = headers.get(HOST)?.to_str().ok()?;
        let with_port = text.rsplit_once(':').filter(|_| !text.ends_with(']'));
        Some(with_port.map_or(text, |(host, _)| host))
    };
    target.host().or_else(in_header).unwrap_or_default().trim_end_matches('.')
}

/// Whether `host` is an IP address rather than a name.
pub(crate) fn is_address(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
