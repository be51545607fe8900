//! One trace across a client, a proxy, a server and the server's gRPC child.

use std::convert::Infallible;

use http::{Request, Response};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use opentelemetry::trace::{SpanId, SpanKind, TraceContextExt, TracerProvider};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{InMemorySpanExporter, SdkTracerProvider},
};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_steady::{InboundLayer, Policy, ProxyLayer, http::Body};
use tower_steady_test::serve;
use tracing::{Instrument, Level};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::support::{millis, secs};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_trace_reaches_across_every_hop() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
    tracing_subscriber::registry()
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("tests")))
        .with(
            Targets::new()
                .with_targets([("tower_steady", Level::INFO), (module_path!(), Level::INFO)]),
        )
        .init();
    let inbound = InboundLayer::new(secs(30));
    let stack = |name| Policy::new(name).internal().build().unwrap();
    let http = || Client::builder(TokioExecutor::new()).build_http();

    let child = serve(inbound.layer(service_fn(async |_| {
        let head = Response::builder().header("content-type", "application/grpc");
        Ok::<_, Infallible>(head.header("grpc-status", "0").body(String::new()).unwrap())
    })));
    let url = child.url("/bank.Bank/Post");
    let channel = tonic::transport::Channel::from_shared(url.clone()).unwrap().connect_lazy();
    let channel = stack("child").tonic(channel);
    let server = serve(inbound.layer(service_fn(move |_| {
        let request = Request::post(&url).header("content-type", "application/grpc");
        let call = channel.clone().oneshot(request.body(tonic::body::Body::empty()).unwrap());
        async { Ok::<_, Infallible>(Response::new(call.await.unwrap().status().to_string())) }
    })));
    let proxy = ProxyLayer::to(&server.url("").parse().unwrap()).unwrap();
    let gateway = serve(
        ServiceBuilder::new().layer(inbound).layer(proxy).layer(stack("server")).service(http()),
    );

    let root = tracing::info_span!("checkout");
    let trace_id = root.context().span().span_context().trace_id();
    let request = Request::post(gateway.url("/")).body(Body::empty()).unwrap();
    let response = stack("gateway").layer(http()).send(request).instrument(root).await;
    assert_eq!(response.unwrap().status(), 200);

    // A server's span may end after its client has the response.
    let mut spans = Vec::new();
    for _ in 0..1_000 {
        spans = exporter.get_finished_spans().unwrap();
        spans.retain(|span| span.span_context.trace_id() == trace_id);
        if spans.len() == 10 {
            break;
        }
        tokio::time::sleep(millis(10)).await;
    }
    let (mut parent, mut path) = (SpanId::INVALID, Vec::new());
    while let Some(span) = spans.iter().find(|span| span.parent_span_id == parent) {
        assert_eq!(span.parent_span_is_remote, span.span_kind == SpanKind::Server);
        parent = span.span_context.span_id();
        path.push(format!("{:?} {}", span.span_kind, span.name));
    }
    assert_eq!(
        path.join(", "),
        "Internal checkout, Internal steady.call, Client POST, \
         Server POST, Internal steady.call, Client POST, \
         Server POST, Internal steady.call, Client bank.Bank/Post, \
         Server bank.Bank/Post"
    );
}
