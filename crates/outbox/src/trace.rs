//! Carrying a trace from the transaction that adds an entry to the entry's deliveries.

use tracing::Span;
#[cfg(feature = "opentelemetry")]
use {http::HeaderMap, tower_steady_wire::trace_context};

/// The current trace context, as header lines.
#[cfg(feature = "opentelemetry")]
pub(crate) fn current() -> Option<String> {
    /// The limit that the W3C sets on baggage.
    const LONGEST_VALUE: usize = 8192;

    let mut headers = HeaderMap::new();
    trace_context::send(&mut headers);
    let lines = headers.iter().filter(|(_, value)| value.len() <= LONGEST_VALUE);
    let lines =
        lines.filter_map(|(name, value)| Some(format!("{name}:{}\n", value.to_str().ok()?)));
    Some(lines.collect::<String>()).filter(|lines| !lines.is_empty())
}

/// Makes `span` a child of the span that `lines` name.
#[cfg(feature = "opentelemetry")]
pub(crate) fn resume(span: &Span, lines: &str) {
    let headers = lines.lines().filter_map(|line| {
        let (name, value) = line.split_once(':')?;
        Some((name.parse().ok()?, value.trim().parse().ok()?))
    });
    trace_context::receive(span, &headers.collect());
}

#[cfg(not(feature = "opentelemetry"))]
pub(crate) fn current() -> Option<String> {
    None
}

#[cfg(not(feature = "opentelemetry"))]
pub(crate) fn resume(_: &Span, _: &str) {}
