//! Generates the `grpc` example's client and server. Describing the service here spares `protoc`;
//! the code is what a `.proto` file would give.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = |name: &str| {
        Method::builder()
            .name(name.to_lowercase())
            .route_name(name)
            .input_type("u32")
            .output_type("u32")
            .codec_path("tonic_prost::ProstCodec")
            .build()
    };
    let ledger = Service::builder().name("Ledger").package("ledger");
    let ledger = ["Post", "Count", "Notify"]
        .map(method)
        .into_iter()
        .fold(ledger, |ledger, method| ledger.method(method));
    Builder::new().compile(&[ledger.build()]);
    println!("cargo::rerun-if-changed=build.rs");
}
