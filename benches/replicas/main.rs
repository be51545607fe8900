//! A stack beside nginx and HAProxy, on loopback sockets: `cargo bench --bench replicas`.
//! `-- recovery` and `-- quota` run those measurements instead.
//!
//! Each client has backends of its own, and all run at once. The rates are low, so that the
//! machine's speed does not decide the result.

mod backend;
mod clients;
mod quota;
mod recovery;

use std::{env, time::Duration};

use futures_util::future::join_all;
use http::Method;
use tokio::time::{Instant, interval, sleep};

use crate::{
    backend::{Fault, Replica, Workers},
    clients::{Client, KEYED, Kind, READ, UNKEYED},
};

const WORKERS: u32 = 4;
const WORK: Duration = Duration::from_millis(50);
const CAPACITY: u32 = WORKERS * 1_000 / WORK.as_millis() as u32;
const OVERLOAD_SECONDS: u32 = 30;
/// The limit has engaged, and the first queue has gone, by this second.
const SETTLED: u32 = 10;

const REPLICA_RATE: u32 = 60;
const REPLICA_SECONDS: u32 = 15;
const CALLS: [(Method, &str); 3] =
    [(Method::GET, READ), (Method::POST, KEYED), (Method::POST, UNKEYED)];

#[tokio::main]
async fn main() {
    match env::args().skip(1).find(|arg| !arg.starts_with('-')).as_deref() {
        Some("recovery") => recovery::print().await,
        Some("quota") => quota::print().await,
        _ => beside_proxies().await,
    }
}

async fn beside_proxies() {
    println!("A backend that serves {CAPACITY} calls a second is offered twice that.\n");
    println!("| Client | Served, whole run | Served from {SETTLED} s on | Median latency |");
    println!("|---|--:|--:|--:|");
    let kinds = [Kind::Plain, Kind::Nginx, Kind::HaProxy, Kind::Steady];
    join_all(kinds.map(overload)).await.iter().for_each(|row| println!("{row}"));

    let calls = REPLICA_RATE * REPLICA_SECONDS / 3;
    println!("\nFailed reads / keyed writes / unkeyed writes, of {calls} each.\n");
    println!("| One replica of three | nginx | HAProxy | tower-steady | Unkeyed writes repeated |");
    println!("|---|--:|--:|--:|--:|");
    join_all(Fault::ALL.map(replicas)).await.iter().for_each(|row| println!("{row}"));
}

/// Makes `rate` calls a second, whether or not they are answered. Gives the latency of each success.
async fn offer(
    client: &Client,
    rate: u32,
    seconds: u32,
    calls: &[(Method, &str)],
) -> Vec<Option<Duration>> {
    let (mut ticks, mut running) = (interval(Duration::from_secs(1) / rate), Vec::new());
    for (id, (method, path)) in (0..rate * seconds).zip(calls.iter().cycle()) {
        ticks.tick().await;
        let (call, start) = (client.call(method.clone(), path, id), Instant::now());
        running.push(tokio::spawn(async move { call.await.then(|| start.elapsed()) }));
    }
    join_all(running).await.into_iter().map(|call| call.expect("no call panics")).collect()
}

async fn overload(kind: Kind) -> String {
    let backend = Workers::start(WORKERS, WORK).await;
    let client = Client::for_overload(kind, backend.address, 2 * WORKERS).await;
    let results = offer(&client, 2 * CAPACITY, OVERLOAD_SECONDS, &CALLS[..1]).await;
    let settled = &results[(2 * CAPACITY * SETTLED) as usize..];
    let served = |calls: &[Option<_>]| 200 * calls.iter().flatten().count() / calls.len();
    let mut latencies: Vec<_> = settled.iter().flatten().collect();
    latencies.sort();
    let median = latencies.get(latencies.len() / 2).map(|it| format!("{} ms", it.as_millis()));
    let (whole, settled, median) = (served(&results), served(settled), median.unwrap_or_default());
    format!("| {} | {whole}% | {settled}% | {median} |", kind.name())
}

async fn replicas(fault: Fault) -> String {
    let run = async |kind| {
        let mut replicas = Replica::start_three();
        let client = Client::for_replicas(kind, replicas.each_ref().map(Replica::address)).await;
        let trouble = async {
            sleep(Duration::from_secs(2)).await;
            fault.befall(&mut replicas).await;
        };
        let (results, ()) =
            tokio::join!(offer(&client, REPLICA_RATE, REPLICA_SECONDS, &CALLS), trouble);
        let failed = |call| results.iter().skip(call).step_by(3).filter(|it| it.is_none()).count();
        let [reads, keyed, unkeyed] = [0, 1, 2].map(failed);
        (format!("{reads} / {keyed} / {unkeyed}"), replicas[0].repeated_writes().to_string())
    };
    let cells = join_all([Kind::Nginx, Kind::HaProxy, Kind::Steady].map(run)).await;
    let (failed, repeated): (Vec<_>, Vec<_>) = cells.into_iter().unzip();
    format!("| {} | {} | {} |", fault.name(), failed.join(" | "), repeated.join(", "))
}
