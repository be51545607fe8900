//! The entries of a list, and the addresses that its names were last found to have.

use std::{
    collections::HashMap,
    fmt, io,
    net::{SocketAddr, ToSocketAddrs},
    pin::Pin,
    sync::Arc,
    task::Waker,
    time::Duration,
};

use tokio::{task::spawn_blocking, time::timeout};
use tower_steady_internal::Timestamp;

use crate::endpoint::{Rank, Target};

/// How often a name is looked up. The system's resolver does not say how long an answer holds.
const REFRESH: Duration = Duration::from_secs(10);
/// How soon a name is looked up again after a failed lookup or attempt, since its addresses may
/// have changed.
const REFRESH_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// An answer this old is stale, and calls wait for a new one. That happens only after a quiet
/// spell, since lookups come more often while calls are made.
const STALE: Duration = Duration::from_secs(11);
/// The longest that a call waits for a stale answer to be replaced.
pub(crate) const LONGEST_HOLD: Duration = Duration::from_secs(2);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) type Lookup = Pin<Box<dyn Future<Output = io::Result<Vec<SocketAddr>>> + Send>>;
pub(crate) type Resolver = Arc<dyn Fn(String, u16) -> Lookup + Send + Sync>;

pub(crate) async fn ask_system(host: String, port: u16) -> io::Result<Vec<SocketAddr>> {
    spawn_blocking(move || (host, port).to_socket_addrs().map(Iterator::collect)).await?
}

#[derive(Default)]
pub(crate) struct NameTable {
    entries: Vec<Target>,
    /// `None` if names are left for the transport to resolve.
    pub(crate) resolver: Option<Resolver>,
    /// Those that are being looked up, or have been.
    lookups: HashMap<Target, DnsAnswer>,
    next_check: Timestamp,
    /// The lookups that are replacing stale answers, for the backups and for the other entries.
    stale_backups: usize,
    stale_others: usize,
    /// The calls that are waiting for those lookups.
    pub(crate) held: Vec<Waker>,
}

/// A lookup that the caller must run and [record](NameTable::record).
pub(crate) struct DueLookup {
    pub(crate) name: Target,
    pub(crate) lookup: Lookup,
    /// Whether it replaces a stale answer, and so needs a [`NameTable::release`].
    pub(crate) holds_calls: bool,
}

#[derive(Default)]
struct DnsAnswer {
    addresses: Vec<SocketAddr>,
    /// `None` while a lookup is under way.
    looked_up_at: Option<Timestamp>,
    /// Whether the last lookup found an address. If not, calls do not wait for the next, since the
    /// resolver may be down.
    was_found: bool,
}

impl NameTable {
    /// Replaces either the backups or the other entries.
    pub(crate) fn set(&mut self, mut entries: Vec<Target>, are_backups: bool) {
        entries.extend(self.entries.drain(..).filter(|it| it.rank.is_backup != are_backups));
        entries.sort_by_key(|entry| entry.rank);
        let mut old = std::mem::take(&mut self.lookups);
        self.lookups = entries.iter().filter_map(|entry| old.remove_entry(entry)).collect();
        (self.entries, self.next_check) = (entries, Timestamp::default());
    }

    /// One for each address. A name with none yet stands for itself, so that a call need not wait,
    /// and gets the transport's own error if the name does not resolve.
    pub(crate) fn targets(&self) -> Vec<Target> {
        let each = |entry: &Target| match self.lookups.get(entry).map(|it| &it.addresses[..]) {
            None | Some([]) => vec![entry.clone()],
            Some(addresses) => {
                let has_ipv4 = addresses.iter().any(SocketAddr::is_ipv4);
                let target = |&address: &SocketAddr| Target {
                    uri: entry.uri.clone(),
                    address: Some(address),
                    is_resolved: true,
                    rank: Rank { is_second_family: has_ipv4 && address.is_ipv6(), ..entry.rank },
                };
                addresses.iter().map(target).collect()
            }
        };
        self.entries.iter().flat_map(each).collect()
    }

    pub(crate) fn due(&mut self, now: Timestamp, after_failure: bool) -> Vec<DueLookup> {
        let Some(resolver) = self.resolver.as_ref().filter(|_| now >= self.next_check) else {
            return Vec::new();
        };
        self.next_check = now + REFRESH_AFTER_FAILURE;
        let names = self.entries.iter().filter(|entry| entry.address.is_none());
        let due = names.filter_map(|entry| {
            let (host, port) = entry.host_and_port()?;
            let never =
                || DnsAnswer { looked_up_at: Some(Timestamp::default()), ..DnsAnswer::default() };
            let answer = self.lookups.entry(entry.clone()).or_insert_with(never);
            let is_doubtful = after_failure || answer.addresses.is_empty();
            let age = if is_doubtful { REFRESH_AFTER_FAILURE } else { REFRESH };
            let looked_up_at = answer.looked_up_at.take_if(|at| now - *at >= age)?;
            let holds_calls = answer.was_found && now - looked_up_at >= STALE;
            let stale =
                if entry.rank.is_backup { &mut self.stale_backups } else { &mut self.stale_others };
            *stale += usize::from(holds_calls);
            let (resolver, host) = (resolver.clone(), host.to_owned());
            let lookup = async move { timeout(LOOKUP_TIMEOUT, resolver(host, port)).await? };
            Some(DueLookup { name: entry.clone(), lookup: Box::pin(lookup), holds_calls })
        });
        due.collect()
    }

    /// Whether an attempt must wait for a lookup. A backup's holds up only those that may go there.
    pub(crate) fn holds(&self, may_use_backup: bool) -> bool {
        self.stale_others > 0 || may_use_backup && self.stale_backups > 0
    }

    /// Stops waiting for the lookup of `name`, and returns the calls to wake.
    pub(crate) fn release(&mut self, name: &Target) -> Vec<Waker> {
        *if name.rank.is_backup { &mut self.stale_backups } else { &mut self.stale_others } -= 1;
        std::mem::take(&mut self.held)
    }

    /// Takes in a lookup's result, and says whether it changed anything. A name that stops
    /// resolving keeps its last addresses.
    pub(crate) fn record(
        &mut self,
        name: &Target,
        mut found: Vec<SocketAddr>,
        now: Timestamp,
    ) -> bool {
        let Some(answer) = self.lookups.get_mut(name) else { return false };
        (answer.looked_up_at, answer.was_found) = (Some(now), !found.is_empty());
        found.sort();
        let changed = !found.is_empty() && found != answer.addresses;
        if changed {
            answer.addresses = found;
        }
        changed
    }
}

impl fmt::Debug for NameTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NameTable").field("entries", &self.entries.len()).finish_non_exhaustive()
    }
}
