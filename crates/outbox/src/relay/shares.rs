//! Sharing one relay among destinations: how many entries each may start now.
//!
//! Nobody can know that a destination hangs until it is tried. So a named destination starts with two
//! places and earns more by succeeding, and the relay has places for thousands that hang.
//!
//! A stack takes each delivery for a new call, so its budget cannot stop a long backlog from being
//! sent over and over to a destination that is down. Each destination has a budget here for that.
//!
//! Entries that name no destination may be for many. They have all their places from the start, and
//! their failures never hold up a new entry.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Included, Unbounded},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    SetAsideReason, Settings,
    state::Action,
    store::{Queue, Row},
};

const FIRST_PLACES: u32 = 2;
/// After this many bursts of failures in a row, a named destination is taken to be down.
const FAILURES_WHEN_DOWN: u32 = 5;
/// The time in which a destination earns one repeat. It doubles with each further burst of failures
/// once the destination is down.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// How long failures are remembered. It is longer than any entry's backoff, so that a destination
/// stays down between its attempts.
const REMEMBER_FAILURES: Duration = Duration::from_secs(120);
/// The most entries in one round, which keeps rounds short.
const ROUND: u32 = 512;

/// How many entries to claim for each destination, by [`Queue`].
pub(super) type Plan = Vec<(String, [u32; 2])>;

/// The destinations that have entries ready or running, or have lately failed.
pub(super) struct Shares {
    destinations: BTreeMap<String, Share>,
    /// The next plan starts after this destination.
    last_served: String,
    running: u32,
    concurrency: u32,
    total: u32,
}

struct Share {
    /// Whether each [`Queue`] may have entries.
    ready: [bool; 2],
    running: u32,
    repeats_running: u32,
    places: u32,
    /// The bursts of failures since the last success. Deliveries that ran together fail for one
    /// cause, such as a rate limit, so they count once.
    failures: u32,
    /// How many more failures belong to the latest burst.
    rest_of_burst: u32,
    /// How many sends the destination had earned at `updated`.
    balance: f64,
    updated: Instant,
}

impl Shares {
    pub(super) fn new(settings: &Settings) -> Self {
        let concurrency = settings.concurrency;
        let total = settings.total_concurrency.unwrap_or(4096.max(2 * concurrency));
        let (destinations, last_served, running) = Default::default();
        Self { destinations, last_served, running, concurrency, total }
    }

    /// Notes whether a destination's `queue` may have entries.
    pub(super) fn set_ready(&mut self, destination: &str, queue: Queue, is_ready: bool) {
        self.share(destination).ready[queue as usize] = is_ready;
    }

    /// Gives free places to the destinations in turn.
    pub(super) fn plan(&self) -> Plan {
        let (now, last) = (Instant::now(), self.last_served.as_str());
        let rest = self.destinations.range::<str, _>((Excluded(last), Unbounded));
        let turns = rest.chain(self.destinations.range::<str, _>((Unbounded, Included(last))));
        let (mut plan, mut running) = (Plan::new(), self.running);
        let end = self.total.min(running + ROUND);
        // The last quarter of the places is kept for destinations that have nothing running.
        let shared = self.total - self.total / 4;
        for (name, share) in turns.filter(|(_, share)| share.ready != [false; 2]) {
            if running >= end {
                break;
            }
            let free = shared.min(end).saturating_sub(running).max((share.running == 0).into());
            let limits = share.limits(free, now);
            if limits != [0; 2] {
                running += limits[0] + limits[1];
                plan.push((name.clone(), limits));
            }
        }
        plan
    }

    /// Notes that `plan` has had its turn.
    pub(super) fn served(&mut self, plan: &Plan) {
        if let Some((name, _)) = plan.last() {
            self.last_served.clone_from(name);
        }
    }

    pub(super) fn start(&mut self, row: &Row) {
        self.running += 1;
        let (is_repeat, share) = (row.attempts > 1, self.share(&row.destination));
        share.running += 1;
        share.repeats_running += u32::from(is_repeat);
        share.deposit(if is_repeat || share.is_down() { -1.0 } else { 0.0 });
    }

