//! The rules for a call whose content type is gRPC. It is judged by its final `grpc-status`.

use std::time::Duration;

use http::{HeaderMap, HeaderValue, Response};
use tower_steady_core::{Advice, Effect, Verdict};
use tower_steady_internal::Timestamp;
use tower_steady_retry::Attempt;
use tower_steady_wire::{
    Problem,
    grpc::{
        CANCELLED, DEADLINE_EXCEEDED, OK, OUT_OF_RANGE, RESOURCE_EXHAUSTED, UNAVAILABLE, code,
        code_for, is_open, is_within_one_message,
    },
    headers::{self, GRPC_MESSAGE, GRPC_STATUS, GRPC_TIMEOUT, IDEMPOTENT_REPLAYED},
    status::Meaning,
};

use super::{
    collect,
    hint::{add_inner_report, add_server_advice},
    request::HeadInfo,
    rules::{Reply, Rules},
    status::{self, Key},
};
use crate::body::{Buffered, SavedBody};

/// The fields that end a response, if they have arrived.
pub(super) fn ending<B>(response: &Response<Buffered<B>>) -> Option<Reply<'_>> {
    let (status, head) = (response.status(), response.headers());
    let headers = if is_open(status, head) { response.body().end()?.as_ref().ok()? } else { head };
    Some(Reply { status, headers, body: &[] })
}

/// What is known of one gRPC call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rpc {
    route: Option<usize>,
    key: Key,
    /// Whether messages have been exchanged, which a later refusal does not undo.
    pub(super) partial: bool,
    /// Whether to send `grpc-timeout`. An endless stream gets none, since the server would end the
    /// stream at that time.
    announces_time: bool,
    /// From this moment, a server that gives up is only obeying the timeout that it was sent.
    timed_out_from: Option<Timestamp>,
}

impl Rpc {
    #[inline]
    pub(super) fn new(info: &HeadInfo, rules: &Rules) -> Self {
        let route = info.route;
        let keyed = info.has_key && route.is_some_and(|r| rules.routes[r].keyed == Some(true));
        let announces_time = !info.endless;
        Self {
            route,
            key: Key::of(keyed, false),
            partial: false,
            announces_time,
            timed_out_from: None,
        }
    }

    /// Adds what is known once an attempt has been answered.
    pub(super) fn answered<B>(
        self,
        info: &HeadInfo,
        body: &SavedBody,
        held: &Response<Buffered<B>>,
    ) -> Self {
        let key = Key::of(self.key != Key::None, info.key_may_be_used);
        let partial = !body.sent_data_is(is_within_one_message) || !held.body().data().is_empty();
        Self { key, partial, ..self }
    }

    pub(super) fn announce_time(&mut self, headers: &mut HeaderMap, attempt: Attempt<'_>) {
        if let Some(time) = attempt.time.map(less_margin).filter(|_| self.announces_time) {
            headers::set(headers, GRPC_TIMEOUT, Some(headers::grpc_timeout_value(time)));
            // The server's own dependencies give up a little before it does, so the moment comes a
            // margin early. With a hedge, an earlier attempt may still be running, so its moment
            // counts too.
            let running = self.timed_out_from.filter(|&earlier| earlier > attempt.sent_at);
            self.timed_out_from = running.or(Some(attempt.sent_at + less_margin(time)));
        }
    }

    fn is_out_of_time(&self) -> bool {
        self.timed_out_from.is_some_and(|from| Timestamp::now() >= from)
    }

    /// tonic's servers call a timeout `CANCELLED`.
    pub(super) fn name_timeout(&self, head: &mut HeaderMap) {
        if code(head) == Some(CANCELLED) && self.is_out_of_time() {
            head.insert(GRPC_STATUS, u16::from(DEADLINE_EXCEEDED).into());
            head.insert(GRPC_MESSAGE, HeaderValue::from_static("the server ran out of time"));
        }
    }

    /// Judges a response. One whose status is still to come counts as a success for now.
    pub(super) fn classify<B>(
        &self,
        rules: &Rules,
        info: &HeadInfo,
        body: &SavedBody,
        held: &Response<Buffered<B>>,
    ) -> Verdict {
        match (ending(held), collect::shortfall(held.body())) {
            (Some(last), _) => add_inner_report(
                self.answered(info, body, held).judge(rules, last),
                held.extensions(),
            ),
            (None, Some(verdict)) => self.broken(rules, verdict),
            (None, None) if held.body().is_drained() => self.broken(rules, collect::CUT),
            (None, None) => Verdict::succeeded(),
        }
    }

    /// Judges the fields that ended an attempt.
    pub(super) fn judge(&self, rules: &Rules, last: Reply<'_>) -> Verdict {
        let verdict = rules.classify(Ok(last)).unwrap_or_else(|| {
            let not_kept = || Problem::of(last.headers) == Some(Problem::BodyNotKept);
            let (code, meaning) = match code(last.headers) {
                Some(OK) => return Verdict::succeeded(),
                Some(_) if self.key != Key::None && not_kept() => return Verdict::succeeded(),
                Some(code) => (code, self.meaning(code, last.headers)),
                None => (code_for(last.status), Meaning::of_status(last.status)),
            };
            let advice = match code {
                CANCELLED | DEADLINE_EXCEEDED if self.is_out_of_time() => Advice::Throttled,
                _ if !self.retries(rules, code) => Advice::Final,
                _ if code == RESOURCE_EXHAUSTED || status::is_overload(last) => Advice::Throttled,
                _ => Advice::Transient,
            };
            status::classify(last, meaning, advice, rules, self.key)
        });
        add_server_advice(verdict, last)
    }

    /// A refusal proves nothing in mid-stream. Nor do the codes that gRPC libraries give a reply
    /// that is too large, after its handler has run. A dedupe layer's own answer is neither.
    fn meaning(&self, code: u8, last: &HeaderMap) -> Meaning {
        let from_layer = last.contains_key(IDEMPOTENT_REPLAYED) || Problem::of(last).is_some();
        let may_follow_work = self.partial || matches!(code, RESOURCE_EXHAUSTED | OUT_OF_RANGE);
        if may_follow_work && !from_layer { Meaning::Unknown } else { Meaning::of_grpc_code(code) }
    }

    /// A broken exchange counts as `UNAVAILABLE`. An exchange that never began is always worth
    /// another try.
    pub(super) fn broken(&self, rules: &Rules, mut verdict: Verdict) -> Verdict {
        if verdict.advice == Advice::Transient && verdict.effect != Effect::NotSent {
            if self.is_out_of_time() {
                verdict.advice = Advice::Throttled;
            } else if !self.retries(rules, UNAVAILABLE) {
                verdict.advice = Advice::Final;
            }
        }
        verdict
    }

    fn retries(&self, rules: &Rules, code: u8) -> bool {
        let listed = self.route.and_then(|route| rules.routes[route].retryable_codes.as_deref());
        listed.unwrap_or(&[UNAVAILABLE]).contains(&code)
    }
}

/// Leaves a margin in which the server's answer can travel back.
pub(super) fn less_margin(time: Duration) -> Duration {
    time - (time / 20).min(Duration::from_millis(50))
}
