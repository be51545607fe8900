//! Turns the tutorial, and the manual's example for each PostgreSQL library, into code that tests run.

use std::{collections::BTreeMap, env, fmt::Write, fs, path::Path};

const PAGE: &str = "../docs/tutorial.md";
const DRIVERS: &str = "../docs/drivers.md";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tutorial()?;
    drivers()
}

/// Writes `example(feature, url)`, which serves that library's example.
fn drivers() -> Result<(), Box<dyn std::error::Error>> {
    const SERVE: &str = "pub(super) async fn app(url: &str) -> Result<axum::Router, BoxError> { \
        Ok(crate::support::app(dedupe(url).await?, charge).0) }";
    println!("cargo::rerun-if-changed={DRIVERS}");
    let page = fs::read_to_string(DRIVERS)?;
    let features = ["postgres", "tokio-postgres", "diesel-async", "sea-orm"];
    let (mut modules, mut arms) = (String::new(), String::new());
    for (number, (feature, listing)) in
        features.iter().zip(page.split("```rust").skip(1)).enumerate()
    {
        let code = listing.split_once("```").ok_or("a listing does not end")?.0;
        let gate = if number == 0 { "" } else { "#[cfg(feature = \"drivers\")]" };
        writeln!(
            modules,
            "{gate} #[allow(unreachable_pub)] mod example_{number} {{ {code} {SERVE} }}"
        )?;
        writeln!(arms, "{gate} {feature:?} => example_{number}::app(url).await,")?;
    }
    let code = format!(
        "{modules} async fn example(feature: &str, url: &str) -> Result<Router, BoxError> {{ \
         match feature {{ {arms} _ => Err(\"the manual has no example\".into()) }} }}"
    );
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("drivers.rs"), code)?)
}

/// Makes a test of each step, from the files as they stand after that step.
fn tutorial() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PAGE}");
    let page = fs::read_to_string(PAGE)?.replace("\r\n", "\n");
    let (mut files, mut tests) = (BTreeMap::new(), String::new());
    for (number, step) in page.split("\n## ").enumerate().skip(1) {
        for listing in step.split("```rust\n// src/").skip(1) {
            let (name, rest) = listing.split_once(".rs\n").ok_or("a listing names no file")?;
            files.insert(name, rest.split_once("```").ok_or("a listing does not end")?.0);
        }
        let program = files.iter().fold(files["main"].to_owned(), |program, (name, code)| {
            program.replace(&format!("mod {name};"), &format!("mod {name} {{ {code} }}"))
        });
        writeln!(
            tests,
            "mod step_{number} {{ {program} #[test] fn runs() {{ super::run(main) }} }}"
        )?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("tutorial.rs"), tests)?)
}
