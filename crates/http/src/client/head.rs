use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version,
    uri::{Authority, PathAndQuery, Scheme},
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
    scheme: Option<Scheme>,
    /// The rest of the URI, and then each header's name and value.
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
    /// Copies all but the headers, which follow one by one.
    #[inline]
    pub(super) fn start<B>(&mut self, request: &Request<B>) {
        let uri = request.uri();
        (self.method, self.version) = (request.method().clone(), request.version());
        (self.scheme, self.extensions) = (uri.scheme().cloned(), request.extensions().clone());
        self.text.extend_from_slice(uri.authority().map_or("", Authority::as_str).as_bytes());
        self.text
            .extend_from_slice(uri.path_and_query().map_or("", PathAndQuery::as_str).as_bytes());
        self.uri_length = self.text.len();
    }

    #[inline]
    pub(super) fn push(&mut self, name: &str, value: &HeaderValue) {
        let (name_length, value_length) = (name.len(), value.len());
        self.fields.push(Field { name_length, value_length, sensitive: value.is_sensitive() });
        self.text.extend_from_slice(name.as_bytes());
        self.text.extend_from_slice(value.as_bytes());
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
    fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8], bool)> {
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
        let start = self
            .scheme
            .as_ref()
            .map_or([&[][..]; 2], |scheme| [scheme.as_str().as_bytes(), b"://"]);
        Uri::try_from([start[0], start[1], &self.text[..self.uri_length]].concat()).ok()
    }

    pub(super) fn headers(&self) -> Option<HeaderMap> {
        let mut headers = HeaderMap::try_with_capacity(self.fields.len() + 2).unwrap_or_default();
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
            saved.start(&request);
            request.headers().iter().for_each(|(name, value)| saved.push(name.as_str(), value));

            let rebuilt = saved.rebuild(()).unwrap();
            assert_eq!(format!("{rebuilt:?}"), format!("{request:?}"));
            assert_eq!((rebuilt.uri(), rebuilt.headers()), (request.uri(), request.headers()));
            assert_eq!(rebuilt.extensions().get(), Some(&7_u8));
        }
    }
}
