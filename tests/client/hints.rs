//! A server's hint is a minimum, however it is written.

use std::{iter::repeat, time::Duration};

use tower::{Layer, ServiceExt};
use tower_steady::{Backoff, Jitter, Policy, RetryLayer, http::Body, http::Http};
use tower_steady_test::{Fault, Reply};

use crate::{mock::Mock, support::*};

const DATE: (&str, &str) = ("date", "Sun, 06 Nov 1994 08:49:30 GMT");

fn patient() -> Policy {
    plain().deadline(secs(600)).backoff(waits_of(millis(100)))
}

/// The milliseconds until the retry after `fault`.
async fn wait_after(fault: Fault) -> u128 {
    let mock = Mock::new([fault.clone()]);
    assert_eq!(mock.story(patient(), get()).await, "200 succeeded, sent 2", "{fault:?}");
    mock.arrivals()[1]
}

#[tokio::test(start_paused = true)]
async fn a_hint_is_waited_out_in_any_spelling() {
    for (headers, least) in [
        (&[("retry-after", "2")][..], 2_000),
        (&[("retry-after", " 002\t")], 2_000),
        (&[("retry-after", "0.503")], 503),
        (&[("retry-after", "299.997")], 299_997),
        (&[("retry-after", "2, 5")], 5_000),
        (&[("retry-after", "5"), ("retry-after", "2")], 5_000),
        (&[("retry-after-ms", "1500.5"), ("retry-after", "2")], 1_501),
        (&[("retry-after-ms", "soon"), ("retry-after", "2")], 2_000),
        // The server's clock is decades behind ours.
        (&[DATE, ("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")], 7_000),
        (&[DATE, ("retry-after", "Sunday, 06-Nov-94 08:49:37 GMT")], 7_000),
        (&[DATE, ("retry-after", "Sun Nov  6 08:49:37 1994")], 7_000),
    ] {
        for status in [429, 503] {
            let wait = wait_after(answer(status, headers)).await;
            assert!((least..=least * 11 / 10 + 1).contains(&wait), "{headers:?}: {wait}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_value_that_is_no_time_is_no_hint() {
    let values = ["-1", "nan", "inf", "-inf", "", ".", "1.2.3", "1e9", "0x10", "soon", "١٢", ","];
    for value in values.map(str::as_bytes).into_iter().chain([&b"\xff\xfe"[..]]) {
        for name in ["retry-after", "retry-after-ms"] {
            let wait = wait_after(Fault::Answer(Reply::new(429).with_header(name, value))).await;
            assert!((80..=100).contains(&wait), "{name}: {}", value.escape_ascii());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_zero_or_past_hint_leaves_the_backoff_growing() {
    let backoff = Backoff { jitter: Jitter::Narrow, ..Backoff::default() };
    for hint in ["0", "0.001", "Sun, 06 Nov 1994 08:49:37 GMT"] {
        let mock = Mock::new(repeat(answer(503, &[("retry-after", hint)])));
        let story = mock.story(patient().backoff(backoff).max_attempts(4), get()).await;
        assert_eq!(story, "503 failed, sent 4, stop attempts", "{hint}");
        for (pair, wait) in mock.arrivals().windows(2).zip([100, 200, 400]) {
            assert!((wait * 8 / 10..=wait * 12 / 10 + 1).contains(&(pair[1] - pair[0])), "{hint}");
        }
        let mock = Mock::new(repeat(answer(429, &[("retry-after", hint)])));
        assert!(mock.story(patient(), get()).await.starts_with("429 failed, sent 3"), "{hint}");
        assert!(mock.now() >= 160, "{hint}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hint_that_does_not_fit_ends_the_call_at_once() {
    let endless = "9".repeat(400);
    for (policy, hint) in [
        (plain().deadline(secs(10)), "3600"),
        (plain().deadline(secs(10)), "10"),
        (plain().deadline(secs(60)), "300"),
        (plain(), "61"),
        (plain(), "Fri, 31 Dec 9999 23:59:59 GMT"),
        (plain().deadline(Duration::MAX), "18446744073709551616"),
        (plain().deadline(Duration::MAX), &endless),
    ] {
        let mock = Mock::new([answer(429, &[("retry-after", hint)])]);
        assert_eq!(mock.story(policy, get()).await, "429 failed, sent 1, stop deadline", "{hint}");
        assert_eq!(mock.now(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_deadline_at_all_a_hint_may_be_a_minute() {
    for (hint, story) in [(60, "200 succeeded, sent 2"), (61, "429 failed, sent 1, stop deadline")]
    {
        let service = RetryLayer::new(Http::default())
            .layer(Mock::new([Fault::retry_after(429, secs(hint))]));
        assert_eq!(ended(&service.oneshot(get().body(Body::from("")).unwrap()).await), story);
    }
}

#[tokio::test(start_paused = true)]
async fn clients_given_one_hint_do_not_return_together() {
    let mut waits = Vec::new();
    for _ in 0..50 {
        waits.push(wait_after(Fault::retry_after(503, secs(10))).await);
    }
    waits.sort_unstable();
    assert!(waits[0] >= 10_000 && waits[49] - waits[0] > 500, "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn no_header_value_breaks_a_call() {
    let names = ["retry-after", "date", "should-retry", "request-outcome", "idempotent-replayed"];
    let names = names.into_iter().chain(["steady-problem", "content-type", "x-amz-retry-after"]);
    let long = [b'7'; 60_000];
    for name in names {
        for value in [&b""[..], b" ", b"\xff", b"\"", b",,,", b"-0", b"true\xa0", &long] {
            for status in [200, 409, 503] {
                let hostile = Reply::new(status).with_header(name, value).with_body(value.to_vec());
                let mock = Mock::new(repeat(Fault::Answer(hostile)));
                let story = mock.story(deduping().internal().deadline(secs(5)), post()).await;
                assert!(story.starts_with(&status.to_string()) && mock.now() < 5_000, "{story}");
                assert!(status != 503 || story.contains("unknown"), "{name}: {story}");
            }
        }
    }
}
