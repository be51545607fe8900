//! Why a call was not made, and the cure. Each cure must be safe to follow after a crash.

use super::{CallMatcher, Candidate, Refusal};
use crate::call_log::{
    format::{CallEntry, CallKind, Repeat},
    history::History,
};

/// How many failures a listing names.
const MAX_SHOWN: usize = 20;

fn describe(history: &History, number: usize) -> String {
    format!("call {number}, `{}`", history.calls[number].title())
}

impl Candidate<'_> {
    fn title(&self) -> String {
        self.path.title(&self.entry.label)
    }
}

pub(super) fn may_be_resend(history: &History, original: usize, call: &Candidate<'_>) -> Refusal {
    let why = format!(
        "`{}` was not sent: a request like it has just ended as unknown, so this may be its resend \
         or a second write; mark a resend with `CallOptions::resend`, or name separate calls with \
         `CallOptions::step`",
        call.title()
    );
    // If the original call is safe to repeat, stop the run. The next run sends the original again
    // and learns its outcome, so the new call can no longer be taken for a resend. If the original
    // is not safe to repeat, a rerun would learn nothing, so refuse only the new call.
    match history.calls[original].entry.repeat {
        Repeat::Never => Refusal::Call(why),
        _ => Refusal::Run(why),
    }
}

pub(super) fn unmatched_resend(call: &Candidate<'_>) -> Refusal {
    Refusal::Run(format!(
        "`{}` was not sent: it is marked as a resend, but does not match exactly one of the calls \
         to its URL that are unknown; send the same body, and name each call with \
         `CallOptions::step`",
        call.title()
    ))
}

pub(super) fn name_is_taken(history: &History, namesake: usize) -> Refusal {
    let first = &history.calls[namesake];
    let cure = match &first.ending {
        Some(ending) if ending.is_final && ending.may_have_applied() => {
            "its resend was refused, but not as a replay; the next run settles it if the provider \
             marks its replays; if not, look it up and resolve it, or classify such refusals as \
             `Effect::RefusalReplayed` if the provider checks keys first"
        }
        Some(_) if !first.has_succeeded() => {
            "return its error, so that a rerun settles it; if it stays unknown, as a 409 may, look \
             it up and resolve it, and have a classifier say what that reply means"
        }
        _ => "calls of one name are alternatives, so give separate calls separate names",
    };
    let first = describe(history, namesake);
    Refusal::Run(format!("{first}, may have applied, so another of that name was not made; {cure}"))
}

pub(super) fn left_its_step(why: &str) -> Refusal {
    Refusal::Run(format!("{why}; it was made in a step that this run does not have"))
}

pub(super) fn first_format_cannot_tell(call: &Candidate<'_>) -> Refusal {
    Refusal::Run(format!(
        "`{}` was not sent: a log of version 0.2 cannot tell it from a call that differs only in a \
         header or host, so it may have been sent under that call's key",
        call.title()
    ))
}

pub(super) fn looks_alike(history: &History, logged: usize, call: &Candidate<'_>) -> Refusal {
    Refusal::Run(format!(
        "this run has diverged from an earlier one: `{}` may be {}, renamed, or may be another \
         call, so it was not sent; if it is the same, resolve call {logged} as `rerun`; to keep \
         separate calls apart, put each in a step with all that may fail before it",
        call.title(),
        describe(history, logged),
    ))
}

pub(super) fn diverged(history: &History, number: usize, call: &Candidate<'_>) -> Refusal {
    let logged = &history.calls[number];
    let to = if logged.entry.dependency.is_empty() { "" } else { " to " };
    Refusal::Run(format!(
        "this run has diverged from an earlier one, whose call {number} was `{}`{to}{}; `{}` came \
         in its place{}, so it was not made; take ids and the time from `Operation::uuid` and \
         `started_at`, read what may change with `Operation::remember`, and name calls whose \
         order varies with `CallOptions::step`",
        logged.title(),
        logged.entry.dependency,
        call.title(),
        difference(&logged.entry, call.entry),
    ))
}

/// The parts in which two requests differ.
fn difference(old: &CallEntry, new: &CallEntry) -> String {
    if (old.kind, new.kind) != (CallKind::Call, CallKind::Call) {
        return String::new();
    }
    let (old_headers, new_headers) = (&old.header_hashes, &new.header_hashes);
    let mut headers = old_headers.iter().chain(new_headers);
    let header = headers.find(|it| !old_headers.contains(it) || !new_headers.contains(it));
    let header = header.map_or("headers".into(), |(name, _)| {
        format!("header `{name}` (which would not count if it were marked sensitive)")
    });
    let parts = [
        (old.request.url != new.request.url, "method or URL"),
        (old.request.headers != new.request.headers, &header),
        (old.request.body != new.request.body, "body"),
    ];
    let parts: Vec<_> = parts.iter().filter(|part| part.0).map(|part| part.1).collect();
    format!(
        ", and differs in its {}",
        if parts.is_empty() { "key".into() } else { parts.join(" and ") }
    )
}

impl CallMatcher {
    /// Names the failures that this run was given back, if there are any.
    pub(in crate::call_log) fn describe_withheld(&self) -> Option<String> {
        let shown = self.withheld.iter().take(MAX_SHOWN);
        let mut calls: Vec<_> = shown.map(|&number| describe(&self.history, number)).collect();
        if self.withheld.len() > MAX_SHOWN {
            calls.push(format!("and {} more", self.withheld.len() - MAX_SHOWN));
        }
        (!calls.is_empty()).then(|| {
            format!(
                "{}, failed, and the last run was given that failure since other writes followed; if \
                 that lasts and none of those took its place, resolve it as `rerun`, and name separate \
                 calls with `CallOptions::step`",
                calls.join(", ")
            )
        })
    }
}
