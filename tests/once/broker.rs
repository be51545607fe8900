//! Two consumer processes on a real JetStream, killed again and again.
//!
//! `STEADY_MESSAGES=10000` gives the long form, and `--nocapture` its figures.

use std::collections::BTreeMap;

use async_nats::jetstream::{AckKind, Context, Message, message::PublishMessage};
use futures_util::StreamExt;
use tokio::{
    io::AsyncReadExt,
    process::Child,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    BoxError,
    dedupe::{Dedupe, Operation},
    once::{Failure, Handled, Reason, RunOnceLayer},
    store::{PgStore, SqliteStore},
};
use tower_steady_examples::consumer::jetstream;
use tower_steady_tests::services::{postgres_schema, variable};

use crate::{
    databases::{Database, Postgres, Sqlite},
    process,
    support::*,
};

const POISON: &str = "not a number";

#[tokio::test]
#[ignore = "needs NATS"]
async fn on_sqlite() {
    if let Some([stream, file]) = process::arguments() {
        let store = SqliteStore::open(file).await.unwrap();
        return consume::<Sqlite>(&stream, Dedupe::transactional(store)).await;
    }
    let database = Sqlite::new().await;
    let file = database.folder.path().join("test.db");
    each_effect_happens_once("broker::on_sqlite", &database, file.to_str().unwrap()).await;
}

#[tokio::test]
#[ignore = "needs NATS and PostgreSQL"]
async fn on_postgres() {
    if let Some([stream, url]) = process::arguments() {
        let store = PgStore::new(sqlx::PgPool::connect(&url).await.unwrap()).await.unwrap();
        return consume::<Postgres>(&stream, Dedupe::transactional(store)).await;
    }
    let url = postgres_schema().await;
    each_effect_happens_once("broker::on_postgres", &Postgres::at(url.clone()).await, &url).await;
}

async fn connect() -> Context {
    async_nats::jetstream::new(async_nats::connect(variable("STEADY_NATS_URL")).await.unwrap())
}

fn is_first_of_every(nth: u64, message: &Message) -> bool {
    let info = message.info().unwrap();
    info.delivered == 1 && info.stream_sequence.is_multiple_of(nth)
}

/// Prints a line, after a dash, for each thing that happens.
async fn consume<D: Database>(stream: &str, dedupe: Dedupe<D::Connection>) {
    let handler = service_fn(async |(message, operation): (Message, Operation<D::Connection>)| {
        let number = serde_json::from_slice(&message.payload).map_err(Failure::permanent)?;
        if is_first_of_every(19, &message) {
            println!("- redelivery forced while running");
            message.ack_with(AckKind::Nak(None)).await?;
        }
        write::<D>(operation, number).await?;
        if is_first_of_every(13, &message) { Err("oops".into()) } else { Ok::<_, BoxError>(()) }
    });
    let once = once(dedupe).redeliver_after(SECOND / 20);
    let service = RunOnceLayer::new(once, jetstream::identify).layer(handler);
    let (_, consumer) = jetstream::open(&connect().await, stream, SECOND).await.unwrap();
    let messages = consumer.stream().max_messages_per_batch(16).messages().await.unwrap();
    let handle = async |message: Result<Message, _>| {
        let message = message.unwrap();
        let handled = service.clone().oneshot(message.clone()).await.unwrap();
        if matches!(handled, Handled::Acknowledge { .. }) && is_first_of_every(17, &message) {
            println!("- acknowledgement lost");
        } else {
            jetstream::answer(&message, &handled).await.unwrap();
        }
        println!("- {}", summary(handled));
    };
    messages.for_each_concurrent(8, handle).await;
}

struct Worker(Child, JoinHandle<String>);

impl Worker {
    fn start(test: &str, stream: &str, store: &str) -> Self {
        let mut child = process::spawn(test, &[stream, store]);
        let (mut output, mut text) = (child.stdout.take().unwrap(), String::new());
        Self(
            child,
            tokio::spawn(
                async move { output.read_to_string(&mut text).await.map(|_| text).unwrap() },
            ),
        )
    }

    async fn kill(mut self, tally: &mut BTreeMap<String, usize>) {
        assert_eq!(self.0.try_wait().unwrap(), None, "a consumer ended by itself");
        self.0.kill().await.unwrap();
        for event in self.1.await.unwrap().lines().filter_map(|line| line.strip_prefix("- ")) {
            *tally.entry(event.to_owned()).or_default() += 1;
        }
    }
}

