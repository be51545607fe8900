use std::{
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use tower_steady_core::IdempotencyKey;

use crate::Fingerprint;

/// Names something that is to happen once: a message, a scheduled slot, or a step of either.
///
/// ```
/// # use std::time::{Duration, UNIX_EPOCH};
/// # use tower_steady_dedupe::once::Task;
/// let midnight = UNIX_EPOCH + Duration::from_secs(1_800_057_600);
/// let invoices = Task::slot("invoices", midnight);
/// assert_eq!(invoices.key().as_str(), "slot@1800057600");
/// assert_ne!(invoices.step("acme").key(), invoices.step("globex").key());
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Task {
    pub(super) scope: Bytes,
    pub(super) key: IdempotencyKey,
    pub(super) fingerprint: Fingerprint,
    pub(super) issued: Option<SystemTime>,
}

impl Task {
    /// The task that `key` names within `scope`: the tenant, or whoever else chooses the keys.
    /// Use the publisher's id for a message, never one that changes with each delivery.
    pub fn new(scope: impl AsRef<[u8]>, key: IdempotencyKey) -> Self {
        let scope = Bytes::copy_from_slice(scope.as_ref());
        Self { scope, key, fingerprint: Fingerprint::default(), issued: None }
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
        Self { key: self.key.child(name), ..self.clone() }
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

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Task(operation {})", self.key.operation_id())
    }
}
