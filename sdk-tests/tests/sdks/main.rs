//! Real SDKs, alone and over a stack, against servers on loopback.

mod github;
mod kubernetes;
mod openai;
mod support;

#[test]
fn the_manual_shows_the_glue_that_is_tested() {
    let page = include_str!("../../../docs/sdks.md");
    for glue in [
        include_str!("../../src/github.rs"),
        include_str!("../../src/kubernetes.rs"),
        include_str!("../../src/openai.rs"),
    ] {
        assert!(page.contains(&format!("```rust\n{glue}```")), "docs/sdks.md lacks:\n{glue}");
    }
}
