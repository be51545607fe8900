//! Holding and judging HTTP responses.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::Body;
use tower_steady_core::{BoxError, Effect, Error, Outcome, Report, Safety, Verdict};
use tower_steady_retry::{Judgement, StreamCompletion};
use tower_steady_wire::{headers, status::Meaning};

use super::{
    collect,
    endpoint::BodyObserver,
    evidence::{self, BodyEvidence},
    grpc::{self, Rpc},
    hint::{add_inner_report, add_server_advice, quota_reset},
    rules::{Reply, Rules},
    saved::SavedRequest,
    status::{self, Key},
    trailers::TrailerWatcher,
    transport,
};
use crate::{
    body::{Buffered, End},
    credentials,
};

/// Takes in a response, and says for how long to read on if its verdict needs more of it.
#[inline]
pub(super) fn hold<R>(
    rules: &Rules,
    saved: &SavedRequest,
    mut response: Response<R>,
) -> (Response<Buffered<R>>, Option<Duration>) {
    saved.body.end_attempt(End::Answered);
    if let Some(rpc) = &saved.rpc {
        rpc.name_timeout(response.headers_mut());
    }
    let is_failure = status::is_failure(response.status());
    if let Some(limit) = collection_limit(rules, saved).filter(|_| !is_failure) {
        return (response.map(|body| Buffered::collecting(body, limit)), Some(Duration::MAX));
    }
    #[cfg(feature = "reqwest")]
    if is_failure {
        let dependency = Some(rules.name.clone()).filter(|name| !name.is_empty());
        response.extensions_mut().insert(super::Origin { dependency, key: saved.key(rules) });
    }
    let read_time = evidence::read_time(rules, saved, &response).or_else(|| saved.time_to_record());
    (response.map(Buffered::new), read_time)
}

/// Hands over a gRPC response whose status is still to come, or a success whose body is.
pub(super) fn finish_stream<R>(
    rules: &Arc<Rules>,
    saved: &SavedRequest,
    mut held: Response<Buffered<R>>,
    completion: StreamCompletion,
) -> Response<Buffered<R>> {
    let Some(rpc) = saved.rpc else {
        attach_report(rules, saved, &mut held, completion.report());
        held.body_mut().observe(BodyObserver(completion));
        return held;
    };
    let mut rpc = rpc.answered(&saved.info, &saved.body, &held);
    // An open request may send more messages before the status comes.
    rpc.partial |= !saved.body.is_complete();
    let watcher = TrailerWatcher::start(completion, rules.clone(), rpc, held.extensions_mut());
    held.body_mut().observe(watcher);
    held
}

/// Leaves the call's report with its last response.
#[inline]
pub(super) fn attach_report<R>(
    rules: &Rules,
    saved: &SavedRequest,
    held: &mut Response<Buffered<R>>,
    mut report: Report,
) {
    if collect::shortfall(held.body()).is_some()
        && report.outcome.is_unknown()
        && saved.rpc.is_none()
        && judge_reply(rules, saved, held).effect == Effect::Succeeded
    {
        // Only the body was lost, and what did arrive shows that the write is done.
        let is_unkeyed = report.outcome == Outcome::Unknown { key: None };
        report = Report::new(Outcome::Succeeded, report.attempts, None);
        report.may_apply_again = is_unkeyed && report.attempts > 1;
    }
    // A plain success gets no report in its extensions, which saves three allocations. Its status
    // alone gives the outcome.
    if report != Report::PLAIN_SUCCESS || !held.status().is_success() || saved.rpc.is_some() {
        held.extensions_mut().insert(report);
    }
}

/// Judges an attempt that got a response.
#[inline]
pub(super) fn classify<R: Body<Data = Bytes, Error: Into<BoxError>>>(
    rules: &Rules,
    saved: &SavedRequest,
    held: &Response<Buffered<R>>,
) -> Judgement {
    let has_own_rules = saved.info.grpc || saved.info.grpc_web || !rules.classifiers.is_empty();
    let is_plain_success = held.status().is_success()
        && held.body().is_untouched()
        && held.extensions().get::<Report>().is_none();
    let mut judgement = Judgement::from(if is_plain_success && !has_own_rules {
        Verdict::succeeded()
    } else {
        classify_fully(rules, saved, held)
    });
    judgement.is_replay = saved.info.has_key && is_replay(held.headers());
    // A replayed reply's quota headers are out of date, so they pause nothing.
    if saved.is_paced && !judgement.is_replay {
        let head = Reply { status: held.status(), headers: held.headers(), body: &[] };
        let last = saved.rpc.and_then(|_| grpc::ending(held)).unwrap_or(head);
        judgement.quota_reset = quota_reset(last);
    }
    judgement.is_stream = saved.rpc.is_some() && grpc::ending(held).is_none();
    // A declared stream may stay silent for as long as it likes.
    let is_over = held.body().is_drained() || held.body().is_end_stream();
    judgement.has_body = !is_over && saved.rpc.is_none() && !saved.info.endless;
    judgement
}

