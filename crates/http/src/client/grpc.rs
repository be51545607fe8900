//! The rules for a call whose content type is gRPC. It is judged by its final `grpc-status`.

use http::{HeaderMap, HeaderValue, Response, StatusCode};
use tower_steady_core::{Advice, Effect, Error, Verdict, layer::Moment};
use tower_steady_retry::Attempt;

use super::{
    CallOptions, Reply, Rules, collect,
    facts::Facts,
    judge,
    replay::{less_margin, time_to_announce},
    status, transport,
};
use crate::{
    Buffered, Problem,
    body::SavedBody,
    grpc::{
        CANCELLED, DEADLINE_EXCEEDED, OK, RESOURCE_EXHAUSTED, UNAVAILABLE, code, code_for, is_open,
        may_be_oversized_reply,
    },
    headers::{self, GRPC_MESSAGE, GRPC_STATUS, GRPC_TIMEOUT},
};

/// The HTTP status that says the same of an attempt's effect.
fn status_for(code: u8) -> StatusCode {
    match code {
        3 | 5..=7 | 9..=12 | 16 => StatusCode::BAD_REQUEST,
        RESOURCE_EXHAUSTED => StatusCode::TOO_MANY_REQUESTS,
        UNAVAILABLE => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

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
    keyed: bool,
    /// A server would end an endless stream at any timeout that it was told.
    announces_time: bool,
    /// From then on, a server that gives up is only obeying the timeout that it was told.
    echo_from: Option<Moment>,
}

impl Rpc {
    #[inline]
    pub(super) fn new(facts: &Facts, rules: &Rules, options: Option<&CallOptions>) -> Self {
        let route = facts.route;
        let keyed = facts.has_key && route.is_some_and(|r| rules.routes[r].keyed == Some(true));
        let announces_time = !options.is_some_and(|call| call.endless);
        Self { route, keyed, announces_time, echo_from: None }
    }

    pub(super) fn announce_time(&mut self, headers: &mut HeaderMap, attempt: Attempt) {
        if let Some(time) = time_to_announce(attempt).filter(|_| self.announces_time) {
            headers::set(headers, GRPC_TIMEOUT, Some(headers::grpc_timeout_value(time)));
            // A server's own dependencies give up a margin ahead of it. A hedge's predecessor may
            // still be running.
            let running = self.echo_from.filter(|&earlier| earlier > attempt.sent_at);
            self.echo_from = running.or(Some(attempt.sent_at + less_margin(time)));
        }
    }

    fn is_out_of_time(&self) -> bool {
        self.echo_from.is_some_and(|from| Moment::now() >= from)
    }

    /// tonic's servers call a timeout `CANCELLED`.
    pub(super) fn name_timeout(&self, head: &mut HeaderMap) {
        if code(head) == Some(CANCELLED) && self.is_out_of_time() {
            head.insert(GRPC_STATUS, u16::from(DEADLINE_EXCEEDED).into());
            head.insert(GRPC_MESSAGE, HeaderValue::from_static("the server ran out of time"));
        }
    }

    /// Judges an attempt. One whose status is still to come passes for now.
    pub(super) fn classify<B>(
        &self,
        rules: &Rules,
        body: &SavedBody,
        result: Result<&Response<Buffered<B>>, &Error>,
    ) -> Verdict {
        let held = match result {
            Ok(held) => held,
            Err(error) => {
                let builtin = || self.broken(rules, transport::classify(error, body));
                return judge::custom(rules, Err(error)).unwrap_or_else(builtin);
            }
        };
        match (ending(held), collect::shortfall(held.body())) {
            (Some(last), _) => judge::heed_inner(self.judge(rules, last), held.extensions()),
            (None, Some(verdict)) => self.broken(rules, verdict),
            (None, None) if held.body().is_drained() => self.broken(rules, collect::CUT),
            (None, None) => Verdict::succeeded(),
        }
    }

    /// Judges the fields that ended an attempt.
    pub(super) fn judge(&self, rules: &Rules, last: Reply<'_>) -> Verdict {
        let verdict = judge::custom(rules, Ok(last)).unwrap_or_else(|| {
            let (code, status) = match code(last.headers) {
                Some(OK) => return Verdict::succeeded(),
                Some(_)
                    if self.keyed && Problem::of(last.headers) == Some(Problem::BodyNotKept) =>
                {
                    return Verdict::succeeded();
                }
                Some(code) if may_be_oversized_reply(last.headers) => {
                    (code, StatusCode::INTERNAL_SERVER_ERROR)
                }
                Some(code) => (code, status_for(code)),
                None => (code_for(last.status), last.status),
            };
            let advice = match code {
                CANCELLED | DEADLINE_EXCEEDED if self.is_out_of_time() => Advice::Throttled,
                _ if !self.retries(rules, code) => Advice::Final,
                _ => match status::advice(status, last.headers) {
                    Advice::Final => Advice::Transient,
                    advice => advice,
                },
            };
            status::classify(Reply { status, ..last }, advice, rules, self.keyed)
        });
        judge::heed_server(verdict, last.headers)
    }

    /// A broken exchange counts as `UNAVAILABLE`. One that never began is always worth another try.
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
