//! A settings file is refused with a message, or gives stacks that work.

#![no_main]

use std::sync::{Arc, Mutex};

use tower_steady::{Registry, settings::Settings};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // That would open whatever path the fuzzer made up.
    if text.contains("service_config") {
        return;
    }
    for text in [text, &format!("[dependency.a]\n{text}")] {
        let settings = match <Settings>::parse("fuzz.toml", text) {
            Ok(settings) => settings,
            Err(error) => {
                assert!(error.to_string().starts_with("fuzz.toml"));
                continue;
            }
        };
        let policies = Arc::new(Mutex::new(Vec::new()));
        let seen = policies.clone();
        let registry = Registry::adjusting(move |_, policy| {
            seen.lock().unwrap().push(policy.clone());
            policy
        });
        registry.load(&settings.dependencies).expect("what parses, loads");
        policies.lock().unwrap().drain(..).for_each(tower_steady_fuzz::exercise);
    }
});
