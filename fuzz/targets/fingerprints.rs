//! JSON and multipart fingerprints. The input is a media type, a line break and a body.

#![no_main]

use serde_json::Value;
use tower_steady::dedupe::{Fingerprint, MemoryStore};
use tower_steady_fuzz::{block_on, layer, post};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let line = input.iter().position(|&byte| byte == b'\n').unwrap_or(0);
    let (media, body) = input.split_at(line);

    let of = |json: &[u8]| Fingerprint::builder().json(json).finish();
    if let Ok(value) = serde_json::from_slice::<Value>(body) {
        assert_eq!(of(body), of(&[b" ", body, b"\r\n"].concat()));
        let (pretty, compact) = (format!("{value:#}"), value.to_string());
        assert_eq!(of(pretty.as_bytes()), of(compact.as_bytes()));
    }

    let form = |boundary: &str, extra: &[u8]| {
        let delimiter = format!("--{boundary}");
        let parts = [delimiter.as_bytes(), b"\r\n", body, extra, b"\r\n", delimiter.as_bytes()];
        (format!("multipart/form-data; boundary={boundary}"), parts.concat())
    };
    block_on(async {
        let any = layer(&MemoryStore::new());
        for _ in 0..2 {
            assert!(post(&any, media, body).await.is_none_or(|reply| reply.status() == 201));
        }
        // No input can hold a boundary that is made from its own hash.
        let hash = u128::from_be_bytes(Fingerprint::builder().bytes(body).finish().0);
        let forms = layer(&MemoryStore::new());
        for (name, extra, status) in [("a", "", 201), ("bb", "", 201), ("a", "x", 422)] {
            let (media, body) = form(&format!("{name}{hash}"), extra.as_bytes());
            assert_eq!(post(&forms, media.as_bytes(), &body).await.unwrap().status(), status);
        }
    });
});
