//! A spent rate limit's reset is a hint, with no setting.

use crate::{mock::Mock, support::*};

/// 1,700,000,000 in epoch seconds, and years behind our clock.
const DATE: (&str, &str) = ("date", "Tue, 14 Nov 2023 22:13:20 GMT");

async fn seconds_until_retry(status: u16, headers: &[(&str, &str)]) -> u128 {
    let mock = Mock::new([answer(status, headers)]);
    assert_eq!(mock.story(plain(), get()).await, "200 succeeded, sent 2", "{headers:?}");
    mock.arrivals()[1] / 1000
}

#[tokio::test(start_paused = true)]
async fn a_reset_is_waited_out_in_any_spelling() {
    for headers in [
        &[("ratelimit", r#""default";r=0;t=7"#)][..],
        &[("ratelimit", r#""daily"; r=90; t=600, "burst"; r=0; t=7; pk=:dD05:"#)],
        &[("ratelimit", r#""a";r=0;t=2"#), ("ratelimit", r#""b";r=0;t=7"#)],
        &[("ratelimit", "limit=100, remaining=0, reset=7")],
        &[("ratelimit-reset", "7")],
        &[("x-ratelimit-reset", " 7.0"), ("x-ratelimit-remaining", "0.0")],
        &[DATE, ("x-ratelimit-reset", "1700000007")],
        &[DATE, ("x-ratelimit-reset", "1700000007000")],
        &[DATE, ("x-rate-limit-reset", "1700000007")],
        &[("retry-after", "7"), ("ratelimit-reset", "20")],
    ] {
        assert_eq!(seconds_until_retry(429, headers).await, 7, "{headers:?}");
    }
    assert_eq!(seconds_until_retry(503, &[("ratelimit", "a;r=0;t=7")]).await, 7);
}

#[tokio::test(start_paused = true)]
async fn a_limit_with_room_left_or_no_readable_reset_is_no_hint() {
    for (status, headers) in [
        (502, &[("x-ratelimit-remaining", "4999"), ("x-ratelimit-reset", "20")][..]),
        (502, &[("x-ratelimit-reset", "20")]),
        (429, &[("ratelimit", r#""default";r=50;t=20"#)]),
        (429, &[("ratelimit", r#""default";r=0;t=-5"#)]),
        (429, &[("ratelimit", ";;=,")]),
        (429, &[("x-ratelimit-reset", "soon")]),
        (429, &[DATE, ("x-ratelimit-reset", "1699999000")]),
    ] {
        assert_eq!(seconds_until_retry(status, headers).await, 0, "{headers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_past_the_limit_ends_the_call_at_once() {
    for reset in ["3600", "99999999999999999999999999"] {
        let mock = Mock::new([answer(429, &[("x-ratelimit-reset", reset)])]);
        assert_eq!(mock.story(plain(), get()).await, "429 failed, sent 1, stop deadline");
        assert_eq!(mock.now(), 0);
    }
}
