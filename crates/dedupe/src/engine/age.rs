//! Refusing what is older than its retention.

use std::{
    sync::Mutex,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;
use tower_steady_internal::lock;

use super::{Engine, rules, time::call_store};
use crate::{Answer, Intent, StoreError};

/// How long one reading of the store's clock serves, so that a busy engine seldom asks.
const READING_LASTS: Duration = Duration::from_secs(1);

/// The store's time, and when it was asked for.
#[derive(Default)]
pub(super) struct StoreClock(Mutex<Option<(SystemTime, Instant)>>);

impl<C: Send + 'static> Engine<C> {
    /// Refuses an intent that is so old that its record may have been deleted. For any other
    /// intent, makes sure that the record will be kept for as long as a duplicate could pass this
    /// check.
    pub(super) async fn check_age<T>(
        &self,
        intent: &mut Intent,
        issued: SystemTime,
    ) -> Result<(), Answer<T>> {
        let (settings, now) = (&self.settings, self.recent_time().await?);
        if now.duration_since(issued).is_ok_and(|age| age >= intent.retention) {
            let record = self.get(&intent.id).await?.ok_or(Answer::Expired)?;
            return Err(rules::answer_from(&record, intent.fingerprint));
        }
        let early = issued.duration_since(now).unwrap_or_default();
        let longest_admission =
            [READING_LASTS, settings.wait, settings.store_timeout.saturating_mul(2)];
        let spans = [intent.retention, early].into_iter().chain(longest_admission);
        intent.retention = spans.fold(Duration::ZERO, Duration::saturating_add);
        Ok(())
    }

    async fn recent_time(&self) -> Result<SystemTime, StoreError> {
        let (last, asked) = (&self.shared.clock.0, Instant::now());
        if let Some((time, _)) = lock(last).filter(|&(_, read)| asked - read < READING_LASTS) {
            return Ok(time);
        }
        let time = call_store(self.settings.store_timeout, self.shared.store.now()).await?;
        *lock(last) = Some((time, asked));
        Ok(time)
    }
}
