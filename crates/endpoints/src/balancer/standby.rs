//! Endpoints that stand by until those of a lower rank are out: backups, and a name's IPv6
//! addresses behind its IPv4 ones.

use tower_steady_internal::Timestamp;

use super::Balancer;
use crate::endpoint::Endpoint;

impl Balancer {
    /// Sorts the endpoints into those in use, those that stand by and those that are ejected.
    pub(super) fn regroup(&mut self) {
        let left = self.replicas.iter().filter(|replica| replica.probe_at.is_none());
        let rank_in_use = left.map(|replica| replica.endpoint.rank()).min();
        (self.in_use, self.standby, self.ejected) = Default::default();
        for (index, replica) in self.replicas.iter_mut().enumerate() {
            if rank_in_use.is_some_and(|rank| replica.endpoint.rank() > rank) {
                // A probe is a real call, which it must not get while it stands by.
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

    /// An endpoint that could take the place of the one that `failed`.
    pub(super) fn standby_for(
        &self,
        failed: usize,
        tried: &[Endpoint],
        now: Timestamp,
    ) -> Option<usize> {
        let failed = &self.replicas[failed];
        self.standby.iter().copied().find(|&index| {
            let other = &self.replicas[index];
            // Another address of the same server is no cure for an error that the server sent.
            let may_help =
                failed.was_refused || other.endpoint.is_backup() != failed.endpoint.is_backup();
            may_help && other.is_promising(now) && !tried.contains(&other.endpoint)
        })
    }

    /// Where a retry goes if the endpoints in use seem to be out, though they are not yet ejected:
    /// all of them are failing, or the call has failed at two and none has answered since.
    pub(super) fn standby_for_retry(&self, tried: &[Endpoint], now: Timestamp) -> Option<usize> {
        let last = self.find(tried.last().filter(|_| !self.standby.is_empty())?)?;
        let is_unanswered = |endpoint| {
            let replica = self.find(endpoint).map(|index| &self.replicas[index]);
            replica.is_some_and(|it| it.failing_since > self.in_use_answered_from)
        };
        let are_out = self.are_all_failing() || tried.len() >= 2 && tried.iter().all(is_unanswered);
        self.standby_for(last, tried, now).filter(|_| are_out)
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
