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
use tower_steady_load::{median, verdict};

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
    target: Option<Target>,
}

#[derive(Clone, Copy)]
enum Target {
    /// At least this share of nginx's requests for each second of CPU.
    Rate(f64),
    /// At most this multiple of nginx's memory.
    Memory(f64),
}

const PLAIN: Row =
    Row { name: "1 KiB, 64", size: KIB, connections: 64, tls: false, dedupe: false, target: None };
const ROWS: [Row; 7] = [
    Row { target: Some(Target::Rate(0.85)), ..PLAIN },
    Row { name: "1 KiB, 5,000", connections: 5_000, target: Some(Target::Memory(2.0)), ..PLAIN },
    Row { name: "1 MiB, 64", size: MIB, ..PLAIN },
    Row { name: "1 MiB, 5,000", size: MIB, connections: 5_000, ..PLAIN },
    Row { name: "1 KiB, 64, TLS", tls: true, ..PLAIN },
    Row { name: "1 MiB, 64, TLS", size: MIB, tls: true, ..PLAIN },
    Row { name: "1 KiB, 64, dedupe", dedupe: true, target: Some(Target::Rate(0.24)), ..PLAIN },
];

fn setting(name: &str, default: usize) -> Result<usize, BoxError> {
    env::var(name).map_or(Ok(default), |text| match text.parse() {
        Ok(number @ 1..) => Ok(number),
        _ => Err(format!("{name} must be a number above zero").into()),
    })
}

/// Prints the row, and returns whether the gateway met its target.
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
    let [ours, nginx, _] = &runs;
    let ratio = median(
        (0..rounds).map(|round| ours[round].per_cpu_second / nginx[round].per_cpu_second).collect(),
    );
    print!("| {} |", row.name);
    for (proxy, runs) in proxies.iter().zip(&runs) {
        let column = |figure: fn(&wrk::Run) -> f64| median(runs.iter().map(figure).collect());
        let (rate, p99) = (column(|run| run.per_cpu_second), column(|run| run.p99_ms));
        let decimals = usize::from(p99 < 10.0);
        print!(" {rate:.0}, {p99:.decimals$}, {}", proxy.peak_memory()? / MIB);
        match runs.iter().map(|run| run.errors).sum::<u64>() {
            0 => print!(" |"),
            errors => print!(", **{errors} errors** |"),
        }
    }
    let memory = proxies[0].peak_memory()? as f64 / proxies[1].peak_memory()? as f64;
    let met = match row.target {
        Some(Target::Rate(share)) => ratio >= share,
        Some(Target::Memory(multiple)) => memory <= multiple,
        None => false,
    };
    // A proxy that refuses requests is not a fast one.
    let met = met && ours.iter().all(|run| run.errors == 0);
    println!(" {ratio:.2}, {memory:.1}{} |", row.target.map_or("", |_| verdict(met)));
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
    println!(
        "| Body, connections | Gateway | nginx | HAProxy | Rate and memory, of nginx |\n|---|--:|--:|--:|--:|"
    );
    let (mut met, mut targets) = (0, 0);
    for row in ROWS.into_iter().filter(|row| words.iter().all(|word| row.name.contains(word))) {
        met += usize::from(measure(row, rounds, seconds)?);
        targets += usize::from(row.target.is_some());
    }
    println!("\ntargets met: {met} of {targets}");
    Ok(())
}
