//! Handlers with recorded steps on PostgreSQL: beside DBOS, and waiting on a slow provider.

use std::{
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
    time::Duration,
};

use sqlx::{Executor, postgres::PgPoolOptions};
use tokio::time::Instant;
use tower_steady_dedupe::Dedupe;
use tower_steady_load::{Keys, Load, deduped, median, per_second, round, rounds, verdict};
use tower_steady_store::PgStore;

use crate::{
    Table,
    databases::{CHARGES, Database, Postgres},
};

const DBOS: &str = "dbos==3.9.0";

pub(crate) async fn print(table: &mut Table, server: &str) {
    table.head(&["Handlers/s on PostgreSQL", "Ours", "DBOS", "Ratio"]);
    let pool = PgPoolOptions::new().max_connections(10).connect(server).await.unwrap();
    pool.execute(CHARGES).await.unwrap();
    let dedupe = Dedupe::transactional(PgStore::new(pool).await.unwrap());

    let app = deduped(Postgres::with_steps(3), dedupe.clone()).into();
    // A Python process uses one core, so DBOS gets a process for each.
    let mut peers = [Dbos::start(server), Dbos::start(server)];
    for (clients, requests) in [(1, 40), (16, 160)] {
        let load = Load::new(Keys::New, clients, requests);
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..rounds() {
            ours.push(round(&app, load).await);
            theirs.push(Dbos::round(&mut peers[..clients.min(2) as usize], load));
        }
        let [ours, theirs] = [ours, theirs].map(median).map(per_second);
        let (ratio, verdict) = (ours / theirs, verdict(ours >= 2.0 * theirs));
        let name = format!("Three steps, {clients} at once");
        table.row(format!("| {name} | {ours:.0} | {theirs:.0} | {ratio:.1}×{verdict} |"));
    }
    drop(peers);

    let app = deduped(Postgres::with_calls(1, Duration::from_millis(500)), dedupe).into();
    for clients in [1_000, 5_000] {
        let rate = per_second(round(&app, Load::new(Keys::New, clients, 5 * clients)).await);
        let name = format!("A 500 ms call, {clients} at once, on a pool of 10");
        table.row(format!("| {name} | {rate:.0}{} | | |", verdict(rate >= 1000.0)));
    }
}

/// A process that runs `dbos_peer.py`.
struct Dbos {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Dbos {
    fn start(server: &str) -> Self {
        let mut python = Command::new(install());
        python.args([concat!(env!("CARGO_MANIFEST_DIR"), "/dedupe/dbos_peer.py"), server]);
        let mut process = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let mut peer = [Self { process, output }];
        // It makes its tables and warms up before the next one starts.
        Self::round(&mut peer, Load::new(Keys::New, 8, 40));
        let [peer] = peer;
        peer
    }

    /// Shares the load among the `peers`, and returns the nanoseconds for each workflow.
    fn round(peers: &mut [Self], load: Load) -> f64 {
        let (start, count) = (Instant::now(), peers.len() as u64);
        for peer in &mut *peers {
            let input = peer.process.stdin.as_mut().unwrap();
            writeln!(input, "{} {}", load.clients / count, load.requests / count).unwrap();
        }
        for peer in peers {
            let is_done = (&mut peer.output).lines().any(|line| line.unwrap() == "done");
            assert!(is_done, "DBOS stopped");
        }
        start.elapsed().as_nanos() as f64 / load.requests as f64
    }
}

impl Drop for Dbos {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Returns a Python interpreter that has DBOS.
fn install() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dbos");
    let run = |command: &mut Command| assert!(command.status().unwrap().success(), "{command:?}");
    run(Command::new("python3").args(["-m", "venv"]).arg(&folder));
    run(Command::new(folder.join("bin/pip")).args(["install", "--quiet", DBOS]));
    folder.join("bin/python")
}
