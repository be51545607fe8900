//! A delivery continues the trace of the transaction that added its entry.

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{InMemorySpanExporter, SdkTracerProvider},
};
use tracing::{Instrument, info_span};
use tracing_subscriber::prelude::*;

use crate::{databases::Sqlite, process, support::*};

#[tokio::test]
async fn a_deliverys_span_is_a_child_of_the_span_that_added_its_entry() {
    // The subscriber is global, so the test has a process to itself.
    if process::arguments::<0>().is_none() {
        let child = process::spawn(
            "trace::a_deliverys_span_is_a_child_of_the_span_that_added_its_entry",
            &[],
        );
        return assert!(child.wait_with_output().await.unwrap().status.success());
    }
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("tests"));
    tracing_subscriber::registry().with(layer).init();

    let database = Sqlite::new().await;
    let outbox = database.outbox(DAY).await;
    database.commit(&outbox, [(None, 1)]).instrument(info_span!("checkout")).await;
    Inbox::default().relay(&outbox).drain(DAY).await;
    let spans = exporter.get_finished_spans().unwrap();
    let [adding, delivery] =
        ["checkout", "steady.outbox"].map(|name| spans.iter().find(|it| it.name == name).unwrap());
    assert_eq!(delivery.span_context.trace_id(), adding.span_context.trace_id());
    assert_eq!(delivery.parent_span_id, adding.span_context.span_id());
}
