use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version};

/// A buffer that one huge head grew past this is not kept for the next.
const MOST_KEPT: usize = 8 << 10;

/// A request's head, kept for later attempts.
///
/// Nearly all are never used, so the headers are copied flat into a reused buffer, which is
/// several times cheaper than cloning their map.
#[derive(Default)]
pub(super) struct SavedHead {
    pub(super) method: Method,
    pub(super) uri: Option<Uri>,
    pub(super) extensions: Extensions,
    version: Version,
    text: Vec<u8>,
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
        self.uri = Some(request.uri().clone());
        self.version = request.version();
        self.extensions = request.extensions().clone();
        self.copy_headers(request.headers());
    }

    fn copy_headers(&mut self, headers: &HeaderMap) {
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
        (self.uri, self.extensions) = Default::default();
        self.text.clear();
        self.fields.clear();
        if self.text.capacity() > MOST_KEPT {
            (self.text, self.fields) = Default::default();
        }
    }

    /// Each header's name, its value, and whether that is sensitive.
    #[inline]
    pub(super) fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8], bool)> {
        let mut text = &*self.text;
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
        *request.uri_mut() = self.uri.clone()?;
        *request.version_mut() = self.version;
        *request.headers_mut() = self.headers()?;
        *request.extensions_mut() = self.extensions.clone();
        Some(request)
    }
}
