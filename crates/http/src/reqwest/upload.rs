//! Time for a large body in memory, whose progress reqwest does not show.

use std::time::Duration;

use tower_steady_internal::{Activity, Timestamp};

use crate::Body;

/// The slowest upload that is waited for moves one piece in each period.
const PIECE: usize = 256 << 10;
const PERIOD: Duration = Duration::from_secs(20);

/// Holds off a call's idle limit for as long as the slowest upload would take, or until dropped.
pub(super) struct UploadGuard {
    activity: Activity,
    until: Timestamp,
}

impl UploadGuard {
    #[inline]
    pub(super) fn of(body: &Body) -> Option<Self> {
        let (activity, pieces) = (body.activity()?, body.to_bytes()?.len().div_ceil(PIECE));
        let until = Timestamp::now() + PERIOD * pieces.try_into().unwrap_or(u32::MAX);
        activity.set(until);
        Some(Self { activity, until })
    }
}

impl Drop for UploadGuard {
    fn drop(&mut self) {
        self.activity.set(self.until.min(Timestamp::now()));
    }
}
