//! One outbox's table in memory, on tokio's clock, behind a link that can fail.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::time::{Instant, sleep};
use tower_steady::{
    dedupe::StoreError,
    outbox::{BacklogStats, OutboxEntry, store::*},
};

/// What happens to one round on its way to the table and back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Link {
    Up,
    Down,
    LostReply,
    /// The caller gets an error, and the round is made this much later.
    LateRequest(Duration),
    LateReply(Duration),
}

/// A bug that the simulation must catch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Plant {
    ForgetsCrashedClaims,
    IgnoresOrder,
    RemovesRetries,
}

#[derive(Clone, Default)]
pub(crate) struct Model {
    table: Arc<Mutex<Table>>,
    link: Option<Arc<dyn Fn() -> Link + Send + Sync>>,
}

#[derive(Default)]
struct Table {
    rows: BTreeMap<i64, Row>,
    last_id: i64,
    rounds: usize,
    plant: Option<Plant>,
}

struct Row {
    entry: OutboxEntry,
    ordering: Option<String>,
    added: Instant,
    due: Instant,
    claimed: Option<Instant>,
    doubted: Option<Instant>,
}

impl Model {
    pub(crate) fn with_plant(plant: Option<Plant>) -> Self {
        Self { table: Arc::new(Mutex::new(Table { plant, ..Table::default() })), link: None }
    }

    /// The same table, as one process reaches it.
    pub(crate) fn behind(&self, link: impl Fn() -> Link + Send + Sync + 'static) -> Self {
        Self { table: self.table.clone(), link: Some(Arc::new(link)) }
    }

    pub(crate) fn rounds(&self) -> usize {
        self.table.lock().unwrap().rounds
    }
}

impl Table {
    fn settle(&mut self, settlement: &Settlement) {
        let Settlement { id, token, key, action } = settlement.clone();
        let Some(row) = self.rows.get_mut(&id) else { return };
        match action {
            Action::Remove if row.entry.key == key => drop(self.rows.remove(&id)),
            _ if action == Action::Remove || row.entry.token != token => {}
            Action::Renew(lease) => row.due = Instant::now() + lease,
            Action::Retry { .. } if self.plant == Some(Plant::RemovesRetries) => {
                self.rows.remove(&id);
            }
            Action::Retry { after, in_doubt } => {
                row.doubted = row.doubted.or(row.claimed.take().filter(|_| in_doubt));
                row.due = Instant::now() + after;
                (row.entry.token, row.entry.key, row.entry.reason) = (token + 1, key, None);
            }
            Action::SetAside(reason) => {
                (row.claimed, row.doubted) = (None, None);
                (row.entry.token, row.entry.reason) = (token + 1, Some(reason));
            }
            Action::Remove => unreachable!(),
        }
    }

    fn round(&mut self, settlements: &[Settlement], claim: ClaimRequest) -> Claimed {
        self.rounds += 1;
        settlements.iter().for_each(|settlement| self.settle(settlement));
        let (now, mut taken, mut due) = (Instant::now(), Vec::new(), Vec::new());
        for row in self.rows.values_mut() {
            if Some(row.entry.token) == claim.lost {
                (row.due, row.claimed) = (now, None);
            }
            let is_first = row.ordering.as_ref().is_none_or(|key| !taken.contains(key));
            taken.extend(row.ordering.clone().filter(|_| is_first));
            let may_go = is_first || self.plant == Some(Plant::IgnoresOrder);
            if may_go && row.entry.reason.is_none() && row.due <= now {
                due.push(row);
            }
        }
        due.sort_by_key(|row| row.due);
        let (new, retries): (Vec<_>, Vec<_>) =
            due.into_iter().partition(|it| it.entry.attempts == 0);
        let chosen = retries.into_iter().take(claim.retries as usize).chain(new);
        let entries = chosen.take(claim.limit as usize).map(|row| {
            if self.plant != Some(Plant::ForgetsCrashedClaims) {
                row.doubted = row.doubted.or(row.claimed);
            }
            (row.due, row.claimed) = (now + claim.lease, Some(now));
            (row.entry.token, row.entry.attempts) = (claim.token, row.entry.attempts + 1);
            OutboxEntry { in_doubt_for: row.doubted.map(|at| now - at), ..row.entry.clone() }
        });
        Claimed { entries: entries.collect(), more: false }
    }
}

#[async_trait]
impl OutboxStore for Model {
    async fn settle_and_claim(
        &self,
        _: &str,
        settlements: &[Settlement],
        claim: ClaimRequest,
    ) -> Result<Claimed, StoreError> {
        let (table, settlements) = (self.table.clone(), settlements.to_vec());
        let round = move || table.lock().unwrap().round(&settlements, claim);
        sleep(Duration::from_millis(1)).await;
        match self.link.as_ref().map_or(Link::Up, |link| link()) {
            Link::Up => return Ok(round()),
            Link::Down => {}
            Link::LostReply => drop(round()),
            Link::LateRequest(delay) => drop(tokio::spawn(async move {
                sleep(delay).await;
                round();
            })),
            Link::LateReply(delay) => {
                let claimed = round();
                sleep(delay).await;
                return Ok(claimed);
            }
        }
        Err(StoreError::new("no reply"))
    }

    async fn stats(&self, _: &str) -> Result<BacklogStats, StoreError> {
        let mut stats = BacklogStats::default();
        for row in self.table.lock().unwrap().rows.values() {
            let (count, age) = match row.entry.reason {
                None => (&mut stats.waiting, &mut stats.lag),
                Some(_) => (&mut stats.set_aside, &mut stats.set_aside_age),
            };
            (*count, *age) = (*count + 1, row.added.elapsed().max(*age));
        }
        Ok(stats)
    }

    async fn set_aside(&self, _: &str, after: i64) -> Result<Vec<OutboxEntry>, StoreError> {
        let table = self.table.lock().unwrap();
        let entries = table.rows.range(after + 1..).map(|(_, row)| row.entry.clone());
        Ok(entries.filter(|entry| entry.reason.is_some()).collect())
    }

    fn wakeups(&self, _: &str) -> BoxStream<'static, ()> {
        stream::empty().boxed()
    }
}

#[async_trait]
impl OutboxWriter for Model {
    type Connection = ();

    async fn add(&self, _: &mut (), new: NewEntry<'_>, _: u32) -> Result<bool, StoreError> {
        let (mut table, now) = (self.table.lock().unwrap(), Instant::now());
        table.last_id += 1;
        let entry = OutboxEntry {
            id: table.last_id,
            token: 0,
            key: new.key.clone(),
            attempts: 0,
            age: Duration::ZERO,
            in_doubt_for: None,
            reason: None,
            data: new.payload.to_vec().into(),
        };
        let ordering = new.ordering.map(Into::into);
        let row = Row { entry, ordering, added: now, due: now, claimed: None, doubted: None };
        table.rows.insert(row.entry.id, row);
        Ok(true)
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Model")
    }
}
