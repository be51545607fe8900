//! How long healthy destinations wait beside ones that hang, refuse or flood the outbox.
//!
//! `cargo bench --bench webhooks [-- FLOOD]` starts its own PostgreSQL. Deliveries go through a
//! stack and reqwest to a server on loopback, in this process.

use std::{
    collections::HashMap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Router, extract::Path, http::StatusCode, routing::post};
use peak_alloc::PeakAlloc;
use rand::{SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};
use sqlx::{Database, PgPool, Pool};
use tokio::time::{Instant, interval, sleep};
use tower_steady::{
    BoxError, Budget, Effect, Policy,
    outbox::{Outbox, Relay, effect_of},
};
use tower_steady_store::{PgStore, SqliteStore};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const DAY: Duration = Duration::from_secs(86_400);
const DESTINATIONS: u32 = 10_000;
/// Each destination gets two entries, in transactions of 20, at 1,000 entries a second.
const ENTRIES: u32 = 2 * DESTINATIONS;
const BATCH: usize = 20;
const BATCH_EVERY: Duration = Duration::from_millis(20);
const FLOOD_BATCH: u32 = 500;

/// By entry, when its `COMMIT` began, or when the server accepted it.
type Times = Arc<Mutex<HashMap<u32, Instant>>>;

/// A tenth of the destinations hang and a tenth refuse. A tenth of the others' entries fail once.
fn behaviour(entry: u32, attempt: u32) -> &'static str {
    match entry % 10 {
        _ if entry >= ENTRIES => "flood",
        0 => "hang",
        1 => "refuse",
        _ if attempt == 1 && (entry / 10).is_multiple_of(10) => "refuse",
        _ => "accept",
    }
}

fn server(accepted: Times) -> Router {
    let receive = async move |Path((behaviour, entry)): Path<(String, u32)>| {
        match &*behaviour {
            "hang" => pending().await,
            "refuse" => return StatusCode::SERVICE_UNAVAILABLE,
            "accept" => drop(accepted.lock().unwrap().insert(entry, Instant::now())),
            _ => {}
        }
        StatusCode::OK
    };
    Router::new().route("/{behaviour}/{entry}", post(receive))
}

fn relay<C: Send + 'static>(outbox: &Outbox<C>, url: String) -> Result<Relay, BoxError> {
    let budget = Budget::builder().adaptive_limit(false).build()?;
    let stack = Policy::new("webhooks").max_attempts(1).budget(budget).build()?;
    let client = stack.reqwest(reqwest::Client::builder().no_proxy())?;
    Ok(outbox.relay_with(move |delivery, (entry, body): (u32, String)| {
        let url = format!("{url}/{}/{entry}", behaviour(entry, delivery.attempt));
        let request = client.post(url).body(body).idempotency_key(delivery.key);
        async { effect_of(request.send().await) }
    }))
}

/// Commits the entries, and returns when the `COMMIT` began.
async fn commit<D: Database>(
    pool: &Pool<D>,
    outbox: &Outbox<D::Connection>,
    entries: impl IntoIterator<Item = u32>,
) -> Result<Instant, BoxError> {
    let (mut tx, body) = (pool.begin().await?, "x".repeat(200));
    for entry in entries {
        let destination = if entry < ENTRIES { entry % DESTINATIONS } else { DESTINATIONS };
        outbox.entry(&(entry, &body)).to(destination).add(&mut tx).await?;
    }
    let began = Instant::now();
    Ok(tx.commit().await.map(|()| began)?)
}

async fn flood<D: Database>(
    pool: &Pool<D>,
    outbox: &Outbox<D::Connection>,
    entries: u32,
    pause: Duration,
) -> Result<(), BoxError> {
    for first in (ENTRIES..ENTRIES + entries).step_by(FLOOD_BATCH as usize) {
        commit(pool, outbox, first..first + FLOOD_BATCH).await?;
        sleep(pause).await;
    }
    Ok(())
}

