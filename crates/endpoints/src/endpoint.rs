use std::{
    fmt,
    hash::{Hash, Hasher},
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
};

use http::{
    Uri,
    uri::{Authority, Scheme},
};
use tower_steady_core::ConfigError;

/// The index of an endpoint that has left its list.
const UNLISTED: usize = usize::MAX;

/// One replica of a dependency. Clones are equal, and no other is.
#[derive(Clone)]
pub struct Endpoint(Arc<EndpointParts>);

struct EndpointParts {
    target: Target,
    /// Its index in the balancer's list, which changes only under the balancer's lock.
    index: AtomicUsize,
    /// How many attempts waited in vain while the endpoint answered no other attempt.
    silences: AtomicU32,
}

/// An entry of the list, and one of its addresses if those are known.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    pub(crate) uri: Uri,
    pub(crate) address: Option<SocketAddr>,
    pub(crate) is_resolved: bool,
    pub(crate) rank: Rank,
}

/// Endpoints are in use only while all those of a lower rank are ejected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Rank {
    pub(crate) is_backup: bool,
    /// Whether this is an IPv6 address of a name that has IPv4 addresses too. Such addresses rank
    /// second, because many hosts have an IPv6 route that does not work, and connections over it
    /// hang.
    pub(crate) is_second_family: bool,
}

impl Endpoint {
    pub(crate) fn new(target: Target) -> Self {
        Self(Arc::new(EndpointParts { target, index: 0.into(), silences: 0.into() }))
    }

    /// Its entry in the list, such as `https://orders.internal:7001`. TLS checks this host.
    pub fn uri(&self) -> &Uri {
        &self.0.target.uri
    }

    /// Where to connect, if its entry is an address or a name that has been resolved.
    pub fn address(&self) -> Option<SocketAddr> {
        self.0.target.address
    }

    /// Where to connect, as a URL such as `https://10.0.0.1:7001`. It has the name if there is no
    /// [`address`](Self::address), and `http` if the entry has no scheme.
    pub fn address_uri(&self) -> Uri {
        let scheme = self.uri().scheme().unwrap_or(&Scheme::HTTP);
        format!("{scheme}://{self}").parse().unwrap_or_else(|_| self.uri().clone())
    }

    /// Whether its address was found by looking its name up.
    pub fn is_resolved(&self) -> bool {
        self.0.target.is_resolved
    }

    /// Whether it is one of the backups.
    pub fn is_backup(&self) -> bool {
        self.rank().is_backup
    }

    pub(crate) fn rank(&self) -> Rank {
        self.0.target.rank
    }

    pub(crate) fn target(&self) -> &Target {
        &self.0.target
    }

    pub(crate) fn index(&self) -> usize {
        self.0.index.load(Relaxed)
    }

    pub(crate) fn set_index(&self, index: usize) {
        self.0.index.store(index, Relaxed);
    }

    pub(crate) fn is_listed(&self) -> bool {
        self.index() != UNLISTED
    }

    pub(crate) fn unlist(&self) {
        self.set_index(UNLISTED);
    }

    pub(crate) fn silences(&self) -> u32 {
        self.0.silences.load(Relaxed)
    }

    pub(crate) fn record_silence(&self) {
        self.0.silences.fetch_add(1, Relaxed);
    }
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Endpoint {}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

/// Its address, or else its host and port.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address() {
            Some(address) => address.fmt(f),
            None => f.write_str(self.uri().authority().map_or("", Authority::as_str)),
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({self})")
    }
}

impl Rank {
    /// The name of the list that it belongs to.
    pub(crate) fn setting(self) -> &'static str {
        if self.is_backup { "backup_urls" } else { "urls" }
    }
}

impl Target {
    /// Reads entry number `position`. No message repeats it, since it may hold a credential.
    pub(crate) fn parse(position: usize, text: &str, rank: Rank) -> Result<Self, ConfigError> {
        let check = |holds, problem| {
            ConfigError::check(holds, rank.setting(), format_args!("entry {position} {problem}"))
        };
        let uri: Uri = text.trim().parse().unwrap_or_default();
        let (host, authority) = (uri.host().unwrap_or(""), uri.authority().map(Authority::as_str));
        check(
            !host.is_empty(),
            "must be a URL such as \"http://10.0.0.1:7001\", or a host and port",
        )?;
        check(
            authority.is_some_and(|it| !it.contains('@')),
            "must not hold a user name or password",
        )?;
        check(
            authority == Some(host) || uri.port_u16() > Some(0),
            "must have a port from 1 to 65535",
        )?;
        let bare = matches!(uri.path(), "" | "/") && uri.query().is_none();
        check(bare, "must have no path or query, since each request keeps its own")?;
        let mut target = Self { uri, address: None, is_resolved: false, rank };
        target.address = target.host_and_port().and_then(|(host, port)| {
            Some(SocketAddr::new(host.trim_matches(['[', ']']).parse::<IpAddr>().ok()?, port))
        });
        Ok(target)
    }

    pub(crate) fn host_and_port(&self) -> Option<(&str, u16)> {
        let port = self.uri.port_u16().or(match self.uri.scheme_str() {
            Some("http") => Some(80),
            Some("https") => Some(443),
            _ => None,
        });
        self.uri.host().zip(port)
    }
}
