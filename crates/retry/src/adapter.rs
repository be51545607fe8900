//! How the retry layer is adapted to a request and response type.

use std::{
    any::Any,
    ops::ControlFlow,
    task::{Context, Poll},
    time::Duration,
};

use tower_steady_core::{
    Error, IdempotencyKey, Report, Safety, Verdict,
    budget::Timestamp,
    internal::{RecordedReply, RequestSummary},
};
use tracing::{Span, field::Empty};

use crate::{policy::RetryPolicy, rate_limit::RateLimitKey, stream::StreamCompletion};

/// How to send a request type more than once. [`Cloned`](crate::Cloned) serves any that is `Clone`.
///
/// An adapter implements this trait and [`Judge`]. Both are in `tower_steady::retry`, with every
/// type that they name. Five methods are required, and the others have
/// defaults that suit a request and a response in memory. This adapter sends a command that is not
/// `Clone`, and tells the server each attempt's number:
///
/// ```
/// use std::time::Duration;
/// use tower::{BoxError, Layer, ServiceExt, service_fn};
/// use tower_steady_core::{Error, Report, Safety, Verdict};
/// use tower_steady_retry::{Attempt, Judge, Judgement, Replay, RequestInfo, RetryLayer};
///
/// struct Command {
///     text: String,
///     earlier_attempts: u32,
/// }
///
/// struct Commands;
///
/// impl Replay<Command> for Commands {
///     type Request = Command;
///     type Saved = String;
///
///     fn save(&self, command: Command) -> (String, RequestInfo) {
///         let safety = if command.text.starts_with("GET") { Safety::Read } else { Safety::Write };
///         (command.text, RequestInfo::new(safety))
///     }
///
///     fn build(&self, text: &mut String, attempt: Attempt<'_>) -> Option<Command> {
///         Some(Command { text: text.clone(), earlier_attempts: attempt.earlier })
///     }
/// }
///
/// impl Judge<Command, String> for Commands {
///     type Held = String;
///     type Response = (String, Report);
///
///     fn hold(&self, _: &String, reply: String) -> (String, Option<Duration>) {
///         (reply, None)
///     }
///
///     fn classify(&self, _: &String, result: Result<&String, &Error>) -> Judgement {
///         Judgement::from(match result {
///             Ok(reply) if reply == "BUSY" => Verdict::not_applied().transient(),
///             Ok(_) => Verdict::succeeded(),
///             Err(_) => Verdict::unknown().transient(),
///         })
///     }
///
///     fn finish(&self, _: &String, reply: String, report: Report) -> (String, Report) {
///         (reply, report)
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
/// let server = service_fn(async |command: Command| {
///     Ok::<_, BoxError>(if command.earlier_attempts == 0 { "BUSY" } else { "OK" }.to_owned())
/// });
/// let command = Command { text: "SET a 1".into(), earlier_attempts: 0 };
/// let (reply, report) = RetryLayer::new(Commands).layer(server).oneshot(command).await?;
/// assert_eq!((reply.as_str(), report.attempts), ("OK", 2));
/// # Ok(()) }
/// ```
pub trait Replay<Req> {
    /// The request as the inner service takes it.
    type Request;
    /// What is kept to make each attempt from.
    type Saved;

    /// Takes in the caller's request, once for each call, and describes it.
    fn save(&self, request: Req) -> (Self::Saved, RequestInfo);

