//! One request and its response, on an HTTP/2 stream.

use std::{
    future::poll_fn,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream, client::SendRequest};
use http::{
    Method, Request, Response, Uri, Version,
    header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING},
};
use http_body::{Body as _, Frame, SizeHint};
use tokio::task::AbortHandle;
use tower_steady::{BoxError, http::Body};
use tower_steady_wire::headers;

use super::{connect::not_sent, http2::StreamSlot};

/// Sends `request` on a stream that was reserved for it. Dropping the future resets the stream.
pub(super) async fn send(
    (mut sender, slot): (SendRequest<Bytes>, StreamSlot),
    origin: &Uri,
    request: Request<Body>,
) -> Result<Response<Download>, BoxError> {
    let (head, body) = split(request, origin);
    let has_body = !body.is_end_stream();
    let (mut response, stream) = sender.send_request(head, !has_body).map_err(not_sent)?;
    drop(sender);
    let slot = Arc::new(slot);
    let mut upload = StreamUpload {
        stream,
        body: has_body.then_some(body),
        has_begun: false,
        is_answered: false,
        _slot: slot.clone(),
    };
    let answer = poll_fn(|cx| match upload.poll(cx) {
        Poll::Ready(Err(error)) => Poll::Ready(Err(error)),
        _ => Pin::new(&mut response).poll(cx).map(Ok),
    })
    .await?;
    if answer.as_ref().err().is_none_or(h2::Error::is_remote) {
        slot.hear();
    }
    let response = answer.map_err(|error| {
        // `h2` gives this error only to the streams that the server's GOAWAY left out.
        let is_left_out =
            error.is_go_away() && error.is_remote() && error.reason() == Some(Reason::NO_ERROR);
        if is_left_out { not_sent(error) } else { error.into() }
    })?;
    upload.is_answered = true;
    let upload = upload
        .body
        .is_some()
        .then(|| tokio::spawn(poll_fn(move |cx| upload.poll(cx))).abort_handle());
    let length =
        headers::text(response.headers(), CONTENT_LENGTH).and_then(|text| text.parse().ok());
    Ok(response.map(|stream| {
        let remaining = if stream.is_end_stream() { Some(0) } else { length };
        Download { stream, remaining, upload, slot }
    }))
}

/// HTTP/2 takes the host from the URL, where the stack may have put an address, and some servers
/// refuse a `Host` beside it.
fn split(request: Request<Body>, origin: &Uri) -> (Request<()>, Body) {
    let (mut head, body) = request.into_parts();
    let mut url = origin.clone().into_parts();
    url.path_and_query =
        mem::take(&mut head.uri).into_parts().path_and_query.or(url.path_and_query);
    head.uri = Uri::from_parts(url).expect("only the path has changed");
    head.version = Version::HTTP_2;
    head.headers.remove(HOST);
    head.headers.remove(TRANSFER_ENCODING);
    let expects_body = matches!(head.method, Method::POST | Method::PUT | Method::PATCH);
    if let Some(length) = body.size_hint().exact().filter(|&length| length > 0 || expects_body) {
        headers::set(&mut head.headers, CONTENT_LENGTH, Some(length));
    }
    (Request::from_parts(head, ()), body)
}

/// The sending half of a stream.
struct StreamUpload {
    stream: SendStream<Bytes>,
    /// `None` once the body has ended, or the server wants no more of it.
    body: Option<Body>,
    has_begun: bool,
    is_answered: bool,
    _slot: Arc<StreamSlot>,
}

impl StreamUpload {
    /// Fails only if the body does. The stream's own errors are for the response to report.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        while let Some(body) = &mut self.body {
            if self.stream.poll_reset(cx).is_ready() {
                break;
            }
            // The first frame goes with the head. Each later one waits until there is room.
            if self.has_begun {
                self.stream.reserve_capacity(1);
                if self.stream.capacity() == 0 {
                    let Some(Ok(_)) = ready!(self.stream.poll_capacity(cx)) else { break };
                    continue;
                }
            }
            let frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose()?;
            let is_last = frame.as_ref().is_none_or(Frame::is_trailers) || body.is_end_stream();
            let sent = match frame.map_or(Ok(Bytes::new()), Frame::into_data) {
                Ok(data) => self.stream.send_data(data, is_last),
                Err(trailers) => {
                    self.stream.send_trailers(trailers.into_trailers().unwrap_or_default())
                }
            };
            self.has_begun = true;
            if is_last || sent.is_err() {
                break;
            }
        }
        self.body = None;
        Poll::Ready(Ok(()))
    }
}

/// Stops an upload that is unfinished when its response is dropped. Before the response, `h2` cancels
/// the stream once its handles are dropped, and discards the body. An explicit reset would not
/// discard the body of a stream whose head is still waiting for room in the socket.
impl Drop for StreamUpload {
    fn drop(&mut self) {
        if self.body.is_some() && self.is_answered {
            self.stream.send_reset(Reason::CANCEL);
        }
    }
}

/// A response's body.
pub(crate) struct Download {
    stream: RecvStream,
    /// What is left of its `Content-Length`.
    remaining: Option<u64>,
    /// The task that sends the rest of the request.
    upload: Option<AbortHandle>,
    slot: Arc<StreamSlot>,
}

impl http_body::Body for Download {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let Some(data) = ready!(self.stream.poll_data(cx)?) else {
            let trailers = ready!(self.stream.poll_trailers(cx))?;
            return Poll::Ready(trailers.map(Frame::trailers).map(Ok));
        };
        self.slot.hear();
        _ = self.stream.flow_control().release_capacity(data.len());
        self.remaining = self.remaining.map(|left| left.saturating_sub(data.len() as u64));
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}

/// After a whole response, the upload goes on, since a server may still read it. If the caller left
/// before the response ended, the upload is stopped.
impl Drop for Download {
    fn drop(&mut self) {
        if let Some(upload) = self.upload.as_ref().filter(|_| !self.stream.is_end_stream()) {
            upload.abort();
        }
    }
}