/// Judges an attempt that got no response.
#[cold]
pub(super) fn classify_error(rules: &Rules, saved: &SavedRequest, error: &Error) -> Judgement {
    saved.body.end_attempt(End::Abandoned);
    let builtin = || {
        let verdict = transport::classify(error, rules, &saved.body, saved.rpc.is_some());
        saved.rpc.map_or(verdict, |rpc| rpc.broken(rules, verdict))
    };
    // A failure to get a token is no failure of this dependency, whatever its cause looks like.
    let verdict = credentials::classify_error(error).or_else(|| rules.classify(Err(error)));
    let mut judgement = Judgement::from(verdict.unwrap_or_else(builtin));
    judgement.is_excused = saved.connection.was_dead(error);
    judgement
}

fn classify_fully<R>(rules: &Rules, saved: &SavedRequest, held: &Response<Buffered<R>>) -> Verdict {
    let head = Reply { status: held.status(), headers: held.headers(), body: &[] };
    let (verdict, last) = if let Some(rpc) = &saved.rpc {
        (rpc.classify(rules, &saved.info, &saved.body, held), grpc::ending(held).unwrap_or(head))
    } else if saved.info.grpc_web && tower_steady_wire::grpc::code(head.headers).is_some() {
        // gRPC-Web has its status in the head if it failed at once, and otherwise in the body.
        let mut rpc = Rpc::new(&saved.info, rules).answered(&saved.info, &saved.body, held);
        // gRPC-Web has no request streams, and its text form is not framed like gRPC.
        rpc.partial = false;
        (rpc.judge(rules, head), head)
    } else {
        let verdict =
            collect::shortfall(held.body()).unwrap_or_else(|| judge_reply(rules, saved, held));
        (add_inner_report(add_server_advice(verdict, head), held.extensions()), head)
    };
    credentials::allow_resend(verdict, (last.status, last.headers), held.extensions())
}

/// Judges a plain HTTP response by the user's classifiers, and then by the preset and the status.
fn judge_reply<R>(rules: &Rules, saved: &SavedRequest, held: &Response<Buffered<R>>) -> Verdict {
    let body = BodyEvidence::of(held);
    let reply = Reply { status: held.status(), headers: held.headers(), body: &body.bytes };
    if let Some(verdict) = rules.classify(Ok(reply)) {
        return verdict;
    }
    let is_write = saved.safety != Safety::Read;
    let verdict = if status::is_failure(reply.status) {
        judge_failure(rules, saved, reply)
    } else if !is_write {
        Verdict::succeeded()
    } else if rules.preset.is_some_and(|preset| preset.hides_error(reply, held.body().is_drained()))
    {
        Verdict::unknown().transient()
    } else if shows_done(held)
        && (!saved.info.grpc_web || tower_steady_wire::grpc::web_body_is_ok(reply.body))
    {
        Verdict::succeeded()
    } else {
        Verdict::unknown().blameless()
    };
    // The status alone proves nothing where the body could overrule it.
    let lacks_evidence = is_write
        && !body.is_enough
        && matches!(verdict.effect, Effect::Succeeded | Effect::Refused)
        && !saved.info.grpc_web
        && evidence::read_time(rules, saved, held).is_some();
    if lacks_evidence { verdict.in_doubt() } else { verdict }
}

fn judge_failure(rules: &Rules, saved: &SavedRequest, reply: Reply<'_>) -> Verdict {
    let used = saved.info.key_may_be_used && saved.safety != Safety::Read;
    let (meaning, key) = (Meaning::of_status(reply.status), Key::of(saved.info.has_key, used));
    let usual = status::classify(reply, meaning, status::advice(reply), rules, key);
    let Some(preset) = rules.preset.filter(|_| !is_replay(reply.headers)) else { return usual };
    let mut verdict = preset.amend(usual, reply, &saved.head.uri());
    // A vendor's "send it again" gives way to the user's word that this request could apply twice.
    verdict.repeatable &= !(saved.is_declared && saved.safety == Safety::Write);
    verdict
}

#[inline]
fn is_replay(head: &HeaderMap) -> bool {
    headers::has(head, &headers::IDEMPOTENT_REPLAYED)
        && headers::says(head, headers::IDEMPOTENT_REPLAYED, "true")
}

/// Whether a head shows that a write was done. After a redirect it may not, since the head may
/// answer a later request.
fn shows_done<B>(held: &Response<B>) -> bool {
    Meaning::of_status(held.status()) == Meaning::Done
        && !held.extensions().get().is_some_and(|inner: &Report| inner.outcome.is_unknown())
}

/// How much of this call's response to collect.
#[inline]
fn collection_limit(rules: &Rules, saved: &SavedRequest) -> Option<usize> {
    let limit = saved.info.route.and_then(|route| rules.routes[route].collect_up_to);
    let limit = limit.or(rules.collect_up_to)?;
    // A response is not collected while its request is still being sent, since the rest of the
    // request may be waiting for the response.
    (limit > 0 && !saved.info.endless && saved.body.is_complete()).then_some(limit)
}
