//! What goes into the engine, and what comes out.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use crate::{Fingerprint, Record, RecordId, StoreError};

/// An operation that is to happen once.
#[derive(Clone)]
pub struct Intent {
    pub(crate) id: RecordId,
    pub(crate) fingerprint: Fingerprint,
    pub(crate) retention: Duration,
    /// Boxed, since few intents have extras, and each future that handles an intent holds a copy.
    extras: Option<Box<Extras>>,
}

#[derive(Clone, Default)]
struct Extras {
    name: Option<Arc<str>>,
    note: Bytes,
    issued: Option<SystemTime>,
}

impl Intent {
    /// The operation `id`, which asks for `fingerprint`. Duplicates are recognised until
    /// `retention` after it finishes.
    #[inline]
    pub fn new(id: RecordId, fingerprint: Fingerprint, retention: Duration) -> Self {
        Self { id, fingerprint, retention, extras: None }
    }

    /// What people know it by, when it is [listed](crate::Dedupe::unresolved).
    pub fn with_name(mut self, name: Arc<str>) -> Self {
        self.extras.get_or_insert_default().name = Some(name);
        self
    }

    /// In leased mode, stores `note` with the claim, before the work starts. It is the record's
    /// data until the work finishes, for whoever must reconcile it.
    pub fn with_note(mut self, note: Bytes) -> Self {
        self.extras.get_or_insert_default().note = note;
        self
    }

    /// Says when the operation was first due. Once that is longer ago than the retention, by the
    /// store's clock, its record may be gone: it is then [`Answer::Expired`], and never run.
    pub fn issued_at(mut self, time: SystemTime) -> Self {
        self.extras.get_or_insert_default().issued = Some(time);
        self
    }

    #[inline]
    pub(crate) fn note(&self) -> Bytes {
        match self.extras.as_deref() {
            None => Bytes::new(),
            Some(Extras { name: Some(name), note, .. }) if note.is_empty() => {
                [NAME_NOTE, name.as_bytes()].concat().into()
            }
            Some(extras) => extras.note.clone(),
        }
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.extras.as_ref()?.name.as_deref()
    }

    #[inline]
    pub(crate) fn issued(&self) -> Option<SystemTime> {
        self.extras.as_ref()?.issued
    }
}

/// The first byte of a note that holds only the intent's name. This is stored data.
const NAME_NOTE: &[u8] = b"\0name:";

pub(crate) fn name_in_note(note: &[u8]) -> Option<String> {
    Some(String::from_utf8_lossy(note.strip_prefix(NAME_NOTE)?).into())
}

impl fmt::Debug for Intent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Intent").field("id", &self.id).finish_non_exhaustive()
    }
}

/// How a piece of work says that it ended.
///
/// | | Transactional | Leased |
/// |---|---|---|
/// | `Success` | Committed and recorded | Recorded |
/// | `Redirect` | Committed; recorded as failed | Recorded as failed |
/// | `Refusal` | Writes undone, unless kept; recorded | Recorded |
/// | `Deferral` | Rolled back; as `Refusal` if writes are kept | Recorded as refused |
/// | `NotApplied` | Rolled back | Released |
/// | `Failure` | Rolled back | Recorded |
/// | `Unknown` | Rolled back | Abandoned |
///
/// Work that used neither its transaction, a stack nor a step has a `Failure` or `Unknown` treated
/// as leased. Work that called an unkeyed write through a tower-steady client never frees its key: its own writes are
/// undone, its ending is treated as leased, and `NotApplied` is taken for `Unknown`. So are a
/// rerun's `NotApplied` and `Deferral`, which say nothing of the run before it.
///
/// A refusal after a write that may have applied is recorded as failed, unless the work
/// [undid it](crate::Operation::mark_compensated). A success that leaves out a write which an
/// earlier run logged is committed, and that write stays listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The work took effect.
    Success,
    /// The work redirected its caller, so its writes stand but the operation may not be done.
    Redirect,
    /// The work refused the request, and would refuse it again.
    Refusal,
    /// The work refused the request for now, because a permission or a quota is missing.
    Deferral,
    /// The work failed, and certainly had no effect.
    NotApplied,
    /// The work failed, perhaps after taking effect.
    Failure,
    /// The work may yet turn out to have taken effect, and must be reconciled.
    Unknown,
}

