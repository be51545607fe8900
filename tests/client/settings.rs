//! A setting that makes no sense is refused by name; an extreme one just works.

use std::time::Duration;

use tower_steady::{Backoff, Budget, CallOptions, Context, Policy, RetryPolicy, http::Route};
use tower_steady_test::Fault;

use crate::{mock::Mock, support::*};

#[test]
fn a_bad_setting_is_named() {
    let backoff = |base, cap, multiplier| {
        plain().backoff(Backoff {
            base: millis(base),
            cap: millis(cap),
            multiplier,
            ..waits_of(DAY)
        })
    };
    let route = |path, change: fn(&mut Route)| {
        let mut route = Route::new(path);
        change(&mut route);
        plain().route(route)
    };
    const NO_ATTEMPTS: fn(&mut Route) =
        |route| route.retry = Some(RetryPolicy { max_attempts: 0, ..RetryPolicy::default() });
    for (policy, setting) in [
        (Policy::new(""), "name"),
        (plain().max_attempts(0), "max_attempts"),
        (plain().deadline(Duration::ZERO), "deadline"),
        (plain().attempt_timeout(Duration::ZERO), "attempt_timeout"),
        (plain().dedupe_window(Duration::ZERO), "dedupe_window"),
        (plain().dedupe_window(secs(5)).deadline(secs(6)), "deadline"),
        (backoff(0, 10, 2.0), "backoff.base"),
        (backoff(1_000, 10, 2.0), "backoff.cap"),
        (backoff(1, 10, 0.5), "backoff.multiplier"),
        (backoff(1, 10, f64::NAN), "backoff.multiplier"),
        (backoff(1, 10, f64::INFINITY), "backoff.multiplier"),
        (route("things", |_| ()), "path"),
        (route("/things", NO_ATTEMPTS), "max_attempts"),
        (route("/things", |route| route.deadline = Some(Duration::ZERO)), "deadline"),
        (route("/things", |route| route.keyed = Some(true)), "keyed"),
    ] {
        let error = policy.build().unwrap_err();
        assert_eq!(error.setting(), setting);
        assert!(error.to_string().contains(setting), "{error}");
    }
    for ratio in [-0.1, f64::NAN, f64::INFINITY] {
        assert_eq!(Budget::builder().ratio(ratio).build().unwrap_err().setting(), "ratio");
    }
}

#[tokio::test(start_paused = true)]
async fn the_longest_duration_means_no_limit() {
    const MAX: Duration = Duration::MAX;
    let unlimited = || plain().internal().deadline(MAX).dedupe_window(MAX);
    for policy in [
        unlimited(),
        unlimited().dedupe_window(DAY),
        unlimited().attempt_timeout(MAX).max_attempts(u32::MAX),
        unlimited().backoff(Backoff { cap: MAX, multiplier: f64::MAX, ..Backoff::default() }),
        unlimited().replay_limits(usize::MAX, usize::MAX),
    ] {
        let mock = Mock::new([Fault::status(503), Fault::Stall(secs(3600))]);
        let story = mock.story(policy, post().extension(CallOptions::new().deadline(MAX)));
        assert_eq!(
            Context::current().with_deadline(MAX).scope(story).await,
            "200 succeeded, sent 2"
        );
    }
    let story = Mock::new([Fault::status(503)]).story(plain().backoff(waits_of(MAX)), get()).await;
    assert_eq!(story, "503 failed, sent 1, stop deadline");
}
