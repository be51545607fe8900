//! Holding and judging HTTP responses.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use tower_steady_core::{BoxError, Effect, Error, Report, Verdict};
use tower_steady_retry::Judge;

use super::{Http, Reply, hint, outcome::PLAIN_SUCCESS, replay::Saved, status, transport};
use crate::Buffered;

/// How much of a failure's body is read, to judge it or to free its connection, and for how long
/// a verdict waits on that.
const READ_LIMIT: usize = 64 << 10;
const READ_TIME: Duration = Duration::from_secs(1);

impl<B, R> Judge<Request<B>, Response<R>> for Http
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    type Held = Response<Buffered<R>>;
    type Response = Self::Held;

    #[inline]
    fn hold(&self, saved: &Saved, response: Response<R>) -> (Self::Held, Option<Duration>) {
        let needs_body = status::is_failure(response.status())
            && (self.rules.classifiers.iter().any(|classifier| classifier.reads_body)
                || self.is_keyed(saved)
                    && status::may_explain_key(response.status(), response.headers()));
        (response.map(Buffered::new), needs_body.then_some(READ_TIME))
    }

    fn poll_read(&self, held: &mut Self::Held, cx: &mut Context<'_>) -> Poll<()> {
        held.body_mut().poll_fill(READ_LIMIT, cx)
    }

    #[inline]
    fn classify(&self, saved: &Saved, result: Result<&Self::Held, &Error>) -> Verdict {
        let reply = result.map(|held| Reply {
            status: held.status(),
            headers: held.headers(),
            body: held.body().data(),
        });
        let custom =
            self.rules.classifiers.iter().find_map(|classifier| (classifier.classify)(reply));
        let mut verdict = custom.unwrap_or_else(|| match reply {
            Ok(reply) if !status::is_failure(reply.status) => Verdict::succeeded(),
            Ok(reply) => status::classify(reply, &self.rules, self.is_keyed(saved)),
            Err(error) => transport::classify(error, &saved.body),
        });
        if let Ok(held) = result
            && verdict.effect != Effect::Succeeded
        {
            // Another retry layer, further in, may have judged it already.
            let inner = held.extensions().get::<Report>();
            if status::admits_doubt(held.headers())
                || inner.is_some_and(|report| report.outcome.is_unknown())
            {
                verdict.effect = Effect::Unknown;
            }
            verdict.vetoed |=
                hint::forbids_retry(held.headers()) || inner.is_some_and(Report::retries_spent);
            verdict.hint = verdict.hint.max(hint::retry_after(held.headers()));
        }
        verdict
    }

    #[inline]
    fn is_replay(&self, held: &Self::Held) -> bool {
        crate::headers::says(held.headers(), crate::headers::IDEMPOTENT_REPLAYED, "true")
    }

    fn describe(&self, held: &Self::Held, span: &tracing::Span) {
        super::trace::response(span, held.status(), held.headers());
    }

    #[inline]
    fn finish(&self, mut held: Self::Held, report: Report) -> Self::Held {
        // The usual case is told by the status alone, which saves three allocations.
        if report != PLAIN_SUCCESS || status::is_failure(held.status()) {
            held.extensions_mut().insert(report);
        }
        held
    }
}

impl Http {
    fn is_keyed(&self, saved: &Saved) -> bool {
        saved.head.headers.contains_key(&self.rules.key_header)
    }
}
