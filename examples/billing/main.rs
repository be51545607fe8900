//! Monthly renewals and payouts on three replicas. `docs/billing.md` explains it.
//!
//! `work`, `ledger` and `replica` are the service. `trial` plays its bank and its operator, kills
//! it, deploys a change to it, and checks what is left.

mod ledger;
mod replica;
mod trial;
mod work;

use clap::Parser;
use tower_steady::BoxError;

/// Runs three replicas of a billing service through kills and a deploy. Fails if a charge or a
/// payout is doubled or lost.
#[derive(Parser)]
struct Args {
    /// A postgres:// URL, at which a schema is made and then dropped [default: a temporary SQLite]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// How many subscriptions are renewed
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    subscriptions: u32,
    /// How many times a replica is killed, besides the deploy
    #[arg(long, default_value_t = 40)]
    kills: u32,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    run(Args::parse()).await
}

/// The trial starts this program again for each replica.
async fn run(args: Args) -> Result<(), BoxError> {
    install_tls();
    match std::env::var(replica::CONFIG) {
        Ok(config) => replica::run(serde_json::from_str(&config)?).await,
        Err(_) => trial::run(args).await,
    }
}

fn install_tls() {
    #[allow(deprecated, reason = "every hop is plain HTTP, and ring builds anywhere")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_doubled_or_lost_on_sqlite() {
    run(Args { store: None, subscriptions: 200, kills: 4 }).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn nothing_is_doubled_or_lost_on_postgres() {
    let store = Some(std::env::var("STEADY_POSTGRES_URL").unwrap());
    run(Args { store, subscriptions: 200, kills: 4 }).await.unwrap();
}

#[tokio::test]
async fn a_renewal_survives_its_rehearsal() -> Result<(), BoxError> {
    use tower_steady::once::{RunOnce, Task};
    use tower_steady_test::rehearsal::Rehearsal;

    install_tls();
    let rehearsal = Rehearsal::new().provider(|call| match &*call.path {
        "/price" => Some((200, (500 + call.run).to_string())),
        _ if call.body.contains("expired") => Some((402, "{}".into())),
        _ => None,
    });
    let renewal = rehearsal.run(async |stage| {
        sqlx::raw_sql(ledger::SCHEMA).execute(stage.store().pool()).await?;
        let bank = work::Bank::new(&stage.url(""), false)?;
        let renewals = RunOnce::new(stage.dedupe(), "renewals", replica::RETENTION)?;
        let subscription =
            ledger::Subscription { id: "sub-1".into(), cards: "expired,good".into() };
        let renew = |operation| work::renew(operation, &bank, &subscription);
        Ok(renewals.run(&Task::new("acme", "sub-1".parse()?), renew).await.into_result()?)
    });
    assert_eq!(renewal.await?.effects, ["POST /charges"]);
    Ok(())
}

#[test]
fn the_guide_shows_this_code() {
    let code = [include_str!("work.rs"), include_str!("replica.rs")].concat();
    let listings = include_str!("../../docs/billing.md").split("```rs\n").skip(1);
    let listings: Vec<_> = listings.map(|rest| rest.split_once("```").unwrap().0).collect();
    assert_eq!(listings.iter().filter(|listing| code.contains(*listing)).count(), 3);
}
