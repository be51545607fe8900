//! Messages, steps, slots, the journal and a retried closure, each around the same one write.

use std::time::SystemTime;

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{BoxError, Effect, IdempotencyKey, Policy};
use tower_steady_dedupe::{Dedupe, Operation};
use tower_steady_load::{CHARGE, median, per_second, rounds};
use tower_steady_once::{RunOnce, RunOnceLayer, Task};
use tower_steady_outbox::journal::Journal;
use tower_steady_store::classify_sqlx;

use crate::{
    columns::cell,
    databases::{Conn, DAY, Database},
};

const OPERATIONS: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Bare,
    Closure,
    Message,
    Layer,
    Step,
    Slot,
    LeasedStep,
    Journal,
}

const KINDS: [(Kind, &str); 8] = [
    (Kind::Bare, "Bare write"),
    (Kind::Closure, "Retried closure"),
    (Kind::Message, "Message, as a call"),
    (Kind::Layer, "Message, as a layer"),
    (Kind::Step, "Step"),
    (Kind::Slot, "Slot"),
    (Kind::LeasedStep, "Step, leased"),
    (Kind::Journal, "Journal"),
];

pub(crate) async fn all<D: Database>(server: &str) {
    let database = D::new(server).await;
    let (pool, store) = (database.pool(), database.store());
    let once = RunOnce::new(Dedupe::transactional(store.clone()), "once", DAY).unwrap();
    let leased = RunOnce::new(Dedupe::leased(store.clone()), "leased", DAY).unwrap();
    let journal = Journal::new(store, "journal", DAY).unwrap();
    let retrier = Policy::new("database").retrier(classify_sqlx).unwrap();
    let bare = async || {
        D::write(&mut *pool.acquire().await?).await;
        Ok::<_, BoxError>(())
    };
    let work = move |operation: Operation<Conn<D>>| -> BoxFuture<Result<(), BoxError>> {
        Box::pin(async move {
            D::write(&mut *operation.transaction().await?).await;
            Ok(())
        })
    };
    let message = |key: &IdempotencyKey| Task::new("acct", key.clone()).payload(CHARGE);
    let layer = RunOnceLayer::new(once.clone(), move |key| Ok(message(key)));
    let service = layer.layer(service_fn(move |(_, operation)| work(operation)));

    let operate = async |kind| -> Result<(), BoxError> {
        let (key, now) = (IdempotencyKey::random(), SystemTime::now());
        let step = || message(&key).issued_at(now).step("charge");
        let handled = match kind {
            Kind::Bare => return bare().await,
            Kind::Closure => return Ok(retrier.run(|_| bare()).await?),
            Kind::Message => once.run(&message(&key), work).await,
            Kind::Layer => service.clone().oneshot(key.clone()).await?,
            Kind::Step => once.run(&step(), work).await,
            Kind::Slot => once.run(&Task::slot(key.as_str(), now), work).await,
            Kind::LeasedStep => leased.run(&step(), |_| bare()).await,
            Kind::Journal => {
                let send = async || (Effect::Succeeded, bare().await);
                return journal.send(&key, &CHARGE, send).await?.response.ok_or("not sent")?;
            }
        };
        Ok(handled.into_result()?)
    };
    let round = async |kind| {
        let start = Instant::now();
        for _ in 0..OPERATIONS {
            operate(kind).await.unwrap();
        }
        start.elapsed().as_nanos() as f64 / f64::from(OPERATIONS)
    };

    let mut times = KINDS.map(|_| Vec::new());
    for _ in 0..rounds() {
        for ((kind, _), times) in KINDS.iter().zip(&mut times) {
            times.push(round(*kind).await);
        }
    }
    for ((kind, name), rate) in KINDS.into_iter().zip(times.map(median).map(per_second)) {
        let commits = database.commits(round(kind)).await as f64 / f64::from(OPERATIONS);
        cell(name, format_args!("{rate:.0} ({commits:.1})"));
    }
}