/// The sorted waits of the healthy entries, and how much of the flood was left at their end. Half of
/// the flood is there from the start, and half comes meanwhile.
async fn waits<D: Database>(
    pool: &Pool<D>,
    replicas: &[Outbox<D::Connection>],
    flooded: u32,
) -> Result<(Vec<Duration>, u64), BoxError> {
    let (outbox, accepted) = (&replicas[0], Times::default());
    let server = tower_steady_test::serve(server(accepted.clone()));
    flood(pool, outbox, flooded / 2, Duration::ZERO).await?;
    let url = format!("http://{}", server.address());
    let relays = replicas.iter().map(|it| relay(it, url.clone())).collect::<Result<Vec<_>, _>>()?;

    let mut entries = Vec::from_iter(0..ENTRIES);
    entries.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(1));
    let mut committed = HashMap::new();
    let adding = async {
        let mut ticks = interval(BATCH_EVERY);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        for batch in entries.chunks(BATCH) {
            ticks.tick().await;
            let at = commit(pool, outbox, batch.iter().copied()).await?;
            committed.extend(batch.iter().filter(|&it| it % 10 > 1).map(|&entry| (entry, at)));
        }
        Ok(())
    };
    tokio::try_join!(adding, flood(pool, outbox, flooded / 2, Duration::from_millis(50)))?;
    let end = Instant::now() + Duration::from_secs(30);
    while accepted.lock().unwrap().len() < committed.len() && Instant::now() < end {
        sleep(BATCH_EVERY).await;
    }
    let left = outbox.backlog().destination(DESTINATIONS).stats().await?.waiting;
    for relay in relays {
        relay.drain(Duration::from_secs(1)).await;
    }
    let accepted = accepted.lock().unwrap();
    let wait = |(entry, at)| accepted.get(&entry).map_or(Duration::MAX, |&sent| sent - at);
    let mut waits = Vec::from_iter(committed.into_iter().map(wait));
    waits.sort();
    Ok((waits, left))
}

/// The most heap, in MB, that a relay takes while it empties a backlog of `entries`.
async fn heap<D: Database>(
    pool: &Pool<D>,
    outbox: &Outbox<D::Connection>,
    entries: u32,
) -> Result<f32, BoxError> {
    flood(pool, outbox, entries, Duration::ZERO).await?;
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage_as_mb();
    outbox.relay(async |_, _: (u32, String)| Effect::Succeeded).drain(DAY).await;
    Ok(HEAP.peak_usage_as_mb() - before)
}

/// Prints one row, and returns whether its two targets are met.
async fn row<D: Database>(
    name: &str,
    pool: &Pool<D>,
    replicas: &[Outbox<D::Connection>],
    flooded: u32,
) -> Result<[bool; 2], BoxError> {
    let small = heap(pool, &replicas[0], flooded / 10).await?;
    let large = heap(pool, &replicas[0], flooded).await?;
    let (waits, left) = waits(pool, replicas, flooded).await?;
    let [median, p99, most] =
        [50, 99, 100].map(|percent| waits[(waits.len() - 1) * percent / 100].as_millis());
    println!("| {name} | {median} | {p99} | {most} | {left} | {small:.1}; {large:.1} |");
    Ok([p99 < 1000, large < 2.0 * small])
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), BoxError> {
    #[expect(deprecated, reason = "loopback calls need no post-quantum keys")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let flooded = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(100_000);
    println!(
        "| Store | Median, ms | p99 | Longest | Flood left | Heap in MB, backlog of {}; {flooded} |",
        flooded / 10
    );
    println!("|---|--:|--:|--:|--:|--:|");

    let postgres = tower_steady_services::Private::start("postgres");
    let pool = PgPool::connect(&postgres.url).await?;
    let replica =
        async || Ok::<_, BoxError>(Outbox::new(PgStore::new(pool.clone()).await?, "hooks", DAY)?);
    let replicas = [replica().await?, replica().await?];
    let on_postgres = row("PostgreSQL, two relays", &pool, &replicas, flooded).await?;

    let folder = tempfile::tempdir()?;
    let store = SqliteStore::open(folder.path().join("hooks.db")).await?;
    let replicas = [Outbox::new(store.clone(), "hooks", DAY)?];
    let on_sqlite = row("SQLite", store.pool(), &replicas, flooded).await?;

    let met = [on_postgres, on_sqlite].concat();
    println!("\ntargets met: {} of {}", met.iter().filter(|&&met| met).count(), met.len());
    Ok(())
}
