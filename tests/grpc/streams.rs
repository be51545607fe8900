//! Responses whose status comes after their head.

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tonic::{Code, Request};
use tower_steady::{Context, Outcome, OutcomeExt, Stop};
use tower_steady_test::{Fault, Proxy};

use crate::support::*;

#[tokio::test]
async fn a_status_in_trailers_is_reported_and_not_retried() {
    for (method, code, outcome, stop) in [
        (GET, Code::Unavailable, Outcome::Failed, Stop::UnsafeToRepeat),
        (PUT, Code::Unavailable, UNKNOWN, Stop::UnsafeToRepeat),
        (SEND, Code::NotFound, Outcome::Failed, Stop::NotRetryable),
    ] {
        let client = Script::new([fail_after(0, code)]).client(policy());
        let handler = Context::detached();
        let status = handler.scope(client.call(method)).await.unwrap_err();
        assert_eq!(handler.may_have_applied(), outcome.is_unknown());
        assert_eq!((status.code(), summary(&status)), (code, (outcome, 1, Some(stop))));
    }
}

#[tokio::test]
async fn a_stream_is_never_restarted_after_a_message() {
    let script = Script::new([fail_after(2, Code::Unavailable)]);
    let request = Request::new(stream::iter([String::new()]));
    let stream = script.client(policy()).streaming(GET, request).await.unwrap().into_inner();
    let items: Vec<_> = stream.map(|item| item.map_err(|status| status.code())).collect().await;
    assert_eq!(items, [Ok("m1".into()), Ok("m2".into()), Err(Code::Unavailable)]);
    assert_eq!(script.seen().len(), 1);
}

#[tokio::test]
async fn an_open_stream_is_replayed_from_its_start_and_then_flows_both_ways() {
    for policy in [policy(), policy().collect_up_to(1 << 20)] {
        let script = Script::new([fail(Code::Unavailable)]);
        let (sender, mut receiver) = mpsc::unbounded_channel();
        sender.send("first".to_owned()).unwrap();
        let request = Request::new(stream::poll_fn(move |cx| receiver.poll_recv(cx)));
        let mut reply = script.client(policy).streaming(PUT, request).await.unwrap();
        assert_eq!(reply.get_mut().message().await.unwrap().unwrap(), "first");
        sender.send("second".to_owned()).unwrap();
        assert_eq!(reply.get_mut().message().await.unwrap().unwrap(), "second");

        assert_eq!(summary(&reply), (UNKNOWN, 2, None));
        drop(sender);
        assert_eq!(reply.get_mut().message().await.unwrap(), None);
        assert_eq!(summary(&reply), (Outcome::Succeeded, 2, None));
    }
}

#[tokio::test]
async fn a_reply_cut_short_is_unknown_with_its_key() {
    let script = Script::new([]);
    let proxy = Proxy::to_service(script.routes(), [Fault::CutBody]);
    let status = Client::new(policy(), proxy.address()).call(POST).await.unwrap_err();
    let key = script.seen()[0].header("idempotency-key").unwrap().parse().ok();
    assert_eq!(summary(&status), (Outcome::Unknown { key }, 1, Some(Stop::UnsafeToRepeat)));
}

#[tokio::test]
async fn a_deadline_in_mid_stream_is_deadline_exceeded() {
    let script = Script::new([Step::HangAfter(2)]);
    let (messages, status) = script.client(policy().deadline(ms(400))).until_error(POST).await;
    assert_eq!((messages.len(), status.code()), (2, Code::DeadlineExceeded));
    let key = script.seen()[0].header("idempotency-key").unwrap().parse().ok();
    assert_eq!(summary(&status), (Outcome::Unknown { key }, 1, Some(Stop::Deadline)));
}

#[tokio::test]
async fn a_dropped_stream_is_not_counted_a_success() {
    let client = Script::new([Step::HangAfter(1)]).client(policy());
    let reply = client.streaming(SEND, Request::new(stream::iter([String::new()]))).await;
    assert!(reply.outcome().is_unknown());
    drop(reply);
    let totals = client.stack.budget().totals();
    assert_eq!((totals.succeeded, totals.unknown), (0, 1));
}

#[tokio::test]
async fn a_reply_too_large_to_send_is_no_refusal() {
    // tonic and the other gRPC libraries give these codes after the handler has done its work.
    for code in [Code::OutOfRange, Code::ResourceExhausted] {
        for policy in [policy(), policy().collect_up_to(1000)] {
            let client = Script::new([fail_after(0, code), fail(code)]).client(policy);
            assert_eq!(client.call(SEND).await.outcome(), UNKNOWN);
            assert_eq!(client.call(SEND).await.outcome(), UNKNOWN);
        }
    }
}

#[tokio::test]
async fn a_refusal_in_mid_stream_does_not_undo_the_earlier_messages() {
    for policy in [policy(), policy().collect_up_to(1000)] {
        for (sent, step, outcome) in [
            (1, fail(Code::InvalidArgument), Outcome::Failed),
            (3, fail(Code::InvalidArgument), UNKNOWN),
            (3, fail_after(0, Code::InvalidArgument), UNKNOWN),
            (1, fail_after(2, Code::InvalidArgument), UNKNOWN),
        ] {
            let client = Script::new([step]).client(policy.clone());
            let request = Request::new(stream::iter(vec![String::from("line"); sent]));
            let status = match client.streaming(SEND, request).await {
                Ok(reply) => {
                    reply.into_inner().filter_map(async |item| item.err()).boxed().next().await
                }
                Err(status) => Some(status),
            };
            assert_eq!(status.unwrap().outcome(), outcome, "{sent} sent");
        }
    }
}

#[tokio::test]
async fn an_abort_under_a_used_key_may_mean_that_its_first_call_still_runs() {
    let mut request = Request::new(String::new());
    request.metadata_mut().insert("idempotency-key", "k".parse().unwrap());
    let client = Script::new([fail(Code::Aborted), fail(Code::Aborted)]).client(policy());
    assert_eq!(client.call(POST).await.outcome(), Outcome::Failed);
    assert_eq!(summary(&client.unary(POST, request).await), (Outcome::Succeeded, 2, None));
}
