//! The current token, and the one fetch at a time that replaces it.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use http::{HeaderMap, Method, Uri};
use tokio::time::{Instant, sleep_until, timeout};
use tower_steady_core::{BoxError, Context, TimedOut};
use tower_steady_internal::{later, lock};

/// The time limit on a fetch. It is under a call's default idle limit, so that the call's error
/// says why it has no token.
const FETCH_LIMIT: Duration = Duration::from_secs(25);
/// The least time between fetches. Only the first token is replaced sooner, since it may have
/// been stored long ago.
pub(super) const FETCH_INTERVAL: Duration = Duration::from_secs(1);

/// Puts a token into a request's headers.
pub(super) type Signer =
    Box<dyn Fn(&Method, &Uri, &mut HeaderMap) -> Result<(), BoxError> + Send + Sync>;
/// Gets a token, and its lifetime.
type Fetch =
    Box<dyn Fn() -> BoxFuture<'static, Result<(Signer, Duration), BoxError>> + Send + Sync>;
/// A fetch, finished or not.
pub(super) type SharedFetch = Shared<BoxFuture<'static, Result<Arc<Token>, NoCredentials>>>;

pub(super) struct TokenCache {
    fetch: Fetch,
    fetches: Mutex<Fetches>,
}

#[derive(Default)]
struct Fetches {
    latest: Option<SharedFetch>,
    /// The last successful fetch before the latest one. Its token is used while a renewal is slow
    /// or failing.
    previous: Option<SharedFetch>,
}

pub(super) struct Token {
    pub(super) sign: Signer,
    /// The soonest that a fetch may start to replace this token.
    replace_from: Instant,
    renew_at: Instant,
    expires_at: Instant,
    is_invalid: AtomicBool,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("could not get credentials")]
pub(super) struct NoCredentials {
    #[source]
    cause: Arc<dyn std::error::Error + Send + Sync>,
    at: Instant,
}

impl NoCredentials {
    pub(super) fn new(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into().into(), at: Instant::now() }
    }
}

impl TokenCache {
    pub(super) fn new(fetch: Fetch) -> Self {
        Self { fetch, fetches: Mutex::default() }
    }

    /// The fetch whose token the next attempt should have. This starts one if one is due.
    pub(super) fn current(&self) -> SharedFetch {
        let (Fetches { latest, previous }, now) = (&mut *lock(&self.fetches), Instant::now());
        let latest = latest.get_or_insert_with(|| self.start_fetch(now, Duration::ZERO));
        match latest.peek() {
            Some(Ok(token)) if !token.is_usable(now) || now >= token.renew_at => {
                let next = self.start_fetch(token.replace_from, FETCH_INTERVAL);
                *previous = Some(std::mem::replace(latest, next));
            }
            Some(Ok(_)) => return latest.clone(),
            Some(Err(failure)) if now >= failure.at + FETCH_INTERVAL => {
                *latest = self.start_fetch(now, FETCH_INTERVAL);
            }
            Some(Err(_)) | None => {}
        }
        let serves =
            |fetch: &&SharedFetch| matches!(fetch.peek(), Some(Ok(it)) if it.is_usable(now));
        previous.as_ref().filter(serves).unwrap_or(latest).clone()
    }

    /// Stops the use of every token that has been fetched.
    pub(super) fn invalidate(&self) {
        let Fetches { latest, previous } = &*lock(&self.fetches);
        let tokens = latest.iter().chain(previous).filter_map(|fetch| fetch.peek()?.as_ref().ok());
        tokens.for_each(|token| token.is_invalid.store(true, Relaxed));
    }

    /// Starts a fetch at `start`, whose token is not replaced for `keep_for`.
    fn start_fetch(&self, start: Instant, keep_for: Duration) -> SharedFetch {
        // The context says that a write in the fetch belongs to no handler, and was not lost by one.
        let fetch = Context::detached().scope((self.fetch)());
        // In its own task, a fetch outlasts a caller who gives up, so a single-use refresh token is
        // not lost half way.
        let task = tokio::spawn(async move {
            if start > Instant::now() {
                sleep_until(start).await;
            }
            let asked_at = Instant::now();
            let fetched = timeout(FETCH_LIMIT, fetch).await;
            let (sign, lifetime) = fetched.map_err(|_| TimedOut::Deadline(FETCH_LIMIT))??;
            Ok::<_, BoxError>(Arc::new(Token {
                sign,
                replace_from: Instant::now() + keep_for,
                renew_at: later(asked_at, lifetime - lifetime / 5),
                // A token that has expired on arrival is still tried, or no call would ever go.
                expires_at: later(asked_at, lifetime).max(Instant::now() + FETCH_INTERVAL),
                is_invalid: false.into(),
            }))
        });
        let token =
            task.map(|joined| joined.map_err(NoCredentials::new)?.map_err(NoCredentials::new));
        let fetch = token.boxed().shared();
        // Polling the shared future here stores its result even if no call waits for it.
        tokio::spawn(fetch.clone());
        fetch
    }
}

impl Token {
    fn is_usable(&self, now: Instant) -> bool {
        !self.is_invalid.load(Relaxed) && now < self.expires_at
    }

    /// Notes that the dependency rejected a token, and says whether the next attempt will have
    /// another.
    ///
    /// A token that has only just been fetched is kept. Otherwise wrong credentials, or one route
    /// that always answers 401, would make every call wait for a fetch.
    pub(super) fn reject(&self) -> bool {
        let is_replaceable = Instant::now() >= self.replace_from;
        self.is_invalid.fetch_or(is_replaceable, Relaxed) || is_replaceable
    }
}
