//! A gRPC service config is refused with a message, or gives a stack that works.

#![no_main]

use tower_steady::{Policy, ServiceConfig};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let method = |fields| format!(r#"{{"methodConfig":[{{"name":[{{}}],{fields}}}]}}"#);
    let hedging = format!(r#""hedgingPolicy":{{{text}}}"#);
    let retrying = format!(r#""retryPolicy":{{"retryableStatusCodes":[14],{text}}}"#);
    let throttling = format!(r#"{{"retryThrottling":{{{text}}}}}"#);
    for text in [text, &method(text), &method(&hedging), &method(&retrying), &throttling] {
        match text.parse::<ServiceConfig>() {
            Ok(config) => tower_steady_fuzz::exercise(Policy::new("a").service_config(config)),
            Err(error) => assert!(!error.to_string().is_empty()),
        }
    }
});
