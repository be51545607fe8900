//! Transactional mode, on SQLite and on PostgreSQL.

use std::time::Duration;

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures_util::future::join_all;
use http::StatusCode;
use tokio::time::{sleep, timeout};
use tower_steady_core::{
    Safety,
    internal::{CallScope, next_key},
};
use tower_steady_dedupe::{Dedupe, Status};
use tower_steady_server::dedupe::{NotApplied, Tx};

use crate::{
    databases::{Database, on_each_database},
    support::*,
};

on_each_database! {
    a_write_and_its_record_commit_together,
    duplicates_on_two_instances_write_once,
    a_caller_that_hangs_up_does_not_stop_the_commit,
    each_reply_commits_what_it_should,
    a_redirect_that_asks_for_a_resend_commits_and_is_unknown,
    a_panic_or_a_timeout_rolls_back,
    a_failure_that_never_took_the_transaction_is_recorded,
    a_handlers_own_transaction_nests,
    a_refusal_after_a_failed_statement_is_recorded,
    a_rerun_repeats_its_child_keys_and_never_claims_to_have_failed,
    a_handlers_own_doubt_is_passed_on,
    no_failure_frees_the_key_after_an_unkeyed_call,
    a_transaction_kept_past_the_reply_commits_nothing,
    a_flood_of_duplicates_holds_no_connections,
}

/// Writes a row and takes `work`. Its first run ends as `first` says, and later ones succeed.
fn writing<D: Database>(
    dedupe: Dedupe<D::Connection>,
    work: Duration,
    first: impl Fn(&mut Tx<D::Connection>) -> Response + Clone + Send + Sync + 'static,
) -> (Router, Runs) {
    app(layer(dedupe), move |runs: State<Runs>, mut tx: Tx<D::Connection>| async move {
        let run = runs.add();
        D::write(&mut tx, run as i64).await;
        sleep(work).await;
        if run == 1 { first(&mut tx) } else { StatusCode::CREATED.into_response() }
    })
}

fn created<C>(_: &mut Tx<C>) -> Response {
    StatusCode::CREATED.into_response()
}

async fn a_write_and_its_record_commit_together<D: Database>(database: D) {
    let dedupe = database.instance().await;
    let id = layer(dedupe.clone()).record_id("acme", &"k".parse().unwrap());
    let (app, runs) = writing::<D>(dedupe.clone(), millis(500), created);
    let running = start(&app, "k", millis(0)).await;
    runs.reach(1).await;
    assert_eq!((database.rows().await, dedupe.get(&id).await.unwrap()), (vec![], None));
    assert_eq!(dedupe.status(&id).await.unwrap(), Status::Running);
    assert_eq!(running.await.unwrap().summary(), "201");
    assert_eq!(database.rows().await, [1]);

    let (restarted, _) = writing::<D>(database.instance().await, millis(0), created);
    assert_eq!(ask(&restarted, "k").await, "201 replayed");
    assert_eq!(send(&restarted, typed("k", "text/plain", "other")).await.status, 422);
    let unkeyed = http::Request::put("/charges").body(Body::empty()).unwrap();
    assert_eq!(send(&restarted, unkeyed).await.summary(), "400 missing-key");
    assert_eq!(database.rows().await, [1]);
}

async fn duplicates_on_two_instances_write_once<D: Database>(database: D) {
    let instances = [database.instance().await, database.instance().await];
    let instances = instances.map(|dedupe| writing::<D>(dedupe, millis(100), created));
    let replies = join_all((0..50).map(|n| send(&instances[n % 2].0, post("k")))).await;
    assert!(replies.iter().all(|reply| reply.status == 201), "{replies:?}");
    assert_eq!(instances[0].1.count() + instances[1].1.count(), 1);
    assert_eq!(database.rows().await, [1]);
}

async fn a_caller_that_hangs_up_does_not_stop_the_commit<D: Database>(database: D) {
    let (app, runs) = writing::<D>(database.instance().await, millis(200), created);
    let caller = start(&app, "k", millis(0)).await;
    runs.reach(1).await;
    caller.abort();
    assert_eq!(ask(&app, "k").await, "201 replayed");
    assert_eq!(database.rows().await, [1]);
}

