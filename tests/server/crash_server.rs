//! The server that the crash test kills: `crash-server MODE STORE LEDGER`.
//!
//! Its standard input is the listening socket, so that the port outlives it. In the modes `leased`
//! and `bare` (no dedupe layer), a charge is a line appended to the file `LEDGER`.

use std::{fs::File, io::Write, os::fd::AsFd, time::Duration};

use axum::{Router, http::StatusCode, routing::post};
use tokio::{net::TcpListener, time::sleep};
use tower_steady_core::BoxError;
use tower_steady_dedupe::Dedupe;
use tower_steady_examples::payments;
use tower_steady_server::dedupe::{DedupeLayer, Scope};
use tower_steady_store::{PgStore, RedisStore, SqliteStore};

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