/// What a piece of work returns.
pub struct Finished<T> {
    /// How it ended.
    pub ending: Ending,
    /// What to record for duplicates.
    pub data: Bytes,
    /// What to give its own caller.
    pub value: T,
}

impl<T> Finished<T> {
    /// Changes the value.
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Finished<U> {
        Finished { ending: self.ending, data: self.data, value: change(self.value) }
    }
}

impl<T> fmt::Debug for Finished<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Finished").field("ending", &self.ending).finish_non_exhaustive()
    }
}

/// What the engine did with an intent.
#[derive(Debug)]
pub enum Answer<T> {
    /// The work ran now.
    Ran(Ran<T>),
    /// The work had run before, and succeeded, refused or failed.
    Replayed(Record),
    /// The work is running elsewhere, and did not finish in the time allowed for waiting.
    InProgress,
    /// The key was used for something else.
    Mismatch,
    /// The operation is older than its retention, so it may have run and been forgotten.
    Expired,
    /// The work crashed, panicked or ran out of time, now or before, and may have taken effect. It
    /// is not run again until someone resolves it.
    Unknown,
    /// The work panicked, ran out of time or was stopped by its call log, and was rolled back. It
    /// may be run again.
    Aborted {
        /// Whether a call that it made may have taken effect.
        may_have_applied: bool,
    },
    /// The store failed, or [rejected](StoreError::is_rejection) the work's writes. The work may be
    /// run again.
    Unavailable {
        /// How the store failed.
        error: StoreError,
        /// Whether the operation may have taken effect: in an earlier run whose record could not
        /// be read, through a call that the work made, or by a commit that got no reply.
        may_have_applied: bool,
    },
    /// The work did not start: too many operations are running, or its turn did not come in time
    /// for its caller's deadline. This says nothing of an earlier run.
    Overloaded,
}

/// The names of the answers, in their order.
pub(crate) const ANSWERS: [&str; 9] = [
    "ran",
    "replayed",
    "in-progress",
    "mismatch",
    "expired",
    "unknown",
    "aborted",
    "unavailable",
    "overloaded",
];

impl<T> Answer<T> {
    /// The name used in metrics and logs.
    pub fn as_str(&self) -> &'static str {
        ANSWERS[self.index()]
    }

    pub(crate) fn index(&self) -> usize {
        match self {
            Self::Ran(_) => 0,
            Self::Replayed(_) => 1,
            Self::InProgress => 2,
            Self::Mismatch => 3,
            Self::Expired => 4,
            Self::Unknown => 5,
            Self::Aborted { .. } => 6,
            Self::Unavailable { error, .. } if error.is_rejection() => 6,
            Self::Unavailable { .. } => 7,
            Self::Overloaded => 8,
        }
    }
}

/// A store that fails cannot show the record, so the operation may have run before.
impl<T> From<StoreError> for Answer<T> {
    fn from(error: StoreError) -> Self {
        Self::Unavailable { error, may_have_applied: true }
    }
}

/// Work that ran, and what became of it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ran<T> {
    /// What it returned.
    pub value: T,
    /// How it ended.
    pub ending: Ending,
    /// Whether it left no record, so that a duplicate would run.
    pub key_is_free: bool,
    /// Whether it may have had an effect. If not, it was refused, was rolled back or said that it
    /// had none, and no call of this run or a logged one may have written.
    pub may_have_applied: bool,
    /// Whether a call that it made used up its retries.
    pub retries_spent: bool,
}

/// What has become of a key, so far.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    /// The store knows nothing of the operation. A request that is still on its way may yet run.
    Absent,
    /// The operation is running.
    Running,
    /// The operation finished, or was abandoned.
    Recorded(Record),
}
