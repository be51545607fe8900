//! A call's outcome, from wherever its result has gone.

use std::{error::Error as StdError, io, iter::repeat};

use anyhow::Context as _;
use http::{Request, Response};
use tower::{Layer, ServiceExt, buffer::Buffer, service_fn};
use tower_steady::{
    BoxError, Error, IdempotencyKey, Outcome, OutcomeExt, http::Body, reqwest::ResultExt,
    with_report,
};
use tower_steady_test::{Fault, Proxy};

use crate::{
    mock::{Mock, send},
    reqwest_builder,
    support::*,
};

fn key() -> IdempotencyKey {
    "order-17".parse().unwrap()
}

fn in_doubt() -> Outcome {
    Outcome::Unknown { key: Some(key()) }
}

fn keyed_post() -> http::request::Builder {
    post().header("idempotency-key", "order-17")
}

async fn lost_write() -> Error {
    let mock = Mock::new(repeat(Fault::DropReply));
    send(deduping(), mock, keyed_post(), "hello".into()).await.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn an_error_names_its_dependency_and_operation_but_not_its_key() {
    let (error, id) = (lost_write().await, key().operation_id());
    assert_eq!(
        error.to_string(),
        format!(
            "connection reset (dependency: shop, operation: {id}, outcome: unknown, attempts: 3, \
             stopped by: attempts)"
        )
    );
    assert_eq!((error.dependency(), error.operation_id()), (Some("shop"), Some(id)));
    assert!(!format!("{error:?}").contains("order-17"));
}

#[tokio::test]
async fn a_transport_that_is_never_ready_is_named_too() {
    let (transport, worker) = Buffer::pair(Mock::new([]), 1);
    drop(worker);
    let mut client = plain().build().unwrap().layer(transport);
    let error = client.send(get().body(Body::empty()).unwrap()).await.unwrap_err();
    assert_eq!((error.dependency(), error.outcome()), (Some("shop"), Outcome::NotSent));
    assert_eq!(client.ready().await.map(drop).unwrap_err().dependency(), Some("shop"));
}

#[tokio::test(start_paused = true)]
async fn the_outcome_is_found_in_any_chain() {
    let anyhow = Err::<(), _>(lost_write().await).context("charging").unwrap_err();
    assert_eq!(anyhow.outcome(), in_doubt());

    let boxed: BoxError = io::Error::other(lost_write().await).into();
    assert_eq!(Err::<Response<()>, _>(boxed).outcome(), in_doubt());

    // This wrapper is transparent: its `source` skips the error that it holds.
    let hidden: Box<dyn StdError> =
        reqwest_middleware::Error::middleware(lost_write().await).into();
    assert_eq!(hidden.outcome(), in_doubt());

    let channel = deduping().build().unwrap().tonic(service_fn(async |_| {
        Err::<Response<String>, _>(tonic::ConnectError("no route".into()))
    }));
    let status = channel.oneshot(Request::new(tonic::body::Body::empty())).await.unwrap_err();
    assert_eq!(anyhow::Error::new(status).context("posting").outcome(), Outcome::NotSent);

    assert_eq!(anyhow::anyhow!("no call").outcome(), Outcome::Unknown { key: None });
}

#[tokio::test]
async fn error_for_status_keeps_the_report() {
    let ok = service_fn(async |_| Ok::<_, std::convert::Infallible>(Response::new(String::new())));
    let server = Proxy::to_service(ok, []);
    let client = deduping().build().unwrap().reqwest(reqwest_builder()).unwrap();
    let charge = || client.post(server.url("/?secret")).idempotency_key(key()).send();

    for (faults, outcome) in [
        (vec![Fault::status(400)], Outcome::Failed),
        (vec![Fault::DropReply, Fault::status(400)], in_doubt()),
    ] {
        server.inject(faults.clone());
        let error = charge().await.error_for_status().unwrap_err();
        assert_eq!(error.find::<reqwest::Error>().unwrap().status().unwrap(), 400);
        assert_eq!(
            (error.dependency(), error.operation_id()),
            (Some("shop"), Some(key().operation_id()))
        );
        assert!(!error.to_string().contains("secret"));
        assert_eq!(anyhow::Error::new(error).outcome(), outcome);

        // reqwest's own error holds no report, so it claims nothing, but the call was heard.
        server.inject(faults);
        let heard = with_report(async { charge().await.unwrap().error_for_status() }).await;
        assert_eq!(
            (heard.outcome(), heard.response.outcome()),
            (outcome, Outcome::Unknown { key: None })
        );
    }
    assert_eq!(charge().await.error_for_status().unwrap().status(), 200);
}

/// Makes each call as an SDK does: through a `Buffer`, dropping the report.
async fn heard(calls: Vec<(&str, Fault)>) -> String {
    let mock = Mock::new(calls.iter().map(|call| call.1.clone()).collect::<Vec<_>>());
    let sdk = Buffer::new(plain().max_attempts(1).build().unwrap().layer(mock), 1);
    let work = async {
        for (name, _) in calls {
            _ = sdk.clone().oneshot(method(name).body(Body::empty()).unwrap()).await;
        }
    };
    let report = with_report(with_report(work)).await.report;
    format!("{}, sent {}", report.outcome.as_str(), report.attempts)
}

#[tokio::test(start_paused = true)]
async fn the_calls_inside_some_work_make_one_truthful_report() {
    let (ok, lost, refused) = (Fault::Pass, Fault::DropReply, Fault::status(409));
    for (calls, expected) in [
        (vec![("POST", &ok)], "succeeded, sent 1"),
        (vec![("POST", &refused)], "failed, sent 1"),
        (vec![("POST", &lost), ("POST", &refused)], "unknown, sent 2"),
        (vec![("POST", &ok), ("POST", &refused)], "unknown, sent 2"),
        (vec![("POST", &refused), ("GET", &ok)], "failed, sent 1"),
        (vec![("GET", &lost), ("POST", &ok)], "succeeded, sent 1"),
        (vec![("GET", &ok), ("GET", &lost)], "failed, sent 2"),
        (vec![], "unknown, sent 0"),
    ] {
        let calls: Vec<_> = calls.into_iter().map(|(name, fault)| (name, fault.clone())).collect();
        assert_eq!(heard(calls.clone()).await, expected, "{calls:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_given_up_or_left_running_is_in_doubt() {
    let client = deduping().build().unwrap().layer(Mock::new([HANG, Fault::Pass, HANG]));
    let write = || client.send(keyed_post().body(Body::empty()).unwrap());
    assert_eq!(with_report(tokio::time::timeout(secs(1), write())).await.outcome(), in_doubt());

    let work = async {
        client.send(get().body(Body::empty()).unwrap()).await.unwrap();
        tokio::spawn(write());
        tokio::time::sleep(secs(1)).await;
    };
    assert!(with_report(work).await.outcome().is_unknown());
}
