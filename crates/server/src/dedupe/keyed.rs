//! Handling a keyed request: read it, find its record's id, and give it to the engine.

use std::{fmt::Debug, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, header, request::Parts};
use tokio::{sync::oneshot, time::Instant};
use tower_service::Service;
use tower_steady_core::{ChildEffects, Context};
use tower_steady_dedupe::{Ending, Finished, Intent, Operation, Record};
use tower_steady_http::Body;
use tower_steady_internal::usable_window;
use tower_steady_wire::{
    Problem,
    headers::{self, is_grpc},
};

use super::{
    DedupeLayer, KeyRule,
    binding::BoundRequest,
    classify,
    content::{AnyBody, Content},
    inbox,
    layer::{Reconcile, Settings},
    messages, recorded,
    redirect::{self, Target},
    resolution,
    respond::{self, Rejection},
    stream::{self, EarlyReply},
    transaction::Unkeyed,
};
use crate::{
    inbound::{InsideDedupe, Permit},
    reset::is_refused_stream,
};

/// A gRPC reply's status comes last. To reach it, a reply is read up to this many times the limit
/// on what is kept.
const GRPC_READ_AHEAD: usize = 16;

const ACCEPTED_ENCODINGS: [HeaderName; 2] =
    [header::ACCEPT_ENCODING, HeaderName::from_static("grpc-accept-encoding")];

/// A request and the ready service for it. It is boxed, since each future that it passes through
/// would otherwise hold a copy.
pub(super) struct KeyedRequest<S> {
    inner: S,
    head: Parts,
    /// Empty until it has been read.
    body: Content,
    grpc: bool,
    max_reply: usize,
    reconcile: Option<Arc<Reconcile>>,
    resend_window: Option<Duration>,
    bound: Option<Arc<BoundRequest>>,
    /// Takes a reply that may be sent before it is recorded, which only leased mode allows.
    early: Option<oneshot::Sender<EarlyReply>>,
}

impl<S> KeyedRequest<S> {
    pub(super) fn new(
        inner: S,
        head: Parts,
        settings: &Settings,
        early: Option<oneshot::Sender<EarlyReply>>,
    ) -> Box<Self> {
        let (grpc, body) = (is_grpc(&head.headers), Bytes::new().into());
        let (max_reply, reconcile) = (settings.max_reply, settings.reconcile.clone());
        let (resend_window, bound) = (settings.resend_window, None);
        Box::new(Self {
            inner,
            head,
            body,
            grpc,
            max_reply,
            reconcile,
            resend_window,
            bound,
            early,
        })
    }
}

pub(super) type HandlerResult<E> = Finished<Result<Box<Response<Content>>, E>>;

