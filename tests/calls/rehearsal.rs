//! The rehearsal tool passes a sound handler, and catches each kind of unsound one.

use axum::{Router, body::Body, http::StatusCode, routing::post};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use sqlx::SqliteConnection;
use tower::Layer;
use tower_steady::{BoxError, Policy, server::Operation};
use tower_steady_test::rehearsal::{Findings, Harm, Rehearsal, Rehearsed, Stage};

use crate::support::{layer, secs};

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    /// It calls with no stack, no step and no key.
    BareClient,
    /// It takes a failed charge for a decline, and tries the other card.
    FallsBackOnAnyError,
    /// It takes no notice of whether the mail was sent, and only sends it in the first run.
    SkipsMail,
    ForgetsPrice,
}

async fn sign_up(
    stage: Stage,
    operation: Operation<SqliteConnection>,
    flaw: Flaw,
) -> Result<(), BoxError> {
    let bare = Client::builder(TokioExecutor::new()).build_http();
    let policy = Policy::new("bank").dedupe_window(secs(3600)).max_attempts(2);
    let bank = policy.build()?.layer(bare.clone());
    let request =
        |path, body: String| http::Request::post(stage.url(path)).body(body.into()).unwrap();
    let price = match flaw {
        Flaw::ForgetsPrice => stage.run(),
        _ => operation.remember("price", async { Ok(stage.run()) }).await?,
    };
    let charge = |card| request("/charges", format!("{card} {price}"));
    match flaw {
        Flaw::BareClient => _ = bare.request(charge("a")).await?,
        Flaw::FallsBackOnAnyError if bank.send(charge("a")).await.is_ok() => {}
        _ => _ = bank.send(charge("b")).await?,
    }
    if flaw != Flaw::SkipsMail || stage.run() == 1 {
        bank.send(request("/mail", String::new())).await?;
    }
    Ok(operation.transaction().await.map(drop)?)
}

async fn rehearse(flaw: Flaw) -> Result<Rehearsed, Findings> {
    let work = move |stage: Stage| async move {
        let shared = stage.clone();
        let handler = async move |operation| match sign_up(shared, operation, flaw).await {
            Ok(()) => StatusCode::CREATED,
            Err(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        let app = Router::new().route("/charges", post(handler)).layer(layer(stage.dedupe()));
        stage.send(app, crate::support::head("k").body(Body::empty())?).await
    };
    Rehearsal::new().run(work).await
}

async fn harms(flaw: Flaw) -> Vec<Harm> {
    rehearse(flaw).await.unwrap_err().0.into_iter().map(|finding| finding.harm).collect()
}

#[tokio::test]
async fn a_sound_handler_passes() {
    let rehearsed = rehearse(Flaw::None).await.unwrap();
    assert_eq!(rehearsed.effects, ["POST /charges", "POST /mail"]);
    assert_eq!(rehearsed.scenarios, 1 + 2 * 4 + 2);
}

#[tokio::test]
async fn a_bare_client_is_caught_doubling_and_unlisted() {
    let harms = harms(Flaw::BareClient).await;
    assert!(harms.contains(&Harm::Doubled) && harms.contains(&Harm::Unlisted), "{harms:?}");
}

#[tokio::test]
async fn a_fallback_after_an_unknown_is_caught_and_its_fault_is_named() {
    let findings = rehearse(Flaw::FallsBackOnAnyError).await.unwrap_err().to_string();
    let line = "Doubled, with lost replies to call 1 (POST /charges) and its retries: \
        POST /charges took effect 2 times, and 1 with no fault";
    assert_eq!(findings.trim(), line);
}

#[tokio::test]
async fn a_write_that_a_rerun_leaves_out_is_caught() {
    assert!(harms(Flaw::SkipsMail).await.contains(&Harm::Lost));
}

#[tokio::test]
async fn a_price_that_is_not_remembered_is_caught_as_stuck() {
    let harms = harms(Flaw::ForgetsPrice).await;
    assert!(harms.iter().all(|harm| *harm == Harm::Stuck), "{harms:?}");
}
