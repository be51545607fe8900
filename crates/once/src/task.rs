use std::{
    fmt,
    num::NonZeroU64,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use tower_steady_core::IdempotencyKey;

use tower_steady_dedupe::{Fingerprint, RecordId};

/// Names are cut to this many characters.
const MAX_NAME: usize = 400;

/// Names something that is to happen once: a message, a scheduled slot, or a step of either.
///
/// ```
/// # use std::time::{Duration, UNIX_EPOCH};
/// # use tower_steady_once::Task;
/// let midnight = UNIX_EPOCH + Duration::from_secs(1_800_057_600);
/// let invoices = Task::slot("invoices", midnight);
/// assert_eq!(invoices.key().as_str(), "slot@1800057600");
/// assert_ne!(invoices.step("acme").key(), invoices.step("globex").key());
/// ```
#[derive(Clone)]
pub struct Task {
    pub(super) scope: Bytes,
    pub(super) key: IdempotencyKey,
    pub(super) fingerprint: Fingerprint,
    pub(super) issued: Option<SystemTime>,
    pub(super) name: Option<Arc<str>>,
    /// If the task comes from a list of unresolved work, the version of its log of outbound calls
    /// at that time. Resolving the task is refused if the log has changed since.
    pub(super) listing: Option<NonZeroU64>,
}

impl Task {
    /// The task that `key` names within `scope`: the tenant, or whoever else chooses the keys.
    /// Use the publisher's id for a message, never one that changes with each delivery.
    pub fn new(scope: impl AsRef<[u8]>, key: IdempotencyKey) -> Self {
        let scope = Bytes::copy_from_slice(scope.as_ref());
        Self {
            scope,
            key,
            fingerprint: Fingerprint::default(),
            issued: None,
            name: None,
            listing: None,
        }
    }

    /// The task that has this record, such as one from [`Dedupe::unresolved`](tower_steady_dedupe::Dedupe::unresolved).
    /// It has no payload, so it serves to resolve the task and not to run it.
    pub fn of(id: &RecordId) -> Self {
        Self { listing: id.listing(), ..Self::new(id.scope(), id.key()) }
    }

    /// The run of `job` that was `scheduled` for this instant, whenever it really starts. It is
    /// [issued](Self::issued_at) then.
    ///
    /// Slots are whole seconds. The fraction is dropped, since some schedulers copy it from the
    /// present time.
    pub fn slot(job: &str, scheduled: impl Into<SystemTime>) -> Self {
        let second = scheduled.into().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let key = format!("slot@{second}").parse().expect("short and printable");
        Self::new(job, key).issued_at(UNIX_EPOCH + Duration::from_secs(second))
    }

    /// The part of this task called `name`, which runs once by itself. It has the same scope,
    /// payload and time of issue. The same name always means the same step; a
    /// [`WorkflowPass`](super::WorkflowPass) catches one that is used twice by mistake.
    pub fn step(&self, name: &str) -> Self {
        let whole = format!("{} / {name}", self.name());
        Self { key: self.key.child(name), listing: None, ..self.clone() }.named(&whole)
    }

    /// What people know it by when it is listed, in place of its key. It is no part of its identity.
    pub fn named(self, name: &str) -> Self {
        let end = name.char_indices().nth(MAX_NAME).map_or(name.len(), |(at, _)| at);
        Self { name: Some(name[..end].into()), ..self }
    }

    /// The name that it was given, or else its key. A step's is its task's, and then its own.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(self.key.as_str())
    }

    /// What the task asks for. The same key with another payload is a mismatch. Only a hash is
    /// stored, and if it is JSON, then spacing and the order of members do not matter.
    pub fn payload(self, payload: impl AsRef<[u8]>) -> Self {
        Self { fingerprint: Fingerprint::builder().json(payload).finish(), ..self }
    }

    /// When the message was first published or the run first began. Once that is longer ago than
    /// the retention, by the store's clock, the task is refused, since its record may be gone.
    pub fn issued_at(self, time: impl Into<SystemTime>) -> Self {
        Self { issued: Some(time.into()), ..self }
    }

    /// The tenant, or a slot's job.
    pub fn scope(&self) -> &[u8] {
        &self.scope
    }

    /// The key.
    pub fn key(&self) -> &IdempotencyKey {
        &self.key
    }
}

impl PartialEq for Task {
    fn eq(&self, other: &Self) -> bool {
        (&self.scope, &self.key, self.fingerprint, self.issued)
            == (&other.scope, &other.key, other.fingerprint, other.issued)
    }
}

impl Eq for Task {}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Task(operation {})", self.key.operation_id())
    }
}
