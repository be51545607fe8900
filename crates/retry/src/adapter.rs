//! How the retry layer is adapted to a request and response type.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use tower_steady_core::{
    Error, IdempotencyKey, Report, Safety, Verdict,
    layer::{AttachedKey, RequestSummary, Timestamp},
};
use tower_steady_endpoints::Endpoint;
use tracing::{Span, field::Empty};

use crate::{policy::RetryPolicy, stream::StreamCompletion};

/// What a request may tell the dependency about the attempt that it is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attempt {
    /// How many came before it.
    pub earlier: u32,
    /// Whether the one before it timed out.
    pub follows_timeout: bool,
    /// When it is sent.
    pub sent_at: Timestamp,
    /// When it will be given up, if that is fixed.
    pub(crate) until: Option<Timestamp>,
}

impl Attempt {
    /// How long it will be waited for, if that is fixed.
    pub fn time(self) -> Option<Duration> {
        Some(self.until? - self.sent_at)
    }
}

/// How to send a request type more than once. [`Cloned`](crate::Cloned) serves any that is `Clone`.
pub trait Replay<Req> {
    /// The request as the inner service takes it.
    type Request;
    /// What is kept to make each attempt from.
    type Saved;

    /// Takes in the caller's request, and says what a repeat would do.
    fn save(&self, request: Req) -> (Self::Saved, Safety);

    /// Makes the request for `attempt`, just before it is sent. `None` if it was not kept whole,
    /// which must never be so for the first.
    fn build(&self, saved: &mut Self::Saved, attempt: Attempt) -> Option<Self::Request>;

    /// Whether a request for another attempt could be built now.
    fn can_rebuild(&self, _saved: &Self::Saved) -> bool {
        true
    }

    /// Whether the latest attempt is held up by the caller, whose stream has yet to give it more.
    /// Its timeout then says nothing of the dependency.
    fn awaits_caller(&self, _saved: &Self::Saved) -> bool {
        false
    }

    /// Whether the transport has yet to take the latest attempt's request from a queue, such as a
    /// `Buffer`'s, or is still connecting for it.
    fn is_unread(&self, _saved: &Self::Saved) -> bool {
        false
    }

    /// Whether the latest retry is known to have a connection. One that it has at its first poll
    /// came from a pool, and may have died there.
    fn has_connection(&self, _saved: &Self::Saved) -> bool {
        false
    }

    /// Points `request` at the endpoint that was chosen for it.
    fn address(&self, _request: &mut Self::Request, _endpoint: &Endpoint) {}

    /// Whether an attempt that has timed out may go on beside its retry, in case it answers first.
    fn can_overlap(&self, saved: &Self::Saved) -> bool {
        self.can_hedge(saved)
    }

    /// Whether a rebuilt request could be sent while an earlier one is still going.
    fn can_hedge(&self, saved: &Self::Saved) -> bool {
        self.can_rebuild(saved)
    }

    /// Whether the request carries the key that a key layer outside offered. That layer may be
    /// another dependency's, whose service is calling this one.
    fn carries(&self, _saved: &mut Self::Saved, key: &AttachedKey) -> bool {
        key.is_for::<Req>()
    }

    /// The context that the request carries, if it has room for one.
    fn context(&self, _saved: &Self::Saved) -> Option<tower_steady_core::Context> {
        None
    }

    /// Whether an earlier call may already have applied the request.
    fn is_resend(&self, _saved: &Self::Saved) -> bool {
        false
    }

    /// Whether `key` is the caller's own, and was not made at random for this call. By default, any
    /// key in the form of a version 4 UUID is taken to be random.
    fn is_own_key(&self, _saved: &Self::Saved, key: &IdempotencyKey) -> bool {
        !matches!(key.as_bytes(), text if text.len() == 36 && text[14] == b'4')
    }

    /// Describes a write for its operation's call log. With no body, it is known by its key alone.
    fn summarize(&self, _saved: &Self::Saved) -> RequestSummary {
        RequestSummary { label: "a call".into(), ..RequestSummary::default() }
    }

    /// Gives the request the key that the call log has for it, before its first attempt. An adapter
    /// whose [summary](Self::summarize) has a body must implement this.
    fn replace_key(&self, _saved: &mut Self::Saved, _key: &IdempotencyKey) {}

    /// A policy for this request in place of the layer's.
    fn policy(&self, _saved: &Self::Saved) -> Option<&RetryPolicy> {
        None
    }

    /// The span of the attempt that has `earlier` before it. The layer fills in the fields
    /// `operation_id`, `error.type` and `otel.status_code`.
    fn span(&self, _saved: &Self::Saved, earlier: u32) -> Span {
        tracing::info_span!(
            "steady.attempt",
            attempt = i64::from(earlier) + 1,
            operation_id = Empty,
            error.type = Empty,
            otel.status_code = Empty,
        )
    }
}

/// How to judge the responses to a request type.
pub trait Judge<Req, Res>: Replay<Req> {
    /// A response while it is judged, or kept in case no better one comes.
    type Held;
    /// The response as the caller gets it.
    type Response;

    /// Takes in a response, and says how long [`poll_read`](Self::poll_read) may take if more of
    /// it is needed for the verdict.
    fn hold(&self, saved: &Self::Saved, response: Res) -> (Self::Held, Option<Duration>);

    /// Reads a bounded part of the response into memory. It is also polled during a backoff, to
    /// free the connection.
    fn poll_read(&self, _held: &mut Self::Held, _cx: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// Judges one attempt.
    fn classify(&self, saved: &Self::Saved, result: Result<&Self::Held, &Error>) -> Verdict;

    /// Whether the response is the dependency's record of an earlier request with this key.
    fn is_replay(&self, _held: &Self::Held) -> bool {
        false
    }

    /// Records what is safe to show of a response in its attempt's span, and says whether that
    /// included `error.type`. An exporter would send a field that is recorded twice as two.
    fn describe(&self, _held: &Self::Held, _span: &Span) -> bool {
        false
    }

    /// Whether a response that passed has its verdict still to come. It then goes to
    /// [`follow`](Self::follow) in place of [`finish`](Self::finish).
    fn is_open(&self, _saved: &Self::Saved, _held: &Self::Held) -> bool {
        false
    }

    /// Hands over an open response, which gives its verdict to `completion` when it ends.
    fn follow(
        &self,
        _saved: &Self::Saved,
        held: Self::Held,
        mut completion: StreamCompletion,
    ) -> Self::Response {
        completion.end(Verdict::succeeded());
        self.finish(held, completion.report())
    }

    /// Hands over the call's last response.
    fn finish(&self, held: Self::Held, report: Report) -> Self::Response;
}
