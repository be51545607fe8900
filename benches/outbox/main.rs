//! How fast one relay empties an outbox on PostgreSQL, and how soon an idle one sends.
//!
//! `cargo bench --bench outbox [-- ENTRIES]` starts its own PostgreSQL. Deliveries take no time, so
//! only the relay and the database are measured.

use std::{future::pending, hint::black_box, sync::Arc, time::Duration};

use sqlx::{Executor, PgConnection, PgPool, query, query_as};
use tokio::{
    sync::{Semaphore, mpsc},
    time::{Instant, sleep},
};
use tower_steady_core::{BoxError, Effect};
use tower_steady_outbox::Outbox;
use tower_steady_store::PgStore;

const DAY: Duration = Duration::from_secs(86_400);
const ROUNDS: usize = 3;

struct Bench {
    pool: PgPool,
    outbox: Outbox<PgConnection>,
    payload: String,
}

impl Bench {
    /// Entries a second for the outbox's relay. Each ordering key has ten entries in a row.
    async fn relay(&self, entries: u32, ordered: bool) -> Result<f64, BoxError> {
        self.pool.execute("TRUNCATE steady_outbox").await?;
        for first in (0..entries).step_by(1000) {
            let mut tx = self.pool.begin().await?;
            for number in first..entries.min(first + 1000) {
                let key = (number / 10).to_be_bytes();
                match ordered {
                    true => self.outbox.add_ordered(&mut tx, key, &self.payload).await?,
                    false => self.outbox.add(&mut tx, &self.payload).await?,
                };
            }
            tx.commit().await?;
        }
        let start = Instant::now();
        self.outbox.relay(async |_, _: String| Effect::Succeeded).drain(DAY).await;
        let rate = f64::from(entries) / start.elapsed().as_secs_f64();
        assert_eq!(self.outbox.backlog().stats().await?, Default::default());
        Ok(rate)
    }

    /// Entries a second that are delivered to 10,000 destinations, or to as many as there are
    /// entries, beside the tenth that hang or refuse.
    async fn with_dead_destinations(&self, entries: u32) -> Result<f64, BoxError> {
        self.pool.execute("TRUNCATE steady_outbox").await?;
        for first in (0..entries).step_by(1000) {
            let mut tx = self.pool.begin().await?;
            for number in first..entries.min(first + 1000) {
                self.outbox.entry(&self.payload).to(number % 10_000).add(&mut tx).await?;
            }
            tx.commit().await?;
        }
        let (healthy, delivered) = (entries - entries.div_ceil(10), Arc::new(Semaphore::new(0)));
        let (counted, start) = (delivered.clone(), Instant::now());
        let relay = self.outbox.relay_with(move |delivery, _: String| {
            let kind = delivery.destination.parse::<u32>().expect("a number") % 20;
            counted.add_permits(usize::from(kind % 10 != 0));
            async move {
                match kind {
                    0 => pending().await,
                    10 => Effect::NotSent,
                    _ => Effect::Succeeded,
                }
            }
        });
        drop(delivered.acquire_many(healthy).await?);
        let rate = f64::from(healthy) / start.elapsed().as_secs_f64();
        relay.drain(Duration::from_secs(1)).await;
        self.pool.execute("TRUNCATE steady_outbox").await?;
        Ok(rate)
    }

    /// Entries a second for the usual hand-written relay, which has one transaction for each row.
    async fn row_at_a_time(&self, entries: u32) -> Result<f64, BoxError> {
        const TABLE: &str = "DROP TABLE IF EXISTS plain; \
            CREATE TABLE plain (id bigserial PRIMARY KEY, payload text NOT NULL)";
        const FILL: &str = "INSERT INTO plain (payload) SELECT $1 FROM generate_series(1, $2)";
        const CLAIM: &str =
            "SELECT id, payload FROM plain ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED";
        let mut connection = self.pool.acquire().await?;
        connection.execute(TABLE).await?;
        query(FILL).bind(&self.payload).bind(i64::from(entries)).execute(&mut *connection).await?;
        let start = Instant::now();
        for _ in 0..entries {
            let mut tx = sqlx::Connection::begin(&mut *connection).await?;
            let (id, payload): (i64, String) = query_as(CLAIM).fetch_one(&mut *tx).await?;
            black_box(payload);
            query("DELETE FROM plain WHERE id = $1").bind(id).execute(&mut *tx).await?;
            tx.commit().await?;
        }
        Ok(f64::from(entries) / start.elapsed().as_secs_f64())
    }

    /// Milliseconds from the start of each `COMMIT` to its delivery, by a relay with a store of its
    /// own that has been idle for long enough to be polling at its slowest.
    async fn latencies(&self) -> Result<Vec<f64>, BoxError> {
        let replica = Outbox::new(PgStore::new(self.pool.clone()).await?, "mail", DAY)?;
        let (sender, mut sent) = mpsc::unbounded_channel();
        let relay = replica.relay(move |_, _: String| {
            sender.send(Instant::now()).expect("the receiver outlives the relay");
            async { Effect::Succeeded }
        });
        let mut latencies = Vec::new();
        for _ in 0..40 {
            let mut tx = self.pool.begin().await?;
            self.outbox.add(&mut tx, &self.payload).await?;
            sleep(Duration::from_millis(rand::random_range(320..570))).await;
            let start = Instant::now();
            tx.commit().await?;
            latencies.push((sent.recv().await.ok_or("no relay")? - start).as_secs_f64() * 1e3);
        }
        relay.drain(DAY).await;
        Ok(latencies)
    }
}

fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), BoxError> {
    let entries = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(10_000);
    let postgres = tower_steady_services::Private::start("postgres");
    let pool = PgPool::connect(&postgres.url).await?;
    let outbox = Outbox::new(PgStore::new(pool.clone()).await?, "mail", DAY)?;
    let bench = Bench { pool, outbox, payload: "x".repeat(200) };

    let mut rates: [Vec<f64>; 6] = Default::default();
    for _ in 0..ROUNDS {
        rates[0].push(bench.row_at_a_time(entries).await?);
        rates[1].push(bench.relay(entries, false).await?);
        rates[2].push(bench.relay(entries * 10, false).await?);
        rates[3].push(bench.relay(entries, true).await?);
        rates[4].push(bench.relay(entries * 10, true).await?);
        rates[5].push(bench.with_dead_destinations(entries * 10).await?);
    }
    let [plain, short, long, ordered, long_ordered, spread] =
        rates.map(|mut it| percentile(&mut it, 50));
    let mut latencies = bench.latencies().await?;
    let [median, slow] = [50, 95].map(|percent| percentile(&mut latencies, percent));

    let verdict = |met| if met { "met" } else { "**missed**" };
    let met = [short >= 2.0 * plain, slow < 20.0, spread >= long / 2.0];
    println!("| Entries/s, backlog | {entries} | {} |\n|---|--:|--:|", entries * 10);
    println!("| Row by row | {plain:.0} | |");
    println!("| The relay | {short:.0} ({:.0}×), {} | {long:.0} |", short / plain, verdict(met[0]));
    println!("| With ordering keys | {ordered:.0} | {long_ordered:.0} |");
    let share = 100.0 * spread / long;
    println!(
        "| 10,000 destinations, a tenth dead | | {spread:.0} ({share:.0}%), {} |",
        verdict(met[2])
    );
    println!(
        "\nCommit to send, idle: median {median:.1} ms, p95 {slow:.1} ms, {}.",
        verdict(met[1])
    );
    println!("\ntargets met: {} of {}", met.iter().filter(|&&met| met).count(), met.len());
    Ok(())
}
