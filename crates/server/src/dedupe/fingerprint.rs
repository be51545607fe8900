//! What makes two requests the same. Fingerprints are stored, so this may never change.

use http::{Uri, header::CONTENT_TYPE, request::Parts};
use memchr::memmem;
use mime::Mime;
use tower_steady_dedupe::{Fingerprint, Fingerprinter};
use tower_steady_wire::headers::is_grpc;

use super::{layer::Settings, messages};

impl Settings {
    /// The request's fingerprint, by the user's function if that gives one.
    pub(super) fn fingerprint(&self, head: &Parts, body: &[u8]) -> Fingerprint {
        if self.event_id.is_some() {
            return Fingerprint::builder().bytes(uri_as_sent(head).path()).finish();
        }
        self.custom_fingerprint(head, body).unwrap_or_else(|| of(head, body))
    }

    fn custom_fingerprint(&self, head: &Parts, body: &[u8]) -> Option<Fingerprint> {
        let custom = self.fingerprint.as_ref()?;
        let mut parts = request_line(head);
        if !is_grpc(&head.headers) {
            return Some(parts.bytes(custom(head, body)?.0).finish());
        }
        for message in messages::decompressed(&head.headers, body, self.max_request) {
            parts.bytes(custom(head, &message?)?.0);
        }
        Some(parts.finish())
    }
}

pub(super) fn of(head: &Parts, body: &[u8]) -> Fingerprint {
    let mut parts = request_line(head);
    let content_type = head.headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    if content_type == b"application/json" {
        return parts.bytes(content_type).json(body).finish();
    }
    let Some(media) = parse(content_type) else {
        return parts.bytes(content_type).bytes(body).finish();
    };
    parts.bytes(media_type(&media));
    match media.get_param(mime::BOUNDARY) {
        Some(boundary) => multipart(&mut parts, boundary.as_str(), body),
        None if media.subtype() == mime::JSON || media.suffix() == Some(mime::JSON) => {
            parts.json(body)
        }
        None => parts.bytes(body),
    }
    .finish()
}

fn request_line(head: &Parts) -> Fingerprinter {
    let uri = uri_as_sent(head);
    let mut parts = Fingerprint::builder();
    parts.bytes(head.method.as_str()).bytes(uri.path()).bytes(uri.query().unwrap_or_default());
    parts
}

/// HTTP allows white space around a semicolon, and nothing after one; `Mime` does not.
fn parse(content_type: &[u8]) -> Option<Mime> {
    let pieces = str::from_utf8(content_type).ok()?.split(';').map(str::trim);
    pieces.filter(|piece| !piece.is_empty()).collect::<Vec<_>>().join(";").parse().ok()
}

/// A nested axum router sees only the end of the path.
fn uri_as_sent(head: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(original) = head.extensions.get::<axum::extract::OriginalUri>() {
        return original;
    }
    &head.uri
}

/// In lower case, without the parameters that say nothing about the content.
fn media_type(media: &Mime) -> String {
    let significant = media.params().filter(|&(name, value)| {
        name != mime::BOUNDARY && (name, value) != (mime::CHARSET, mime::UTF_8)
    });
    significant.fold(media.essence_str().to_owned(), |text, (name, value)| {
        format!("{text};{name}={value}")
    })
}

/// Adds what lies between the delimiters, each of which starts a line.
fn multipart<'a>(
    parts: &'a mut Fingerprinter,
    boundary: &str,
    body: &[u8],
) -> &'a mut Fingerprinter {
    let delimiter = format!("--{boundary}");
    let mut start = 0;
    for at in memmem::find_iter(body, &delimiter).filter(|&at| at == 0 || body[at - 1] == b'\n') {
        parts.bytes(&body[start..at]);
        start = at + delimiter.len();
    }
    parts.bytes(&body[start..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json_sent_as(media: &str) -> Fingerprint {
        let request = http::Request::post("/").header(CONTENT_TYPE, media).body(());
        of(&request.unwrap().into_parts().0, b"{ }")
    }

    #[test]
    fn white_space_and_case_in_a_media_type_do_not_matter() {
        let plain = json_sent_as("application/json");
        for media in [
            "application/json ; charset=utf-8",
            "Application/JSON;",
            "application/json\t;;charset=UTF-8",
        ] {
            assert_eq!(json_sent_as(media), plain, "{media}");
        }
        assert_ne!(json_sent_as("application/json ; version=2"), plain);
    }
}
