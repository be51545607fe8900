//! Each vendor's signals, and what only looks like them.

use http::Request;
use tower_steady::{Classifier, Policy, Preset, Verdict, settings::Settings};
use tower_steady_test::Fault;

use self::Repeats::*;
use crate::{from_file, mock::Mock, support::*};

/// Which requests are sent again after a signal.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Repeats {
    Nothing,
    Reads,
    Writes,
}

type Headers<'a> = &'a [(&'a str, &'a str)];
/// A reply's status, headers and body; what is repeated; and after how many whole seconds.
type Row<'a> = (u16, Headers<'a>, &'a str, Repeats, u128);

async fn check(preset: &str, path: &str, rows: &[Row<'_>]) {
    for &(status, headers, body, repeats, wait) in rows {
        for (method, is_repeated) in [("GET", repeats != Nothing), ("POST", repeats == Writes)] {
            let mock =
                Mock::new([Fault::Answer(reply(status, headers).with_body(body.to_owned()))]);
            let policy = from_file(&format!("preset = {preset:?}"));
            let story = mock.story(policy, Request::builder().method(method).uri(path)).await;
            let row = format!("{method} {status} {headers:?} {body}: {story}");
            assert_eq!(mock.seen().len(), 1 + usize::from(is_repeated), "{row}");
            if is_repeated {
                assert!((wait..=wait * 11 / 10).contains(&(mock.now() / 1000)), "{row}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn stripe() {
    let json = ("content-type", "application/json");
    let rows: &[Row] = &[
        (429, &[json], r#"{"error":{"code":"lock_timeout"}}"#, Writes, 0),
        (409, &[json], r#"{"error":{"type":"invalid_request_error"}}"#, Writes, 0),
        (500, &[], "", Writes, 0),
        (400, &[("stripe-should-retry", "true")], "", Writes, 0),
        (500, &[("stripe-should-retry", "false")], "", Nothing, 0),
        (500, &[("idempotent-replayed", "true")], "", Nothing, 0),
        (402, &[json], r#"{"error":{"type":"card_error"}}"#, Nothing, 0),
        (400, &[json], r#"{"error":{"type":"idempotency_error"}}"#, Nothing, 0),
    ];
    check("stripe", "/v1/charges", rows).await;
}

#[tokio::test(start_paused = true)]
async fn github() {
    let date = ("date", "Tue, 14 Nov 2023 22:13:20 GMT");
    let spent = [date, ("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1700000040")];
    let room = [date, ("x-ratelimit-remaining", "4990"), ("x-ratelimit-reset", "1700003000")];
    let secondary = r#"{"message":"You have exceeded a secondary rate limit."}"#;
    let rows: &[Row] = &[
        (403, &spent, r#"{"message":"API rate limit exceeded"}"#, Writes, 40),
        (429, &spent, "", Writes, 40),
        (403, &[("retry-after", "3")], secondary, Writes, 3),
        (403, &room, secondary, Writes, 60),
        (429, &room, secondary, Writes, 60),
        (500, &room, "", Reads, 0),
        (502, &room, "", Reads, 0),
        (403, &room, r#"{"message":"Resource not accessible by integration"}"#, Nothing, 0),
        (404, &spent, "", Nothing, 0),
    ];
    check("GitHub", "/repos/o/r/issues", rows).await;
}

#[tokio::test(start_paused = true)]
async fn openai() {
    let rows: &[Row] = &[
        (
            429,
            &[("retry-after-ms", "2000")],
            r#"{"error":{"code":"rate_limit_exceeded"}}"#,
            Writes,
            2,
        ),
        (500, &[], r#"{"error":{"type":"server_error"}}"#, Writes, 0),
        (503, &[], "", Writes, 0),
        (409, &[], "", Reads, 0),
        (429, &[], r#"{"error":{"type":"insufficient_quota","code":null}}"#, Nothing, 0),
        (429, &[], r#"{"error":{"code":"project_spend_limit_exceeded"}}"#, Nothing, 0),
        (500, &[("x-should-retry", "false")], "", Nothing, 0),
    ];
    check("openai", "/v1/chat/completions", rows).await;
    check("openai", "/v1/batches", &[(429, &[], "", Writes, 0), (500, &[], "", Reads, 0)]).await;
}

#[tokio::test(start_paused = true)]
async fn anthropic() {
    let capped = r#"{"error":{"details":{"error_code":"enforced_spend_limit_reached"}}}"#;
    let rows: &[Row] = &[
        (429, &[("retry-after", "45")], r#"{"error":{"type":"rate_limit_error"}}"#, Writes, 45),
        (529, &[], r#"{"error":{"type":"overloaded_error"}}"#, Writes, 0),
        (500, &[], r#"{"error":{"type":"api_error"}}"#, Writes, 0),
        (429, &[], capped, Nothing, 0),
        (402, &[], r#"{"error":{"type":"billing_error"}}"#, Nothing, 0),
    ];
    check("anthropic", "/v1/messages", rows).await;
    check("anthropic", "/v1/messages/batches", &[(529, &[], "", Reads, 0)]).await;
}

#[tokio::test(start_paused = true)]
async fn aws() {
    let dynamo = r#"{"__type":"com.amazonaws.dynamodb.v20120810#ThrottlingException"}"#;
    let quoted = r#"{"__type":"ValidationException","message":"<Code>Throttling</Code>"}"#;
    let rows: &[Row] = &[
        (400, &[], dynamo, Writes, 0),
        (400, &[("x-amzn-errortype", "ThrottlingException:http://internal/")], "", Writes, 0),
        (400, &[], "<ErrorResponse><Error><Code>Throttling</Code></Error>", Writes, 0),
        (503, &[("x-amz-retry-after", "3000")], "<Error><Code>SlowDown</Code></Error>", Reads, 3),
        (400, &[], "<Error><Code>RequestTimeout</Code></Error>", Reads, 0),
        (500, &[], "<Error><Code>InternalError</Code></Error>", Reads, 0),
        (503, &[], "<Error><Code>ServiceUnavailable</Code></Error>", Reads, 0),
        (400, &[], r#"{"__type":"ServiceQuotaExceededException"}"#, Nothing, 0),
        (400, &[], quoted, Nothing, 0),
        (403, &[], "<Error><Code>AccessDenied</Code></Error>", Nothing, 0),
    ];
    check("aws", "/", rows).await;
}

#[tokio::test(start_paused = true)]
async fn google() {
    let reason = |reason| format!(r#"{{"error":{{"errors":[{{"reason":"{reason}"}}]}}}}"#);
    let exhausted =
        r#"{"error":{"status":"RESOURCE_EXHAUSTED","details":[{},{"retryDelay":"7s"}]}}"#;
    let rows: &[Row] = &[
        (403, &[], &reason("rateLimitExceeded"), Reads, 0),
        (403, &[], &reason("userRateLimitExceeded"), Reads, 0),
        (429, &[], exhausted, Reads, 7),
        (500, &[], &reason("backendError"), Reads, 0),
        (403, &[], &reason("dailyLimitExceeded"), Nothing, 0),
        (403, &[], &reason("quotaExceeded"), Nothing, 0),
        (403, &[], &reason("forbidden"), Nothing, 0),
    ];
    check("google", "/drive/v3/files", rows).await;
}

#[tokio::test(start_paused = true)]
async fn cloudflare() {
    let rows: &[Row] = &[
        (521, &[("retry-after", "120")], "", Writes, 120),
        (523, &[], "", Writes, 0),
        (429, &[("retry-after", "30")], r#"{"error_name":"rate_limited"}"#, Writes, 30),
        (520, &[], "", Reads, 0),
        (522, &[], "", Reads, 0),
        (524, &[], "", Reads, 0),
        (525, &[], "", Nothing, 0),
        (526, &[], "", Nothing, 0),
        (403, &[("cf-mitigated", "challenge")], "", Nothing, 0),
    ];
    check("cloudflare", "/things", rows).await;
}

#[tokio::test(start_paused = true)]
async fn only_a_vendor_that_honours_keys_is_sent_a_lost_write_again() {
    for name in ["stripe", "github", "openai", "anthropic", "aws", "google", "cloudflare"] {
        let (mock, policy) = (Mock::new([Fault::DropReply]), plain().preset(name.parse().unwrap()));
        let story = mock.story(policy, Request::post("/v1/chat/completions")).await;
        let lost = "error unknown, sent 1, stop unsafe-to-repeat";
        assert_eq!(story, if name == "stripe" { "200 succeeded, sent 2" } else { lost }, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_of_rate_limits_with_no_hint_is_waited_out() {
    for (preset, status) in [(Preset::GitHub, 429), (Preset::OpenAi, 429), (Preset::OpenAi, 503)] {
        let (mock, policy) = (Mock::new([status; 3].map(Fault::status)), plain().preset(preset));
        let story = mock.story(policy.max_attempts(4), Request::post("/v1/responses")).await;
        assert_eq!((&*story, mock.now() / 500), ("200 succeeded, sent 4", 3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_generation_that_is_repeated_stays_in_doubt() {
    let (mock, policy) = (Mock::new([500, 400].map(Fault::status)), plain().preset(Preset::OpenAi));
    let story = mock.story(policy, Request::post("/v1/responses")).await;
    assert_eq!(story, "400 unknown, sent 2, stop not-retryable");
}

#[tokio::test(start_paused = true)]
async fn the_users_own_rules_and_the_servers_doubt_come_first() {
    let github = || Policy::new("github").preset(Preset::GitHub);
    let refuse = Classifier::new(|_| Some(Verdict::refused()));
    let story = Mock::new([Fault::status(429)]).story(github().classifier(refuse), get()).await;
    assert_eq!(story, "429 failed, sent 1, stop not-retryable");

    let mock = Mock::new([answer(429, &[("request-outcome", "unknown")])]);
    assert_eq!(mock.story(github(), post()).await, "429 unknown, sent 1, stop unsafe-to-repeat");
}

#[test]
fn an_unknown_preset_is_refused_with_the_known_ones() {
    let error = <Settings>::parse("app.toml", "[dependency.api]\npreset = \"gitlab\"").unwrap_err();
    assert_eq!(
        error.to_string(),
        "app.toml:2: dependency.api.preset: `preset` is \"gitlab\", and must be one of stripe, \
         github, openai, anthropic, aws, google, cloudflare"
    );
}
