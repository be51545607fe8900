//! Holding and judging HTTP responses.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, Response};
use tower_steady_core::{Effect, Error, Outcome, Report, Safety, Verdict};
use tower_steady_retry::StreamCompletion;

use super::{
    collect,
    grpc::{self, Rpc},
    hint::{add_inner_report, add_server_advice},
    rules::{Reply, Rules},
    saved::SavedRequest,
    status::{self, Key},
    trailers::TrailerWatcher,
    transport,
};
use crate::{body::Buffered, credentials, headers, status::Meaning};

/// How much of a failure's body is read, to judge it or to free its connection, and for how long
/// a verdict waits on that.
pub(super) const READ_LIMIT: usize = 64 << 10;
const READ_TIME: Duration = Duration::from_secs(1);

/// Takes in a response, and says for how long to read on if its verdict needs more of it.
#[inline]
pub(super) fn hold<R>(
    rules: &Rules,
    saved: &SavedRequest,
    mut response: Response<R>,
) -> (Response<Buffered<R>>, Option<Duration>) {
    if let Some(rpc) = &saved.rpc {
        rpc.name_timeout(response.headers_mut());
    }
    let is_failure = !response.status().is_success() && status::is_failure(response.status());
    if let Some(limit) = collection_limit(rules, saved).filter(|_| !is_failure) {
        return (response.map(|body| Buffered::collecting(body, limit)), Some(Duration::MAX));
    }
    let needs_body = if is_failure {
        #[cfg(feature = "reqwest")]
        response.extensions_mut().insert(super::Origin {
            dependency: Some(rules.name.clone()).filter(|name| !name.is_empty()),
            key: saved.key(&rules.key_header),
        });
        rules.classifiers.iter().any(|classifier| classifier.reads_body)
            || rules.preset.is_some_and(|preset| preset.reads_body(response.status()))
            || saved.info.has_key && status::may_explain_key(response.status(), response.headers())
    } else {
        saved.info.grpc_web && saved.safety != Safety::Read
    };
    (response.map(Buffered::new), needs_body.then_some(READ_TIME))
}

#[inline]
pub(super) fn is_replay(head: &HeaderMap) -> bool {
    headers::has(head, &headers::IDEMPOTENT_REPLAYED)
        && headers::says(head, headers::IDEMPOTENT_REPLAYED, "true")
}

/// Hands over a gRPC response, whose status may be still to come.
pub(super) fn follow<R>(
    rules: &Arc<Rules>,
    saved: &SavedRequest,
    mut held: Response<Buffered<R>>,
    mut completion: StreamCompletion,
) -> Response<Buffered<R>> {
    if let (Some(rpc), None) = (&saved.rpc, grpc::ending(&held)) {
        let mut rpc = rpc.answered(&saved.info, &saved.body, &held);
        // An open request may send more messages before the status comes.
        rpc.partial |= !saved.body.is_complete();
        let watcher = TrailerWatcher::start(completion, rules.clone(), rpc, held.extensions_mut());
        held.body_mut().observe(watcher);
    } else {
        completion.end(Verdict::succeeded());
        held.extensions_mut().insert(completion.report());
    }
    held
}

/// Leaves the call's report with its last response.
#[inline]
pub(super) fn attach_report<R>(
    rules: &Rules,
    held: &mut Response<Buffered<R>>,
    mut report: Report,
) {
    if collect::shortfall(held.body()).is_some()
        && report.outcome.is_unknown()
        && !headers::is_grpc(held.headers())
        && !headers::is_grpc_web(held.headers())
        && shows_done(held)
        && rules
            .classify(Ok(reply_in(held)))
            .is_none_or(|verdict| verdict.effect == Effect::Succeeded)
    {
        // Only the body is lost: the head said that the write is done.
        report = Report::new(Outcome::Succeeded, report.attempts, None);
    }
    // The usual case is told by the status alone, which saves three allocations.
    if report != Report::PLAIN_SUCCESS || !held.status().is_success() {
        held.extensions_mut().insert(report);
    }
}

#[inline]
pub(super) fn classify<R>(
    rules: &Rules,
    saved: &SavedRequest,
    result: Result<&Response<Buffered<R>>, &Error>,
) -> Verdict {
    let is_plain = |held: &Response<Buffered<R>>| {
        held.status().is_success()
            && held.body().is_untouched()
            && held.extensions().get::<Report>().is_none()
    };
    let has_own_rules = saved.info.grpc || saved.info.grpc_web || !rules.classifiers.is_empty();
    if !has_own_rules && result.is_ok_and(is_plain) {
        return const { Verdict::succeeded() };
    }
    let verdict = classify_fully(rules, saved, result);
    result.map_or(verdict, |held| credentials::allow_resend(verdict, held.extensions()))
}

fn classify_fully<R>(
    rules: &Rules,
    saved: &SavedRequest,
    result: Result<&Response<Buffered<R>>, &Error>,
) -> Verdict {
    let held = match (&saved.rpc, result) {
        (Some(rpc), _) => return rpc.classify(rules, &saved.info, &saved.body, result),
        (None, Ok(held)) => held,
        (None, Err(error)) => {
            return rules
                .classify(Err(error))
                .unwrap_or_else(|| transport::classify(error, rules, &saved.body, false));
        }
    };
    let reply = reply_in(held);
    // gRPC-Web has its status in the head if it failed at once, and otherwise in the body.
    if saved.info.grpc_web && crate::grpc::code(reply.headers).is_some() {
        let mut rpc = Rpc::new(&saved.info, rules).answered(&saved.info, &saved.body, held);
        // It has no request streams, and its text form is not framed like gRPC.
        rpc.partial = false;
        return rpc.judge(rules, reply);
    }
    let builtin = || {
        if status::is_failure(reply.status) {
            let used = saved.info.key_may_be_used && saved.safety != Safety::Read;
            let (meaning, key) =
                (Meaning::of_status(reply.status), Key::of(saved.info.has_key, used));
            let usual = status::classify(reply, meaning, status::advice(reply), rules, key);
            rules
                .preset
                .map_or(usual, |preset| preset.amend(usual, reply, saved.head.uri().as_ref()))
        } else if saved.safety == Safety::Read
            || shows_done(held) && (!saved.info.grpc_web || crate::grpc::web_body_is_ok(reply.body))
        {
            Verdict::succeeded()
        } else {
            Verdict::unknown().blameless()
        }
    };
    let verdict = collect::shortfall(held.body()).or_else(|| rules.classify(Ok(reply)));
    add_inner_report(add_server_advice(verdict.unwrap_or_else(builtin), reply), held.extensions())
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

/// How much of this call's response to collect.
#[inline]
fn collection_limit(rules: &Rules, saved: &SavedRequest) -> Option<usize> {
    let limit = saved.info.route.and_then(|route| rules.routes[route].collect_up_to);
    let limit = limit.or(rules.collect_up_to)?;
    // The rest of an open request may be waiting on this response.
    (limit > 0 && !saved.info.endless && saved.body.is_complete()).then_some(limit)
}
