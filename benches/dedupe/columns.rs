//! Tables with a column for each SQL store, on this disk and with a sync that takes 2 ms more.
//!
//! The delay comes from a preloaded library, so each column is measured by a process of its own:
//! this program again, which prints one cell on each line.

use std::{
    env,
    fmt::Display,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::{Command, Stdio},
};

use tempfile::TempDir;

use crate::Table;

/// Names the store whose column this process measures.
pub(crate) const STORE: &str = "STEADY_COLUMN";

pub(crate) fn print(table: &mut Table, section: &str, title: &str) {
    let folder = TempDir::new().unwrap();
    // PostgreSQL may run as another user.
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    let library = folder.path().join("slow_sync.so");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", concat!(env!("CARGO_MANIFEST_DIR"), "/dedupe/slow_sync.c"), "-o"]);
    assert!(cc.arg(&library).status().expect("cc must be installed").success());

    let mut rows = Vec::<String>::new();
    for (store, slow) in
        [("postgres", false), ("sqlite", false), ("postgres", true), ("sqlite", true)]
    {
        let mut column = Command::new(env::current_exe().unwrap());
        column.arg(section).env(STORE, store).stderr(Stdio::inherit());
        if slow {
            // These rounds are long, and vary little.
            column.env("LD_PRELOAD", &library).env(tower_steady_load::ROUNDS, "3");
        }
        let output = column.output().unwrap();
        assert!(output.status.success(), "the column for {store} failed");
        for (index, line) in String::from_utf8(output.stdout).unwrap().lines().enumerate() {
            let (name, cell) = line.split_once('\t').unwrap();
            if index == rows.len() {
                rows.push(format!("| {name} |"));
            }
            rows[index] += &format!(" {cell} |");
        }
    }
    table.head(&[title, "PostgreSQL", "SQLite", "PostgreSQL, 2 ms sync", "SQLite, 2 ms sync"]);
    rows.iter().for_each(|row| table.row(row));
}

/// Gives this column's cell in the row of this name.
pub(crate) fn cell(name: &str, text: impl Display) {
    println!("{name}\t{text}");
}

/// As [`tower_steady_load::verdict`]. The targets are for the machine's own disk.
pub(crate) fn verdict(met: bool) -> &'static str {
    let is_slow = env::var("LD_PRELOAD").is_ok_and(|library| library.ends_with("slow_sync.so"));
    if is_slow { "" } else { tower_steady_load::verdict(met) }
}
