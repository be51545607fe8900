//! What the dedupe layer costs on each store, beside bare work and its peers.
//!
//! `cargo bench --bench dedupe -- [SECTION]...` runs the sections named, or all of them. It starts
//! its own PostgreSQL and Redis, and builds `benches/peers`.

mod harness;
mod leased;
mod once;
mod scale;
#[path = "../../tests/services.rs"]
#[expect(dead_code, unreachable_pub, reason = "it is a module of the tests' library")]
mod services;
mod sql;

use std::{
    hint::black_box,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    sync::LazyLock,
};

use harness::verdict;
use services::Private;
use tokio::time::Instant;
use tower_steady_dedupe::Fingerprint;

/// Prints rows, and counts the targets among them.
#[derive(Default)]
struct Table {
    met: usize,
    missed: usize,
}

impl Table {
    fn row(&mut self, row: impl AsRef<str>) {
        self.met += row.as_ref().matches(verdict(true)).count();
        self.missed += row.as_ref().matches(verdict(false)).count();
        println!("{}", row.as_ref());
    }
}

#[tokio::main(worker_threads = 2)]
async fn main() {
    let named: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let wanted =
        |section: &str| named.is_empty() || named.iter().any(|name| section.starts_with(name));
    let postgres = LazyLock::new(|| Private::start("postgres"));
    let redis = LazyLock::new(|| Private::start("redis"));
    let table = &mut Table::default();
    if wanted("memory") {
        peers(table, &["memory"]);
    }
    if wanted("redis") {
        peers(table, &["redis", &redis.url]);
    }
    if wanted("postgres") {
        sql::postgres(table, &postgres.url).await;
    }
    if wanted("sqlite") {
        sql::sqlite(table).await;
    }
    if wanted("leased") {
        leased::all(table, &postgres.url).await;
    }
    if wanted("once") {
        once::all(table, &postgres.url).await;
    }
    if wanted("scale-memory") {
        scale::memory(table).await;
    }
    if wanted("scale-redis") {
        scale::redis(table, &redis.url).await;
    }
    if wanted("scale-postgres") {
        scale::postgres(table, &postgres.url).await;
    }
    if wanted("scale-sqlite") {
        scale::sqlite(table).await;
    }
    if wanted("fingerprint") {
        fingerprints(table);
    }
    println!("\ntargets met: {} of {}", table.met, table.met + table.missed);
}

/// `idempotent` declares a newer Rust than ours, so the rows that need it run in a package apart.
fn peers(table: &mut Table, arguments: &[&str]) {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["run", "--quiet", "--release", "--ignore-rust-version", "--manifest-path"]);
    cargo.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/peers/Cargo.toml"));
    cargo.args(["--target-dir", concat!(env!("CARGO_TARGET_TMPDIR"), "/peers"), "--"]);
    let mut peers = cargo.args(arguments).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(peers.stdout.take().unwrap()).lines().for_each(|row| table.row(row.unwrap()));
    assert!(peers.wait().unwrap().success(), "benches/peers failed");
}

fn fingerprints(table: &mut Table) {
    table.row("\nFingerprints of JSON");
    let item = r#"{"sku":"A-1042","quantity":3,"price":12.50,"note":"leave at the door"}"#;
    let items = |bytes: usize| format!("[{}]", vec![item; bytes / (item.len() + 1)].join(","));
    let members =
        (0..140_000_u64).map(|n| format!(r#""{:08x}":1"#, n.wrapping_mul(0x9e37_79b9) as u32));
    for (name, json) in [
        ("a charge", harness::CHARGE.to_owned()),
        ("200 KiB of objects", items(200 << 10)),
        ("2 MiB of objects", items(2 << 20)),
        ("one large unsorted object", format!("{{{}}}", members.collect::<Vec<_>>().join(","))),
        ("2 MiB, 100 deep", r#"{"b":"#.repeat(100) + &items(2 << 20) + &r#","a":1}"#.repeat(100)),
    ] {
        let (start, times) = (Instant::now(), (40 << 20) / json.len());
        for _ in 0..times {
            black_box(Fingerprint::builder().json(black_box(&json)).finish());
        }
        let micros = start.elapsed().as_secs_f64() * 1e6 / times as f64;
        table.row(format!("  {name:<26} {:>8} bytes {micros:>10.2} µs", json.len()));
    }
}
