//! The gateway beside nginx and HAProxy under `wrk`: requests for each second of the proxy's own
//! CPU time, the 99th percentile, and peak memory.
//!
//! Needs Linux, two cores, `ulimit -n` of 20,000, `wrk`, `openssl`, nginx, HAProxy, and
//! `cargo build --release -p tower-steady-gateway`. Words on the command line choose the rows that
//! have them. `STEADY_ROUNDS` and `STEADY_SECONDS` set the length.

mod proxy;
mod wrk;

use std::{env, process::Command};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tower::{BoxError, service_fn};

use crate::proxy::{Program, Proxy};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Row {
    name: &'static str,
    /// Of each response's body.
    size: usize,
    connections: usize,
    /// From `wrk` to the proxy.
    tls: bool,
    /// POSTs with new keys, which the gateway records in SQLite and the peers only forward.
    dedupe: bool,
}

const PLAIN: Row = Row { name: "1 KiB, 64", size: KIB, connections: 64, tls: false, dedupe: false };
const ROWS: [Row; 7] = [
    PLAIN,
    Row { name: "1 KiB, 5,000", connections: 5_000, ..PLAIN },
    Row { name: "1 MiB, 64", size: MIB, ..PLAIN },
    Row { name: "1 MiB, 5,000", size: MIB, connections: 5_000, ..PLAIN },
    Row { name: "1 KiB, 64, TLS", tls: true, ..PLAIN },
    Row { name: "1 MiB, 64, TLS", size: MIB, tls: true, ..PLAIN },
    Row { name: "1 KiB, 64, dedupe", dedupe: true, ..PLAIN },
];

impl Row {
    /// Whether the gateway must match the faster peer here.
    fn has_target(self) -> bool {
        self.connections == 64 && self.size == KIB && !self.tls && !self.dedupe
    }
}

fn setting(name: &str, default: usize) -> Result<usize, BoxError> {
    env::var(name).map_or(Ok(default), |text| match text.parse() {
        Ok(number @ 1..) => Ok(number),
        _ => Err(format!("{name} must be a number above zero").into()),
    })
}

fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Prints the row, and returns whether the gateway matched the faster peer.
fn measure(row: Row, rounds: usize, seconds: usize) -> Result<bool, BoxError> {
    let body = Bytes::from(vec![b'x'; row.size]);
    let dependency = tower_steady_test::serve(service_fn(move |request: Request<_>| {
        let body = Full::new(body.clone());
        async { BodyExt::collect(request.into_body()).await.map(|_| Response::new(body)) }
    }));
    let start = |program| Proxy::start(program, row, dependency.address());
    let proxies = [start(Program::Gateway)?, start(Program::Nginx)?, start(Program::Haproxy)?];
    // Thousands of connections take seconds to open.
    let seconds = if row.connections > 1_000 { 3 * seconds } else { seconds };

    let mut runs = [const { Vec::new() }; 3];
    for round in 0..rounds {
        // They take turns to go first, so that drift favours none.
        for which in (round..round + 3).map(|turn| turn % 3) {
            runs[which].push(wrk::run(&proxies[which], row, seconds)?);
        }
    }
    let [ours, nginx, haproxy] = &runs;
    let faster = |round: usize| nginx[round].per_cpu_second.max(haproxy[round].per_cpu_second);
    let ratio = median((0..rounds).map(|round| ours[round].per_cpu_second / faster(round)));
    print!("| {} |", row.name);
    for (proxy, runs) in proxies.iter().zip(&runs) {
        let column = |figure: fn(&wrk::Run) -> f64| median(runs.iter().map(figure));
        let (rate, p99) = (column(|run| run.per_cpu_second), column(|run| run.p99_ms));
        let decimals = usize::from(p99 < 10.0);
        print!(" {rate:.0}, {p99:.decimals$}, {}", proxy.peak_memory()? / MIB);
        match runs.iter().map(|run| run.errors).sum::<u64>() {
            0 => print!(" |"),
            errors => print!(", **{errors} errors** |"),
        }
    }
    // A proxy that refuses requests is not a fast one.
    let met = ratio >= 1.0 && ours.iter().all(|run| run.errors == 0);
    let verdict = if met { ", met" } else { ", **missed**" };
    println!(" {ratio:.2}{} |", if row.has_target() { verdict } else { "" });
    Ok(met)
}

fn main() -> Result<(), BoxError> {
    let (rounds, seconds) = (setting("STEADY_ROUNDS", 5)?, setting("STEADY_SECONDS", 2)?);
    let words: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    // The dependency shares the second core with `wrk`, which leaves the proxies the first.
    Command::new("taskset").args(["-cp", "1", &std::process::id().to_string()]).output()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let _entered = runtime.enter();

    println!("Each cell: requests per CPU second, p99 in ms, peak MiB.\n");
    println!("| Body, connections | Gateway | nginx | HAProxy | Ratio |\n|---|--:|--:|--:|--:|");
    let (mut met, mut targets) = (0, 0);
    for row in ROWS.into_iter().filter(|row| words.iter().all(|word| row.name.contains(word))) {
        let matched = measure(row, rounds, seconds)?;
        targets += usize::from(row.has_target());
        met += usize::from(row.has_target() && matched);
    }
    println!("\ntargets met: {met} of {targets}");
    Ok(())
}
