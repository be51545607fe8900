//! The advice that users copy.

use std::{fs, path::Path};

/// A key's `Debug` is a hash, from which nothing can be sent again or looked up.
#[test]
fn no_example_keeps_a_key_by_its_debug_form() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let others = ["README.md", "crates/README.md", "crates/http/src/client/outcome.rs"];
    let mut files = Vec::from_iter(pages.chain(others.map(|file| root.join(file))));
    files.retain(|file| file.is_file() && fs::read_to_string(file).unwrap().contains("{key:?}"));
    assert!(files.is_empty(), "{files:?}");
}
