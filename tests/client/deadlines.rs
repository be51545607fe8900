//! One deadline covers readiness, attempts, waits and the body; with none, an idle limit does.

use std::{iter::repeat, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, Service, ServiceExt, limit::ConcurrencyLimit, service_fn};
use tower_steady::{
    BoxError, Budget, CallOptions, Context, Policy, TimedOut,
    http::{Body, Route},
};
use tower_steady_test::{Fault, serve};

use crate::{
    adapters::Via,
    mock::{Mock, send},
    support::*,
};

on_sockets!([http1, http2]:
    a_write_that_hangs_is_unknown_at_the_deadline,
    a_slow_attempt_is_given_up_for_another,
    the_deadline_cuts_a_dripping_body_and_lets_its_server_go,
);

async fn a_write_that_hangs_is_unknown_at_the_deadline(via: Via) {
    let result = via.scene(plain().deadline(millis(200)), [HANG]).call(post()).await;
    assert_eq!(ended(&result), "timeout unknown, sent 1, stop deadline");
}

async fn a_slow_attempt_is_given_up_for_another(via: Via) {
    let policy = deduping().attempt_timeout(millis(500)).max_attempts(2);
    let story = via.story(policy, post(), [Fault::StallReply(DAY)]).await;
    assert_eq!(story, "201 succeeded, sent 2, applied 1");
}

async fn the_deadline_cuts_a_dripping_body_and_lets_its_server_go(via: Via) {
    let (alive, mut released) = tokio::sync::mpsc::channel::<()>(1);
    let alive = std::sync::Arc::new(std::sync::Mutex::new(Some(alive)));
    let server = serve(service_fn(move |_| {
        let alive = alive.lock().unwrap().take();
        let body =
            streamed(drip(usize::MAX, millis(20)).inspect(move |_| assert!(alive.is_some())));
        async { Ok::<_, BoxError>(Response::new(body)) }
    }));
    let request = get().uri(server.url("/")).body("".into()).unwrap();
    let mut response = via.client(plain().deadline(secs(1))).oneshot(request).await.unwrap();
    let error = response.body_mut().collect().await.unwrap_err();
    assert!(tower_steady::Error::new(error).is_timeout());
    assert_eq!(released.recv().await, None);
}

/// A response whose head takes 300 ms, and whose body is `count` bytes with a `gap` before each.
async fn download(policy: Policy, options: CallOptions, count: usize, gap: Duration) -> Body {
    let dripping = Mock::new([])
        .with_latency(millis(300))
        .map_response(move |response| response.map(|_| streamed(drip(count, gap))));
    send(policy, dripping, get().extension(options), "".into()).await.unwrap().into_body()
}

