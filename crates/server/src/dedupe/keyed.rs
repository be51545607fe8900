//! A keyed request's way through the layer: read it, name it, and hand it to the engine.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use tower_service::Service;
use tower_steady_core::layer::Below;
use tower_steady_dedupe::{Ending, Finished, Intent, Operation};
use tower_steady_http::{Body, Problem, headers::is_grpc};

use super::{
    DedupeLayer, KeyRule,
    content::{AnyBody, Content},
    fingerprint, judge,
    layer::{Reconcile, Settings},
    respond::{self, Rejection},
    transaction::Unkeyed,
};

use crate::inbound::UnderDedupe;

/// A gRPC reply's status comes last, so it is read this many times past the limit on what is kept.
const GRPC_READ_AHEAD: usize = 16;

/// A request and the ready service for it. It is boxed, since each future that it passes through
/// would otherwise hold a copy.
pub(super) struct Keyed<S> {
    inner: S,
    head: Parts,
    /// Empty until it has been read.
    body: Content,
    grpc: bool,
    max_reply: usize,
    reconcile: Option<Arc<Reconcile>>,
}

impl<S> Keyed<S> {
    pub(super) fn new(inner: S, head: Parts, settings: &Settings) -> Box<Self> {
        let (grpc, body) = (is_grpc(&head.headers), Bytes::new().into());
        let (max_reply, reconcile) = (settings.max_reply, settings.reconcile.clone());
        Box::new(Self { inner, head, body, grpc, max_reply, reconcile })
    }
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
        let (settings, grpc) = (&layer.0.settings, self.grpc);
        // What the head alone condemns is refused before the body is read.
        if let Some(refusal) = respond::to_unjudgeable(&self.head.headers) {
            return Ok(refusal);
        }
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
                self.body = body;
                return Box::pin(self.call()).await.map(|reply| reply.map(Body::new));
            }
            Err(rejection) => return Ok(rejection.response(grpc)),
        };
        let intent = Intent::new(id, fingerprint::of(&self.head, data), settings.retention);
        self.body = body;
        let work = move |operation| Box::pin(self.handle(operation));
        respond::to(layer.0.dedupe.run(intent, work).await, grpc)
    }

    fn call(mut self) -> S::Future {
        self.inner.call(Request::from_parts(self.head, self.body.into()))
    }

    async fn handle<C: Send + 'static>(
        mut self: Box<Self>,
        operation: Operation<C>,
    ) -> Handled<S::Error> {
        let (grpc, max_reply) = (self.grpc, self.max_reply);
        if let Some(reconcile) = self.reconcile.take_if(|_| operation.abandoned().is_some()) {
            let data = self.body.data().cloned().unwrap_or_default();
            let copy = Request::from_parts(self.head.clone(), data);
            let found = reconcile(operation.id().clone(), copy).await.judge();
            if found.ending != Ending::NotApplied {
                let unknown = || Box::new(respond::outcome_unknown(grpc));
                return found.map(|reply| Ok(reply.unwrap_or_else(unknown)));
            }
        }
        let unrouted = judge::is_unrouted(&self.head);
        self.head.extensions.insert(operation);
        self.head.extensions.insert(UnderDedupe);
        let (head, body) = match self.call().await {
            Ok(reply) => reply.into_parts(),
            Err(error) => {
                // An error has no marks, and hyper would pass a child's REFUSED_STREAM off as ours.
                let answers = Below::current().has_failed_or_written();
                let failure = failed(grpc, "the handler failed");
                return failure.map(|reply| if answers { Ok(reply) } else { Err(error) });
            }
        };
        let read_ahead = max_reply.saturating_mul(if grpc { GRPC_READ_AHEAD } else { 1 });
        match Content::read(body, read_ahead).await {
            Ok(Content::TooLarge(_)) if grpc => {
                failed(grpc, "the reply is too long for its status to be awaited")
            }
            Ok(body) => {
                let wrote = || Below::current().writes > 0;
                judge::reply(Response::from_parts(head, body), max_reply, unrouted, wrote)
            }
            Err(_) => failed(grpc, "the reply's body ended in an error"),
        }
        .map(Ok)
    }
}

fn failed(grpc: bool, detail: &str) -> Finished<Box<Response<Content>>> {
    let reply = Problem::HandlerFailed.response(grpc, detail).map(Content::from);
    judge::reply(reply, usize::MAX, false, || false)
}