    /// Makes the request for `attempt`, just before it is sent. `None` ends the call with
    /// `Stop::BodyNotReplayable`.
    ///
    /// The request must carry the key that the caller's did, since that is what makes a repeat safe.
    fn build(&self, saved: &mut Self::Saved, attempt: Attempt<'_>) -> Option<Self::Request>;

    /// Called once the latest attempt's future has had its first poll.
    fn sent(&self, _saved: &mut Self::Saved) {}

    /// How far the latest attempt's request has been sent. Only an adapter whose requests are
    /// streamed, or can wait in a queue, needs to implement this.
    fn progress(&self, _saved: &Self::Saved) -> RequestProgress {
        RequestProgress::default()
    }

    /// Describes a write for the call log of the handler that makes it. With no body, the log
    /// knows the write by its key alone.
    fn summarize(&self, _saved: &Self::Saved) -> RequestSummary {
        RequestSummary { label: "a call".into(), ..RequestSummary::default() }
    }

    /// The span for an attempt. `earlier` counts the attempts before it. The layer fills in the
    /// fields `operation_id`, `error.type` and `otel.status_code`.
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

/// How to judge the responses to a request type. [`Replay`] has an example.
pub trait Judge<Req, Res>: Replay<Req> {
    /// A response while it is judged, or kept in case no better one comes. It is usually `Res`.
    type Held;
    /// The response as the caller gets it.
    type Response;

    /// Takes in a response. If its verdict needs more of it, this also says how long
    /// [`poll_read`](Self::poll_read) may take. When that time or the call's is up, the response is
    /// classified with what has arrived.
    fn hold(&self, saved: &Self::Saved, response: Res) -> (Self::Held, Option<Duration>);

    /// Reads a bounded part of the response into memory. `Continue` says that a piece has arrived,
    /// which ends any silence, and `Break` that there is enough.
    ///
    /// This is also polled during a backoff, to free the connection, so it must allow polls after
    /// `Break`.
    fn poll_read(&self, _held: &mut Self::Held, _cx: &mut Context<'_>) -> Poll<ControlFlow<()>> {
        Poll::Ready(ControlFlow::Break(()))
    }

    /// Judges one attempt's response or error. The layer itself judges an attempt that times out
    /// with no response.
    ///
    /// | The result shows that | Verdict |
    /// |---|---|
    /// | The work is done | `succeeded` |
    /// | The request never reached the server | `not_sent` |
    /// | The server did nothing, and even a plain write may be sent again | `not_applied` |
    /// | The server rejected this attempt, which says nothing of earlier ones | `refused` |
    /// | The server's record of the key is a rejection, so no attempt applied | `refusal_replayed` |
    /// | None of these, as when a response is only half read | `unknown` |
    ///
    /// Add `transient` or `throttled` if another attempt could go better.
    fn classify(&self, saved: &Self::Saved, result: Result<&Self::Held, &Error>) -> Judgement;

    /// Records what is safe to show of a response in its attempt's span, and says whether that
    /// included `error.type`. An exporter would send a field that is recorded twice as two.
    fn describe(&self, _held: &Self::Held, _span: &Span) -> bool {
        false
    }

    /// A copy of the response for a handler's call log, which replays it when the handler runs
    /// again. The copy must hold no credential. With `None`, the rerun gets an error in place of
    /// the response. That error's outcome still says how the call ended, even if it succeeded.
    fn record(&self, _saved: &Self::Saved, _held: &Self::Held) -> Option<RecordedReply> {
        None
    }

    /// Turns what [`record`](Self::record) kept back into a response.
    fn restore(&self, _reply: RecordedReply) -> Option<Self::Held> {
        None
    }

    /// Hands over the call's last response, which may be a failure.
    fn finish(&self, saved: &Self::Saved, held: Self::Held, report: Report) -> Self::Response;

    /// Hands over a response whose end the layer needs to hear of: [a stream](Judgement::is_stream),
    /// or [a body](Judgement::has_body) that an endpoint is judged by. The response keeps
    /// `completion`, and gives it the verdict when it ends.
    fn finish_stream(
        &self,
        saved: &Self::Saved,
        held: Self::Held,
        completion: StreamCompletion,
    ) -> Self::Response {
        self.finish(saved, held, completion.report())
    }
}

/// What [`Replay::save`] finds in a request. Start from [`new`](Self::new), and set what applies.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct RequestInfo {
    /// What sending it twice would do.
    pub safety: Safety,
    /// The key that it carries. If this is `None`, the key layer's `Stamp` reads the request. A key
    /// makes a write safe to repeat only if a key layer outside has a `dedupe_window` for it.
    pub key: Option<IdempotencyKey>,
    /// Whether the dependency may have seen its key in an earlier call. If this is `None`, any key
    /// that looks like a random UUID is taken to be new.
    pub key_may_be_used: Option<bool>,
    /// Whether an earlier call may already have applied it.
    pub is_resend: bool,
    /// Whether it does no harm to leave this write in place if the handler that made it then fails,
    /// as with a customer who has no order. Such a write does not make the handler's refusal
    /// unknown.
    pub is_harmless: bool,
    /// The context that it carries, in place of the one that it is sent in.
    pub context: Option<tower_steady_core::Context>,
    /// The part of the layer's rate limit that it uses, if that is split.
    pub rate_limit_key: Option<RateLimitKey>,
    /// A policy for it, in place of the layer's.
    pub policy: Option<Box<RetryPolicy>>,
}

impl RequestInfo {
    /// A request of which only its `safety` is known.
    #[inline]
    pub fn new(safety: Safety) -> Self {
        Self { safety, ..Self::default() }
    }
}

/// The attempt that [`Replay::build`] makes a request for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attempt<'a> {
    /// How many came before it.
    pub earlier: u32,
    /// Whether the one before it timed out.
    pub follows_timeout: bool,
    /// Whether the layer has a rate limit, and so a use for [`Judgement::quota_reset`].
    pub is_paced: bool,
    /// When it is sent.
    pub sent_at: Timestamp,
    /// How long it will be waited for, if that is fixed.
    pub time: Option<Duration>,
    /// Where the layer's [`Balancer`](crate::Balancer) sends it, if the layer has one. With
    /// `Endpoints`, read it as `attempt.endpoint.and_then(|it| it.downcast_ref::<Endpoint>())`.
    pub endpoint: Option<&'a dyn Any>,
    /// The key to send in place of the request's own, since an earlier run of the handler used it.
    /// It is set only if the request's [summary](Replay::summarize) has a body.
    pub logged_key: Option<&'a IdempotencyKey>,
}

