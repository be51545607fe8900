//! The spans of a call and of its attempts. They never hold a key, a payload or an error's text.

use tower_steady_core::{Advice, Effect, IdempotencyKey, Report, Verdict};
use tracing::{Level, Span, field, span::Entered};

/// A span, boxed so that a call with no subscriber carries one empty word for it.
#[derive(Debug, Default)]
pub(crate) struct OptionalSpan(Option<Box<Span>>);

impl OptionalSpan {
    #[inline]
    fn new(span: impl FnOnce() -> Span) -> Self {
        // Only the global level is checked here. Filters can tell spans apart by name and field, so
        // a finer check would need the span itself.
        let wanted = tracing::level_filters::LevelFilter::current() >= Level::INFO;
        Self(wanted.then(span).filter(|span| !span.is_disabled()).map(Box::new))
    }

    #[inline]
    pub(crate) fn call<'a>(
        dependency: impl FnOnce() -> Option<&'a str>,
        key: Option<&IdempotencyKey>,
    ) -> Self {
        Self::new(|| {
            tracing::info_span!(
                "steady.call",
                dependency = dependency(),
                operation_id = key.map(|key| field::display(key.operation_id())),
                outcome = field::Empty,
                attempts = field::Empty,
                stop = field::Empty,
                otel.status_code = field::Empty,
            )
        })
    }

    /// A child of this span, if there is one.
    #[inline]
    pub(crate) fn attempt(
        &self,
        key: Option<&IdempotencyKey>,
        span: impl FnOnce() -> Span,
    ) -> Self {
        let Some(call) = &self.0 else { return Self(None) };
        let attempt = call.in_scope(|| Self::new(span));
        if let (Some(span), Some(key)) = (&attempt.0, key) {
            span.record("operation_id", field::display(key.operation_id()));
        }
        attempt
    }

    #[inline]
    pub(crate) fn enter(&self) -> Option<Entered<'_>> {
        self.0.as_deref().map(Span::enter)
    }

    /// Closes an attempt's span.
    #[inline]
    pub(crate) fn close_attempt(&mut self, verdict: Verdict, describe: impl FnOnce(&Span) -> bool) {
        let Some(span) = self.0.take() else { return };
        let named = describe(&span);
        if verdict.effect != Effect::Succeeded {
            let kind = match verdict.advice {
                Advice::Transient => "transient",
                Advice::Throttled => "throttled",
                Advice::InProgress => "in-progress",
                _ => "final",
            };
            span.record("otel.status_code", "ERROR").record("error.type", (!named).then_some(kind));
            tracing::debug!(parent: &*span, effect = ?verdict.effect, kind, "attempt failed");
        }
    }

    /// Closes a call's span.
    #[inline]
    pub(crate) fn close_call(&mut self, report: &Report) {
        let Some(span) = self.0.take() else { return };
        span.record("outcome", report.outcome.as_str())
            .record("attempts", i64::from(report.attempts));
        if let Some(stop) = report.stop {
            span.record("stop", stop.as_str()).record("otel.status_code", "ERROR");
            tracing::debug!(parent: &*span, %report, "call stopped");
        }
    }
}
