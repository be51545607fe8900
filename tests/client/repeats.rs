//! What is sent again, and what never is.

use std::iter::repeat;

use tower_steady::{
    CallOptions, Safety, Verdict,
    http::{Classifier, Route},
};
use tower_steady_test::{Fault, Reply};

use crate::{adapters::Via, support::*};

on_sockets!([http1, http2]:
    a_plain_write_whose_reply_is_lost_is_not_repeated,
    a_keyed_write_whose_reply_is_lost_applies_once,
    a_duplicate_delivery_applies_once,
    a_502_after_a_write_is_repeated_only_under_a_key,
    idempotent_methods_are_repeated,
    a_key_alone_makes_nothing_repeatable,
    only_transient_statuses_are_retried,
    a_caller_or_route_can_say_what_a_repeat_would_do,
    preconditions_count_only_where_they_are_honoured,
    a_busy_answer_frees_a_write_only_where_it_comes_before_work,
    a_server_can_forbid_retries,
    a_classifier_reads_the_body_and_the_caller_still_gets_it,
    classifiers_are_asked_in_order,
);

const NOT_REPEATED: &str = "error unknown, sent 1, stop unsafe-to-repeat, applied 1";
const REPEATED: &str = "201 succeeded, sent 2, applied 2";
const APPLIED_ONCE: &str = "201 succeeded, sent 2, applied 1";

async fn a_plain_write_whose_reply_is_lost_is_not_repeated(via: Via) {
    for name in ["POST", "PATCH", "PURGE"] {
        assert_eq!(via.story(plain(), method(name), [Fault::DropReply]).await, NOT_REPEATED);
    }
    // On a reused connection, it looks just like an idle one being closed.
    let scene = via.scene(plain(), [Fault::Pass, Fault::DropReply]);
    read(scene.call(get()).await.unwrap()).await;
    let story = scene.story(post()).await;
    assert_eq!(story, "error unknown, sent 1, stop unsafe-to-repeat, applied 2");
    assert_eq!(scene.proxy.seen().len(), 2);
}

async fn a_keyed_write_whose_reply_is_lost_applies_once(via: Via) {
    let scene = via.scene(deduping(), [Fault::DropReply]);
    let result = scene.call(post()).await;
    assert_eq!(scene.tell(&result), APPLIED_ONCE);
    let response = result.unwrap();
    assert_eq!(response.headers()["idempotent-replayed"], "true");
    assert_eq!(read(response).await, "done");
}

async fn a_duplicate_delivery_applies_once(via: Via) {
    let story = via.story(deduping(), post(), [Fault::DeliverTwice]).await;
    assert_eq!(story, "201 succeeded, sent 1, applied 1");
}

async fn a_502_after_a_write_is_repeated_only_under_a_key(via: Via) {
    let fault = || [Fault::ReplaceReply(Reply::new(502))];
    let story = via.story(plain(), post(), fault()).await;
    assert_eq!(story, "502 unknown, sent 1, stop unsafe-to-repeat, applied 1");
    assert_eq!(via.story(deduping(), post(), fault()).await, APPLIED_ONCE);
}

async fn idempotent_methods_are_repeated(via: Via) {
    for name in ["GET", "HEAD", "OPTIONS", "PUT", "DELETE", "QUERY"] {
        assert_eq!(via.story(plain(), method(name), [Fault::DropReply]).await, REPEATED, "{name}");
    }
}

async fn a_key_alone_makes_nothing_repeatable(via: Via) {
    let keyed = || post().header("idempotency-key", "op-1");
    assert_eq!(via.story(plain(), keyed(), [Fault::DropReply]).await, NOT_REPEATED);

    let mut exempt = Route::new("/things");
    exempt.keyed = Some(false);
    let policy = deduping().route(exempt);
    assert_eq!(via.story(policy, keyed(), [Fault::DropReply]).await, NOT_REPEATED);
}

async fn only_transient_statuses_are_retried(via: Via) {
    for status in [408, 429, 502, 503, 504] {
        assert_eq!(via.story(deduping(), post(), [Fault::status(status)]).await, APPLIED_ONCE);
    }
    for status in [400, 401, 403, 404, 409, 412, 413, 422, 500, 501, 505] {
        let outcome = if status < 500 { "failed" } else { "unknown" };
        let story = via.story(deduping(), post(), [Fault::status(status)]).await;
        assert_eq!(story, format!("{status} {outcome}, sent 1, stop not-retryable, applied 0"));
    }
    for status in [400, 403] {
        let story = via.story(plain(), get(), [Fault::retry_after(status, millis(1))]).await;
        assert_eq!(story, format!("{status} failed, sent 1, stop not-retryable, applied 0"));
    }
}

async fn a_caller_or_route_can_say_what_a_repeat_would_do(via: Via) {
    let marked = |safety| CallOptions::new().safety(safety);
    let lost = || [Fault::DropReply];
    let repeatable = post().extension(marked(Safety::Repeatable));
    assert_eq!(via.story(plain(), repeatable, lost()).await, REPEATED);
    let write = put().extension(marked(Safety::Write));
    assert_eq!(via.story(plain(), write, lost()).await, NOT_REPEATED);

    let mut search = Route::new("/search");
    search.safety = Some(Safety::Read);
    for (path, story) in [("/search?q=1", REPEATED), ("/searches", NOT_REPEATED)] {
        assert_eq!(via.story(plain().route(search.clone()), post().uri(path), lost()).await, story);
    }
}