async fn each_reply_commits_what_it_should<D: Database>(database: D) {
    let dedupe = database.instance().await;
    for (status, keep, retried, rows) in [
        (303, false, "303 replayed", &[1][..]),
        (402, false, "402 replayed", &[]),
        (402, true, "402 replayed", &[1]),
        (401, false, "201", &[2]),
        (403, false, "201", &[2]),
        (408, false, "201", &[2]),
        (425, false, "201", &[2]),
        (429, false, "201", &[2]),
        (429, true, "429 replayed", &[1]),
        (500, false, "201", &[2]),
        (503, true, "201", &[2]),
    ] {
        let (app, _) = writing::<D>(dedupe.clone(), millis(0), move |tx| {
            if keep {
                tx.keep_writes();
            }
            StatusCode::from_u16(status).unwrap().into_response()
        });
        let key = format!("{status}-{keep}");
        let first = send(&app, post(&key)).await;
        assert_eq!(first.status, status);
        assert_eq!(
            first.header("request-outcome") == "unknown",
            status >= 500 || status == 408,
            "{key}"
        );
        assert_eq!(ask(&app, &key).await, retried, "{key}");
        assert_eq!(database.rows().await, rows, "{key}");
        database.execute("DELETE FROM effects").await;
    }
}

async fn a_redirect_that_asks_for_a_resend_commits_and_is_unknown<D: Database>(database: D) {
    let dedupe = database.instance().await;
    let route = layer(dedupe.clone()).status_route();
    for (code, marked, state, retried, rows) in [
        (302, false, "unknown", "302 replayed", [1]),
        (303, true, "succeeded", "303 replayed", [1]),
        (301, false, "unknown", "301 replayed", [1]),
        (307, false, "unknown", "307 replayed", [1]),
        (308, false, "unknown", "308 replayed", [1]),
        (301, true, "absent", "201", [2]),
        (307, true, "absent", "201", [2]),
    ] {
        let (app, _) = writing::<D>(dedupe.clone(), millis(0), move |_| {
            (StatusCode::from_u16(code).unwrap(), marked.then_some(NotApplied), ()).into_response()
        });
        let key = format!("{code}-{marked}");
        let first = send(&app, post(&key)).await;
        assert_eq!(send(&route, post(&key)).await.json()["state"], state, "{key}");
        assert_eq!(first.header("request-outcome") == "unknown", state == "unknown", "{key}");
        assert_eq!(ask(&app, &key).await, retried, "{key}");
        assert_eq!(database.rows().await, rows, "{key}");
        database.execute("DELETE FROM effects").await;
    }
}

async fn a_panic_or_a_timeout_rolls_back<D: Database>(database: D) {
    let dedupe = database.instance().await;
    let panics = writing::<D>(dedupe.clone(), millis(0), |_| panic!("after the write"));
    let stalls = writing::<D>(dedupe.clone().work_limit(millis(500)).unwrap(), secs(60), created);
    for (key, (app, _)) in [("panics", panics), ("stalls", stalls)] {
        let reply = send(&app, post(key)).await;
        assert_eq!(
            (&*reply.summary(), reply.header("request-outcome")),
            ("500 handler-failed", "unknown")
        );
        assert_eq!(ask(&writing::<D>(dedupe.clone(), millis(0), created).0, key).await, "201");
    }
    assert_eq!(database.rows().await, [1, 1]);
}

async fn a_failure_that_never_took_the_transaction_is_recorded<D: Database>(database: D) {
    let dedupe = database.instance().await.work_limit(millis(200)).unwrap();
    let (app, runs) = app(layer(dedupe), async |runs: State<Runs>| match runs.add() {
        1 => StatusCode::BAD_GATEWAY,
        2 => panic!("after an effect elsewhere"),
        _ => std::future::pending().await,
    });
    let unknown = "500 outcome-unknown";
    for (key, expected) in
        [("1", ["502", "502 replayed"]), ("2", [unknown; 2]), ("3", [unknown; 2])]
    {
        assert_eq!([ask(&app, key).await, ask(&app, key).await], expected);
    }
    assert_eq!(runs.count(), 3);
}

async fn a_handlers_own_transaction_nests<D: Database>(database: D) {
    use sqlx::Connection;
    let handler = |runs: State<Runs>, mut tx: Tx<D::Connection>| async move {
        let mut inner = tx.begin().await.unwrap();
        D::write(&mut inner, runs.add() as i64).await;
        inner.commit().await.unwrap();
        D::write(&mut tx.begin().await.unwrap(), -1).await;
        if runs.count() < 3 { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::CREATED }
    };
    let (app, _) = app(layer(database.instance().await), handler);
    for expected in ["500", "500", "201", "201 replayed"] {
        assert_eq!(ask(&app, "k").await, expected);
    }
    assert_eq!(database.rows().await, [3]);
}

