//! Presets, rate-limit hints, credentials and reloads, against the signals of real APIs.

mod credentials;
mod evidence;
mod idle;
mod origins;
mod outcomes;
mod presets;
mod rate_limits;
mod reload;
mod serialized;
mod tokens;
mod trace_context;

use tower_steady_tests::{client as support, mock};

use tower_steady::{Policy, settings::Settings};

/// The policy of a dependency whose table holds `fields`.
fn from_file(fields: &str) -> Policy {
    let settings = <Settings>::parse("app.toml", &format!("[dependency.api]\n{fields}")).unwrap();
    settings.dependencies["api"].policy("api").unwrap()
}

#[expect(deprecated, reason = "the provider is never used: the tests speak plain HTTP")]
fn reqwest_builder() -> reqwest::ClientBuilder {
    _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().no_proxy()
}