async fn each_effect_happens_once<D: Database>(test: &str, database: &D, store: &str) {
    let count: i64 = std::env::var("STEADY_MESSAGES").map_or(600, |count| count.parse().unwrap());
    let (broker, name) = (connect().await, format!("test-{:x}", rand::random::<u64>()));
    let (mut stream, consumer) = jetstream::open(&broker, &name, SECOND).await.unwrap();
    for number in 0..=count {
        let payload = if number == 0 { POISON.into() } else { number.to_string() };
        let message =
            PublishMessage::build().message_id(number.to_string()).payload(payload.into());
        broker.send_publish(format!("{name}.new"), message).await.unwrap().await.unwrap();
    }

    let (start, mut tally, kills) = (Instant::now(), BTreeMap::new(), 4.max(count / 250));
    let mut workers = [(); 2].map(|()| Worker::start(test, &name, store));
    let run = async {
        for kill in 1..=kills {
            let due = count * kill / (kills + 1);
            while database.numbers("SELECT count(*) FROM effects").await[0] < due {
                sleep(SECOND / 100).await;
            }
            let next = Worker::start(test, &name, store);
            std::mem::replace(&mut workers[kill as usize % 2], next).kill(&mut tally).await;
        }
        jetstream::drained(&consumer).await.unwrap();
    };
    timeout((60 + count as u32 / 50) * SECOND, run).await.expect("the stream was not drained");
    let took = start.elapsed();
    for worker in workers {
        worker.kill(&mut tally).await;
    }

    assert_eq!(database.rows().await, Vec::from_iter(1..=count));
    let dead = count as u64 + 2..=stream.info().await.unwrap().state.last_sequence;
    assert!(!dead.is_empty());
    for sequence in dead.clone() {
        assert_eq!(stream.get_raw_message(sequence).await.unwrap().payload, POISON);
    }
    assert!(tally["replayed ()"] > 0 && tally["redeliver NotApplied"] > 0, "{tally:?}");
    let deliveries = consumer.get_info().await.unwrap().delivered.consumer_sequence;
    println!(
        "{test}: {count} effects, {deliveries} deliveries, {kills} kills, {} dead letters, \
         {took:.1?}: {tally:?}",
        dead.count()
    );
    broker.delete_stream(name).await.unwrap();
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_redriven_dead_letter_is_the_same_task_with_the_same_age() {
    let (broker, name) = (connect().await, format!("test-{:x}", rand::random::<u64>()));
    let (stream, consumer) = jetstream::open(&broker, &name, 30 * SECOND).await.unwrap();
    let mut messages = consumer.messages().await.unwrap();
    let mut next = async || timeout(10 * SECOND, messages.next()).await.unwrap().unwrap().unwrap();
    let (new, dead) = (format!("{name}.new"), format!("{name}.dead"));
    let publish = PublishMessage::build().message_id("m-1").payload("5".into());
    broker.send_publish(new.clone(), publish).await.unwrap().await.unwrap();

    let mut message = next().await;
    let task = jetstream::identify(&message).unwrap();
    for _redrive in 0..2 {
        jetstream::answer(&message, &Handled::<()>::SetAside(Reason::Mismatch)).await.unwrap();
        let letter = stream.get_last_raw_message_by_subject(&dead).await.unwrap();
        let redrive = broker.publish_with_headers(new.clone(), letter.headers, letter.payload);
        redrive.await.unwrap().await.unwrap();
        message = next().await;
        assert_eq!(jetstream::identify(&message).unwrap(), task);
    }
    broker.delete_stream(name).await.unwrap();
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_message_that_always_fails_ends_among_the_dead_letters() {
    let (broker, name) = (connect().await, format!("test-{:x}", rand::random::<u64>()));
    let (stream, consumer) = jetstream::open(&broker, &name, 30 * SECOND).await.unwrap();
    let publish = PublishMessage::build().message_id("m-1").payload("5".into());
    broker.send_publish(format!("{name}.new"), publish).await.unwrap().await.unwrap();

    let fail = service_fn(async |_| Err::<(), _>(Failure::not_applied("always")));
    let once = leased().redeliver_after(SECOND / 1000);
    let service = RunOnceLayer::new(once, jetstream::identify).layer(fail);
    let mut messages = consumer.messages().await.unwrap().take(100);
    while let Some(message) = timeout(10 * SECOND, messages.next()).await.unwrap() {
        let message = message.unwrap();
        let handled = service.clone().oneshot(message.clone()).await.unwrap();
        jetstream::answer(&message, &handled).await.unwrap();
        if matches!(handled, Handled::SetAside(_)) {
            break;
        }
    }
    let letter = stream.get_last_raw_message_by_subject(&format!("{name}.dead")).await;
    assert_eq!(letter.unwrap().payload, "5");
    broker.delete_stream(name).await.unwrap();
}
