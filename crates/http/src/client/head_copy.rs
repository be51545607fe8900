//! A copy of a request's head, for its retries.
//!
//! Most calls make one attempt, which sends the caller's own request. So the copy is made to be
//! quick to take and not to read: it is text, in one buffer. A clone would cost several times as
//! much, since it allocates for each header that it is the first to share.

use std::str::FromStr;

use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version, uri};

/// The separators between a header's name and its value. No header's name can contain either.
const PLAIN: u8 = b':';
const SENSITIVE: u8 = b'=';

/// All that a request has but its body.
#[derive(Default)]
pub(super) struct HeadCopy {
    pub(super) method: Method,
    version: Version,
    pub(super) extensions: Extensions,
    /// A line for each of the URI's three parts, and then one for each header.
    lines: Vec<u8>,
}

impl HeadCopy {
    #[inline]
    pub(super) fn of<B>(request: &Request<B>) -> Self {
        Self {
            method: request.method().clone(),
            version: request.version(),
            extensions: request.extensions().clone(),
            lines: write_lines(request.uri(), request.headers()),
        }
    }

    /// A request with this head.
    pub(super) fn with_body<B>(&self, body: B) -> Request<B> {
        let mut request = Request::new(body);
        (*request.method_mut(), *request.version_mut()) = (self.method.clone(), self.version);
        (*request.uri_mut(), *request.headers_mut()) = (self.uri(), self.headers());
        *request.extensions_mut() = self.extensions.clone();
        request
    }

    pub(super) fn uri(&self) -> Uri {
        fn parse<T: FromStr>(line: Option<&[u8]>) -> Option<T> {
            str::from_utf8(line.filter(|line| !line.is_empty())?).ok()?.parse().ok()
        }
        let (mut parts, mut lines) = (uri::Parts::default(), self.lines());
        parts.scheme = parse(lines.next());
        parts.authority = parse(lines.next());
        parts.path_and_query = parse(lines.next());
        Uri::from_parts(parts).expect("the parts were those of a URI")
    }

    pub(super) fn headers(&self) -> HeaderMap {
        let parse = |line: &[u8]| {
            let name_end = line.iter().position(|&byte| byte == PLAIN || byte == SENSITIVE)?;
            let name = HeaderName::from_lowercase(&line[..name_end]).ok()?;
            let mut value = HeaderValue::from_bytes(&line[name_end + 1..]).ok()?;
            value.set_sensitive(line[name_end] == SENSITIVE);
            Some((name, value))
        };
        let mut headers = HeaderMap::new();
        for line in self.lines().skip(3).filter(|line| !line.is_empty()) {
            let (name, value) = parse(line).expect("the line was a header");
            headers.append(name, value);
        }
        headers
    }

    fn lines(&self) -> impl Iterator<Item = &[u8]> {
        self.lines.split(|&byte| byte == b'\n')
    }
}

fn write_lines(uri: &Uri, headers: &HeaderMap) -> Vec<u8> {
    let parts = [
        uri.scheme_str().unwrap_or_default(),
        uri.authority().map_or("", uri::Authority::as_str),
        uri.path_and_query().map_or("", uri::PathAndQuery::as_str),
    ];
    let lengths = headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 2);
    let mut lines = Vec::with_capacity(lengths.chain(parts.map(|part| part.len() + 1)).sum());
    for part in parts {
        lines.extend_from_slice(part.as_bytes());
        lines.push(b'\n');
    }
    for (name, value) in headers {
        lines.extend_from_slice(name.as_ref());
        lines.push(if value.is_sensitive() { SENSITIVE } else { PLAIN });
        lines.extend_from_slice(value.as_bytes());
        lines.push(b'\n');
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(headers: &HeaderMap) -> Vec<(&HeaderName, &HeaderValue, bool)> {
        headers.iter().map(|(name, value)| (name, value, value.is_sensitive())).collect()
    }

    #[test]
    fn every_byte_that_a_header_may_have_comes_back_in_order() {
        let mut headers = HeaderMap::new();
        for byte in 0..=u8::MAX {
            let names = [HeaderName::from_bytes(&[byte]), HeaderName::from_lowercase(&[byte])];
            for name in names.into_iter().flatten() {
                headers.append(name, HeaderValue::from_static(""));
            }
            if let Ok(mut value) = HeaderValue::from_bytes(&[byte, b'a', byte]) {
                value.set_sensitive(byte % 3 == 0);
                headers.append(["cookie", "x-any"][usize::from(byte % 2)], value);
            }
        }
        let mut request = Request::new(());
        request.headers_mut().clone_from(&headers);
        assert_eq!(listed(&HeadCopy::of(&request).headers()), listed(&headers));
    }

    #[test]
    fn every_form_of_uri_comes_back() {
        let forms = ["*", "/", "/a?b", "a.test:80", "http://a.test", "http://a.test?b", "/a#b"];
        let odd = ["x+y://u:p@[::1]:1/%7e?", "HTTP://A.test/é?é"].map(String::from);
        let bytes = (0..=127).map(|byte| format!("https://a.test/{0}?{0}", char::from(byte)));
        let texts = forms.map(String::from).into_iter().chain(odd).chain(bytes);
        for uri in texts.filter_map(|text| text.parse::<Uri>().ok()) {
            let copy = HeadCopy::of(&Request::get(&uri).body(()).unwrap()).uri();
            assert_eq!((copy.to_string(), copy), (uri.to_string(), uri));
        }
    }

    #[test]
    fn a_retry_has_the_whole_head() {
        let request = Request::put("https://bank.test/a?b=c").header("x-a", "1").extension(7_u8);
        let request = request.version(Version::HTTP_2).body(()).unwrap();
        let retry = HeadCopy::of(&request).with_body(());
        assert_eq!(format!("{retry:?}"), format!("{request:?}"));
        assert_eq!(retry.extensions().get(), Some(&7_u8));
    }
}