/// How far a request has got. The default describes one that is whole in memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestProgress {
    /// Part of it was not kept, so there can be no further attempt.
    pub is_lost: bool,
    /// Part of it is still to come from the caller, so it cannot be hedged.
    pub is_incomplete: bool,
    /// An attempt holds something that a retry would need, such as the rest of a stream. So one
    /// that has timed out is cancelled before its retry goes.
    pub is_exclusive: bool,
    /// The transport is waiting for the caller to give it more, so a timeout says nothing of the
    /// dependency.
    pub awaits_caller: bool,
    /// The transport has yet to take it from a queue, or is still connecting for it.
    pub is_unread: bool,
}

/// What [`Judge::classify`] finds in an attempt's result. Make one from a [`Verdict`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Judgement {
    /// What the attempt did, and whether another could go better.
    pub verdict: Verdict,
    /// The response is the dependency's record of an earlier request with this key.
    pub is_replay: bool,
    /// The response has succeeded so far, and its real verdict comes at its end. It goes to
    /// [`Judge::finish_stream`].
    pub is_stream: bool,
    /// The response is a success whose body is still to come. If the layer has endpoints it goes to
    /// [`Judge::finish_stream`], so that its endpoint is judged by the whole exchange.
    pub has_body: bool,
    /// The failure came from this process's own stale state. Up to eight such failures count
    /// against neither the call's attempts nor the dependency's health.
    pub is_excused: bool,
    /// How long until the quota resets, if the response says that it is spent.
    pub quota_reset: Option<Duration>,
}

impl From<Verdict> for Judgement {
    #[inline]
    fn from(verdict: Verdict) -> Self {
        Self {
            verdict,
            is_replay: false,
            is_stream: false,
            has_body: false,
            is_excused: false,
            quota_reset: None,
        }
    }
}
