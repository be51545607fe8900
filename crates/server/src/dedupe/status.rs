use std::{
    convert::Infallible,
    fmt,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, header, request::Parts};
use serde_json::{Value, json};
use tower_service::Service;
use tower_steady_dedupe::{Fingerprint, State, Status};
use tower_steady_http::Body;
use tower_steady_wire::{headers::admits_doubt, status::Meaning};

use super::{
    DedupeLayer, fingerprint,
    recorded::{self, Recorded},
    respond,
    service::BoxedFuture,
};

const REQUEST_FINGERPRINT: HeaderName = HeaderName::from_static("request-fingerprint");

/// Tells a client what became of the key in its request's header, and runs nothing.
///
/// It answers 200 with JSON such as `{"matched":true,"state":"succeeded","status":201}`. `matched`
/// says that the key's request is the one whose fingerprint was sent, as
/// [`status_request`](crate::journal::status_request) does. Without it, the answer is about
/// whichever request used the key first.
///
/// | `state` | The key's request |
/// |---|---|
/// | `absent` | Has not arrived, was rolled back with no logged write, or is older than the retention |
/// | `running` | Is running |
/// | `mismatch` | Is not the one whose fingerprint was sent |
/// | `succeeded` | Took effect, and was answered with `status` |
/// | `refused` | Was refused with `status` |
/// | `unknown` | Crashed, failed, timed out, was redirected or was refused after a write, and may have taken effect |
pub struct StatusRoute<C = ()>(pub(super) DedupeLayer<C>);

impl<C: Send + 'static, B> Service<Request<B>> for StatusRoute<C> {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxedFuture<Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (layer, (mut head, _)) = (self.0.clone(), request.into_parts());
        let id = layer.0.settings.identify(&head, None);
        let asked = head.headers.remove(REQUEST_FINGERPRINT);
        Box::pin(async move {
            Ok(match id {
                Ok(id) => match layer.0.dedupe.status(&id).await {
                    Ok(status) => document(status, asked),
                    Err(_) => respond::store_unavailable(false).map(Body::from),
                },
                Err(rejection) => rejection.response(false),
            })
        })
    }
}

/// Adds the header that names this request to the status route.
pub(crate) fn add_fingerprint(head: &mut Parts, body: &[u8]) {
    head.headers.insert(REQUEST_FINGERPRINT, header_value(fingerprint::of(head, body)));
}

/// The fingerprint as a client sends it. The route never sends one back, since a request can be
/// guessed from its fingerprint.
fn header_value(Fingerprint(hash): Fingerprint) -> HeaderValue {
    let hex = format!("{:032x}", u128::from_be_bytes(hash));
    let mut value = HeaderValue::try_from(hex).expect("hex digits");
    value.set_sensitive(true);
    value
}

fn document(status: Status, asked: Option<HeaderValue>) -> Response<Body> {
    let matched = match &status {
        Status::Recorded(record) => asked.map(|asked| asked == header_value(record.fingerprint)),
        Status::Absent | Status::Running => None,
    };
    let (state, reply) = match status {
        Status::Absent => ("absent", None),
        Status::Running => ("running", None),
        Status::Recorded(_) if matched == Some(false) => ("mismatch", None),
        Status::Recorded(record) => match (record.state, recorded::decode(record.data)) {
            (State::Succeeded, reply) if reply.as_ref().is_none_or(is_conclusive) => {
                ("succeeded", reply)
            }
            (State::Refused, Some(reply))
                if is_conclusive(&reply) && !admits_doubt(&reply.headers) =>
            {
                ("refused", Some(reply))
            }
            _ => ("unknown", None),
        },
    };
    let mut document = json!({ "state": state });
    if let Some(reply) = reply {
        document["status"] = reply.status.as_u16().into();
    }
    if let Some(matched) = matched {
        document["matched"] = matched.into();
    }
    json_response(&document)
}

pub(crate) fn json_response(document: &Value) -> Response<Body> {
    let mut response = Response::new(Bytes::from(document.to_string()).into());
    response.headers_mut().extend([
        (header::CONTENT_TYPE, HeaderValue::from_static("application/json")),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ]);
    response
}

/// Version 0.1 recorded a 302 as a success and a 408 as a refusal, and its records are still read.
fn is_conclusive(reply: &Recorded) -> bool {
    !matches!(Meaning::of_status(reply.status), Meaning::Redirected | Meaning::Unknown)
}

impl<C> Clone for StatusRoute<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C> fmt::Debug for StatusRoute<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StatusRoute").field(&self.0).finish()
    }
}
