//! The server that the crash test kills: `crash-server MODE STORE LEDGER`.
//!
//! Its standard input is the listening socket, so that the port outlives it. In the modes `leased`
//! and `bare` (no dedupe layer), a charge is a line appended to the file `LEDGER`. In a mode that
//! is named after a PostgreSQL library's feature, it is a row of the table `ledger`.

use std::{fs::File, io::Write, os::fd::AsFd, time::Duration};

use axum::{Router, http::StatusCode, routing::post};
use tokio::{net::TcpListener, time::sleep};
use tower_steady_core::BoxError;
use tower_steady_dedupe::Dedupe;
use tower_steady_examples::payments;
use tower_steady_server::dedupe::{DedupeLayer, Scope, Tx};
use tower_steady_store::{PgStore, RedisStore, SqliteStore};
use tower_steady_tests::libraries::Library;

const WORK: Duration = Duration::from_millis(5);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let [_, mode, store, ledger] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: crash-server MODE STORE LEDGER".into());
    };
    let app = loop {
        // The test may be restarting the database.
        match app(mode, store, ledger.clone()).await {
            Ok(app) => break app,
            Err(error) => eprintln!("crash-server: {error}"),
        }
        sleep(Duration::from_millis(100)).await;
    };
    let socket = std::net::TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    println!("ready");
    Ok(axum::serve(TcpListener::from_std(socket)?, app).await?)
}

async fn app(mode: &str, store: &str, ledger: String) -> Result<Router, BoxError> {
    let charge = async move |body: String| {
        sleep(WORK).await;
        let mut ledger = File::options().append(true).create(true).open(ledger).unwrap();
        ledger.write_all(format!("{body}\n").as_bytes()).unwrap();
        sleep(WORK).await;
        StatusCode::CREATED
    };
    let bare = Router::new().route("/v1/charges", post(charge));
    let dedupe = match (mode, store.split_once("://")) {
        ("bare", _) => return Ok(bare),
        ("postgres", _) => return on::<sqlx::PgConnection>(store).await,
        #[cfg(feature = "drivers")]
        ("tokio-postgres", _) => return on::<tower_steady_store::TokioPostgresClient>(store).await,
        #[cfg(feature = "drivers")]
        ("diesel-async", _) => return on::<diesel_async::AsyncPgConnection>(store).await,
        #[cfg(feature = "drivers")]
        ("sea-orm", _) => return on::<sea_orm::DatabaseTransaction>(store).await,
        ("transactional", _) => return Ok(payments::app(store, WORK).await?.router),
        (_, Some(("sqlite", path))) => Dedupe::leased(SqliteStore::open(path).await?),
        (_, Some(("redis", _))) => {
            Dedupe::leased(RedisStore::new(redis::Client::open(store)?).await?)
        }
        _ => Dedupe::leased(PgStore::new(sqlx::PgPool::connect(store).await?).await?),
    };
    let dedupe = dedupe.lease(Duration::from_millis(500))?;
    Ok(bare.layer(DedupeLayer::new(dedupe, "requests", Scope::single_tenant())))
}

async fn on<C: Library>(url: &str) -> Result<Router, BoxError> {
    let charge = |mut tx: Tx<C>, body: String| async move {
        let written = tx.run(&format!("INSERT INTO ledger VALUES ($body${body}$body$)")).await;
        sleep(WORK).await;
        written.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::CREATED)
    };
    let dedupe = Dedupe::transactional(C::store(url, 8).await?);
    let layer = DedupeLayer::new(dedupe, "requests", Scope::single_tenant());
    Ok(Router::new().route("/v1/charges", post(charge)).layer(layer))
}
