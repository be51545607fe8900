//! Relays in processes that are killed, beside transactions that overlap, with a window of zero.
//!
//! `OUTBOX_KILLS=200` sets how many times the two relays are killed, and `OUTBOX_SEED` the seed.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Write,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use futures_util::future::join_all;
use itertools::Itertools;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use sqlx::{Connection, PgPool};
use tokio::{sync::Mutex, time::sleep};
use tower_steady::{
    Effect,
    outbox::{Outbox, Relay, SetAsideReason, store::OutboxWriter},
    store::{PgStore, SqliteStore},
};
use tower_steady_tests::services::postgres_schema;

use crate::{
    databases::{Postgres, Sqlite},
    process,
    support::*,
};

const WRITERS: i64 = 4;
/// Each lane but the first is an ordering key of one of three destinations.
const LANES: usize = 10;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// To send an entry is to append its number to the file at `log`.
fn relay(store: impl OutboxWriter, log: &Path) -> Relay {
    let outbox = Outbox::new(store, "mail", ms(0)).unwrap().lease(ms(300)).unwrap();
    let log = File::options().append(true).open(log).unwrap();
    outbox.relay_with(move |delivery, number: i64| {
        let log = log.try_clone().unwrap();
        async move {
            sleep(ms(number as u64 % 3)).await;
            if number % 41 == 0 && delivery.attempt == 1 {
                return Effect::NotSent;
            }
            (&log).write_all(format!("{number}\n").as_bytes()).unwrap();
            sleep(ms(number as u64 % 7)).await;
            Effect::Succeeded
        }
    })
}

fn sent(log: &Path) -> Vec<i64> {
    fs::read_to_string(log).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

/// Runs transactions until `stop`, and returns the numbers that it committed. Each lane lists its
/// numbers in the order that they were added, whenever they commit.
async fn write<D: OutboxDatabase>(
    database: &D,
    writer: i64,
    lanes: &[Mutex<Vec<i64>>],
    stop: &AtomicBool,
) -> Vec<i64> {
    let mut random =
        Xoshiro256PlusPlus::seed_from_u64(setting("OUTBOX_SEED", 0) * 100 + writer as u64);
    let (outbox, mut connection) = (database.outbox(ms(0)).await, database.connect().await);
    let (mut numbers, mut committed) = ((writer..).step_by(WRITERS as usize), Vec::new());
    while !stop.load(SeqCst) {
        let mut tx = connection.begin_with(D::BEGIN).await.unwrap();
        let added = numbers.by_ref().take(random.random_range(1..4)).collect_vec();
        for number in &added {
            let lane = random.random_range(0..LANES);
            let entry = outbox.entry(number).to(["", "a", "b"][lane % 3]);
            let entry = if lane == 0 { entry } else { entry.ordered_by([lane as u8 / 3]) };
            let mut order = lanes[lane].lock().await;
            entry.add(&mut tx).await.unwrap();
            order.push(*number);
        }
        sleep(ms(random.random_range(0..D::LONGEST_TRANSACTION))).await;
        match random.random_bool(0.9) {
            true => tx.commit().await.map(|()| committed.extend(added)).unwrap(),
            false => tx.rollback().await.unwrap(),
        }
        sleep(ms(random.random_range(0..80))).await;
    }
    committed
}

/// Settles what is in doubt by the log, which no relay may be writing to. Returns how many that was.
async fn reconcile<C: Send + 'static>(outbox: &Outbox<C>, log: &Path) -> usize {
    let (entries, sent) = (set_aside(outbox).await, sent(log));
    for entry in &entries {
        assert_eq!(entry.reason, Some(SetAsideReason::Unknown));
        match sent.contains(&entry.payload().unwrap()) {
            true => outbox.backlog().discard(entry).await.unwrap(),
            false => outbox.backlog().redrive(entry).await.unwrap(),
        }
    }
    entries.len()
}

async fn check<D: OutboxDatabase>(database: D, test: &str, address: &str) {
    let (file, outbox) = (tempfile::NamedTempFile::new().unwrap(), database.outbox(ms(0)).await);
    let (log, lanes, stop) = (file.path(), <[Mutex<_>; LANES]>::default(), AtomicBool::new(false));
    let (kills, mut in_doubt) = (setting("OUTBOX_KILLS", 6), 0);
    let killing = async {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(setting("OUTBOX_SEED", 0));
        for _ in 0..kills {
            let before = sent(log).len();
            let relays = [0, 1].map(|_| process::spawn(test, &[address, log.to_str().unwrap()]));
            until(async || sent(log).len() > before).await;
            for mut relay in relays {
                sleep(ms(random.random_range(0..250))).await;
                relay.kill().await.unwrap();
            }
            in_doubt += reconcile(&outbox, log).await;
        }
        stop.store(true, SeqCst);
    };
    let writing = join_all((0..WRITERS).map(|writer| write(&database, writer, &lanes, &stop)));
    let committed = tokio::join!(writing, killing).0.into_iter().flatten().sorted().collect_vec();
    until(async || {
        relay(database.store().await.unwrap(), log).drain(DAY).await;
        in_doubt += reconcile(&outbox, log).await;
        outbox.backlog().stats().await.unwrap() == Default::default()
    })
    .await;

    let sent = sent(log);
    println!("{} entries, {} kills, {in_doubt} left in doubt", committed.len(), 2 * kills);
    assert_eq!(sent.iter().copied().sorted().collect_vec(), committed, "lost or sent twice");
    let places: HashMap<_, _> = sent.into_iter().zip(0..).collect();
    for lane in lanes.into_iter().skip(1) {
        assert!(
            lane.into_inner().iter().filter_map(|it| places.get(it)).is_sorted(),
            "out of order"
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_sqlite_nothing_is_lost_doubled_or_reordered() {
    if let Some([path, log]) = process::arguments() {
        let _relay = relay(SqliteStore::open(path).await.unwrap(), log.as_ref());
        return sleep(60 * SECOND).await;
    }
    let database = Sqlite::new().await;
    let path = database.folder.path().join("test.db");
    let test = "kills::on_sqlite_nothing_is_lost_doubled_or_reordered";
    check(database, test, path.to_str().unwrap()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn on_postgres_nothing_is_lost_doubled_or_reordered() {
    if let Some([url, log]) = process::arguments() {
        let store = PgStore::new(PgPool::connect(&url).await.unwrap()).await.unwrap();
        let _relay = relay(store, log.as_ref());
        return sleep(60 * SECOND).await;
    }
    let (url, test) =
        (postgres_schema().await, "kills::on_postgres_nothing_is_lost_doubled_or_reordered");
    check(Postgres::at(url.clone()).await, test, &url).await;
}
