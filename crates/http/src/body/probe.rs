//! How far the transport got with one attempt's body, which can prove that it was not sent.
//!
//! hyper asks a body for its size before it queues the request's head, and reads it only once the
//! request has a stream of its own.

use std::sync::{Arc, Mutex};

use tower_steady_internal::lock;

/// What the transport has done with a request's body, which shows how far the request got.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Progress {
    /// The body was not touched, so the request's head was never queued.
    #[default]
    Untouched,
    /// The body's size was asked for, so the head may have been sent.
    Measured,
    /// The body was measured and then read, so the request had its stream.
    Sending,
    /// The body was read in some other way than hyper's, as by a layer that collects it.
    Unknown,
}

/// How an attempt has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum End {
    Answered,
    /// The attempt failed or was cancelled.
    Abandoned,
}

#[derive(Debug, Default)]
struct ProbeState {
    progress: Progress,
    end: Option<End>,
}

/// Shared by an attempt's body and its call.
#[derive(Clone, Debug, Default)]
pub(super) struct Probe(Arc<Mutex<ProbeState>>);

impl Probe {
    pub(super) fn progress(&self) -> Progress {
        lock(&self.0).progress
    }

    pub(super) fn was_read(&self) -> bool {
        matches!(self.progress(), Progress::Sending | Progress::Unknown)
    }

    pub(super) fn measured(&self) {
        let progress = &mut lock(&self.0).progress;
        if *progress == Progress::Untouched {
            *progress = Progress::Measured;
        }
    }

    /// Notes a read of the body. hyper makes none once the body has said that it has `ended`.
    ///
    /// The read fails if the attempt was abandoned while it waited for a stream. hyper sends such a
    /// request all the same, and only an error from its body makes hyper reset the stream.
    pub(super) fn read(&self, ended: bool) -> Result<(), &'static str> {
        let ProbeState { progress, end } = &mut *lock(&self.0);
        *progress = match *progress {
            Progress::Measured if *end == Some(End::Abandoned) => {
                return Err("the request was cancelled before it could be sent");
            }
            Progress::Measured | Progress::Sending if !ended => Progress::Sending,
            _ => Progress::Unknown,
        };
        Ok(())
    }

    /// Only the first end counts.
    pub(super) fn end(&self, end: End) {
        lock(&self.0).end.get_or_insert(end);
    }

    pub(super) fn has_ended(&self) -> bool {
        lock(&self.0).end.is_some()
    }
}
