//! Holding and judging HTTP responses.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{Extensions, HeaderMap, Response};
use tower_steady_core::{BoxError, Effect, Error, Outcome, Report, Safety, Verdict};
use tower_steady_retry::{Judge, Sequel};

use super::{
    Http, Reply, Rules, Watch, collect,
    grpc::{self, Rpc},
    hint,
    replay::{Savable, Saved},
    status::{self, Key},
    transport,
};
use crate::{Buffered, headers, status::Meaning};

/// How much of a failure's body is read, to judge it or to free its connection, and for how long
/// a verdict waits on that.
const READ_LIMIT: usize = 64 << 10;
const READ_TIME: Duration = Duration::from_secs(1);

impl<Req: Savable, R> Judge<Req, Response<R>> for Http
where
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    type Held = Response<Buffered<R>>;
    type Response = Self::Held;

    #[inline(always)]
    fn hold(
        &self,
        saved: &Self::Saved,
        mut response: Response<R>,
    ) -> (Self::Held, Option<Duration>) {
        if let Some(rpc) = &saved.rpc {
            rpc.name_timeout(response.headers_mut());
        }
        if let Some(limit) = collect::limit(&self.rules, saved)
            && !status::is_failure(response.status())
        {
            return (response.map(|body| Buffered::collecting(body, limit)), Some(Duration::MAX));
        }
        let needs_body = if status::is_failure(response.status()) {
            self.rules.classifiers.iter().any(|classifier| classifier.reads_body)
                || saved.facts.has_key
                    && status::may_explain_key(response.status(), response.headers())
        } else {
            saved.facts.grpc_web && saved.safety != Safety::Read
        };
        (response.map(Buffered::new), needs_body.then_some(READ_TIME))
    }

    fn poll_read(&self, held: &mut Self::Held, cx: &mut Context<'_>) -> Poll<()> {
        held.body_mut().poll_fill(READ_LIMIT, cx)
    }

    #[inline(always)]
    fn classify(&self, saved: &Self::Saved, result: Result<&Self::Held, &Error>) -> Verdict {
        let is_plain = |held: &Self::Held| {
            held.status().is_success()
                && held.body().is_untouched()
                && held.extensions().get::<Report>().is_none()
        };
        let has_own_rules =
            saved.facts.grpc || saved.facts.grpc_web || !self.rules.classifiers.is_empty();
        if !has_own_rules && result.is_ok_and(is_plain) {
            return Verdict::succeeded();
        }
        classify(&self.rules, saved, result)
    }

    #[inline]
    fn is_replay(&self, held: &Self::Held) -> bool {
        headers::has(held.headers(), &headers::IDEMPOTENT_REPLAYED)
            && headers::says(held.headers(), headers::IDEMPOTENT_REPLAYED, "true")
    }

    fn describe(&self, held: &Self::Held, span: &tracing::Span) -> bool {
        super::trace::response(span, held.status(), held.headers())
    }

    #[inline]
    fn is_open(&self, saved: &Self::Saved, _: &Self::Held) -> bool {
        saved.rpc.is_some()
    }

    fn follow(&self, saved: &Self::Saved, mut held: Self::Held, mut sequel: Sequel) -> Self::Held {
        if let (Some(rpc), None) = (&saved.rpc, grpc::ending(&held)) {
            let mut rpc = rpc.answered(saved, &held);
            // An open request may send more messages before the status comes.
            rpc.partial |= !saved.body.is_complete();
            let watch = Watch::start(sequel, self.rules.clone(), rpc, held.extensions_mut());
            held.body_mut().watch(watch);
        } else {
            sequel.end(Verdict::succeeded());
            held.extensions_mut().insert(sequel.report());
        }
        held
    }

    #[inline(always)]
    fn finish(&self, mut held: Self::Held, mut report: Report) -> Self::Held {
        if collect::shortfall(held.body()).is_some()
            && report.outcome.is_unknown()
            && !headers::is_grpc(held.headers())
            && !headers::is_grpc_web(held.headers())
            && shows_done(&held)
            && custom(&self.rules, Ok(reply_in(&held)))
                .is_none_or(|verdict| verdict.effect == Effect::Succeeded)
        {
            // Only the body is lost: the head said that the write is done.
            report = Report::new(Outcome::Succeeded, report.attempts, None);
        }
        // The usual case is told by the status alone, which saves three allocations.
        if report != Report::PLAIN_SUCCESS || !held.status().is_success() {
            held.extensions_mut().insert(report);
        }
        held
    }
}

fn classify<R>(
    rules: &Rules,
    saved: &Saved,
    result: Result<&Response<Buffered<R>>, &Error>,
) -> Verdict {
    let held = match (&saved.rpc, result) {
        (Some(rpc), _) => return rpc.classify(rules, saved, result),
        (None, Ok(held)) => held,
        (None, Err(error)) => {
            return custom(rules, Err(error))
                .unwrap_or_else(|| transport::classify(error, rules, &saved.body, false));
        }
    };
    let reply = reply_in(held);
    // gRPC-Web has its status in the head if it failed at once, and otherwise in the body.
    if saved.facts.grpc_web && crate::grpc::code(reply.headers).is_some() {
        let mut rpc = Rpc::new(&saved.facts, rules, None).answered(saved, held);
        // It has no request streams, and its text form is not framed like gRPC.
        rpc.partial = false;
        return rpc.judge(rules, reply);
    }
    let builtin = || {
        if status::is_failure(reply.status) {
            let used = saved.key_may_be_used && saved.safety != Safety::Read;
            let (meaning, key) =
                (Meaning::of_status(reply.status), Key::of(saved.facts.has_key, used));
            status::classify(reply, meaning, status::advice(reply), rules, key)
        } else if saved.safety == Safety::Read
            || shows_done(held)
                && (!saved.facts.grpc_web || crate::grpc::web_body_is_ok(reply.body))
        {
            Verdict::succeeded()
        } else {
            Verdict::unknown()
        }
    };
    let verdict = collect::shortfall(held.body()).or_else(|| custom(rules, Ok(reply)));
    heed_inner(heed_server(verdict.unwrap_or_else(builtin), reply.headers), held.extensions())
}

/// Whether a head shows that a write was done. It may answer some later hop of a redirect.
fn shows_done<B>(held: &Response<B>) -> bool {
    Meaning::of_status(held.status()) == Meaning::Done
        && !held.extensions().get().is_some_and(|inner: &Report| inner.outcome.is_unknown())
}

#[inline]
fn reply_in<R>(held: &Response<Buffered<R>>) -> Reply<'_> {
    Reply { status: held.status(), headers: held.headers(), body: held.body().data() }
}

/// The verdict of the first of the dependency's classifiers that has one.
#[inline]
pub(super) fn custom(rules: &Rules, reply: Result<Reply<'_>, &Error>) -> Option<Verdict> {
    rules.classifiers.iter().find_map(|classifier| (classifier.classify)(reply))
}

/// Adds what the server said of a failure, which holds whoever judged it.
#[inline]
pub(super) fn heed_server(mut verdict: Verdict, headers: &HeaderMap) -> Verdict {
    if verdict.effect != Effect::Succeeded {
        if headers::admits_doubt(headers) {
            verdict.effect = Effect::Unknown;
        }
        verdict.vetoed |= hint::forbids_retry(headers);
        verdict.hint = verdict.hint.max(hint::retry_after(headers));
    }
    verdict
}

/// Adds what another retry layer, further in, made of a failure.
#[inline]
pub(super) fn heed_inner(verdict: Verdict, extensions: &Extensions) -> Verdict {
    extensions.get().map_or(verdict, |inner| verdict.heeding(inner))
}
