use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes};

use crate::{Fingerprint, Record, RecordId, State, record::joined};

/// What a record costs in the tables, besides its id and data.
const OVERHEAD: usize = 256;

/// Nanoseconds since the store was made.
pub(super) type Time = u64;

/// A record as it is kept. It has a single allocation, since allocations that outlive a request are
/// the allocator's slowest.
pub(super) struct Row {
    pub(super) state: State,
    pub(super) token: u64,
    fingerprint: Fingerprint,
    pub(super) claimed: Time,
    /// When its `ttl` runs out.
    pub(super) until: Time,
    id_length: usize,
    /// The id, and then the data.
    bytes: Arc<[u8]>,
}

impl Row {
    /// A row whose key is claimed `now`.
    #[inline]
    pub(super) fn new(id: &RecordId, record: &Record, now: Time) -> Self {
        let &Record { state, token, fingerprint, ref data, ttl, .. } = record;
        let until = now.saturating_add(ttl.as_nanos().try_into().unwrap_or(Time::MAX));
        let bytes = if data.is_empty() { id.shared() } else { joined([id.as_bytes(), data]) };
        let id_length = id.as_bytes().len();
        Self { state, token, fingerprint, claimed: now, until, id_length, bytes }
    }

    pub(super) fn id(&self) -> Option<RecordId> {
        RecordId::from_bytes(&self.bytes[..self.id_length])
    }

    pub(super) fn read(&self, now: Time) -> Option<Record> {
        self.is_live(now).then(|| {
            let mut data = Bytes::from_owner(self.bytes.clone());
            data.advance(self.id_length);
            let ttl = Duration::from_nanos(self.until.saturating_sub(now));
            let age = Duration::from_nanos(now.saturating_sub(self.claimed));
            let Self { state, token, fingerprint, .. } = *self;
            Record { state, token, fingerprint, data, ttl, age }
        })
    }

    pub(super) fn is_live(&self, now: Time) -> bool {
        self.state == State::Running || self.until > now
    }

    pub(super) fn size(&self) -> usize {
        OVERHEAD + self.bytes.len()
    }
}
