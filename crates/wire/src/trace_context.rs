//! Carrying a trace from one service to the next, by OpenTelemetry's global propagator.

use http::HeaderMap;
use tracing::Span;
#[cfg(feature = "opentelemetry")]
use {
    opentelemetry::{
        Context,
        global::get_text_map_propagator,
        propagation::{Extractor, Injector},
        trace::TraceContextExt,
    },
    tracing_opentelemetry::OpenTelemetrySpanExt,
};

/// Makes `span` a child of the span that a request's `headers` name. This does nothing without the
/// feature `opentelemetry`, or if a span outside this one has already joined that trace.
#[cfg_attr(not(feature = "opentelemetry"), expect(unused_variables))]
pub fn receive(span: &Span, headers: &HeaderMap) {
    #[cfg(feature = "opentelemetry")]
    {
        let callers = get_text_map_propagator(|propagator| {
            propagator.extract_with_context(&Context::new(), &Headers(headers))
        });
        let trace_of = |context: &Context| context.span().span_context().trace_id();
        if callers.has_active_span() && trace_of(&callers) != trace_of(&Span::current().context()) {
            // It fails only if the span is not exported.
            _ = span.set_parent(callers);
        }
    }
}

/// Names the current span in a request's `headers`.
#[cfg(feature = "opentelemetry")]
pub fn send(headers: &mut HeaderMap) {
    let context = Span::current().context();
    get_text_map_propagator(|propagator| {
        propagator.inject_context(&context, &mut Headers(&mut *headers))
    });
}

#[cfg(feature = "opentelemetry")]
struct Headers<T>(T);

#[cfg(feature = "opentelemetry")]
impl Injector for Headers<&mut HeaderMap> {
    fn set(&mut self, name: &str, value: String) {
        if let (Ok(name), Ok(value)) = (name.parse(), http::HeaderValue::try_from(value)) {
            crate::headers::set(self.0, name, Some(value).filter(|value| !value.is_empty()));
        }
    }
}

#[cfg(feature = "opentelemetry")]
impl Extractor for Headers<&HeaderMap> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(http::HeaderName::as_str).collect()
    }
}
