//! The four layers, added one at a time, on a request type that is not HTTP.

use std::{
    collections::HashSet,
    convert::Infallible,
    iter,
    sync::{Arc, Mutex},
    time::Duration,
};

use clap::Parser;
use futures_util::future::join_all;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_steady::{
    BoxError, Budget, BudgetLayer, DeadlineLayer, IdempotencyKey, IdempotencyKeyLayer, Outcome,
    OutcomeExt, Reported, RetryLayer, Stop, Verdict, retry::Cloned,
};
use tower_steady_test::{Fault, FaultLayer, Injected};

/// Sends transfers to a bank over a bad link, and shows what each layer adds. Fails if a transfer
/// is booked twice or lost.
#[derive(Parser)]
struct Args {}

#[derive(Clone)]
struct Transfer {
    cents: u64,
    key: Option<IdempotencyKey>,
}

/// Books each key once.
#[derive(Default)]
struct Bank {
    keys: HashSet<IdempotencyKey>,
    booked: Vec<u64>,
}

impl Bank {
    fn book(&mut self, transfer: Transfer) {
        if transfer.key.is_none_or(|key| self.keys.insert(key)) {
            self.booked.push(transfer.cents);
        }
    }
}

/// What the retry layer must know of this service: a refusal proves that nothing was sent. Any
/// other error is taken to be transient, and to have perhaps applied.
fn protocol() -> Cloned<Transfer, (), Reported<()>> {
    Cloned::new().reported().classifier(|result| {
        let refused = result.err()?.find::<Injected>()?.0 == Fault::Refuse;
        refused.then_some(Verdict::not_sent().transient())
    })
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    Args::parse();
    run().await
}

async fn run() -> Result<(), BoxError> {
    let bank = Arc::new(Mutex::new(Bank::default()));
    let (link, books) = (FaultLayer::new([]), bank.clone());
    let transport = link.layer(service_fn(move |transfer| {
        books.lock().unwrap().book(transfer);
        async { Ok::<_, Infallible>(()) }
    }));
    let transfer = |cents| Transfer { cents, key: None };

    let retry = RetryLayer::new(protocol());
    let client = retry.layer(transport.clone());
    link.inject([Fault::Refuse]);
    let report = client.clone().oneshot(transfer(100)).await.report();
    println!("RetryLayer repeats what was never sent\n    {report}");
    assert_eq!((report.outcome, report.attempts), (Outcome::Succeeded, 2));

    link.inject([Fault::DropReply]);
    let report = client.oneshot(transfer(200)).await.report();
    println!("but not a write whose reply was lost\n    {report}");
    assert!(report.outcome.is_unknown() && report.stop == Some(Stop::UnsafeToRepeat));

    let key = IdempotencyKeyLayer::field("bank", |transfer: &mut Transfer| &mut transfer.key)
        .dedupe_window(Duration::from_secs(24 * 3600));
    let client = ServiceBuilder::new().layer(&key).layer(&retry).service(transport.clone());
    link.inject([Fault::DropReply]);
    let report = client.oneshot(transfer(300)).await.report();
    println!("IdempotencyKeyLayer makes that write safe to repeat\n    {report}");
    assert_eq!((report.outcome, report.attempts), (Outcome::Succeeded, 2));

    let budget = Budget::builder().name("bank").build()?;
    let client = ServiceBuilder::new()
        .layer(DeadlineLayer::new(Duration::from_secs(1)))
        .layer(key)
        .layer(BudgetLayer::new(budget.clone()))
        .layer(retry)
        .service(transport);
    link.inject([Fault::StallReply(Duration::from_secs(60))]);
    let report = client.clone().oneshot(transfer(400)).await.report();
    println!("DeadlineLayer ends a call that hangs, and keeps its key\n    {report}");
    assert_eq!(report.stop, Some(Stop::Deadline));
    let Outcome::Unknown { key } = report.outcome else { panic!("it may have been booked") };

    let report = client.clone().oneshot(Transfer { cents: 400, key }).await.report();
    println!("so that sending it again settles it\n    {report}");
    assert_eq!(report.outcome, Outcome::Succeeded);

    link.inject(iter::repeat(Fault::Reset));
    join_all((0..1000).map(|_| client.clone().oneshot(transfer(500)))).await;
    let retries = budget.totals().retries;
    println!("BudgetLayer holds retries back in an outage\n    1000 calls, {retries} retries");
    assert!(retries <= 210);

    let booked = &bank.lock().unwrap().booked;
    println!("The bank booked {booked:?}");
    assert_eq!(booked, &[100, 200, 300, 400]);
    Ok(())
}

#[tokio::test]
async fn each_transfer_is_booked_once() {
    run().await.unwrap();
}
