//! Checkout across payments, stock and mail. `docs/checkout.md` explains it.
//!
//! `checkout`, `clients`, `server` and `reconcile` are the shop. `rehearsal` plays its customers
//! and its dependencies, kills it, and checks what is left.

mod checkout;
mod clients;
mod database;
mod reconcile;
mod rehearsal;
mod server;

use clap::Parser;
use tower_steady::BoxError;

#[expect(unreachable_pub)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/stock.Stock.rs"));
}

/// Runs two replicas of a shop through kills and faults on every hop. Fails if a charge, a hold or
/// a mail is doubled or lost.
#[derive(Parser)]
struct Args {
    /// A postgres:// URL, at which a schema is made and then dropped [default: a temporary SQLite]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// How many customers check out
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    orders: u32,
    /// How many times a replica is killed, at most once an order
    #[arg(long, default_value_t = 40)]
    kills: u32,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    run(Args::parse()).await
}

/// The rehearsal starts this program again for each replica.
async fn run(args: Args) -> Result<(), BoxError> {
    #[allow(deprecated, reason = "every hop is plain HTTP, and ring builds anywhere")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match std::env::var(server::CONFIG) {
        Ok(config) => server::run(serde_json::from_str(&config)?).await,
        Err(_) => rehearsal::run(args).await,
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_doubled_or_lost_on_sqlite() {
    run(Args { store: None, orders: 120, kills: 4 }).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn nothing_is_doubled_or_lost_on_postgres() {
    let store = Some(std::env::var("STEADY_POSTGRES_URL").unwrap());
    run(Args { store, orders: 120, kills: 4 }).await.unwrap();
}

#[test]
fn the_guide_shows_this_handler_and_it_is_short() {
    let (_, from_handler) = include_str!("../../docs/checkout.md").split_once("```rs\n").unwrap();
    let (handler, _) = from_handler.split_once("```").unwrap();
    assert!(include_str!("checkout.rs").contains(handler) && handler.lines().count() < 40);
}
