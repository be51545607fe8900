//! What the dedupe layer costs on each store, beside bare work and its peers, as Markdown.
//!
//! `cargo bench --bench dedupe -- [SECTION]...` runs the sections named, or all of them: `memory`,
//! `redis`, `sql`, `duplicates`, `once`, `records`, `steps` and `fingerprint`. It starts its own
//! PostgreSQL and Redis, needs `cc`, and installs DBOS with pip. `STEADY_ROUNDS` sets the length.

mod columns;
mod databases;
mod once;
mod records;
mod sql;
mod steps;

use std::{
    env,
    hint::black_box,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use databases::{Database, Postgres, Sqlite};
use tokio::time::Instant;
use tower_steady_dedupe::Fingerprint;
use tower_steady_load::verdict;
use tower_steady_services::Private;

/// The sections that have a column for each SQL store, and their tables' titles.
const SQL_SECTIONS: [(&str, &str); 4] = [
    ("sql", "Mode, clients: requests/s"),
    ("duplicates", "Duplicates, clients: requests/s"),
    ("once", "One client: operations/s (commits)"),
    ("records", "Records: requests/s"),
];

/// Prints tables, and counts the targets in them.
#[derive(Default)]
struct Table {
    met: usize,
    missed: usize,
}

impl Table {
    fn head(&self, names: &[&str]) {
        println!("\n| {} |\n|---|{}", names.join(" | "), "--:|".repeat(names.len() - 1));
    }

    fn row(&mut self, row: impl AsRef<str>) {
        self.met += row.as_ref().matches(verdict(true)).count();
        self.missed += row.as_ref().matches(verdict(false)).count();
        println!("{}", row.as_ref());
    }
}

#[tokio::main(worker_threads = 2)]
async fn main() {
    let named: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    match env::var(columns::STORE).as_deref() {
        Ok("postgres") => {
            return column::<Postgres>(&named[0], &Private::start("postgres").url).await;
        }
        Ok(_) => return column::<Sqlite>(&named[0], "").await,
        Err(_) => {}
    }
    let wanted = |section: &str| named.is_empty() || named.iter().any(|name| name == section);
    let table = &mut Table::default();
    if wanted("memory") || wanted("redis") {
        table.head(&["Work", "Ours", "`idempotent`", "`axum-idempotent`", "Ratio"]);
    }
    if wanted("memory") {
        peers(table, &["memory"]);
    }
    if wanted("redis") {
        peers(table, &["redis", &Private::start("redis").url]);
    }
    for (section, title) in SQL_SECTIONS.into_iter().filter(|(section, _)| wanted(section)) {
        columns::print(table, section, title);
    }
    if wanted("records") {
        let (memory, redis) =
            (records::memory().await, records::redis(&Private::start("redis").url).await);
        table.head(&["Records: requests/s", "Memory", "Redis"]);
        for (n, size) in records::SIZES.iter().enumerate() {
            table.row(format!("| {size} | {:.0} | {:.0} |", memory[n], redis[n]));
        }
    }
    if wanted("steps") {
        steps::print(table, &Private::start("postgres").url).await;
    }
    if wanted("fingerprint") {
        fingerprints(table);
    }
    println!("\ntargets met: {} of {}", table.met, table.met + table.missed);
}

async fn column<D: Database>(section: &str, server: &str) {
    match section {
        "sql" => sql::modes::<D>(server).await,
        "duplicates" => sql::duplicates::<D>(server).await,
        "once" => once::all::<D>(server).await,
        _ => records::sql::<D>(server).await,
    }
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
    table.head(&["Fingerprint of JSON", "Bytes", "µs"]);
    let item = r#"{"sku":"A-1042","quantity":3,"price":12.50,"note":"leave at the door"}"#;
    let items = |bytes: usize| format!("[{}]", vec![item; bytes / (item.len() + 1)].join(","));
    let members =
        (0..140_000_u64).map(|n| format!(r#""{:08x}":1"#, n.wrapping_mul(0x9e37_79b9) as u32));
    for (name, json) in [
        ("A charge", tower_steady_load::CHARGE.to_owned()),
        ("200 KiB of objects", items(200 << 10)),
        ("2 MiB of objects", items(2 << 20)),
        ("One large unsorted object", format!("{{{}}}", members.collect::<Vec<_>>().join(","))),
        ("2 MiB, 100 deep", r#"{"b":"#.repeat(100) + &items(2 << 20) + &r#","a":1}"#.repeat(100)),
    ] {
        let (start, times) = (Instant::now(), (40 << 20) / json.len());
        for _ in 0..times {
            black_box(Fingerprint::builder().json(black_box(&json)).finish());
        }
        let micros = start.elapsed().as_secs_f64() * 1e6 / times as f64;
        table.row(format!("| {name} | {} | {micros:.2} |", json.len()));
    }
}
