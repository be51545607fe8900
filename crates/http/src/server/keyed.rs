//! A keyed request's way through the layer: read it, name it, and hand it to the engine.

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use tower_service::Service;
use tower_steady_dedupe::{Ending, Finished, Intent, Operation};

use super::{
    DedupeLayer, KeyRule, Reconciled,
    content::{AnyBody, Content},
    fingerprint, judge, recorded,
    respond::{self, Rejection},
    transaction::Unkeyed,
};
use crate::{
    Body, Problem,
    headers::{GRPC_STATUS, disown, is_grpc},
    inbound::UnderDedupe,
};

/// A gRPC reply's status comes last, so it is read this many times past the limit on what is kept.
const GRPC_READ_AHEAD: usize = 16;

/// A request and the ready service for it. It is boxed, since each future that it passes through
/// would otherwise hold a copy.
pub(super) struct Keyed<S> {
    pub(super) inner: S,
    pub(super) head: Parts,
}

type Handled<E> = Finished<Result<Box<Response<Content>>, E>>;

impl<S, Out> Keyed<S>
where
    S: Service<Request<Body>, Response = Response<Out>, Future: Send, Error: Send> + Send + 'static,
    Out: AnyBody,
{
    pub(super) async fn serve<C: Send + 'static>(
        mut self: Box<Self>,
        layer: DedupeLayer<C>,
        rule: KeyRule,
        body: impl AnyBody,
    ) -> Result<Response<Body>, S::Error> {
        let (settings, grpc) = (&layer.0.settings, is_grpc(&self.head.headers));
        // What the head alone condemns is refused before the body is read.
        let id = settings.key_from_body.is_none().then(|| settings.identify(&self.head, None));
        let id = match id.transpose() {
            Ok(id) => id,
            Err(rejection) => return Ok(rejection.response(grpc)),
        };
        let Ok(body) = Content::read(body, settings.max_request).await else {
            let detail = "the request's body ended in an error".into();
            return Ok(Rejection(Problem::UnreadableRequest, detail).response(grpc));
        };
        let Some(data) = body.data() else {
            let detail =
                format!("a keyed request's body has at most {} bytes", settings.max_request);
            return Ok(Rejection(Problem::RequestTooLarge, detail).response(grpc));
        };
        let id = match id.map_or_else(|| settings.identify(&self.head, Some(data)), Ok) {
            Ok(id) => id,
            Err(Rejection(Problem::MissingKey, _)) if rule == KeyRule::Optional => {
                self.head.extensions.insert(Unkeyed);
                return Box::pin(self.call(body)).await.map(|reply| reply.map(Body::new));
            }
            Err(rejection) => return Ok(rejection.response(grpc)),
        };
        let intent = Intent::new(id, fingerprint::of(&self.head, data), settings.retention);
        let (reconcile, max_reply) = (settings.reconcile.clone(), settings.max_reply);
        let work = move |operation: Operation<C>| {
            Box::pin(async move {
                if let Some(reconcile) = reconcile.filter(|_| operation.abandoned().is_some()) {
                    let data = body.data().cloned().unwrap_or_default();
                    let copy = Request::from_parts(self.head.clone(), data);
                    if let Some(settled) =
                        settle(reconcile(operation.id().clone(), copy).await, grpc)
                    {
                        return settled;
                    }
                }
                self.head.extensions.insert(operation);
                self.head.extensions.insert(UnderDedupe);
                self.handle(body, max_reply, grpc).await
            })
        };
        respond::to(layer.0.dedupe.run(intent, work).await, grpc)
    }

    fn call(mut self, body: Content) -> S::Future {
        self.inner.call(Request::from_parts(self.head, body.into()))
    }

    async fn handle(
        self: Box<Self>,
        body: Content,
        max_reply: usize,
        grpc: bool,
    ) -> Handled<S::Error> {
        let unrouted = judge::is_unrouted(&self.head);
        let (head, body) = match self.call(body).await {
            Ok(reply) => reply.into_parts(),
            Err(error) => {
                return Finished { value: Err(error), ..failed(grpc, "the handler failed") };
            }
        };
        let read_ahead = max_reply.saturating_mul(if grpc { GRPC_READ_AHEAD } else { 1 });
        match Content::read(body, read_ahead).await {
            Ok(Content::TooLarge(_)) if grpc => {
                failed(grpc, "the reply is too long for its status to be awaited")
            }
            Ok(body) => finish(Response::from_parts(head, body), max_reply, unrouted),
            Err(_) => failed(grpc, "the reply's body ended in an error"),
        }
    }
}

/// What a reconciled request comes to, unless its handler is to run.
fn settle<E>(finding: Reconciled, grpc: bool) -> Option<Handled<E>> {
    match finding {
        Reconciled::NotApplied => None,
        Reconciled::Applied(reply) => Some(vouched_for(reply)),
        Reconciled::Unknown => {
            let value = Ok(Box::new(respond::outcome_unknown(grpc)));
            Some(Finished { ending: Ending::Unknown, data: Bytes::new(), value })
        }
    }
}

/// A reply given in a crashed handler's place. It has no trailers, so gRPC's `OK` is added.
pub(super) fn vouched_for<E>(reply: Response<Bytes>) -> Handled<E> {
    let needs_status = is_grpc(reply.headers()) && !reply.headers().contains_key(GRPC_STATUS);
    let trailers = needs_status.then(|| Box::new([(GRPC_STATUS, 0.into())].into_iter().collect()));
    finish(reply.map(|data| Content::Whole { data, trailers }), usize::MAX, false)
}

fn finish<E>(reply: Response<Content>, max_reply: usize, unrouted: bool) -> Handled<E> {
    let (mut head, mut body) = reply.into_parts();
    disown(&mut head.headers);
    body.trailers().into_iter().for_each(disown);
    let ending = judge::ending(&mut head, &mut body, unrouted);
    let (kept, trailers) = match &body {
        Content::Whole { data, trailers } => {
            ((data.len() <= max_reply).then_some(&data[..]), trailers.as_deref())
        }
        Content::TooLarge(_) => (None, None),
    };
    let data = recorded::encode(head.status, &head.headers, kept, trailers);
    Finished { ending, data, value: Ok(Box::new(Response::from_parts(head, body))) }
}

fn failed<E>(grpc: bool, detail: &str) -> Handled<E> {
    finish(Problem::HandlerFailed.response(grpc, detail).map(Content::from), usize::MAX, false)
}
