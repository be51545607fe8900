//! A keyed request's way through the layer: read it, name it, and hand it to the engine.

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use tower_service::Service;
use tower_steady_core::IdempotencyKey;
use tower_steady_dedupe::{Ending, Finished, Intent, Operation, RecordId};

use super::{
    DedupeLayer, KeyRule, Reconciled,
    body::{AnyBody, Body},
    fingerprint, judge,
    layer::Settings,
    recorded,
    respond::{self, Rejection},
    transaction::Unkeyed,
};
use crate::{
    Problem,
    headers::{is_grpc, read_key},
};

/// A gRPC reply's status comes last, so it is read this many times past the limit on what is kept.
const GRPC_READ_AHEAD: usize = 16;

pub(super) async fn serve<S, C, Out>(
    layer: DedupeLayer<C>,
    mut inner: S,
    rule: KeyRule,
    mut head: Parts,
    body: impl AnyBody,
) -> Result<Response<Body>, S::Error>
where
    S: Service<Request<Body>, Response = Response<Out>> + Send + 'static,
    S::Future: Send,
    S::Error: Send,
    C: Send + 'static,
    Out: AnyBody,
{
    let (settings, grpc) = (&layer.0.settings, is_grpc(&head.headers));
    // What the head alone condemns is refused before the body is read.
    let id = match settings.key_from_body {
        Some(_) => None,
        None => match settings.identify(&head, None) {
            Ok(id) => Some(id),
            Err(rejection) => return Ok(rejection.response(grpc)),
        },
    };
    let body = match Body::read(body, settings.max_request).await {
        Ok(body) if body.rest.is_none() => body,
        Ok(_) => {
            let detail =
                format!("a keyed request's body has at most {} bytes", settings.max_request);
            return Ok(Rejection(Problem::RequestTooLarge, detail).response(grpc));
        }
        Err(_) => {
            let detail = "the request's body ended in an error".into();
            return Ok(Rejection(Problem::UnreadableRequest, detail).response(grpc));
        }
    };
    let id = match id.map_or_else(|| settings.identify(&head, Some(&body.data)), Ok) {
        Ok(id) => id,
        Err(Rejection(Problem::MissingKey, _)) if rule == KeyRule::Optional => {
            head.extensions.insert(Unkeyed);
            let reply = Box::pin(inner.call(Request::from_parts(head, body))).await;
            return reply.map(|reply| reply.map(Body::new));
        }
        Err(rejection) => return Ok(rejection.response(grpc)),
    };
    let intent = Intent::new(id, fingerprint::of(&head, &body.data), settings.retention);
    let (reconcile, max_reply) = (settings.reconcile.clone(), settings.max_reply);

    let handle = move |operation: Operation<C>| async move {
        if let Some(reconcile) = reconcile.filter(|_| operation.abandoned().is_some()) {
            let copy = Request::from_parts(head.clone(), body.data.clone());
            match reconcile(operation.id().clone(), copy).await {
                Reconciled::NotApplied => {}
                Reconciled::Applied(reply) => {
                    return finish(reply.map(Body::from), max_reply, false);
                }
                Reconciled::Unknown => {
                    let value = Ok(respond::outcome_unknown(grpc));
                    return Finished { ending: Ending::Unknown, data: Bytes::new(), value };
                }
            }
        }
        let unrouted = judge::is_unrouted(&head);
        head.extensions.insert(operation);
        let (head, body) = match inner.call(Request::from_parts(head, body)).await {
            Ok(reply) => reply.into_parts(),
            Err(error) => {
                return Finished { value: Err(error), ..failed(grpc, "the handler failed") };
            }
        };
        let read_ahead = max_reply.saturating_mul(if grpc { GRPC_READ_AHEAD } else { 1 });
        match Body::read(body, read_ahead).await {
            Ok(body) if grpc && body.rest.is_some() => {
                failed(grpc, "the reply is too long for its status to be awaited")
            }
            Ok(body) => finish(Response::from_parts(head, body), max_reply, unrouted),
            Err(_) => failed(grpc, "the reply's body ended in an error"),
        }
    };
    respond::to(layer.0.dedupe.run(intent, handle).await, grpc)
}

type Handled<E> = Finished<Result<Response<Body>, E>>;

fn finish<E>(reply: Response<Body>, max_reply: usize, unrouted: bool) -> Handled<E> {
    let (mut head, mut body) = reply.into_parts();
    let ending = judge::ending(&mut head, &body.data, body.trailers.as_mut(), unrouted);
    let kept = Some(&body.data[..]).filter(|data| body.rest.is_none() && data.len() <= max_reply);
    let data = recorded::encode(head.status, &head.headers, kept, body.trailers.as_ref());
    Finished { ending, data, value: Ok(Response::from_parts(head, body)) }
}

fn failed<E>(grpc: bool, detail: &str) -> Handled<E> {
    finish(Problem::HandlerFailed.response(grpc, detail).map(Body::from), usize::MAX, false)
}

impl Settings {
    /// Names the request's record.
    pub(super) fn identify(
        &self,
        head: &Parts,
        body: Option<&[u8]>,
    ) -> Result<RecordId, Rejection> {
        let key = self.key(head, body)?.ok_or_else(|| {
            let detail = format!("send a unique key for this operation in `{}`", self.key_header);
            Rejection(Problem::MissingKey, detail)
        })?;
        self.scope.id(head, &self.namespace, &key).ok_or_else(|| {
            let detail = "the request was not authenticated before its key was looked up";
            Rejection(Problem::MissingScope, detail.into())
        })
    }

    fn key(&self, head: &Parts, body: Option<&[u8]>) -> Result<Option<IdempotencyKey>, Rejection> {
        let malformed = |error: &dyn ToString| Rejection(Problem::MalformedKey, error.to_string());
        let content = if is_grpc(&head.headers) { body.and_then(first_message) } else { body };
        let in_body =
            self.key_from_body.as_ref().zip(content).and_then(|(key, body)| key(head, body));
        // An unset protobuf field reads as an empty one.
        match in_body.filter(|key| !key.is_empty()) {
            Some(key) => key.parse().map(Some).map_err(|error| malformed(&error)),
            None => read_key(&head.headers, &self.key_header).map_err(|error| malformed(&error)),
        }
    }
}

/// A gRPC message is a byte that is zero unless it is compressed, a length, and the content.
fn first_message(body: &[u8]) -> Option<&[u8]> {
    let (length, rest) = body.strip_prefix(&[0])?.split_first_chunk()?;
    rest.get(..u32::from_be_bytes(*length) as usize)
}
