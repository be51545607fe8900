//! What a run is to do with each of its calls. There is no I/O here.
//!
//! A call is known by its whole request, and by how many such requests the run has made. The rules:
//!
//! 1. A request that may be either a resend or a second write is refused (`this_run`).
//! 2. Of the calls that share a name, at most one may apply (`this_run`).
//! 3. A call that is in the log keeps its key, whatever it is now called (`earlier_runs`).
//! 4. A failure is given back unsent if a later write may have been made in its place (`failures`).
//! 5. A new write waits until the run has made the logged ones, since it may be one of them, changed.
//!
//! `progress` carries each decision out, and `reasons` words the refusals.

mod earlier_runs;
mod failures;
mod progress;
mod reasons;
mod this_run;

use std::{collections::HashSet, time::Duration};

use self::{earlier_runs::EarlierRuns, progress::CallProgress, this_run::ThisRun};
use super::{
    format::{CallEnding, CallEntry, CallKind, CallResult, Event, RequestHashes},
    history::History,
    names::NamePath,
};

/// The most writes and steps of one operation.
const MAX_CALLS: usize = 10_000;
/// The most steps that may be inside one another.
const MAX_DEPTH: usize = 16;

/// A call that the run wants to make.
#[derive(Default)]
pub(super) struct RequestedCall {
    /// The call's log entry. Its key is the one that the call came with, which the log may replace.
    pub(super) entry: CallEntry,
    pub(super) log_age: Duration,
    /// Whether the caller marked it as a resend.
    pub(super) is_resend: bool,
    /// False for a step, and for a call whose protocol has no URLs.
    pub(super) has_url: bool,
    /// Whether the body cannot be hashed, so that only the key can tell this call from another.
    pub(super) has_unknown_body: bool,
    /// Each hash under which a log of the first format could have stored this call.
    pub(super) first_format: Vec<RequestHashes>,
}

/// An [`RequestedCall`] call, with what the log needs to match it.
struct Candidate<'a> {
    asked: &'a RequestedCall,
    entry: &'a CallEntry,
    path: NamePath,
    /// The call's key, if the log must not replace it: the user chose the key, or the body is
    /// unknown and only the key identifies the call.
    fixed_key: Option<&'a String>,
    /// Whether its key was derived for this very call.
    has_derived_key: bool,
}

pub(super) enum Decision {
    Send(Admitted),
    /// The call is not made, and ends as it did before.
    GiveBack {
        number: usize,
        ending: CallEnding,
    },
    /// The call is new, and the run has yet to make a logged write. An earlier run took
    /// `reached_after` milliseconds to reach that write. Ask again when the run has made another
    /// call.
    WaitToBegin {
        reached_after: u64,
    },
    /// The call failed in an earlier run, and this run has yet to make a write that followed it.
    /// Ask again when the run has made another call.
    WaitToResend,
    Refuse(Refusal),
}

/// Why a call is not made.
pub(super) enum Refusal {
    /// Only this call is refused, and the run may go on.
    Call(String),
    /// The run must make no other call, and must not commit.
    Run(String),
}

/// A call that may be made once the log is stored.
pub(super) struct Admitted {
    pub(super) number: usize,
    pub(super) key: Option<String>,
    /// Whether an earlier send of the call may have applied.
    pub(super) is_resend: bool,
    /// How much longer the call is safe to repeat.
    pub(super) window: Duration,
    /// Whether to record a successful reply for reruns. A rerun must not send a PUT or a DELETE
    /// again: that could undo a later keyed write, which the dependency would replay and not redo.
    pub(super) keeps_reply: bool,
}

#[derive(Default)]
pub(super) struct CallMatcher {
    pub(super) history: History,
    /// The events that have yet to be stored.
    pub(super) unsaved: Vec<Event>,
    progress: Vec<CallProgress>,
    this_run: ThisRun,
    earlier: EarlierRuns,
    /// The keys that were derived in this run, and that no call has come with yet. A stack's key
    /// layer may be far from its retry layer, so the request itself cannot say this.
    derived_keys: HashSet<String>,
    /// The keys that the calls of any run were sent under.
    sent_keys: HashSet<String>,
    writes_in_flight: usize,
    /// The failures that this run was given back.
    withheld: Vec<usize>,
    /// Whether a failed call has waited for a later write that never came. That shows that the run
    /// makes its calls one after another, so no other failed call needs to wait.
    is_sequential: bool,
}

impl CallMatcher {
    /// Decides what to do with a call. The decision is to wait only if `may_wait` is true.
    pub(super) fn admit(&mut self, asked: &RequestedCall, may_wait: bool) -> Decision {
        let entry = &asked.entry;
        let has_derived_key = entry.key.as_ref().is_some_and(|it| self.derived_keys.contains(it));
        let call = Candidate {
            asked,
            entry,
            path: self.history.path_of(entry.step, &entry.name).expect("its step is in the log"),
            fixed_key: entry.key.as_ref().filter(|_| !has_derived_key || asked.has_unknown_body),
            has_derived_key,
        };
        self.decide(&call, may_wait).unwrap_or_else(Decision::Refuse)
    }

