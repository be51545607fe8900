//! Answers that look like a success or a refusal, and prove neither.

use std::iter::repeat;

use tower_steady::{Hedge, Policy};
use tower_steady_test::Fault;

use crate::{mock::Mock, support::*};

#[tokio::test(start_paused = true)]
async fn a_write_that_is_sent_elsewhere_or_cancelled_may_not_have_been_done() {
    for (status, write, read) in [
        (301, "unknown", "succeeded"),
        (300, "unknown", "succeeded"),
        (302, "unknown", "succeeded"),
        (304, "unknown", "succeeded"),
        (305, "unknown", "succeeded"),
        (303, "succeeded", "succeeded"),
        (307, "unknown", "succeeded"),
        (308, "unknown", "succeeded"),
        (499, "unknown", "failed"),
    ] {
        for (head, outcome) in [(post(), write), (put(), write), (get(), read)] {
            let story = Mock::new([Fault::status(status)]).story(deduping(), head).await;
            assert!(story.starts_with(&format!("{status} {outcome}, sent 1")), "{story}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_replayed_cancellation_settles_nothing() {
    let server = Mock::new([Fault::DropReply, answer(499, &[("idempotent-replayed", "true")])]);
    assert_eq!(server.story(deduping(), post()).await, "499 unknown, sent 2, stop not-retryable");
}

#[tokio::test(start_paused = true)]
async fn a_grpc_failure_in_the_head_is_no_success_and_no_proof() {
    let too_large = "grpc: trying to send message larger than max (9 vs. 8)";
    for media in ["application/grpc", "application/grpc-web+proto"] {
        for (code, message, story) in [
            ("0", "", "200 succeeded, sent 1"),
            ("5", "", "200 failed, sent 1, stop not-retryable"),
            ("14", "", "200 unknown, sent 1, stop unsafe-to-repeat"),
            (
                "8",
                "Sent message larger than max (9 vs. 8)",
                "200 unknown, sent 1, stop not-retryable",
            ),
            ("11", "", "200 unknown, sent 1, stop not-retryable"),
            ("8", too_large, "200 unknown, sent 1, stop not-retryable"),
        ] {
            let head = [("content-type", media), ("grpc-status", code), ("grpc-message", message)];
            let (server, call) =
                (Mock::new(repeat(answer(200, &head))), post().header("content-type", media));
            assert_eq!(server.story(plain().refuses_before_work(), call).await, story, "{media}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_one_hedge_was_told_holds_when_the_other_was_told_nothing() {
    let hedged = || Policy::new("shop").hedge(Hedge::after(millis(60)));
    let server =
        |told| Mock::new([answer(503, &[told]), Fault::status(503)]).with_latency(millis(100));
    let vetoing = server(("should-retry", "false"));
    assert_eq!(vetoing.story(hedged(), get()).await, "503 failed, sent 2, stop server-said-no");

    let hinting = server(("retry-after", "2"));
    assert_eq!(hinting.story(hedged(), get()).await, "200 succeeded, sent 3");
    assert!(hinting.arrivals()[2] >= 2_100, "{:?}", hinting.arrivals());
}

#[tokio::test(start_paused = true)]
async fn a_request_timeout_may_come_while_the_handler_commits() {
    let story = Mock::new([Fault::status(408)]).story(plain(), post()).await;
    assert_eq!(story, "408 unknown, sent 1, stop unsafe-to-repeat");
    let replayed = Mock::new([answer(408, &[("idempotent-replayed", "true")])]);
    assert_eq!(replayed.story(deduping(), post()).await, "408 unknown, sent 1, stop not-retryable");
}

#[tokio::test(start_paused = true)]
async fn a_grpc_web_write_is_done_only_if_its_body_says_so() {
    const UNKNOWN: &str = "200 unknown, sent 1, stop not-retryable";
    let media = "application/grpc-web+proto";
    for (body, story) in [
        (&b"\0\0\0\0\x01m\x80\0\0\0\x0fgrpc-status:0\r\n"[..], "200 succeeded, sent 1"),
        (b"\x80\0\0\0\x16a: b\r\nGrpc-Status: 0\r\n", "200 succeeded, sent 1"),
        (b"\0\0\0\0\x01m\x80\0\0\0\x10grpc-status:13\r\n", UNKNOWN),
        (b"\0\0\0\0\x0fgrpc-status:0\r\n", UNKNOWN),
        (b"\0\xff\xff\xff\xff", UNKNOWN),
    ] {
        let server =
            Mock::new([Fault::Answer(reply(200, &[("content-type", media)]).with_body(body))]);
        assert_eq!(server.story(plain(), post().header("content-type", media)).await, story);
    }
}
