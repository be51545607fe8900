//! Verdicts that rest on a response's body, and on what the user has declared.

use std::io::Write;

use bytes::Bytes;
use flate2::{
    Compression,
    write::{GzEncoder, ZlibEncoder},
};
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use tower::service_fn;
use tower_steady::{
    BoxError, CallOptions, Classifier, Policy, Preset, Safety, Verdict, http::Body,
};
use tower_steady_test::Fault;

use crate::{
    mock::{Mock, send},
    support::*,
};

fn with_body(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Mock {
    Mock::new([Fault::Answer(reply(status, headers).with_body(body))])
}

#[tokio::test(start_paused = true)]
async fn a_preset_never_repeats_in_doubt_what_is_declared_a_write() {
    for (preset, path, status, body) in [
        (Preset::OpenAi, "/v1/responses", 502, ""),
        (Preset::Anthropic, "/v1/messages", 504, ""),
        (Preset::Aws, "/", 503, "<Error><Code>SlowDown</Code></Error>"),
        (Preset::Aws, "/", 400, r#"{"__type":"TransactionInProgressException"}"#),
    ] {
        let by_route = (plain().safety(path, Safety::Write), CallOptions::new());
        for (policy, options) in [by_route, (plain(), CallOptions::new().safety(Safety::Write))] {
            let request = Request::post(path).extension(options);
            let story = with_body(status, &[], body).story(policy.preset(preset), request).await;
            assert_eq!(story, format!("{status} unknown, sent 1, stop unsafe-to-repeat"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_can_follow_the_work_leaves_a_write_in_doubt() {
    for (preset, status, body) in [
        (Preset::Google, 403, r#"{"error":{"errors":[{"reason":"rateLimitExceeded"}]}}"#),
        (Preset::Google, 429, r#"{"error":{"status":"RESOURCE_EXHAUSTED"}}"#),
        (Preset::Aws, 400, r#"{"__type":"LimitExceededException"}"#),
        (Preset::Aws, 503, "<Error><Code>SlowDown</Code></Error>"),
    ] {
        let story = with_body(status, &[], body).story(plain().preset(preset), post()).await;
        assert_eq!(story, format!("{status} unknown, sent 1, stop unsafe-to-repeat"));
    }
}

const PROLOG: &str = r#"<?xml version="1.0" encoding="UTF-8"?>"#;
const S3_ERROR: &str = "<Error><Code>InternalError</Code></Error>";

#[tokio::test(start_paused = true)]
async fn s3s_200_with_an_error_for_its_body_is_in_doubt_and_transient() {
    let (in_doubt, done) = ("200 unknown, sent 1, stop unsafe-to-repeat", "200 succeeded, sent 1");
    for (head, body, expected) in [
        (post(), format!("{PROLOG}\n   {S3_ERROR}"), in_doubt),
        (post(), format!("{PROLOG}\n   "), in_doubt),
        (put(), S3_ERROR.to_owned(), "200 succeeded, sent 2"),
        (post(), format!("{PROLOG}<DeleteResult>{S3_ERROR}</DeleteResult>"), done),
        (put(), String::new(), done),
        (get(), S3_ERROR.to_owned(), done),
    ] {
        let mock = with_body(200, &[("content-type", "application/xml")], body.clone());
        assert_eq!(mock.story(plain().preset(Preset::Aws), head).await, expected, "{body}");
    }
}

/// Sends a POST, whose 200 has a space each second for `seconds`, and then `end`.
async fn slow_200(policy: Policy, seconds: usize, end: &'static str) -> (String, Response<Body>) {
    let server = service_fn(move |_| async move {
        let body = drip(seconds, secs(1)).map(|_| " ").chain(stream::iter([end]));
        Ok::<_, BoxError>(Response::new(streamed(body)))
    });
    let result = send(policy, server, post(), Body::empty()).await;
    (ended(&result), result.unwrap())
}

#[tokio::test(start_paused = true)]
async fn s3s_error_is_waited_for_and_its_absence_proves_nothing() {
    let aws = || plain().preset(Preset::Aws).deadline(secs(60));
    for policy in [aws(), aws().collect_up_to(1 << 20)] {
        let (story, response) = slow_200(policy.clone(), 20, S3_ERROR).await;
        assert!(story.starts_with("200 unknown") && read(response).await.ends_with(b"</Error>"));
        assert!(slow_200(policy.clone(), 20, "<Done/>").await.0.starts_with("200 succeeded"));
        assert!(slow_200(policy, 90, "<Done/>").await.0.starts_with("200 unknown"));
    }
}

fn refusing_on(word: &'static str) -> Policy {
    plain().classifier(Classifier::reading_body(move |result| {
        String::from_utf8_lossy(result.ok()?.body).contains(word).then_some(Verdict::refused())
    }))
}

#[tokio::test(start_paused = true)]
async fn a_classifier_that_asks_for_the_body_gets_a_200s() {
    let story = with_body(200, &[], r#"{"ok":false}"#).story(refusing_on("false"), post()).await;
    assert_eq!(story, "200 failed, sent 1, stop not-retryable");
    let (story, response) = slow_200(refusing_on("false"), 5, "false").await;
    assert!(story.starts_with("200 unknown") && read(response).await == "     false");
}

#[tokio::test(start_paused = true)]
async fn a_compressed_error_is_decoded_or_nothing_is_claimed() {
    let encoded = |encoding: &str, text: &[u8]| {
        let mut bytes = Vec::new();
        match encoding {
            "deflate" => ZlibEncoder::new(&mut bytes, Compression::fast()).write_all(text).unwrap(),
            _ => GzEncoder::new(&mut bytes, Compression::fast()).write_all(text).unwrap(),
        }
        let headers = [("content-type", "application/json"), ("content-encoding", encoding)];
        with_body(400, &headers, bytes)
    };
    let (mismatch, declined) = (r#"{"error":{"type":"idempotency_error"}}"#, r#"{"error":{}}"#);
    for (encoding, body, outcome) in [
        ("gzip", mismatch, "unknown"),
        ("deflate", mismatch, "unknown"),
        ("GZIP", declined, "failed"),
        ("br", declined, "unknown"),
    ] {
        let story = encoded(encoding, body.as_bytes()).story(deduping(), post()).await;
        assert_eq!(story, format!("400 {outcome}, sent 1, stop not-retryable"), "{encoding}");
    }

    let bounded = plain().classifier(Classifier::reading_body(|result| {
        (result.ok()?.body.len() == 64 << 10).then_some(Verdict::succeeded())
    }));
    assert_eq!(
        encoded("gzip", &[0; 4 << 20]).story(bounded, post()).await,
        "400 succeeded, sent 1"
    );
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_read_for_its_verdict_is_not_silence() {
    for policy in [plain(), plain().deadline(secs(300)).idle_timeout(secs(10))] {
        let (story, _) = slow_200(policy.preset(Preset::Aws), 90, "<Done/>").await;
        assert_eq!(story, "200 succeeded, sent 1");
    }
}
