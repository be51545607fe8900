use std::{
    fmt,
    hash::{Hash, Hasher},
    iter,
    num::NonZeroU64,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use tower_steady_core::IdempotencyKey;

use crate::{Fingerprint, fingerprint::digest};

/// Names a record: a namespace for each use of the store, a scope for each tenant, and a key.
///
/// ```
/// # use tower_steady_dedupe::RecordId;
/// let id = RecordId::new("orders", "a:b", &"c".parse()?);
/// assert_ne!(id, RecordId::new("orders", "a", &"b:c".parse()?));
/// assert_eq!(RecordId::from_bytes(id.as_bytes()), Some(id));
/// # Ok::<(), tower_steady_core::InvalidKey>(())
/// ```
#[derive(Clone)]
pub struct RecordId {
    digest: [u8; 16],
    /// The namespace, the key and the scope. The first two are text, so a byte that UTF-8 never
    /// uses can end them.
    parts: Arc<[u8]>,
    /// If the id comes from a listing, the version of the call log that the listing showed.
    listing: Option<NonZeroU64>,
}

const END: u8 = 0xff;
const LOG_PREFIX: &str = "steady-calls/";

/// The namespace that holds the call logs of `namespace`.
pub(crate) fn log_namespace(namespace: &str) -> String {
    [LOG_PREFIX, namespace].concat()
}

impl RecordId {
    /// The record of `key`, as used by the tenant `scope`.
    pub fn new(namespace: &str, scope: impl AsRef<[u8]>, key: &IdempotencyKey) -> Self {
        let parts = joined([namespace.as_bytes(), &[END], key.as_bytes(), &[END], scope.as_ref()]);
        Self { digest: digest(&parts), parts, listing: None }
    }

    /// Reads back [`as_bytes`](Self::as_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (namespace, key, scope) = split(bytes)?;
        Some(Self::new(namespace, scope, &key.parse().ok()?))
    }

    /// All three parts, for a store to keep. The form is the same in every release.
    pub fn as_bytes(&self) -> &[u8] {
        &self.parts
    }

    /// A hash of all three parts, for a store to index by. It is the same in every release.
    #[inline]
    pub fn digest(&self) -> &[u8; 16] {
        &self.digest
    }

    /// The use of the store that the record belongs to.
    pub fn namespace(&self) -> &str {
        let name = self.parts.split(|&byte| byte == END).next().unwrap_or_default();
        str::from_utf8(name).expect("made from text")
    }

    /// The operation's key, as its caller chose it. Other tenants may choose the same, so make keys
    /// for calls with [`Operation::key`](crate::Operation::key), and never from this one alone.
    pub fn key(&self) -> IdempotencyKey {
        self.split().1.parse().expect("made from a key")
    }

    /// The tenant.
    pub fn scope(&self) -> &[u8] {
        self.split().2
    }

    /// Names the record that holds this operation's call log.
    pub fn call_log(&self) -> Self {
        let parts = joined([LOG_PREFIX.as_bytes(), &self.parts]);
        Self { digest: digest(&parts), parts, listing: None }
    }

    /// If it comes from [`unresolved`](crate::Dedupe::unresolved), a number that stands for the
    /// writes that were listed. Ids are equal whatever this is.
    pub fn listing(&self) -> Option<NonZeroU64> {
        self.listing
    }

    /// Puts back the [`listing`](Self::listing) of an id that was sent elsewhere as bytes.
    pub fn with_listing(self, listing: Option<NonZeroU64>) -> Self {
        Self { listing, ..self }
    }

    /// The id as it is listed, when its log has this version or it has none.
    pub(crate) fn listed_with(&self, log_version: Option<u32>) -> Self {
        let number = log_version.map_or(1, |version| u64::from(version) + 2);
        self.clone().with_listing(NonZeroU64::new(number))
    }

    /// False if the id comes from a listing, and the operation has made other writes since. `now`
    /// is its id in a fresh listing.
    pub(crate) fn is_as_listed(&self, now: &Self) -> bool {
        self.listing.is_none() || self.listing == now.listing
    }

    #[inline]
    pub(crate) fn shared(&self) -> Arc<[u8]> {
        self.parts.clone()
    }

    fn split(&self) -> (&str, &str, &[u8]) {
        split(&self.parts).expect("made from three parts")
    }
}