    pub(super) fn finish(&mut self, row: &Row, action: Action) {
        self.running -= 1;
        let (is_repeat, most) = (row.attempts > 1, self.concurrency);
        let share = self.share(&row.destination);
        share.running -= 1;
        share.repeats_running -= u32::from(is_repeat);
        // The next entry of its ordering key may now be ready.
        share.ready[Queue::New as usize] |= row.ordering.is_some();
        match action {
            // A refusal counts as a success here, since it shows that the destination is answering.
            Action::Remove | Action::SetAside(SetAsideReason::Refused) => {
                share.succeed(is_repeat, most)
            }
            Action::Retry { .. } | Action::SetAside(SetAsideReason::Unknown)
                if !row.destination.is_empty() =>
            {
                share.fail(most)
            }
            _ => {}
        }
    }

    /// Forgets the destinations that have nothing to do and nothing to remember.
    pub(super) fn forget_idle(&mut self) {
        let now = Instant::now();
        self.destinations.retain(|name, share| {
            let has_failed = share.failures > 0 && now - share.updated < REMEMBER_FAILURES;
            name.is_empty() || has_failed || share.running > 0 || share.ready != [false; 2]
        });
    }

    fn share(&mut self, destination: &str) -> &mut Share {
        let most = if destination.is_empty() { u32::MAX } else { FIRST_PLACES };
        let places = self.concurrency.min(most);
        self.destinations.entry(destination.to_owned()).or_insert_with(|| Share {
            ready: [false; 2],
            running: 0,
            repeats_running: 0,
            places,
            failures: 0,
            rest_of_burst: 0,
            balance: places.into(),
            updated: Instant::now(),
        })
    }
}

impl Share {
    /// How many entries of each [`Queue`] may start, if the relay has `free` places for it.
    fn limits(&self, free: u32, now: Instant) -> [u32; 2] {
        let mut room = self.places.saturating_sub(self.running).min(free);
        if room == 0 {
            return [0; 2];
        }
        let ([has_new, has_repeats], budget) = (self.ready, self.balance_at(now) as u32);
        if self.is_down() {
            room = room.min(budget);
        }
        // Repeats that hang leave half of the places to new entries.
        let repeat_places = match (has_new, self.is_down()) {
            (false, _) => self.places.div_ceil(2),
            (true, false) => self.places / 2,
            (true, true) => 0,
        };
        // A few entries that always fail look like an outage, so one send is kept for a new entry.
        let repeat_budget = budget.saturating_sub(self.is_down().into());
        let repeats =
            repeat_places.saturating_sub(self.repeats_running).min(repeat_budget).min(room);
        let repeats = if has_repeats { repeats } else { 0 };
        [if has_new { room - repeats } else { 0 }, repeats]
    }

    fn succeed(&mut self, is_repeat: bool, most_places: u32) {
        // Each repeat that gets through pays for two more, so a backlog clears soon after an outage.
        self.deposit(if is_repeat { 2.0 } else { 0.0 });
        (self.failures, self.rest_of_burst) = (0, 0);
        self.places = most_places.min(self.places + 1);
    }

    fn fail(&mut self, most_places: u32) {
        // What was earned so far was earned at the old rate.
        self.deposit(0.0);
        match self.rest_of_burst {
            0 => {
                (self.failures, self.rest_of_burst) =
                    (self.failures.saturating_add(1), self.running)
            }
            _ => self.rest_of_burst -= 1,
        }
        self.places = (self.places / 2).max(FIRST_PLACES).min(most_places);
    }

    fn is_down(&self) -> bool {
        self.failures >= FAILURES_WHEN_DOWN
    }

    fn balance_at(&self, now: Instant) -> f64 {
        let doublings = self.failures.saturating_sub(FAILURES_WHEN_DOWN).min(16);
        let interval = LONGEST_INTERVAL.min(SHORTEST_INTERVAL * 2u32.pow(doublings));
        let earned = (now - self.updated).div_duration_f64(interval);
        // The relay may poll only every 250 ms, so even a destination with one place must be able
        // to save up several sends.
        (self.balance + earned).min(self.places.max(4).into())
    }

    fn deposit(&mut self, amount: f64) {
        let now = Instant::now();
        (self.balance, self.updated) = (self.balance_at(now) + amount, now);
    }
}
