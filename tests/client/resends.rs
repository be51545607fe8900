//! A key that the dependency may have seen before.

use std::iter::repeat;

use tower_steady::{CallOptions, IdempotencyKey};
use tower_steady_test::Fault;

use crate::{adapters::Via, mock::Mock, support::*};

on_sockets!([http1]: a_resend_that_is_not_sent_is_still_unknown);

fn own_key() -> CallOptions {
    CallOptions::new().idempotency_key(IdempotencyKey::new("order-17").unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_bare_conflict_under_a_used_key_is_polled() {
    let conflict = || Fault::status(409);
    for head in [post().extension(own_key()), post().header("idempotency-key", "order-17")] {
        let server = Mock::new([conflict(), conflict(), conflict()]);
        assert_eq!(server.story(deduping(), head).await, "200 succeeded, sent 4");
    }
    let retried = Mock::new([Fault::DropReply, conflict()]);
    assert_eq!(retried.story(deduping(), post()).await, "200 succeeded, sent 3");

    let (endless, policy) = (Mock::new(repeat(conflict())), deduping().deadline(millis(2500)));
    let story = endless.story(policy, post().extension(own_key())).await;
    assert_eq!(story, "409 unknown, sent 3, stop deadline");
}

#[tokio::test(start_paused = true)]
async fn a_conflict_is_a_refusal_under_a_new_key_or_when_the_server_says_so() {
    const REFUSED: &str = "409 failed, sent 1, stop not-retryable";
    assert_eq!(Mock::new([Fault::status(409)]).story(deduping(), post()).await, REFUSED);
    for mark in [("idempotent-replayed", "true"), ("request-outcome", "failed")] {
        let server = Mock::new([answer(409, &[mark])]);
        assert_eq!(server.story(deduping(), post().extension(own_key())).await, REFUSED);
    }
}

#[tokio::test(start_paused = true)]
async fn keys_can_be_sent_quoted() {
    let server = Mock::new([Fault::DropReply]);
    let story = server.story(deduping().quote_keys(), post().extension(own_key())).await;
    assert_eq!(story, "200 succeeded, sent 2");
    for seen in server.seen() {
        assert_eq!(seen.header("idempotency-key"), Some("\"order-17\""));
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_success_or_a_replayed_refusal_settles_a_resend() {
    for (fault, story) in [
        (Fault::status(401), "401 unknown, sent 1, stop not-retryable"),
        (answer(402, &[("idempotent-replayed", "true")]), "402 failed, sent 1, stop not-retryable"),
        (Fault::Pass, "200 succeeded, sent 1"),
    ] {
        let resend = post().extension(own_key().resend());
        assert_eq!(Mock::new([fault]).story(deduping(), resend).await, story);
    }
}

async fn a_resend_that_is_not_sent_is_still_unknown(via: Via) {
    let mut scene = via.scene(deduping(), []);
    scene.proxy.go_down().await;
    let story = scene.story(post().extension(own_key().resend())).await;
    assert_eq!(story, "error unknown, sent 3, stop attempts, applied 0");
}
