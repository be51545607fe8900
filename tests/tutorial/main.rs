//! Each step of `docs/tutorial.md`, as `build.rs` puts it together.

#![expect(unreachable_pub, reason = "the listings are written for a program of their own")]

fn run(main: fn() -> Result<(), tower_steady::BoxError>) {
    // Other tests turn on reqwest's TLS, which then wants a provider.
    #[expect(deprecated, reason = "no connection here uses TLS")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    main().unwrap();
}

include!(concat!(env!("OUT_DIR"), "/tutorial.rs"));
