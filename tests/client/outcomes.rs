//! The outcome is true of every attempt, and the last response comes back whole.

use std::iter::repeat;

use http_body_util::BodyExt;
use tower_steady::{Outcome, OutcomeExt};
use tower_steady_test::{Fault, Reply};

use crate::{adapters::Via, support::*};

on_sockets!([http1, http2]:
    the_last_response_is_returned_whole,
    a_read_is_never_unknown,
    doubt_outlasts_a_later_refusal,
    doubt_outlasts_a_refused_connection,
    a_write_that_collides_with_its_own_success_is_unknown,
    only_a_replayed_refusal_settles_doubt,
    an_unknown_outcome_carries_the_key_that_was_sent,
    a_key_mismatch_is_unknown,
    running_work_is_waited_out_and_applies_once,
    a_servers_word_on_the_outcome_is_believed_only_from_our_own,
    anyone_may_say_that_the_outcome_is_unknown,
    a_redirect_is_returned_and_never_followed,
    a_cut_body_is_an_error_for_its_reader,
);

async fn the_last_response_is_returned_whole(via: Via) {
    let failure = |n: u8| reply(502, &[("try", &n.to_string())]).with_body(vec![n; 200_000]);
    let scene = via.scene(deduping(), [1, 2, 3].map(failure).map(Fault::Answer));
    let result = scene.call(post()).await;
    assert_eq!(ended(&result), "502 unknown, sent 3, stop attempts");
    let response = result.unwrap();
    assert_eq!(response.headers()["try"], "3");
    assert!(read(response).await == vec![3; 200_000]);
}

async fn a_read_is_never_unknown(via: Via) {
    let story = via.story(plain(), get(), repeat(Fault::Reset)).await;
    assert_eq!(story, "error failed, sent 3, stop attempts, applied 0");
    let story = via.story(plain(), get(), [answer(500, &[("request-outcome", "unknown")])]).await;
    assert_eq!(story, "500 failed, sent 1, stop not-retryable, applied 0");
}

async fn doubt_outlasts_a_later_refusal(via: Via) {
    for status in [400, 401, 404, 412] {
        let story = via.story(deduping(), post(), [Fault::DropReply, Fault::status(status)]).await;
        assert_eq!(story, format!("{status} unknown, sent 2, stop not-retryable, applied 1"));
    }
    for word in ["not-sent", "failed"] {
        let later = repeat(answer(503, &[("request-outcome", word)]));
        let faults = [Fault::DropReply].into_iter().chain(later);
        let story = via.story(deduping().internal(), post(), faults).await;
        assert_eq!(story, "503 unknown, sent 3, stop attempts, applied 1");
    }
}

async fn doubt_outlasts_a_refused_connection(via: Via) {
    let policy = deduping().attempt_timeout(millis(500));
    let mut scene = via.scene(policy.clone(), [HANG]);
    let request = post().uri(scene.proxy.url("/")).body("hello".into()).unwrap();
    let call = tokio::spawn(tower::ServiceExt::oneshot(via.client(policy), request));
    scene.proxy.wait_for(1).await;
    scene.proxy.go_down().await;
    assert_eq!(ended(&call.await.unwrap()), "error unknown, sent 3, stop attempts");
}

async fn a_write_that_collides_with_its_own_success_is_unknown(via: Via) {
    let create = || put().header("if-none-match", "*");
    let story = via.story(plain(), create(), [Fault::DropReply, Fault::status(412)]).await;
    assert_eq!(story, "412 unknown, sent 2, stop not-retryable, applied 1");
    let story = via.story(plain(), create(), [Fault::status(412)]).await;
    assert_eq!(story, "412 failed, sent 1, stop not-retryable, applied 0");
    let story = via.story(plain(), method("DELETE"), [Fault::DropReply, Fault::status(404)]).await;
    assert_eq!(story, "404 unknown, sent 2, stop not-retryable, applied 1");
}

async fn only_a_replayed_refusal_settles_doubt(via: Via) {
    for (status, outcome) in [(402, "failed"), (429, "failed"), (500, "unknown"), (503, "unknown")]
    {
        let faults = [Fault::Reset, answer(status, &[("idempotent-replayed", "true")])];
        let story = via.story(deduping(), post(), faults).await;
        assert_eq!(story, format!("{status} {outcome}, sent 2, stop not-retryable, applied 0"));
    }
    // With no key of ours, the record is of someone else's request.
    let faults = [Fault::DropReply, answer(402, &[("idempotent-replayed", "true")])];
    let story = via.story(plain(), put(), faults).await;
    assert_eq!(story, "402 unknown, sent 2, stop not-retryable, applied 1");
}