/// Joins the parts in one allocation.
#[inline]
pub(crate) fn joined<const N: usize>(pieces: [&[u8]; N]) -> Arc<[u8]> {
    let length = pieces.iter().map(|piece| piece.len()).sum();
    let mut whole: Arc<[u8]> = iter::repeat_n(0, length).collect();
    let (bytes, mut at) = (Arc::make_mut(&mut whole), 0);
    for piece in pieces {
        bytes[at..][..piece.len()].copy_from_slice(piece);
        at += piece.len();
    }
    whole
}

fn split(bytes: &[u8]) -> Option<(&str, &str, &[u8])> {
    let mut parts = bytes.splitn(3, |&byte| byte == END);
    let mut text = || str::from_utf8(parts.next()?).ok();
    Some((text()?, text()?, parts.next()?))
}

impl PartialEq for RecordId {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest && self.parts == other.parts
    }
}

impl Eq for RecordId {}

impl Hash for RecordId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.digest);
    }
}

impl fmt::Debug for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RecordId({}, operation {})", self.namespace(), self.key().operation_id())
    }
}

/// How far an operation has come. Stores keep the number, which never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The key is claimed, and the work has not finished. Once its lease has lapsed, the record is
    /// abandoned.
    Running = 0,
    /// The work took effect.
    Succeeded = 1,
    /// The work refused the request.
    Refused = 2,
    /// The work failed, redirected its caller or refused the request, perhaps after taking effect.
    Failed = 3,
    /// The work panicked, perhaps after taking effect, and left no result.
    Panicked = 4,
}

impl State {
    /// The state with this number.
    pub fn from_number(number: i64) -> Option<Self> {
        let all = [Self::Running, Self::Succeeded, Self::Refused, Self::Failed, Self::Panicked];
        all.into_iter().find(|&state| state as i64 == number)
    }

    /// Whether it says for certain what became of the operation.
    pub fn is_resolved(self) -> bool {
        matches!(self, Self::Succeeded | Self::Refused)
    }
}

/// What a store holds about one operation. Its times are spans, measured by the store's clock.
#[derive(Clone, PartialEq, Eq)]
pub struct Record {
    /// How far the operation has come.
    pub state: State,
    /// The fencing token. Only who knows it may replace the record.
    pub token: u64,
    /// What was asked for.
    pub fingerprint: Fingerprint,
    /// The intent's note while it runs, and then the result.
    pub data: Bytes,
    /// What is left of the lease while it runs, and then of the retention.
    pub ttl: Duration,
    /// The time since the key was first claimed. A store ignores it when writing.
    pub age: Duration,
}

impl Record {
    /// The longest `ttl` that a store is asked to write: a century.
    pub const MAX_TTL: Duration = Duration::from_secs(100 * 365 * 86_400);

    /// A record to be written, with a new token.
    #[inline]
    pub fn new(state: State, fingerprint: Fingerprint, data: Bytes, ttl: Duration) -> Self {
        let ttl = ttl.min(Self::MAX_TTL);
        Self { state, token: rand::random(), fingerprint, data, ttl, age: Duration::ZERO }
    }

    /// Whether its owner stopped renewing it, so that nobody knows if it took effect.
    pub fn is_abandoned(&self) -> bool {
        self.state == State::Running && self.ttl.is_zero()
    }

    /// Whether its work has ended, and may or may not have taken effect.
    pub fn is_in_doubt(&self) -> bool {
        self.is_abandoned() || matches!(self.state, State::Failed | State::Panicked)
    }

    /// Its `ttl` in whole milliseconds, rounded up.
    pub fn ttl_millis(&self) -> i64 {
        self.ttl.min(Self::MAX_TTL).as_nanos().div_ceil(1_000_000) as i64
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { state, data, ttl, age, .. } = self;
        write!(f, "Record({state:?}, {} bytes, ttl {ttl:?}, age {age:?})", data.len())
    }
}
