//! Turns each step of the tutorial into a test, made of the files as they stand after that step.

use std::{collections::BTreeMap, env, fmt::Write, fs, path::Path};

const PAGE: &str = "../docs/tutorial.md";

fn main() -> Result<(), Box<dyn std::error::Error>> {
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