async fn an_unknown_outcome_carries_the_key_that_was_sent(via: Via) {
    let scene = via.scene(deduping(), repeat(Fault::DropReply));
    let outcome = scene.call(post()).await.outcome();
    let key = scene.sent("idempotency-key")[0].parse().ok();
    assert!(key.is_some());
    assert_eq!(outcome, Outcome::Unknown { key });
}

async fn a_key_mismatch_is_unknown(via: Via) {
    let scene = via.scene(deduping(), []);
    let keyed = || post().header("idempotency-key", "op-1");
    scene.send(keyed(), "first".into()).await.unwrap();
    let result = scene.send(keyed(), "second".into()).await;
    assert_eq!(scene.tell(&result), "422 unknown, sent 1, stop not-retryable, applied 1");

    let stripes = reply(400, &[("content-type", "application/json")])
        .with_body(r#"{"error": {"type": "idempotency_error"}}"#);
    let story = via.story(deduping(), post(), [Fault::Answer(stripes)]).await;
    assert_eq!(story, "400 unknown, sent 1, stop not-retryable, applied 0");
}

async fn running_work_is_waited_out_and_applies_once(via: Via) {
    let story = via.story(deduping(), post(), [Fault::DropReply, in_progress()]).await;
    assert_eq!(story, "201 succeeded, sent 3, applied 1");
}

async fn a_servers_word_on_the_outcome_is_believed_only_from_our_own(via: Via) {
    let says = |word| repeat(answer(502, &[("request-outcome", word)]));
    for (policy, word, story) in [
        (plain(), "not-sent", "502 unknown, sent 1, stop unsafe-to-repeat"),
        (plain(), "failed", "502 unknown, sent 1, stop unsafe-to-repeat"),
        (plain().internal(), "not-sent", "502 not-sent, sent 3, stop attempts"),
        (plain().internal(), "failed", "502 failed, sent 1, stop unsafe-to-repeat"),
        (plain().internal(), "succeeded", "502 unknown, sent 1, stop unsafe-to-repeat"),
        (plain().internal(), "not-sent, unknown", "502 unknown, sent 1, stop unsafe-to-repeat"),
        (plain().internal(), "not-sent, other", "502 unknown, sent 1, stop unsafe-to-repeat"),
        (deduping(), "not-sent", "502 not-sent, sent 3, stop attempts"),
        (deduping(), "failed", "502 failed, sent 3, stop attempts"),
    ] {
        assert_eq!(ended(&via.scene(policy, says(word)).call(post()).await), story, "{word}");
    }
}

async fn anyone_may_say_that_the_outcome_is_unknown(via: Via) {
    for lines in [&["unknown"][..], &["Unknown"], &["failed", "unknown"]] {
        let headers: Vec<_> = lines.iter().map(|line| ("request-outcome", *line)).collect();
        let story = via.story(plain(), post(), [answer(400, &headers)]).await;
        assert_eq!(story, "400 unknown, sent 1, stop not-retryable, applied 0", "{lines:?}");
    }
}

async fn a_redirect_is_returned_and_never_followed(via: Via) {
    let mut second_hop = via.scene(plain(), repeat(Fault::status(429)));
    let location = second_hop.proxy.url("/poll");
    for _ in ["busy", "down"] {
        for (policy, status) in [(plain(), 303), (deduping(), 303), (plain(), 307)] {
            let redirect = Reply::new(status).with_header("location", &location);
            let scene = via.scene(policy, repeat(Fault::ReplaceReply(redirect)));
            let told = if status == 303 {
                "succeeded, sent 1"
            } else {
                "unknown, sent 1, stop not-retryable"
            };
            assert_eq!(scene.story(post()).await, format!("{status} {told}, applied 1"));
        }
        second_hop.proxy.go_down().await;
    }
    assert!(second_hop.proxy.seen().is_empty());
}

async fn a_cut_body_is_an_error_for_its_reader(via: Via) {
    let scene = via.scene(deduping(), [Fault::CutBody]);
    let result = scene.call(post()).await;
    assert_eq!(scene.tell(&result), "201 succeeded, sent 1, applied 1");
    assert!(result.unwrap().collect().await.is_err());
}
