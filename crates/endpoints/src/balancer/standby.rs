//! Endpoints that stand by until those of a lower rank are out: backups, and a name's IPv6
//! addresses behind its IPv4 ones.

use std::time::Duration;

use tower_steady_internal::Timestamp;

use super::Balancer;
use crate::{endpoint::Endpoint, replica::Replica};

/// How long failures must last before a backup takes over. A shorter run may be a few bad requests,
/// which would fail anywhere.
const OUTAGE: Duration = Duration::from_secs(1);

impl Balancer {
    /// Sorts the endpoints into those in use, those that stand by and those that are ejected.
    pub(super) fn regroup(&mut self) {
        let left = self.replicas.iter().filter(|replica| replica.probe_at.is_none());
        let rank_in_use = left.map(|replica| replica.endpoint.rank()).min();
        (self.in_use, self.standby, self.ejected) = Default::default();
        for (index, replica) in self.replicas.iter_mut().enumerate() {
            if rank_in_use.is_some_and(|rank| replica.endpoint.rank() > rank) {
                // A standby is not probed, since a probe is a real call.
                replica.probe_at = None;
                self.standby.push(index);
            } else if let Some(at) = replica.probe_at {
                self.ejected.insert((at, index));
            } else {
                self.in_use.push(index);
            }
        }
        self.standby.sort_by_key(|&index| self.replicas[index].endpoint.rank());
    }

    pub(super) fn is_in_use(&self, index: usize) -> bool {
        let rank = |&index: &usize| self.replicas[index].endpoint.rank();
        self.replicas[index].probe_at.is_none()
            && self.in_use.first().map(rank) == Some(rank(&index))
    }

    /// The endpoints that could take the place of the one that `failed`.
    fn standbys_for(&self, failed: usize) -> impl Iterator<Item = &Replica> {
        let failed = &self.replicas[failed];
        // Another address of the same server is no cure for an error that the server sent.
        let may_help = move |other: &&Replica| {
            failed.was_refused || other.endpoint.is_backup() != failed.endpoint.is_backup()
        };
        // An endpoint that throttles its callers is working, and has asked them to send less.
        let standby = if failed.was_throttled { &[][..] } else { &self.standby };
        standby.iter().map(|&index| &self.replicas[index]).filter(may_help)
    }

    /// Whether a run of failures at `index` ejects that endpoint in favour of a standby. The run
    /// must have lasted for [`OUTAGE`], unless `is_outlier` says that another endpoint has answered
    /// since it began.
    pub(super) fn gives_way_to_standby(
        &self,
        index: usize,
        is_outlier: bool,
        now: Timestamp,
    ) -> bool {
        (is_outlier || now - self.replicas[index].failing_since >= OUTAGE)
            && self.standbys_for(index).any(|it| it.is_promising(now))
    }

    /// Where a retry goes if the endpoints in use seem to be out, though they are not yet ejected:
    /// all of them are failing, or the call has failed at two and none has answered since. A standby
    /// whose last attempt failed gets no retries, since the endpoints in use are the better bet.
    pub(super) fn standby_for_retry(&self, tried: &[Endpoint]) -> Option<usize> {
        let last = self.find(tried.last().filter(|_| !self.standby.is_empty())?)?;
        let is_unanswered = |endpoint| {
            let replica = self.find(endpoint).map(|index| &self.replicas[index]);
            replica.is_some_and(|it| it.failing_since > self.in_use_answered_from)
        };
        let are_out = self.are_all_failing() || tried.len() >= 2 && tried.iter().all(is_unanswered);
        let is_fit = |it: &&Replica| are_out && it.failures == 0 && !tried.contains(&it.endpoint);
        self.standbys_for(last).find(is_fit).map(|it| it.endpoint.index())
    }

    pub(crate) fn are_backups_in_use(&self) -> bool {
        self.in_use.first().is_some_and(|&index| self.replicas[index].endpoint.is_backup())
    }

    /// Ends the ejections of lower ranks if those that took their place are failing too.
    pub(super) fn recall_lower_ranks(&mut self) {
        let rank_in_use = self.replicas[self.in_use[0]].endpoint.rank();
        let is_lower =
            |&(_, index): &(_, usize)| self.replicas[index].endpoint.rank() < rank_in_use;
        let lower: Vec<_> = self.ejected.iter().copied().filter(is_lower).collect();
        if !lower.is_empty() && self.are_all_failing() {
            lower.into_iter().for_each(|(_, index)| self.replicas[index].probe_at = None);
            self.regroup();
        }
    }

    fn are_all_failing(&self) -> bool {
        self.in_use.iter().all(|&index| self.replicas[index].failures > 0)
    }
}