async fn preconditions_count_only_where_they_are_honoured(via: Via) {
    for (name, value, story) in [
        ("if-match", r#""v1""#, REPEATED),
        ("if-none-match", "*", REPEATED),
        ("if-match", "*", NOT_REPEATED),
        ("if-match", r#""v1", "v2""#, NOT_REPEATED),
        ("if-match", r#"W/"v1""#, NOT_REPEATED),
        ("if-match", "", NOT_REPEATED),
        ("if-none-match", r#""v1""#, NOT_REPEATED),
    ] {
        let (head, lost) = (|| post().header(name, value), || [Fault::DropReply]);
        assert_eq!(via.story(plain().honours_preconditions(), head(), lost()).await, story);
        assert_eq!(via.story(plain(), head(), lost()).await, NOT_REPEATED);
    }
}

async fn a_busy_answer_frees_a_write_only_where_it_comes_before_work(via: Via) {
    let declared = || plain().refuses_before_work();
    for (status, outcome) in [(429, "failed"), (503, "unknown")] {
        let story = via.story(plain(), post(), [Fault::status(status)]).await;
        assert_eq!(story, format!("{status} {outcome}, sent 1, stop unsafe-to-repeat, applied 0"));
        assert_eq!(via.story(declared(), post(), [Fault::status(status)]).await, APPLIED_ONCE);
        let story = via.story(declared(), post(), repeat(Fault::status(status))).await;
        assert_eq!(story, format!("{status} failed, sent 3, stop attempts, applied 0"));
    }
    for (status, headers) in [(502, &[][..]), (503, &[("request-outcome", "unknown")])] {
        let story = via.story(declared(), post(), [answer(status, headers)]).await;
        assert_eq!(story, format!("{status} unknown, sent 1, stop unsafe-to-repeat, applied 0"));
    }
}

async fn a_server_can_forbid_retries(via: Via) {
    for header in [
        ("should-retry", "false"),
        ("should-retry", "FALSE"),
        ("should-retry", "false, false"),
        ("stripe-should-retry", "false"),
        ("x-should-retry", "false"),
    ] {
        let story = via.story(plain(), get(), [answer(503, &[header])]).await;
        assert_eq!(story, "503 failed, sent 1, stop server-said-no, applied 0", "{header:?}");
    }
    let invited = answer(503, &[("should-retry", "true")]);
    let story = via.story(plain(), post(), [invited]).await;
    assert_eq!(story, "503 unknown, sent 1, stop unsafe-to-repeat, applied 0");
}

async fn a_classifier_reads_the_body_and_the_caller_still_gets_it(via: Via) {
    let out_of_quota = Classifier::reading_body(|result| {
        result.ok()?.body.starts_with(b"insufficient_quota").then_some(Verdict::refused())
    });
    let policy = || plain().classifier(out_of_quota.clone());
    for padding in [0, 1 << 20] {
        let body = format!("insufficient_quota{}", ".".repeat(padding));
        let scene = via.scene(policy(), [Fault::Answer(Reply::new(429).with_body(body.clone()))]);
        let result = scene.call(get()).await;
        assert_eq!(ended(&result), "429 failed, sent 1, stop not-retryable");
        assert!(read(result.unwrap()).await == body);
    }
    let passing = Fault::Answer(Reply::new(429).with_body("slow_down"));
    assert_eq!(via.story(policy(), get(), [passing]).await, APPLIED_ONCE);
}

async fn classifiers_are_asked_in_order(via: Via) {
    let on_500 =
        |verdict| Classifier::new(move |result| (result.ok()?.status == 500).then_some(verdict));
    let policy = || {
        let abstains = Classifier::new(|_| None);
        let flaky = on_500(Verdict::unknown().transient());
        plain().classifier(abstains).classifier(flaky).classifier(on_500(Verdict::refused()))
    };
    assert_eq!(via.story(policy(), get(), [Fault::status(500)]).await, APPLIED_ONCE);
    let story = via.story(policy(), post(), [Fault::status(500)]).await;
    assert_eq!(story, "500 unknown, sent 1, stop unsafe-to-repeat, applied 0");
}

#[tokio::test(start_paused = true)]
async fn a_narrower_route_keeps_the_cautions_of_a_wider_one() {
    let wider = Route { keyed: Some(false), safety: Some(Safety::Write), ..Route::new("/old/") };
    let slow = Route { deadline: Some(secs(60)), ..Route::new("/old/export") };
    let policy = deduping()
        .route(wider)
        .route(slow)
        .keyed("/old/new")
        .safety("/old/set", Safety::Repeatable);
    for (head, attempts) in [
        (post().uri("/old/export"), 1),
        (put().uri("/old/export"), 1),
        (post().uri("/old/new"), 2),
        (put().uri("/old/set"), 2),
    ] {
        let mock = crate::mock::Mock::new([Fault::DropReply]);
        let story = mock.story(policy.clone(), head).await;
        assert_eq!(mock.seen().len(), attempts, "{story}");
    }
}
