//! The headers that each attempt carries.

use http::HeaderName;
use tower_steady::{CallOptions, IdempotencyKey, OutcomeExt};
use tower_steady_test::Fault;

use crate::{adapters::Via, mock::Mock, support::*};

on_sockets!([http1, http2]:
    a_callers_key_is_sent_unchanged_on_every_attempt,
    a_made_key_lasts_for_one_call,
    keys_are_made_only_for_writes_to_a_dependency_that_dedupes,
    the_key_header_can_be_renamed,
    a_malformed_key_is_left_alone_and_makes_nothing_repeatable,
    only_an_internal_dependency_is_told_the_attempt_and_its_time,
    a_secret_in_the_request_is_in_no_error,
);

const KEY: &str = "idempotency-key";

fn two_failures() -> [Fault; 2] {
    [Fault::status(503), Fault::Reset]
}

async fn a_callers_key_is_sent_unchanged_on_every_attempt(via: Via) {
    let option = |key: &str| CallOptions::new().idempotency_key(key.parse().unwrap());
    for (head, sent) in [
        (post().header(KEY, "op-1"), "op-1"),
        (post().header(KEY, r#""op-1""#), r#""op-1""#),
        (post().extension(option("op-1")), "op-1"),
        (post().extension(option(" padded ")), r#"" padded ""#),
        (post().header(KEY, "op-1").extension(option("op-2")), "op-1"),
    ] {
        let scene = via.scene(deduping(), two_failures());
        assert_eq!(scene.story(head).await, "201 succeeded, sent 3, applied 1");
        assert_eq!(scene.sent(KEY), [sent; 3]);
    }
}

async fn a_made_key_lasts_for_one_call(via: Via) {
    let scene = via.scene(deduping(), two_failures());
    scene.call(post()).await.unwrap();
    assert_eq!(scene.story(post()).await, "201 succeeded, sent 1, applied 2");
    let keys = scene.sent(KEY);
    assert!(IdempotencyKey::new(&keys[0]).is_ok() && !keys[0].contains('|'));
    assert_eq!(keys[..3], [&*keys[0]; 3]);
    assert_ne!(keys[3], keys[0]);
}

async fn keys_are_made_only_for_writes_to_a_dependency_that_dedupes(via: Via) {
    for (policy, head, keyed) in
        [(deduping(), method("PATCH"), true), (deduping(), get(), false), (plain(), post(), false)]
    {
        let scene = via.scene(policy, []);
        scene.call(head).await.unwrap();
        assert_eq!(!scene.sent(KEY)[0].is_empty(), keyed);
    }
}

async fn the_key_header_can_be_renamed(via: Via) {
    let policy = deduping().key_header(HeaderName::from_static("request-id"));
    let scene = via.scene(policy, two_failures());
    assert_eq!(ended(&scene.call(post()).await), "201 succeeded, sent 3");
    let keys = scene.sent("request-id");
    assert!(!keys[0].is_empty() && keys == [&*keys[0]; 3]);
    assert_eq!(scene.sent(KEY), [""; 3]);
}

async fn a_malformed_key_is_left_alone_and_makes_nothing_repeatable(via: Via) {
    let long = "k".repeat(256);
    for lines in [&[""][..], &[&long], &["\"open"], &["clé"], &["op-1", "op-2"]] {
        let head = lines.iter().fold(post(), |head, line| head.header(KEY, line.as_bytes()));
        let scene = via.scene(deduping(), [Fault::Reset]);
        let story = scene.story(head).await;
        assert_eq!(story, "error unknown, sent 1, stop unsafe-to-repeat, applied 0", "{lines:?}");
        assert_eq!(scene.sent(KEY), [lines.join("|")]);
    }
}

async fn only_an_internal_dependency_is_told_the_attempt_and_its_time(via: Via) {
    // A gateway's requests arrive with its own caller's figures.
    let forwarded = || get().header("retry-attempt", 7).header("request-timeout-ms", 99_000);
    for head in [get, forwarded] {
        let scene = via.scene(plain().deadline(secs(20)), two_failures());
        scene.call(head()).await.unwrap();
        assert_eq!(scene.sent("retry-attempt"), [""; 3]);
        assert_eq!(scene.sent("request-timeout-ms"), [""; 3]);

        let scene = via.scene(plain().deadline(secs(20)).internal(), two_failures());
        scene.call(head()).await.unwrap();
        assert_eq!(scene.sent("retry-attempt"), ["", "1", "2"]);
        for time in scene.sent("request-timeout-ms") {
            assert!((1..20_000).contains(&time.parse().unwrap()), "{time}");
        }
    }
}

async fn a_secret_in_the_request_is_in_no_error(via: Via) {
    let mut scene = via.scene(deduping().max_attempts(1), [Fault::Reset]);
    for _ in ["reset", "refused"] {
        let head = post().uri("/?token=hunter2").header("authorization", "hunter2");
        let error = scene.send(head.header(KEY, "hunter2"), "hunter2".into()).await.unwrap_err();
        let text = format!("{error} {error:?} {:?}", OutcomeExt::report(&error));
        assert!(!text.contains("hunter2"), "{text}");
        scene.proxy.go_down().await;
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_announces_what_is_left_of_the_call_less_a_margin() {
    let announced = async |policy: tower_steady::Policy| {
        let mock = Mock::new([HANG, HANG]);
        mock.story(policy.internal().backoff(waits_of(millis(1))), get()).await;
        let time = |seen: &tower_steady_test::Seen| seen.header("request-timeout-ms")?.parse().ok();
        mock.seen().iter().map(time).collect::<Vec<Option<u64>>>()
    };
    // An attempt that outlasts its timeout is still waited for.
    let policy = plain().deadline(secs(10)).attempt_timeout(secs(2));
    assert_eq!(announced(policy).await, [Some(9950), Some(7949), Some(5948)]);
    assert_eq!(announced(plain().deadline(millis(1))).await, [Some(1)]);
    // An idle limit is no promise of when the caller leaves.
    assert_eq!(announced(plain()).await, [None]);
}