async fn a_refusal_after_a_failed_statement_is_recorded<D: Database>(database: D) {
    let (app, _) = app(layer(database.instance().await), |mut tx: Tx<D::Connection>| async move {
        D::write(&mut tx, 1).await;
        D::try_on(&mut tx, "INSERT INTO effects VALUES (NULL)").await.unwrap_err();
        StatusCode::CONFLICT
    });
    assert_eq!([ask(&app, "k").await, ask(&app, "k").await], ["409", "409 replayed"]);
    assert_eq!(database.rows().await, [0; 0]);
}

async fn a_rerun_repeats_its_child_keys_and_never_claims_to_have_failed<D: Database>(database: D) {
    let (app, _) = app(layer(database.instance().await), |_: Tx<D::Connection>| async {
        CallScope::current().begin_call(Safety::Write, false, || true).set_retrying(true);
        (StatusCode::BAD_GATEWAY, next_key(&[b"psp"]).as_str().to_owned())
    });
    let [first, rerun, other] =
        [send(&app, post("k")).await, send(&app, post("k")).await, send(&app, post("j")).await];
    assert_eq!(
        (first.header("request-outcome"), first.header("should-retry")),
        ("unknown", "false")
    );
    assert_eq!(rerun.summary(), "502");
    assert!(first.body == rerun.body && first.body != other.body);
}

async fn a_handlers_own_doubt_is_passed_on<D: Database>(database: D) {
    let doubt =
        |_: &mut _| (StatusCode::BAD_GATEWAY, [("request-outcome", "unknown")]).into_response();
    let (app, _) = writing::<D>(database.instance().await, millis(0), doubt);
    assert_eq!(send(&app, post("k")).await.header("request-outcome"), "unknown");
}

async fn no_failure_frees_the_key_after_an_unkeyed_call<D: Database>(database: D) {
    let handler = |runs: State<Runs>, request: Request| async move {
        let mut tx = Tx::<D::Connection>::take(request.extensions()).await.unwrap();
        D::write(&mut tx, 1).await;
        send_mail(&runs).await;
        match request.headers()["idempotency-key"].to_str().unwrap() {
            "fails" => StatusCode::SERVICE_UNAVAILABLE.into_response(),
            "defers" => StatusCode::TOO_MANY_REQUESTS.into_response(),
            "vouches" => (StatusCode::SERVICE_UNAVAILABLE, NotApplied, ()).into_response(),
            "cannot commit" => {
                D::try_on(&mut tx, "DROP TABLE steady_records").await.unwrap();
                StatusCode::CREATED.into_response()
            }
            _ => panic!("after the mail"),
        }
    };
    let (app, mails) = app(layer(database.instance().await), handler);
    let unknown = "500 outcome-unknown";
    for (key, expected) in [
        ("fails", ["503", "503 replayed"]),
        ("defers", ["429", "429 replayed"]),
        ("vouches", ["503", unknown]),
        ("panics", [unknown; 2]),
        ("cannot commit", [unknown; 2]),
    ] {
        assert_eq!([ask(&app, key).await, ask(&app, key).await], expected, "{key}");
    }
    assert_eq!((mails.count(), database.rows().await), (5, vec![]));
}

async fn a_transaction_kept_past_the_reply_commits_nothing<D: Database>(database: D) {
    let dedupe = database.instance().await;
    let impatient = dedupe.clone().store_timeout(millis(500)).unwrap();
    let (leaky, _) = app(layer(impatient), |request: Request| async move {
        let mut tx = Tx::<D::Connection>::take(request.extensions()).await.unwrap();
        D::write(&mut tx, -1).await;
        tokio::spawn(async move {
            sleep(secs(1)).await;
            drop(tx);
        });
    });
    assert_eq!(ask(&leaky, "k").await, "503 store-unavailable");
    assert_eq!(ask(&writing::<D>(dedupe, millis(0), created).0, "k").await, "201");
    assert_eq!(database.rows().await, [1]);
}

async fn a_flood_of_duplicates_holds_no_connections<D: Database>(database: D) {
    let dedupe = database.instance().await.wait(secs(60));
    let release = std::sync::Arc::new(tokio::sync::Notify::new());
    let released = release.clone();
    let (slow, runs) = app(layer(dedupe.clone()), move |runs: State<Runs>| async move {
        runs.add();
        released.notified().await;
    });
    let flood = tokio::spawn(join_all((0..500).map(|_| send(&slow, post("hot")))));
    runs.reach(1).await;
    let (quick, _) = writing::<D>(dedupe, millis(0), created);
    for key in 0..20 {
        assert_eq!(timeout(secs(20), ask(&quick, &key.to_string())).await.unwrap(), "201");
    }
    release.notify_one();
    assert!(flood.await.unwrap().iter().all(|reply| reply.status == 200));
    assert_eq!(runs.count(), 1);
}
