//! Two JetStream consumers apply each payment once, however often it is delivered.

use std::{path::Path, time::Duration};

use async_nats::jetstream::{Message, consumer::PullConsumer, message::PublishMessage};
use clap::Parser;
use futures_util::TryStreamExt;
use sqlx::SqliteConnection;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    BoxError,
    dedupe::{Dedupe, Operation},
    once::{Failure, Handled, RunOnce, RunOnceLayer},
    store::SqliteStore,
};
use tower_steady_examples::consumer::jetstream;

const PAYMENTS: u32 = 200;
const RETENTION: Duration = Duration::from_secs(14 * 86_400);

/// Consumes a stream of its own under failures, lost acknowledgements, duplicates and a poison
/// message, and fails if an effect is doubled or lost.
#[derive(Parser)]
struct Args {
    /// A NATS server with JetStream, such as nats://127.0.0.1:4222
    #[arg(long, value_name = "URL")]
    nats: String,
}

/// The handler. Its row commits together with the record of the message.
async fn pay((message, operation): (Message, Operation<SqliteConnection>)) -> Result<(), BoxError> {
    let amount: u32 = serde_json::from_slice(&message.payload)
        .map_err(|_| Failure::permanent("the payload is not an amount"))?;
    let mut transaction = operation.transaction().await?;
    sqlx::query("INSERT INTO payments VALUES ($1)").bind(amount).execute(&mut *transaction).await?;
    if is_first_try_of_every(7, &message) {
        return Err("a failure after the write".into());
    }
    Ok(())
}

async fn consume(file: &Path, consumer: &PullConsumer) -> Result<(), BoxError> {
    let dedupe = Dedupe::transactional(SqliteStore::open(file).await?);
    let once =
        RunOnce::new(dedupe, "payments", RETENTION)?.redeliver_after(Duration::from_millis(50));
    let service = RunOnceLayer::new(once, jetstream::identify).layer(service_fn(pay));

    let mut messages = consumer.stream().max_messages_per_batch(16).messages().await?;
    while let Some(message) = messages.try_next().await? {
        let handled = service.clone().oneshot(message.clone()).await?;
        let number = message.info()?.stream_sequence;
        match &handled {
            Handled::Acknowledge { replayed: true, .. } => println!("{number}: done before"),
            Handled::Acknowledge { .. } if is_first_try_of_every(11, &message) => {
                println!("{number}: done, but the acknowledgement is lost");
                continue;
            }
            Handled::Acknowledge { .. } => {}
            Handled::Redeliver { reason, .. } => println!("{number}: to redeliver: {reason}"),
            Handled::SetAside(reason) => println!("{number}: set aside: {reason}"),
        }
        jetstream::answer(&message, &handled).await?;
    }
    Err("the subscription ended".into())
}

fn is_first_try_of_every(nth: u64, message: &Message) -> bool {
    message.info().is_ok_and(|info| info.delivered == 1 && info.stream_sequence.is_multiple_of(nth))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    run(&Args::parse().nats).await
}

async fn run(url: &str) -> Result<(), BoxError> {
    let broker = async_nats::jetstream::new(async_nats::connect(url).await?);
    let name = format!("payments-{}", uuid::Uuid::now_v7().simple());
    let (mut stream, consumer) = jetstream::open(&broker, &name, Duration::from_secs(1)).await?;
    let publish = async |id: String, payload: String| {
        let message = PublishMessage::build().message_id(id).payload(payload.into());
        Ok::<_, BoxError>(broker.send_publish(format!("{name}.new"), message).await?.await?)
    };
    publish("poison".into(), "not a number".into()).await?;
    for amounts in [1..=PAYMENTS, 1..=5] {
        tokio::time::sleep(Duration::from_millis(300)).await;
        for amount in amounts {
            publish(format!("payment-{amount}"), amount.to_string()).await?;
        }
    }

    let folder = tempfile::tempdir()?;
    let file = folder.path().join("payments.db");
    let pool = SqliteStore::open(&file).await?.pool().clone();
    sqlx::query("CREATE TABLE payments (amount INTEGER)").execute(&pool).await?;
    tokio::select! {
        ended = consume(&file, &consumer) => ended?,
        ended = consume(&file, &consumer) => ended?,
        drained = jetstream::drained(&consumer) => drained?,
    }

    let count = "SELECT count(*), count(DISTINCT amount) FROM payments";
    let (rows, distinct): (u32, u32) = sqlx::query_as(count).fetch_one(&pool).await?;
    let dead = stream.get_last_raw_message_by_subject(&format!("{name}.dead")).await?.payload;
    let stored = stream.info().await?.state.messages;
    broker.delete_stream(&name).await?;
    println!("{stored} messages: {rows} payments, {distinct} distinct; set aside: {dead:?}");
    let right = (rows, distinct) == (PAYMENTS, PAYMENTS) && dead == "not a number";
    if right { Ok(()) } else { Err("an effect was doubled or lost".into()) }
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn each_payment_applies_once() {
    run(&std::env::var("STEADY_NATS_URL").unwrap()).await.unwrap();
}