impl<S, Out> KeyedRequest<S>
where
    S: Service<Request<Body>, Response = Response<Out>, Future: Send, Error: Debug + Send>
        + Send
        + 'static,
    Out: AnyBody,
{
    pub(super) async fn serve<C: Send + 'static>(
        mut self: Box<Self>,
        layer: DedupeLayer<C>,
        rule: KeyRule,
        body: impl AnyBody,
    ) -> Result<Response<Body>, S::Error> {
        let (settings, grpc) = (&layer.0.settings, self.grpc);
        // Faults in the head are refused before the body is read.
        if let Some(refusal) = respond::unsupported_protocol(&self.head.headers) {
            return Ok(refusal);
        }
        let is_inbox = settings.event_id.is_some();
        let key_is_in_head = settings.key_from_body.is_none() && !is_inbox;
        let id = key_is_in_head.then(|| settings.identify(&self.head, None));
        let id = match id.transpose() {
            Ok(id) => id,
            Err(rejection) => return Ok(rejection.response(grpc)),
        };
        let reading = Content::read(body, settings.max_request);
        let body = match layer.0.dedupe.receive(&settings.namespace, reading).await {
            Ok(Ok(body)) => body,
            Ok(Err(_)) => {
                let detail = "the request's body ended in an error";
                let response = respond::unknown(Problem::UnreadableRequest, grpc, detail);
                return Ok(response.map(Body::from));
            }
            Err(error) => return Ok(respond::not_received(error, grpc).map(Body::from)),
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
        let fingerprint = settings.fingerprint(&self.head, data);
        let bound = settings.bound_headers.as_ref().map(|bound| bound(&self.head));
        let bound = bound.map(|headers| Arc::new(BoundRequest::new(&id, &self.head, &headers)));
        let intent = |id| {
            let intent = Intent::new(id, fingerprint, settings.retention);
            bound.iter().map(|it| recorded::note(&it.binding)).fold(intent, Intent::with_note)
        };
        let target = settings.follows_redirects.then(|| Target::of(&self.head));
        (self.body, self.bound) = (body, bound.clone());
        // The permit travels with the work's value, which the engine keeps until the commit. So the
        // request counts as running until then.
        let permit = Permit::of(&self.head);
        let work = move |operation| {
            Box::pin(async move {
                let (bound, resends) = (self.bound.clone(), self.resend_window.is_some());
                let mut finished = self.handle(operation).await;
                finished.data = recorded::bind(finished.data, bound.as_ref().map(|it| &it.binding));
                if resends && finished.ending == Ending::Failure {
                    // The record is left unfinished, since a resend can take over only an
                    // unfinished record.
                    finished.ending = Ending::Unknown;
                }
                if is_inbox {
                    inbox::record_only_success(&mut finished);
                }
                finished.map(|reply| (reply, permit))
            })
        };
        let answer = match target {
            Some(target) => {
                Box::pin(redirect::run(&layer.0.dedupe, id, target, intent, work)).await
            }
            None => layer.0.dedupe.run(intent(id), work).await,
        };
        respond::to_answer(answer, bound.as_deref(), grpc)
    }

    /// The `first` request was abandoned, and this duplicate is about to run in its place. Returns
    /// a refusal if the duplicate comes from another caller, or if the inner service may forget the
    /// key before this run ends.
    fn refuse_takeover(&self, first: &Record) -> Option<Response<Content>> {
        let binding = recorded::decode(first.data.clone()).and_then(|note| note.binding);
        respond::other_caller(self.bound.as_deref(), binding.as_ref(), self.grpc).or_else(|| {
            let run_time = Context::current().deadline()? - Instant::now();
            let is_too_late =
                first.age.saturating_add(run_time) > usable_window(self.resend_window?);
            is_too_late.then(|| respond::outcome_unknown(self.grpc))
        })
    }

    fn call(mut self) -> S::Future {
        self.inner.call(Request::from_parts(self.head, self.body.into()))
    }

    async fn handle<C: Send + 'static>(
        mut self: Box<Self>,
        operation: Operation<C>,
    ) -> HandlerResult<S::Error> {
        let (grpc, max_reply) = (self.grpc, self.max_reply);
        if let Some(refusal) = operation.abandoned().and_then(|first| self.refuse_takeover(first)) {
            let value = Ok(Box::new(refusal));
            return Finished { ending: Ending::Unknown, data: Bytes::new(), value };
        }
        let mut earlier_run = operation.abandoned().is_some();
        if let Some(reconcile) = self.reconcile.take_if(|_| earlier_run) {
            let data = self.body.data().cloned().unwrap_or_default();
            let copy = Request::from_parts(self.head.clone(), data);
            let found = resolution::classify(reconcile(operation.id().clone(), copy).await);
            if found.ending != Ending::NotApplied {
                // By returning a refusal, the callback says that no effect stands, whatever calls
                // it made.
                operation.mark_compensated();
                let unknown = || Box::new(respond::outcome_unknown(grpc));
                return found.map(|reply| Ok(reply.unwrap_or_else(unknown)));
            }
            earlier_run = false;
        }
        // A refusal says nothing of a run that crashed, or of a stream's earlier messages.
        let client_stream =
            grpc && self.body.data().is_some_and(|data| messages::split(data).nth(1).is_some());
        let doubtful = (earlier_run || client_stream).then(|| operation.clone());
        let early = self.early.take();
        accept_only_identity(&mut self.head.headers);
        self.head.extensions.insert(operation);
        self.head.extensions.insert(InsideDedupe);
        let (mut head, body) = match self.call().await {
            Ok(reply) => reply.into_parts(),
            Err(error) => {
                // An `Err` cannot carry the headers that tell the caller what the handler's calls
                // did, so it is replaced by a response.
                let replaced =
                    ChildEffects::current().has_failed_or_written() || is_refused_stream(&error);
                let failure = failed(grpc, "the handler failed");
                return failure.map(|reply| if replaced { Ok(reply) } else { Err(error) });
            }
        };
        let read_ahead = max_reply.saturating_mul(if grpc { GRPC_READ_AHEAD } else { 1 });
        match stream::read(&mut head, body, read_ahead, early).await {
            Ok(Content::TooLarge(_)) if grpc => {
                failed(grpc, "the reply is too long for its status to be awaited")
            }
            Ok(body) => {
                let mut finished = classify::reply(Response::from_parts(head, body), max_reply);
                if matches!(finished.ending, Ending::Refusal | Ending::Deferral) {
                    doubtful.iter().for_each(Operation::mark_applied);
                }
                stream::drop_sent_data(&mut finished.value);
                finished
            }
            Err(_) => failed(grpc, "the reply's body ended in an error"),
        }
        .map(Ok)
    }
}

/// Duplicates may accept other encodings than the first request, so a reply is recorded with none.
fn accept_only_identity(request: &mut HeaderMap) {
    for name in ACCEPTED_ENCODINGS {
        if request.contains_key(&name) {
            headers::set(request, name, Some(HeaderValue::from_static("identity")));
        }
    }
}

fn failed(grpc: bool, detail: &str) -> Finished<Box<Response<Content>>> {
    let reply = Problem::HandlerFailed.response(grpc, detail).map(Content::from);
    classify::reply(reply, usize::MAX)
}
