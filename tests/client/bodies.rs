//! Every attempt carries the same bytes, or there is only one.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::sync::mpsc;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{BoxError, http::Body};
use tower_steady_test::{Fault, Reply, serve};

use crate::{
    adapters::Via,
    mock::{Mock, send},
    support::*,
};

on_sockets!([http1, http2]:
    a_retry_carries_the_same_body,
    a_streamed_body_is_replayed_with_its_trailers,
    a_body_past_the_limit_is_sent_once_whole,
    a_body_in_memory_is_replayed_at_any_size,
    a_multipart_body_keeps_its_boundary,
    an_answer_in_mid_upload_leads_to_one_whole_body,
);
on_sockets!([http2]: a_body_unread_by_a_refused_stream_is_sent_once, an_open_stream_is_not_held_back);

const KIB: usize = 1024;

/// `count` different chunks of one KiB.
fn chunks(count: usize) -> Vec<Vec<u8>> {
    (0..count).map(|index| vec![(index % 251) as u8; KIB]).collect()
}

async fn a_retry_carries_the_same_body(via: Via) {
    for (body, length) in [("hello".into(), "5"), (streamed(stream::iter(["he", "", "llo"])), "")] {
        let scene = via.scene(plain(), [Fault::status(503), Fault::Reset]);
        assert_eq!(ended(&scene.send(put(), body).await), "201 succeeded, sent 3");
        assert_eq!(scene.bodies(), ["hello"; 3]);
        assert_eq!(scene.sent("content-length"), [length; 3]);
    }
}

async fn a_streamed_body_is_replayed_with_its_trailers(via: Via) {
    let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), 42.into())]);
    for data in [&b"\xff\xfe\0"[..], b""] {
        let frames = [Frame::data(data.into()), Frame::trailers(trailers.clone())];
        let scene = via.scene(plain(), [Fault::status(503), Fault::DropReply]);
        let head = put().header("trailer", "checksum");
        let result = scene.send(head, framed(stream::iter(frames.map(Ok)))).await;
        assert_eq!(ended(&result), "201 succeeded, sent 3");
        assert_eq!(scene.bodies(), [data; 3]);
        assert!(scene.proxy.seen().iter().all(|seen| seen.trailers() == Some(&trailers)));
    }
}

async fn a_body_past_the_limit_is_sent_once_whole(via: Via) {
    let small = || plain().replay_limits(64 * KIB, usize::MAX);
    let once = "503 unknown, sent 1, stop body-not-replayable";
    for (policy, size, fault, story) in [
        (small(), 1024, Fault::Pass, "201 succeeded, sent 1"),
        (small(), 1024, Fault::status(503), once),
        (small(), 65, Fault::status(503), once),
        (small(), 64, Fault::status(503), "201 succeeded, sent 2"),
        (plain(), 1025, Fault::status(503), once),
        (plain(), 1024, Fault::status(503), "201 succeeded, sent 2"),
    ] {
        let scene = via.scene(policy, [fault]);
        assert_eq!(ended(&scene.send(put(), streamed(stream::iter(chunks(size)))).await), story);
        assert!(scene.bodies().iter().all(|body| *body == chunks(size).concat()));
    }
}

async fn a_body_in_memory_is_replayed_at_any_size(via: Via) {
    let bytes = chunks(3000).concat();
    for body in [Body::from(bytes.clone()), Body::new(axum::body::Body::from(bytes.clone()))] {
        let scene = via.scene(plain().replay_limits(0, 0), [Fault::status(503)]);
        assert_eq!(ended(&scene.send(put(), body).await), "201 succeeded, sent 2");
        assert!(scene.bodies() == [&bytes[..]; 2]);
    }
}

async fn a_multipart_body_keeps_its_boundary(via: Via) {
    let boundary = rand::random::<u64>();
    let media = format!("multipart/form-data; boundary={boundary}");
    let parts = [
        format!("--{boundary}\r\ncontent-disposition: form-data; name=\"file\"\r\n\r\n"),
        format!("contents\r\n--{boundary}--\r\n"),
    ];
    let scene = via.scene(deduping(), [Fault::DropReply]);
    let body = streamed(stream::iter(parts.clone()));
    let result = scene.send(post().header("content-type", &media), body).await;
    assert_eq!(scene.tell(&result), "201 succeeded, sent 2, applied 1");
    assert_eq!(scene.bodies(), [parts.concat(), parts.concat()]);
    assert_eq!(scene.sent("content-type"), [&*media; 2]);
}

async fn a_body_unread_by_a_refused_stream_is_sent_once(via: Via) {
    let scene = via.scene(plain().honours_refused_stream(), [Fault::Refuse]);
    let late = drip(1, millis(200)).map(|_| "abc");
    assert_eq!(ended(&scene.send(post(), streamed(late)).await), "201 succeeded, sent 2");
    assert_eq!(scene.applied(), ["abc"]);
}