    fn decide(&mut self, call: &Candidate<'_>, may_wait: bool) -> Result<Decision, Refusal> {
        if let Some(number) = self.find_in_this_run(call)? {
            return Ok(self.repeat(number, call, may_wait));
        } else if let Some(number) = self.find_in_earlier_runs(call)? {
            // The run was allowed to start because this call was inside a finished step. If that
            // step has been renamed, the call is reached after all, and may not be safe to repeat.
            let obstacle = self.history.why_no_repeat(number, call.asked.log_age);
            obstacle.map_or(Ok(()), |why| Err(reasons::left_its_step(&why)))?;
            return Ok(self.repeat(number, call, may_wait));
        }
        let look_alike = self.find_look_alike(call);
        if let Some(logged) = look_alike.or_else(|| self.find_changed(call)) {
            let reached_after = self.entry(logged).reached_after;
            return match (may_wait, look_alike) {
                (true, _) => Ok(Decision::WaitToBegin { reached_after }),
                (false, Some(_)) => Err(reasons::looks_alike(&self.history, logged, call)),
                (false, None) => Err(self.diverge(logged, call)),
            };
        } else if self.progress.len() >= MAX_CALLS {
            return Err(Refusal::Run(format!(
                "an operation may make at most {MAX_CALLS} writes and steps; split it into tasks"
            )));
        } else if call.entry.kind == CallKind::Step && call.path.names().len() > MAX_DEPTH {
            let limit = format!("at most {MAX_DEPTH} steps may be inside one another");
            return Err(Refusal::Call(limit));
        }
        Ok(self.begin(call))
    }

    /// Decides what to do with a call that is in the log.
    fn repeat(&mut self, number: usize, call: &Candidate<'_>, may_wait: bool) -> Decision {
        if self.is_done(number) {
            return self.give_back(number, call);
        }
        match self.find_stand_in(number) {
            Some(stand_in) => self.withhold(number, stand_in, call, may_wait),
            None => self.resend(number, call),
        }
    }

    /// Whether the run gets the call's recorded result, in place of sending it. A PUT or a DELETE
    /// is sent anyway in two cases: this run has made it once already, or its reply's body was not
    /// kept and sending it can undo no later write to its dependency.
    fn is_done(&self, number: usize) -> bool {
        let (calls, call) = (&self.history.calls, &self.history.calls[number]);
        let Some(CallResult::Reply { body, .. }) = call.result() else {
            return call.result().is_some();
        };
        let mut later =
            self.earlier.pending().rev().take_while(|&it| calls[it].sent_at > call.sent_at);
        !self.progress[number].is_made
            && (body.is_some()
                || later.any(|it| calls[it].entry.dependency == call.entry.dependency))
    }

    /// Applies rule 5: finds a pending write of which the new call may be a changed form.
    ///
    /// Two writes with different names are different writes, since a write that was only renamed
    /// has already been matched by its request. A step has no request, so a new step may be any
    /// pending step, renamed. The exception is a pending step that began while an earlier call was
    /// failing. If that call has since succeeded, the work that follows it is new, and comes first.
    fn find_changed(&self, call: &Candidate<'_>) -> Option<usize> {
        let may_be_it = |&number: &usize| {
            let logged = &self.history.calls[number];
            let names_count = (logged.entry.kind, call.entry.kind)
                == (CallKind::Call, CallKind::Call)
                || self.history.ahead_of_a_retry.contains(&logged.began_at);
            let is_other = names_count && logged.path.differs_from(&call.path)
                || self.is_known_apart(call, number);
            !(is_other || logged.is_allowed || logged.entry.is_optional)
        };
        if call.entry.is_optional { None } else { self.earlier.pending().find(may_be_it) }
    }

    /// Stops a run that has made `call` in place of the `logged` write. The cause may be a read
    /// that failed before that write, and has succeeded since. Such a read gets its failure back,
    /// so that the next run takes the first run's branch.
    fn diverge(&mut self, logged: usize, call: &Candidate<'_>) -> Refusal {
        let sent_at = self.history.calls[logged].sent_at;
        for read in self.history.retried_reads.clone() {
            if self.history.calls[read].failed_at.is_some_and(|failed_at| failed_at < sent_at) {
                self.log(Event::Reverted { call: read });
            }
        }
        reasons::diverged(&self.history, logged, call)
    }

    fn entry(&self, number: usize) -> &CallEntry {
        &self.history.calls[number].entry
    }
}
