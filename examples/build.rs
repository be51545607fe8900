//! Generates the clients and servers of `grpc` and `shop`. Describing the services here spares
//! `protoc`; the code is what a `.proto` file would give.

use tonic_build::manual::{Builder, Method, Service};

fn service(name: &str, message: &str, methods: &[&str]) -> Service {
    let method = |name: &&str| {
        Method::builder()
            .name(name.to_lowercase())
            .route_name(name)
            .input_type(message)
            .output_type(message)
            .codec_path("tonic_prost::ProstCodec")
            .build()
    };
    let service = Service::builder().name(name).package(name.to_lowercase());
    methods.iter().map(method).fold(service, |service, method| service.method(method)).build()
}

fn main() {
    Builder::new().compile(&[
        service("Ledger", "u32", &["Post", "Count", "Notify"]),
        service("Stock", "String", &["Reserve", "Release"]),
    ]);
    println!("cargo::rerun-if-changed=build.rs");
}
