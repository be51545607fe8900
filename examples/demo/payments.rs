//! Sends the same charges three ways over a bad network, and counts what the database holds.

use std::{collections::HashMap, process::ExitCode, time::Duration};

use axum::http::Request;
use clap::Parser;
use futures_util::{StreamExt, stream};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::timeout;
use tower::{Layer, ServiceExt};
use tower_steady::{
    BoxError, IdempotencyKey, Outcome, OutcomeExt, Policy,
    http::{
        Body,
        headers::{IDEMPOTENCY_KEY, key_value},
    },
};
use tower_steady_test::{Fault, Proxy, seeded};

const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(500);

/// Charges cards through a hop that loses replies, resets connections, answers 503 and stalls.
#[derive(Parser)]
struct Args {
    /// How many charges each client sends
    #[arg(long, default_value_t = 1000)]
    charges: u32,
    /// Picks the faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[tokio::main]
async fn main() -> Result<ExitCode, BoxError> {
    let [.., steady] = run(&Args::parse()).await?;
    if steady.twice + steady.false_failures + steady.false_successes > 0 {
        eprintln!("tower-steady charged twice or misreported a charge");
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

async fn run(args: &Args) -> Result<[Tally; 3], BoxError> {
    let http = Client::builder(TokioExecutor::new()).build_http();

    // The usual loop: each try is a new request with a new key, and all but a success is a failure.
    let naive = async |tries, url: &str, amount| {
        for _ in 0..tries {
            let mut request = charge(url, amount);
            request.headers_mut().insert(IDEMPOTENCY_KEY, key_value(&IdempotencyKey::random()));
            let result = timeout(ATTEMPT_TIMEOUT, http.request(request)).await;
            if matches!(result, Ok(Ok(response)) if response.status().is_success()) {
                return Outcome::Succeeded;
            }
        }
        Outcome::Failed
    };

    let steady = Policy::new("payments")
        .deadline(Duration::from_secs(5))
        .attempt_timeout(ATTEMPT_TIMEOUT)
        .dedupe_window(Duration::from_secs(24 * 3600))
        .build()?
        .layer(http.clone());
    let steady =
        async |url: &str, amount| steady.clone().oneshot(charge(url, amount)).await.outcome();

    println!("{} charges, with a fault on 8% of attempts.", args.charges);
    println!("The naive client sends each try as a new request.\n");
    println!(
        "{:14}  charged once  charged twice  reported failed though charged  unknown  attempts",
        ""
    );
    Ok([
        trial("no retries", args, async |url, amount| naive(1, url, amount).await).await?,
        trial("naive retries", args, async |url, amount| naive(3, url, amount).await).await?,
        trial("tower-steady", args, steady).await?,
    ])
}

fn charge(url: &str, amount: u32) -> Request<Body> {
    Request::post(url)
        .header("authorization", "Bearer shop")
        .header("content-type", "application/x-www-form-urlencoded")
        .body(format!("amount={amount}&currency=eur").into())
        .expect("a valid request")
}

#[derive(Debug, Default)]
struct Tally {
    once: usize,
    twice: usize,
    false_failures: usize,
    false_successes: usize,
    unknown: usize,
}

/// Sends each amount from 1 up through `pay`, to a server with an empty database.
async fn trial(
    name: &str,
    args: &Args,
    pay: impl AsyncFn(&str, u32) -> Outcome,
) -> Result<Tally, BoxError> {
    let folder = tempfile::tempdir()?;
    let database = format!("sqlite://{}/payments.db", folder.path().display());
    let server = tower_steady_demo::app(&database, Duration::ZERO).await?;
    let odds = [
        (0.04, Fault::DropReply),
        (0.02, Fault::Reset),
        (0.015, Fault::status(503)),
        (0.005, Fault::StallReply(ATTEMPT_TIMEOUT * 2)),
    ];
    let hop = Proxy::to_service(server.router, seeded(args.seed, odds));

    let url = hop.url("/v1/charges");
    let calls =
        stream::iter(1..=args.charges).map(async |amount| (amount, pay(&url, amount).await));
    let outcomes: Vec<_> = calls.buffer_unordered(16).collect().await;
    server.drain.await;

    let pool = sqlx::SqlitePool::connect(&database).await?;
    let rows = sqlx::query_as("SELECT amount, count(*) FROM charges GROUP BY amount");
    let charged: HashMap<u32, u32> = rows.fetch_all(&pool).await?.into_iter().collect();
    let mut tally = Tally::default();
    for (amount, outcome) in outcomes {
        let times = charged.get(&amount).copied().unwrap_or(0);
        tally.once += usize::from(times == 1);
        tally.twice += usize::from(times > 1);
        match outcome {
            Outcome::Succeeded => tally.false_successes += usize::from(times == 0),
            Outcome::NotSent | Outcome::Failed => tally.false_failures += usize::from(times > 0),
            Outcome::Unknown { .. } => tally.unknown += 1,
        }
    }
    let Tally { once, twice, false_failures, unknown, .. } = tally;
    let attempts = hop.seen().len();
    println!("{name:14}{once:14}{twice:15}{false_failures:32}{unknown:9}{attempts:10}");
    Ok(tally)
}

#[tokio::test]
async fn only_tower_steady_charges_once_and_tells_the_truth() {
    let [none, naive, steady] = run(&Args { charges: 200, seed: 1 }).await.unwrap();
    assert!(none.false_failures > 0 && naive.twice > 0);
    assert_eq!((steady.twice, steady.false_failures, steady.false_successes), (0, 0, 0));
    assert!(steady.once > 0);
}
