//! The rehearsal tool passes a sound handler, and catches each kind of unsound one.

use axum::{Router, http::StatusCode, routing::post};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use sqlx::SqliteConnection;
use tower::Layer;
use tower_steady::{BoxError, Policy, http::Body, server::Operation};
use tower_steady_test::rehearsal::{Finding, Findings, Harm, Rehearsal, Rehearsed, Stage};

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
    /// It takes no notice of the charge's status.
    IgnoresStatus,
    /// It writes its row through the pool, and not in the transaction.
    WritesOutside,
    /// It releases a hold, and takes the 404 of a second release for a failure.
    FailsOnGone,
    /// It sends a text in a step that only an operator can settle, and forgets the price.
    TextsAndForgetsPrice,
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
    let send = async |request| match bank.send(request).await?.status() {
        status if status.is_success() || flaw == Flaw::IgnoresStatus => Ok::<_, BoxError>(()),
        status => Err(status.to_string().into()),
    };
    let price = match flaw {
        Flaw::ForgetsPrice | Flaw::TextsAndForgetsPrice => stage.run(),
        _ => operation.remember("price", async { Ok(stage.run()) }).await?,
    };
    let charge = |card| request("/charges", format!("{card} {price}"));
    match flaw {
        Flaw::BareClient => _ = bare.request(charge("a")).await?,
        Flaw::FallsBackOnAnyError
            if bank.send(charge("a")).await.is_ok_and(|it| it.status() == 200) => {}
        _ => send(charge("b")).await?,
    }
    let row = sqlx::raw_sql("CREATE TABLE IF NOT EXISTS users (id); INSERT INTO users VALUES (1)");
    match flaw {
        Flaw::SkipsMail if stage.run() > 1 => {}
        Flaw::FailsOnGone => {
            send(http::Request::delete(stage.url("/hold")).body(Body::empty())?).await?
        }
        Flaw::TextsAndForgetsPrice => {
            let text =
                async { Ok(bare.request(request("/texts", String::new())).await.map(drop)?) };
            operation.step("text", text).await?;
        }
        _ => send(request("/mail", String::new())).await?,
    }
    match flaw {
        Flaw::WritesOutside => row.execute(stage.store().pool()).await?,
        _ => row.execute(&mut *operation.transaction().await?).await?,
    };
    Ok(())
}

async fn rehearse(flaw: Flaw) -> Result<Rehearsed, Findings> {
    let work = move |stage: Stage| async move {
        let shared = stage.clone();
        let handler = async move |operation| match sign_up(shared, operation, flaw).await {
            Ok(()) => StatusCode::CREATED,
            Err(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        let app = Router::new().route("/charges", post(handler)).layer(layer(stage.dedupe()));
        stage.send(app, crate::support::head("k").body(axum::body::Body::empty())?).await
    };
    Rehearsal::new().allowing_stuck().run(work).await
}

async fn harms(flaw: Flaw) -> Vec<Harm> {
    rehearse(flaw).await.unwrap_err().0.into_iter().map(|finding| finding.harm).collect()
}

#[tokio::test]
async fn a_sound_handler_passes() {
    let rehearsed = rehearse(Flaw::None).await.unwrap();
    assert_eq!(rehearsed.effects, ["POST /charges", "POST /mail"]);
    assert_eq!((rehearsed.scenarios, rehearsed.stuck), (1 + 2 * 6 + 2, 0));
}

#[tokio::test]
async fn a_bare_client_is_caught_doubling_and_unlisted() {
    let harms = harms(Flaw::BareClient).await;
    assert!(harms.contains(&Harm::Doubled) && harms.contains(&Harm::Unlisted), "{harms:?}");
}

#[tokio::test]
async fn a_fallback_after_an_unknown_is_caught_and_its_fault_is_named() {
    let findings = rehearse(Flaw::FallsBackOnAnyError).await.unwrap_err().to_string();
    let line = "Doubled, with lost replies to request 1 (POST /charges) and its retries: \
        effects of POST /charges: 2, and 1 with no fault; fall back only on a definite answer";
    assert!(findings.trim().starts_with(line), "{findings}");
}

#[tokio::test]
async fn a_write_that_a_rerun_leaves_out_is_caught() {
    assert!(harms(Flaw::SkipsMail).await.contains(&Harm::Lost));
}

#[tokio::test]
async fn a_price_that_is_not_remembered_is_caught_even_where_an_operator_is_allowed() {
    for flaw in [Flaw::ForgetsPrice, Flaw::TextsAndForgetsPrice] {
        let findings = rehearse(flaw).await.unwrap_err().0;
        let is_diverged = |it: &Finding| it.harm == Harm::Stuck && it.detail.contains("diverged");
        assert!(findings.iter().any(is_diverged), "{findings:?}");
    }
}

#[tokio::test]
async fn a_status_that_is_ignored_is_caught_as_a_lost_write() {
    assert_eq!(harms(Flaw::IgnoresStatus).await, [Harm::Lost; 3]);
}

#[tokio::test]
async fn a_row_outside_the_transaction_is_caught_doubling() {
    let findings = rehearse(Flaw::WritesOutside).await.unwrap_err().to_string();
    assert!(findings.contains("the table users has 2 rows"), "{findings}");
}

#[tokio::test]
async fn a_delete_whose_404_fails_the_work_is_caught() {
    let findings = rehearse(Flaw::FailsOnGone).await.unwrap_err().to_string();
    assert!(findings.contains("take its 404 as done"), "{findings}");
}
