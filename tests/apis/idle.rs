//! An idle limit that is set, with and without a deadline.

use std::{convert::Infallible, iter::repeat, time::Duration};

use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{DeadlineLayer, Policy, TimedOut, settings::Settings};
use tower_steady_test::Fault;

use crate::{
    from_file,
    mock::{Mock, send},
    support::*,
};

/// Reads a response of three bytes, each after a `gap`.
async fn download(policy: Policy, path: &str, gap: Duration) -> Result<(), TimedOut> {
    let server =
        service_fn(
            move |_| async move { Ok::<_, Infallible>(Response::new(streamed(drip(3, gap)))) },
        );
    let request = Request::get(path).body(String::new()).unwrap();
    let response = policy.build().unwrap().layer(server).send(request).await.unwrap();
    response.collect().await.map(drop).map_err(|error| *error.downcast().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_slow_answer_has_the_silence_that_is_allowed() {
    let (done, timed_out) = ("200 succeeded, sent 1", "timeout unknown, sent 1, stop");
    for (fields, expected, seconds) in [
        ("", timed_out, 30),
        ("idle_timeout = '10m'", done, 35),
        ("idle_timeout = 'none'", done, 35),
        ("idle_timeout = '5s'", timed_out, 5),
        ("idle_timeout = '5s'\ndeadline = '1m'", timed_out, 5),
        ("idle_timeout = '5s'\ndeadline = 'none'", timed_out, 5),
        ("idle_timeout = '1m'\ndeadline = '5s'", timed_out, 5),
        ("idle_timeout = '5s'\nroute.'/things'.idle_timeout = '1m'", done, 35),
        ("route.'/other'.idle_timeout = '1m'", timed_out, 30),
        ("preset = 'openai'", done, 35),
        ("preset = 'openai'\nidle_timeout = '5s'", timed_out, 5),
    ] {
        let mock = Mock::new([Fault::Stall(secs(35))]);
        let story = mock.story(from_file(fields), post()).await;
        assert!(story.starts_with(expected), "{fields}: {story}");
        assert_eq!(mock.now() / 1000, seconds, "{fields}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_replaces_a_presets_idle_limit() {
    let mock = Mock::new([Fault::Stall(secs(300))]);
    let story = mock.story(from_file("preset = 'aws'\ndeadline = '15m'"), post()).await;
    assert_eq!(story, "200 succeeded, sent 1");
}

#[tokio::test(start_paused = true)]
async fn beside_a_deadline_each_attempt_has_the_limit_and_waits_do_not_count() {
    let policy = || plain().deadline(secs(60)).idle_timeout(secs(5));
    let mock = Mock::new([HANG, Fault::retry_after(503, secs(9)), Fault::Stall(secs(4))]);
    assert_eq!(mock.story(policy(), get()).await, "200 succeeded, sent 3");

    let mock = Mock::new(repeat(HANG));
    assert_eq!(mock.story(policy(), get()).await, "timeout failed, sent 3, stop attempts");
    assert_eq!(mock.now() / 1000, 15);
}

#[tokio::test(start_paused = true)]
async fn an_upload_moves_the_idle_limit_but_never_the_deadline() {
    for (deadline, story, seconds) in
        [(60, "200 succeeded, sent 1", 20), (10, "timeout unknown, sent 1, stop deadline", 10)]
    {
        let (mock, policy) =
            (Mock::new([]), plain().deadline(secs(deadline)).idle_timeout(secs(5)));
        let result = send(policy, mock.clone(), post(), streamed(drip(5, secs(4)))).await;
        assert_eq!((&*ended(&result), mock.now() / 1000), (story, seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_is_held_to_both_limits() {
    let policy = |deadline| plain().deadline(secs(deadline)).idle_timeout(secs(5));
    assert_eq!(download(policy(60), "/", secs(4)).await, Ok(()));
    assert_eq!(download(policy(60), "/", secs(6)).await, Err(TimedOut::Idle(secs(5))));
    assert_eq!(download(policy(10), "/", secs(4)).await, Err(TimedOut::Deadline(secs(10))));
}

#[tokio::test(start_paused = true)]
async fn a_streaming_route_outlives_the_deadline_but_not_an_idle_limit_that_is_set() {
    let fields = "deadline = '5s'\ncollect_up_to = 100\nroute.'/watch'.streaming = true\n";
    assert_eq!(download(from_file(fields), "/watch", DAY).await, Ok(()));
    assert!(download(from_file(fields), "/list", DAY).await.is_err());

    let limited = || from_file(&format!("{fields}idle_timeout = '1m'"));
    assert_eq!(download(limited(), "/watch", secs(59)).await, Ok(()));
    assert_eq!(download(limited(), "/watch", secs(61)).await, Err(TimedOut::Idle(secs(60))));
}

#[tokio::test(start_paused = true)]
async fn the_deadline_layer_alone_keeps_the_limit() {
    let slow = service_fn(async |()| {
        sleep(DAY).await;
        Ok::<_, Infallible>(())
    });
    let (layer, start) = (DeadlineLayer::new(secs(60)).idle_timeout(secs(5)), Instant::now());
    let error = layer.layer(slow).oneshot(()).await.unwrap_err();
    assert_eq!((error.find(), start.elapsed().as_secs()), (Some(&TimedOut::Idle(secs(5))), 5));
}

#[test]
fn a_limit_of_zero_is_refused() {
    for field in ["idle_timeout", "route.'/a'.idle_timeout"] {
        let text = format!("dependency.api.{field} = '0s'");
        let built = <Settings>::parse("app.toml", &text).map(|it| it.dependencies["api"].clone());
        let error = built.unwrap_err().to_string();
        assert!(error.ends_with("`idle_timeout` must be above zero"), "{error}");
    }
}
