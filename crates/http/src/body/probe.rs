//! How far the transport got with one attempt's body, which can prove that it was not sent.
//!
//! hyper asks a body for its size before it queues the request's head, and reads it only once the
//! request has a stream of its own.

use std::sync::{Arc, Mutex};

use tower_steady_internal::lock;

/// What has been done with a body.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Progress {
    /// Nothing, so its request's head was never queued.
    #[default]
    Untouched,
    /// Its size was asked, so the head may have gone.
    Measured,
    /// It was then read, so the request had its stream.
    Sending,
    /// It was read in some other way than hyper's, as by a layer that collects it.
    Unknown,
}

/// Shared by an attempt's body and its call.
#[derive(Clone, Debug, Default)]
pub(super) struct Probe(Arc<Mutex<Progress>>);

impl Probe {
    pub(super) fn progress(&self) -> Progress {
        *lock(&self.0)
    }

    pub(super) fn was_read(&self) -> bool {
        matches!(self.progress(), Progress::Sending | Progress::Unknown)
    }

    pub(super) fn measured(&self) {
        let mut progress = lock(&self.0);
        if *progress == Progress::Untouched {
            *progress = Progress::Measured;
        }
    }

    /// Notes a read. hyper makes none once the body has said that it has `ended`.
    pub(super) fn read(&self, ended: bool) {
        let mut progress = lock(&self.0);
        *progress = match *progress {
            Progress::Measured | Progress::Sending if !ended => Progress::Sending,
            _ => Progress::Unknown,
        };
    }
}