async fn an_answer_in_mid_upload_leads_to_one_whole_body(via: Via) {
    // The server goes on reading the first upload after it has answered.
    let (tell, mut uploads) = mpsc::unbounded_channel();
    let statuses = Arc::new(Mutex::new(vec![200, 503]));
    let server = serve(service_fn(move |request: Request<_>| {
        let (tell, status) = (tell.clone(), statuses.lock().unwrap().pop().unwrap());
        let upload = tokio::spawn(async move {
            let body = Body::new(request.into_body()).collect().await;
            tell.send(body.ok().map(|body| body.to_bytes())).unwrap();
        });
        async move {
            if status == 200 {
                upload.await.unwrap();
            }
            Response::builder().status(status).body(String::new())
        }
    }));
    let request = put().uri(server.url("/")).body(streamed(drip(10, millis(40)))).unwrap();
    assert_eq!(ended(&via.client(plain()).oneshot(request).await), "200 succeeded, sent 2");
    let uploads = [uploads.recv().await.unwrap(), uploads.recv().await.unwrap()];
    assert_eq!(uploads, [None, Some("xxxxxxxxxx".into())]);
}

async fn an_open_stream_is_not_held_back(via: Via) {
    let echo = async |request: Request<_>| Ok::<_, Infallible>(Response::new(request.into_body()));
    let server = serve(service_fn(echo));
    let (say, mut said) = mpsc::unbounded_channel();
    let body = streamed(stream::poll_fn(move |cx| said.poll_recv(cx)));
    let request = post().uri(server.url("/")).body(body).unwrap();
    let mut response = via.client(deduping()).oneshot(request).await.unwrap();
    for word in ["ping", "pong"] {
        say.send(word).unwrap();
        assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), word);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_still_held_by_an_earlier_attempt_passes_to_the_next() {
    let (held, mock) = (Arc::new(Mutex::new(None)), Mock::new([]));
    let transport = service_fn(async |mut request: Request<Body>| {
        if held.lock().unwrap().is_some() {
            return mock.clone().oneshot(request).await;
        }
        request.frame().await;
        *held.lock().unwrap() = Some(request);
        Ok(Response::<Bytes>::from(Reply::new(503)).map(Body::from))
    });
    let result = send(plain(), transport, put(), streamed(stream::iter(["a", "b", "c"]))).await;
    assert_eq!(ended(&result), "200 succeeded, sent 2");
    assert_eq!(mock.seen()[0].request.body(), "abc");
    // The first attempt may fail or finish, but never end early as if whole.
    let first = held.lock().unwrap().take().unwrap();
    assert!(first.collect().await.map_or(true, |rest| rest.to_bytes() == "bc"));
}

#[tokio::test(start_paused = true)]
async fn a_false_length_does_not_stretch_the_limit() {
    let mock = Mock::new([Fault::status(503)]);
    let head = put().header("content-length", 10);
    let body = streamed(stream::iter(chunks(1024)));
    let result = send(plain().replay_limits(64 * KIB, usize::MAX), mock.clone(), head, body).await;
    assert_eq!(ended(&result), "503 unknown, sent 1, stop body-not-replayable");
    assert!(*mock.seen()[0].request.body() == chunks(1024).concat());
}

#[tokio::test(start_paused = true)]
async fn calls_share_a_total_limit_and_give_it_back() {
    let stack = plain().replay_limits(64 * KIB, 100 * KIB).build().unwrap();
    for _ in 0..2 {
        let upload = async |_| {
            let service = stack.layer(Mock::new([Fault::status(503)]).with_latency(millis(10)));
            let request = put().body(streamed(stream::iter(chunks(60)))).unwrap();
            ended(&service.oneshot(request).await)
        };
        let stories = join_all([1, 2].map(upload)).await;
        let expected = ["200 succeeded, sent 2", "503 unknown, sent 1, stop body-not-replayable"];
        assert_eq!(stories, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failures_body_that_stalls_does_not_delay_the_retry() {
    let mock = Mock::new([Fault::status(503)]);
    let stalling = mock.clone().map_response(|response| response.map(|_| streamed(drip(1, DAY))));
    let policy = plain().backoff(waits_of(millis(100)));
    assert_eq!(ended(&send(policy, stalling, get(), "".into()).await), "200 succeeded, sent 2");
    assert!(mock.now() <= 100);
}

#[tokio::test(start_paused = true)]
async fn a_failure_read_ahead_keeps_its_trailers_or_its_error() {
    let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), 42.into())]);
    for is_cut in [false, true] {
        let refusing = service_fn(async |_| {
            let end =
                if is_cut { Err("cut".into()) } else { Ok(Frame::trailers(trailers.clone())) };
            let body = framed(stream::iter([Ok(Frame::data("why".into())), end]));
            let head = Response::builder().status(400).header("content-type", "application/json");
            Ok::<_, BoxError>(head.body(body)?)
        });
        let mut response = send(deduping(), refusing, post(), "".into()).await.unwrap();
        assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), "why");
        let end = response.frame().await.unwrap().map(|frame| frame.into_trailers().unwrap());
        assert_eq!(end.ok(), (!is_cut).then(|| trailers.clone()));
    }
}
