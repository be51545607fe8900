use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version,
    uri::{Authority, PathAndQuery},
};

/// A buffer that one huge head grew past this is not kept for the next.
const MOST_KEPT: usize = 8 << 10;

/// A request's head, kept for later attempts.
///
/// Nearly all are never used, so the URI and headers are copied flat into a reused buffer, which is
/// several times cheaper than cloning them.
#[derive(Default)]
pub(super) struct SavedHead {
    pub(super) method: Method,
    pub(super) extensions: Extensions,
    version: Version,
    /// The URI, and then each header's name and value.
    text: Vec<u8>,
    uri_length: usize,
    fields: Vec<Field>,
}

struct Field {
    name_length: usize,
    value_length: usize,
    sensitive: bool,
}

impl SavedHead {
    #[inline]
    pub(super) fn copy<B>(&mut self, request: &Request<B>) {
        self.method = request.method().clone();
        self.version = request.version();
        self.extensions = request.extensions().clone();
        self.copy_text(request.uri(), request.headers());
    }

    fn copy_text(&mut self, uri: &Uri, headers: &HeaderMap) {
        if let Some(scheme) = uri.scheme_str() {
            self.text.extend_from_slice(scheme.as_bytes());
            self.text.extend_from_slice(b"://");
        }
        for part in
            [uri.authority().map(Authority::as_str), uri.path_and_query().map(PathAndQuery::as_str)]
        {
            self.text.extend_from_slice(part.unwrap_or_default().as_bytes());
        }
        self.uri_length = self.text.len();
        for (name, value) in headers {
            let (name, sensitive, value) =
                (name.as_str().as_bytes(), value.is_sensitive(), value.as_bytes());
            self.text.extend_from_slice(name);
            self.text.extend_from_slice(value);
            self.fields.push(Field {
                name_length: name.len(),
                value_length: value.len(),
                sensitive,
            });
        }
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.extensions = Extensions::new();
        self.text.clear();
        self.fields.clear();
        if self.text.capacity() > MOST_KEPT {
            (self.text, self.fields) = Default::default();
        }
    }

    /// Each header's name, its value, and whether that is sensitive.
    #[inline]
    pub(super) fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8], bool)> {
        let mut text = &self.text[self.uri_length..];
        self.fields.iter().map(move |field| {
            let (name, rest) = text.split_at(field.name_length);
            let value;
            (value, text) = rest.split_at(field.value_length);
            (name, value, field.sensitive)
        })
    }

    #[inline]
    pub(super) fn get(&self, wanted: &HeaderName) -> Option<&[u8]> {
        let wanted = wanted.as_str().as_bytes();
        self.fields().find(|(name, ..)| *name == wanted).map(|(_, value, _)| value)
    }

    pub(super) fn uri(&self) -> Option<Uri> {
        Uri::try_from(&self.text[..self.uri_length]).ok()
    }

    pub(super) fn headers(&self) -> Option<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, value, sensitive) in self.fields() {
            let mut value = HeaderValue::from_bytes(value).ok()?;
            value.set_sensitive(sensitive);
            headers.try_append(HeaderName::from_lowercase(name).ok()?, value).ok()?;
        }
        Some(headers)
    }

    pub(super) fn rebuild<B>(&self, body: B) -> Option<Request<B>> {
        let mut request = Request::new(body);
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = self.uri()?;
        *request.version_mut() = self.version;
        *request.headers_mut() = self.headers()?;
        *request.extensions_mut() = self.extensions.clone();
        Some(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_head_is_rebuilt_the_same() {
        for uri in [
            "https://u:p@[::1]:8443/a%20b?c=d",
            "http://host",
            "http://host?q",
            "host:443",
            "/é?x",
            "//twice",
            "*",
        ] {
            let mut secret = HeaderValue::from_bytes(b"\xff token").unwrap();
            secret.set_sensitive(true);
            let request = Request::put(uri).version(Version::HTTP_2).extension(7_u8);
            let request = request
                .header("link", "a")
                .header("x-key", secret)
                .header("link", "")
                .body(())
                .unwrap();
            let mut saved = SavedHead::default();
            saved.copy(&request);

            let rebuilt = saved.rebuild(()).unwrap();
            assert_eq!(format!("{rebuilt:?}"), format!("{request:?}"));
            assert_eq!((rebuilt.uri(), rebuilt.headers()), (request.uri(), request.headers()));
            assert_eq!(rebuilt.extensions().get(), Some(&7_u8));
        }
    }
}
