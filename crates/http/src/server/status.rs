use std::{
    convert::Infallible,
    fmt,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, header};
use serde_json::json;
use tower_service::Service;
use tower_steady_dedupe::{State, Status};

use super::{DedupeLayer, recorded, respond, service::Responding};
use crate::Body;

/// Tells a client what became of the key in its request's header, and runs nothing.
///
/// It answers 200 with JSON such as `{"state":"succeeded","status":201}`.
///
/// | `state` | The key's request |
/// |---|---|
/// | `absent` | Has not arrived, was rolled back, or is older than the retention |
/// | `running` | Is running |
/// | `succeeded` | Took effect, and was answered with `status` |
/// | `refused` | Was refused with `status` |
/// | `unknown` | Crashed or failed, and may have taken effect |
pub struct StatusRoute<C = ()>(pub(super) DedupeLayer<C>);

impl<C: Send + 'static, B> Service<Request<B>> for StatusRoute<C> {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Responding<Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let layer = self.0.clone();
        let id = layer.0.settings.identify(&request.into_parts().0, None);
        Box::pin(async move {
            Ok(match id {
                Ok(id) => match layer.0.dedupe.status(&id).await {
                    Ok(status) => document(status),
                    Err(_) => respond::store_unavailable(false, false).map(Body::from),
                },
                Err(rejection) => rejection.response(false),
            })
        })
    }
}

fn document(status: Status) -> Response<Body> {
    let (state, reply) = match status {
        Status::Absent => ("absent", None),
        Status::Running => ("running", None),
        Status::Recorded(record) => match record.state {
            State::Succeeded => ("succeeded", recorded::decode(record.data)),
            State::Refused => ("refused", recorded::decode(record.data)),
            State::Running | State::Failed | State::Panicked => ("unknown", None),
        },
    };
    let mut document = json!({ "state": state });
    if let Some(reply) = reply {
        document["status"] = reply.status.as_u16().into();
    }
    let mut response = Response::new(Bytes::from(document.to_string()).into());
    response.headers_mut().extend([
        (header::CONTENT_TYPE, HeaderValue::from_static("application/json")),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ]);
    response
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