async fn length(body: Body) -> Result<usize, TimedOut> {
    let result = body.collect().await;
    result.map(|body| body.to_bytes().len()).map_err(|error| *error.downcast().unwrap())
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_the_body_from_the_calls_start() {
    let (start, policy) = (Instant::now(), plain().deadline(secs(1)));
    let body = download(policy.clone(), CallOptions::new(), 10, millis(400)).await;
    assert_eq!(length(body).await, Err(TimedOut::Deadline(secs(1))));
    assert_eq!(start.elapsed(), secs(1));

    let body = download(policy, CallOptions::new().endless_response(), 10, secs(100)).await;
    assert_eq!(length(body).await, Ok(10));
}

#[tokio::test(start_paused = true)]
async fn a_body_left_unread_past_the_deadline_fails_at_the_next_poll() {
    let mut body = download(plain().deadline(secs(1)), CallOptions::new(), 10, millis(0)).await;
    sleep(secs(5)).await;
    assert!(body.frame().await.unwrap().is_err());
}

#[tokio::test(start_paused = true)]
async fn with_no_deadline_a_download_lives_while_it_flows() {
    let download = |gap| download(plain(), CallOptions::new(), 100, gap);
    assert_eq!(length(download(secs(29)).await).await, Ok(100));
    assert_eq!(length(download(secs(31)).await).await, Err(TimedOut::Idle(secs(30))));

    // A slow reader is not a silent server.
    let body = download(secs(1)).await;
    sleep(secs(600)).await;
    assert_eq!(length(body).await, Ok(100));
}

#[tokio::test(start_paused = true)]
async fn with_no_deadline_an_upload_lives_while_it_flows() {
    for (gap, faults, story) in [
        (29, vec![], "200 succeeded, sent 1"),
        (10, vec![Fault::status(503)], "200 succeeded, sent 2"),
        (29, vec![HANG], "timeout unknown, sent 1, stop deadline"),
        (31, vec![], "timeout unknown, sent 1, stop deadline"),
    ] {
        let result = send(plain(), Mock::new(faults), put(), streamed(drip(100, secs(gap)))).await;
        assert_eq!(ended(&result), story);
    }
    let nested = (plain().build().unwrap(), plain().build().unwrap()).layer(Mock::new([]));
    let result = nested.oneshot(put().body(streamed(drip(100, secs(1)))).unwrap()).await;
    assert_eq!(ended(&result), "200 succeeded, sent 1");

    let body = streamed(drip(100, secs(1)));
    let result = send(plain().deadline(secs(60)), Mock::new([]), put(), body).await;
    assert_eq!(ended(&result), "timeout unknown, sent 1, stop deadline");
}

#[tokio::test(start_paused = true)]
async fn a_large_upload_lives_on_a_slow_link_whatever_its_type() {
    let link_of_100_kb_a_second = service_fn(async |mut request: Request<Body>| {
        let mut received = 0;
        while let Some(frame) = request.frame().await {
            let length = frame?.into_data().unwrap().len() as u64;
            received += length;
            sleep(millis(length / 100)).await;
        }
        Ok(Response::new(received.to_string().into()))
    });
    let text = || "x".repeat(10_000_000);
    for body in [
        Body::from(text()),
        Body::new(text()),
        Body::new(axum::body::Body::from(text())),
        streamed(stream::iter([Bytes::from(text())])),
    ] {
        let response = send(plain(), link_of_100_kb_a_second, put(), body).await.unwrap();
        assert_eq!(read(response).await, "10000000");
    }
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_readiness_is_timed_and_the_service_lives_on() {
    let mock = Mock::new([]).with_latency(millis(60));
    let mut limited = ConcurrencyLimit::new(mock.clone(), 1);
    let mut service = plain().deadline(millis(100)).build().unwrap().layer(limited.clone());
    let mut call = async || {
        let service = ServiceExt::<Request<Body>>::ready(&mut service).await.unwrap();
        ended(&service.call(post().body(Body::from("")).unwrap()).await)
    };

    limited.ready().await.unwrap();
    assert_eq!(call().await, "timeout not-sent, sent 0, stop deadline");
    assert_eq!(mock.now(), 100);

    // The wait is charged to the call: 50 ms of it leave too little for a 60 ms reply.
    let release = async {
        sleep(millis(50)).await;
        drop(limited);
    };
    assert_eq!(tokio::join!(call(), release).0, "timeout unknown, sent 1, stop deadline");
    assert_eq!(mock.now(), 200);
    assert_eq!(call().await, "200 succeeded, sent 1");
}

#[tokio::test(start_paused = true)]
async fn a_call_does_not_pay_for_a_wait_that_another_gave_up() {
    for idle in [5, 9, 60] {
        let mut limited = ConcurrencyLimit::new(Mock::new([]).with_latency(secs(8)), 1);
        let mut service = plain().deadline(secs(10)).build().unwrap().layer(limited.clone());
        limited.ready().await.unwrap();
        let ready = ServiceExt::<Request<Body>>::ready(&mut service);
        assert!(timeout(millis(500), ready).await.is_err());
        drop(limited);
        sleep(secs(idle)).await;
        let result = service.oneshot(post().body(Body::from("")).unwrap()).await;
        assert_eq!(ended(&result), "200 succeeded, sent 1", "after {idle} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_would_pass_the_deadline_is_not_begun() {
    let mock = Mock::new([Fault::status(503)]).with_latency(millis(10));
    let story = mock.story(plain().deadline(secs(1)).backoff(waits_of(secs(2))), get()).await;
    assert_eq!((&*story, mock.now()), ("503 failed, sent 1, stop deadline", 10));

    // The wait fits, but another reply as slow as the last would not.
    let mock = Mock::new([Fault::status(503)]).with_latency(millis(600));
    let story = mock.story(plain().deadline(secs(1)), get()).await;
    assert_eq!((&*story, mock.now()), ("503 failed, sent 1, stop deadline", 600));
}

#[tokio::test(start_paused = true)]
async fn an_expired_call_sends_nothing_and_spends_nothing() {
    let (mock, budget) = (Mock::new([]), Budget::default());
    let policy = || plain().budget(budget.clone());
    let before = budget.snapshot();
    let expired = Context::current().with_deadline(Duration::ZERO);
    let inherited = expired.scope(mock.story(policy(), post())).await;
    let own = mock.story(policy(), post().extension(CallOptions::new().deadline(millis(0)))).await;
    assert_eq!([inherited, own], ["timeout not-sent, sent 0, stop deadline"; 2]);
    assert!(mock.seen().is_empty());
    assert_eq!(budget.snapshot(), before);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_times_out_only_if_another_could_follow() {
    let policy = || plain().deadline(secs(1)).attempt_timeout(millis(100));
    let slow = Fault::Stall(millis(500));
    for (head, faults, story, took) in [
        (get(), vec![HANG], "200 succeeded, sent 2", 100..110),
        (get(), vec![HANG, HANG, slow.clone()], "200 succeeded, sent 3", 700..710),
        (get(), vec![HANG; 3], "timeout failed, sent 3, stop deadline", 1000..1001),
        (post(), vec![slow], "200 succeeded, sent 1", 500..501),
    ] {
        let mock = Mock::new(faults);
        assert_eq!(mock.story(policy(), head).await, story);
        assert!(took.contains(&mock.now()), "{story} took {}", mock.now());
    }
}

#[tokio::test(start_paused = true)]
async fn the_soonest_deadline_wins() {
    for [dependency, call, inbound] in [[1, 2, 3], [3, 1, 2], [2, 3, 1], [90, 80, 70]] {
        let mock = Mock::new([HANG]);
        let head = get().extension(CallOptions::new().deadline(secs(call)));
        let story = mock.story(plain().deadline(secs(dependency)), head);
        Context::current().with_deadline(secs(inbound)).scope(story).await;
        assert_eq!(mock.now(), secs(dependency.min(call).min(inbound)).as_millis());
    }

    let mut reports = Route::new("/reports/");
    reports.deadline = Some(secs(50));
    for (path, took) in [("/reports/7", 50_000), ("/things", 1_000)] {
        let mock = Mock::new([HANG]);
        mock.story(plain().deadline(secs(1)).route(reports.clone()), get().uri(path)).await;
        assert_eq!(mock.now(), took);
    }
}

#[tokio::test(start_paused = true)]
async fn no_attempt_starts_after_the_deadline() {
    for seed in 0..300 {
        let odds = [(0.3, HANG), (0.3, Fault::status(503)), (0.2, in_progress())];
        let faults = tower_steady_test::seeded(seed, odds).take(4).chain(repeat(Fault::Reset));
        let mock = Mock::new(faults).with_latency(millis(seed % 90));
        let limit = millis(1 + seed * 9);
        let policy = Policy::new("shop").dedupe_window(DAY).deadline(limit).seeded(seed);
        mock.story(policy.attempt_timeout(millis(200)).max_attempts(20), post()).await;
        assert!(mock.arrivals().iter().all(|&at| at < limit.as_millis()), "seed {seed}");
        assert!(mock.now() <= limit.as_millis(), "seed {seed}");
    }
}

/// As a blocking wrapper does when it is called from async code.
#[tokio::test]
async fn one_task_may_make_its_calls_on_several_runtimes() {
    let calls = || {
        for threads in [1, 1, 2, 2, 1] {
            let mut runtime = match threads {
                1 => tokio::runtime::Builder::new_current_thread(),
                _ => tokio::runtime::Builder::new_multi_thread(),
            };
            runtime.enable_time().build().unwrap().block_on(async {
                let slow = Mock::new([]).with_latency(millis(1));
                assert_eq!(slow.story(plain(), get()).await, "200 succeeded, sent 1");
            });
        }
    };
    tokio::task::spawn_blocking(calls).await.unwrap();
}
