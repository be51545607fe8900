//! What the driver does with an adapter's answers.

use std::{
    ops::ControlFlow,
    task::{Context, Poll},
};

use tower_steady_core::{
    IdempotencyKey,
    internal::{CallKey, CallSettings},
};
use tower_steady_retry::{Attempt, Judgement, RequestInfo, StreamCompletion};

use super::*;

/// An adapter that takes every response to be of one kind.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Responses {
    Plain,
    Replayed,
    /// Their bodies never come, and are waited for this long.
    Unfinished(Duration),
    /// Streams that end in a refusal.
    Refusing,
}

impl Replay<Safety> for Responses {
    type Request = Safety;
    type Saved = Safety;

    fn save(&self, request: Safety) -> (Safety, RequestInfo) {
        let mut info = RequestInfo::new(request);
        info.key = Some(key());
        (request, info)
    }

    fn build(&self, saved: &mut Safety, _: Attempt<'_>) -> Option<Safety> {
        Some(*saved)
    }
}

impl Judge<Safety, Verdict> for Responses {
    type Held = Verdict;
    type Response = Reported<Verdict>;

    fn hold(&self, _: &Safety, response: Verdict) -> (Verdict, Option<Duration>) {
        (response, if let Self::Unfinished(wait) = *self { Some(wait) } else { None })
    }

    fn poll_read(&self, _: &mut Verdict, _: &mut Context<'_>) -> Poll<ControlFlow<()>> {
        Poll::Pending
    }

    fn classify(&self, _: &Safety, result: Result<&Verdict, &Error>) -> Judgement {
        let mut judgement = Judgement::from(result.copied().unwrap_or(BROKEN));
        judgement.is_replay = *self == Self::Replayed;
        judgement.is_stream = *self == Self::Refusing;
        judgement
    }

    fn finish(&self, _: &Safety, response: Verdict, report: Report) -> Reported<Verdict> {
        Reported { response, report }
    }

    fn finish_stream(
        &self,
        saved: &Safety,
        held: Verdict,
        mut rest: StreamCompletion,
    ) -> Reported<Verdict> {
        rest.end(Verdict::refused());
        self.finish(saved, held, rest.report())
    }
}

pub(super) fn key() -> IdempotencyKey {
    IdempotencyKey::derive("charge", "order-17")
}

/// A write whose first attempt has been answered.
fn answered(responses: Responses) -> Call<impl CallFuture> {
    let (deadline, retry) = (DeadlineLayer::new(DEADLINE), RetryLayer::new(responses));
    let mut call = call_through(deadline, retry, Safety::Write);
    call.poll_sent().unwrap().send_response(OK);
    call
}

#[tokio::test(start_paused = true)]
async fn a_response_is_judged_when_its_time_for_reading_is_up() {
    // A second poll must not reach the transport's future, which is over.
    for polls in [1, 2] {
        let mut call = answered(Responses::Unfinished(ms(300)));
        assert!((0..polls).all(|_| call.poll_sent().is_none()));
        call.wakes_in(ms(300)).await;
        assert_eq!(call.poll_ended(), (Outcome::Succeeded, 1, None));
    }
}

#[tokio::test(start_paused = true)]
async fn only_an_open_response_has_its_verdict_at_its_end() {
    assert_eq!(answered(Responses::Refusing).poll_ended().0, Outcome::Failed);
    assert_eq!(answered(Responses::Plain).poll_ended().0, Outcome::Succeeded);
}

#[tokio::test(start_paused = true)]
async fn a_replay_is_counted_only_for_a_keyed_call() {
    for (responses, has_key, is_counted) in [
        (Responses::Replayed, true, true),
        (Responses::Replayed, false, false),
        (Responses::Plain, true, false),
    ] {
        let key = has_key.then(|| CallKey { key: key(), window: None, reader: None });
        let (mut call, _) = CallSettings::provide(|it| &mut it.key, key, || answered(responses));
        call.poll_ended();
        assert_eq!(call.heard().contains("replayed"), is_counted);
    }
}
