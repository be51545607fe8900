//! Sending a leased handler's reply to its first caller while it is recorded.
//!
//! The handler's body is read at its own pace, whether the caller reads, stalls or leaves, so the
//! queue between them is bounded by the limit on a reply. The end of the body is sent only once
//! the record has been written.

use std::{future::poll_fn, task::Poll};

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Response, header::CONTENT_TYPE, response::Parts};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};
use tower_steady_core::{BoxError, Context};
use tower_steady_http::{Body, Buffered};
use tower_steady_wire::{headers, status::Meaning};

use super::{
    content::{AnyBody, Content},
    service::BoxedFuture,
};
use crate::proxy::Proxied;

/// A reply's head, and the queue in which its data follows.
pub(super) type EarlyReply = Box<Response<mpsc::UnboundedReceiver<Bytes>>>;

/// Marks a reply whose head and data have been sent ahead.
#[derive(Clone, Copy)]
struct Streamed;

/// Reads a reply's body as [`Content::read`] does. If it is a success that has no known length and
/// is not ready at once, it also goes to `caller` as it arrives.
pub(super) async fn read(
    head: &mut Parts,
    body: impl AnyBody,
    limit: usize,
    caller: Option<oneshot::Sender<EarlyReply>>,
) -> Result<Content, BoxError> {
    let may_stream =
        body.size_hint().exact().is_none() && Meaning::of_status(head.status) == Meaning::Done;
    match caller {
        Some(caller) if may_stream => Box::pin(tee(head, Buffered::new(body), limit, caller)).await,
        _ => Content::read(body, limit).await,
    }
}

async fn tee(
    head: &mut Parts,
    mut body: Buffered<impl AnyBody>,
    limit: usize,
    caller: oneshot::Sender<EarlyReply>,
) -> Result<Content, BoxError> {
    if poll_fn(|cx| Poll::Ready(body.poll_fill(limit, cx).is_ready())).await {
        return Content::read(body, limit).await;
    }
    let (queue, chunks) = mpsc::unbounded_channel();
    let mut early = Box::new(Response::from_parts(head.clone(), chunks));
    headers::disown(early.headers_mut());
    // Sending fails only if the caller has left, and the reply is still recorded.
    let _ = caller.send(early);
    head.extensions.insert(Streamed);

    let (mut body, mut data, mut trailers) = (Box::pin(body), BytesMut::new(), None);
    let record_until = record_until(head);
    loop {
        let next = match record_until {
            Some(time) => timeout_at(time, body.frame()).await.ok(),
            None => Some(body.frame().await),
        };
        let Some(next) = next else { return Ok(Content::TooLarge(Box::new(Body::new(body)))) };
        let Some(frame) = next else { break };
        match frame?.into_data() {
            Ok(chunk) if chunk.is_empty() => {}
            Ok(chunk) => {
                data.extend_from_slice(&chunk);
                let _ = queue.send(chunk);
            }
            Err(frame) => trailers = frame.into_trailers().ok().map(Box::new),
        }
        if data.len() > limit {
            return Ok(Content::TooLarge(Box::new(Body::new(body))));
        }
    }
    Ok(Content::Whole { data: data.freeze(), trailers })
}

/// When to stop recording a dependency's event stream, which may stay open for ever. It is then
/// on record as a success that was not kept, and goes on to its caller.
fn record_until(head: &Parts) -> Option<Instant> {
    let may_last =
        head.extensions.get::<Proxied>().is_some() && headers::is_event_stream(&head.headers);
    let limit = Context::current().deadline().filter(|_| may_last)?;
    Some(limit - (limit - Instant::now()) / 2)
}

/// Drops from a recorded reply the data that its caller already has.
pub(super) fn drop_sent_data(reply: &mut Response<Content>) {
    if reply.extensions().get::<Streamed>().is_some()
        && let Content::Whole { data, .. } = reply.body_mut()
    {
        data.clear();
    }
}

/// The first caller's response. The rest of the request's handling moves to a task of its own.
pub(super) fn respond<E: Send + 'static>(
    early: Response<mpsc::UnboundedReceiver<Bytes>>,
    handling: BoxedFuture<E>,
) -> Response<Body> {
    let handling = tokio::spawn(handling);
    early.map(|mut chunks| {
        let data = stream::poll_fn(move |cx| chunks.poll_recv(cx)).map(Frame::data).map(Ok);
        let end = stream::once(async {
            BodyStream::new(end_of(handling.await.ok().and_then(Result::ok)))
        });
        Body::new(StreamBody::new(data.chain(end.flatten())))
    })
}

/// What follows the data: the rest of the reply, or the failure that has taken its place.
fn end_of(answer: Option<Response<Body>>) -> Body {
    let failure: Result<HeaderMap, BoxError> = match answer.map(Response::into_parts) {
        Some((head, rest)) if head.extensions.get::<Streamed>().is_some() => return rest,
        Some((mut head, _)) if headers::is_grpc(&head.headers) => {
            head.headers.remove(CONTENT_TYPE);
            Ok(head.headers)
        }
        _ => Err("the handler's reply failed or ran out of time after it had begun".into()),
    };
    Body::new(StreamBody::new(stream::iter([failure.map(Frame::trailers)])))
}
