//! Time for a large body in memory, whose progress reqwest does not show.

use std::{pin::Pin, task::Context, time::Duration};

use tokio::time::{Sleep, sleep};
use tower_steady_core::layer::Activity;

use crate::Body;

/// The slowest upload that is waited for moves one piece in each period, which is shorter than the
/// idle limit.
const PIECE: usize = 256 << 10;
const PERIOD: Duration = Duration::from_secs(20);

/// Holds off a call's idle limit for as long as the slowest upload would take.
pub(super) struct Upload {
    activity: Activity,
    pieces_left: usize,
    timer: Pin<Box<Sleep>>,
}

impl Upload {
    #[inline]
    pub(super) fn of(body: &Body) -> Option<Box<Self>> {
        let (activity, pieces_left) = (body.activity()?, body.to_bytes()?.len().div_ceil(PIECE));
        activity.touch();
        Some(Box::new(Self { activity, pieces_left, timer: Box::pin(sleep(PERIOD)) }))
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) {
        while self.pieces_left > 0 && self.timer.as_mut().poll(cx).is_ready() {
            self.activity.touch();
            self.pieces_left -= 1;
            self.timer.set(sleep(PERIOD));
        }
    }
}
