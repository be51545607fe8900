//! The current token, and the one fetch that replaces it.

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
use tokio::time::{Instant, timeout};
use tower_steady_core::{BoxError, Error, Stop, TimedOut, layer::lock};

const FETCH_LIMIT: Duration = Duration::from_secs(30);
/// How long a replacement that has only ever been rejected is kept. Otherwise wrong credentials
/// would cost a fetch and a resend for every call.
const KEEP_REJECTED: Duration = Duration::from_secs(1);

pub(super) type Signer =
    Box<dyn Fn(&Method, &Uri, &mut HeaderMap) -> Result<(), BoxError> + Send + Sync>;
type Fetch = Box<dyn Fn() -> BoxFuture<'static, Result<Signer, BoxError>> + Send + Sync>;
type Fetching = Shared<BoxFuture<'static, Result<Arc<Token>, NoCredentials>>>;

pub(crate) struct TokenCache {
    fetch: Fetch,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The current token's fetch, finished or not.
    current: Option<Fetching>,
    fetches: u64,
}

pub(crate) struct Token {
    sign: Signer,
    /// Which fetch it came from, counted from 1.
    number: u64,
    fetched_at: Instant,
    accepted: AtomicBool,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("could not get credentials")]
struct NoCredentials(#[source] Arc<dyn std::error::Error + Send + Sync>);

impl TokenCache {
    pub(super) fn new(fetch: Fetch) -> Self {
        Self { fetch, state: Mutex::default() }
    }

    /// Signs an attempt with the current token, once there is one.
    pub(crate) async fn sign(
        &self,
        method: &Method,
        uri: &Uri,
        headers: &mut HeaderMap,
    ) -> Result<Arc<Token>, Error> {
        let unsent = |cause| Error::not_sent(cause, Stop::NotRetryable);
        let token = self.current().await.map_err(unsent)?;
        (token.sign)(method, uri, headers).map_err(|cause| unsent(NoCredentials(cause.into())))?;
        Ok(token)
    }

    fn current(&self) -> Fetching {
        let State { current, fetches } = &mut *lock(&self.state);
        current.take_if(|fetching| matches!(fetching.peek(), Some(Err(_))));
        let start = || {
            *fetches += 1;
            self.start_fetch(*fetches)
        };
        current.get_or_insert_with(start).clone()
    }

    fn start_fetch(&self, number: u64) -> Fetching {
        let fetch = timeout(FETCH_LIMIT, (self.fetch)());
        // In its own task, a fetch outlasts a caller who gives up, so a single-use refresh token is
        // not lost half way.
        let task = tokio::spawn(fetch);
        let token = async move {
            let sign = task.await?.map_err(|_| TimedOut::Deadline(FETCH_LIMIT))??;
            Ok(Arc::new(Token { sign, number, fetched_at: Instant::now(), accepted: false.into() }))
        };
        let token = token.map(|it| it.map_err(|cause: BoxError| NoCredentials(cause.into())));
        let fetching = token.boxed().shared();
        // Its result is then known even if no call waits for it.
        tokio::spawn(fetching.clone());
        fetching
    }

    /// Takes in the rejection of `token`, and says whether the next attempt will have another.
    pub(super) fn reject(&self, token: &Token) -> bool {
        let mut state = lock(&self.state);
        if token.number == state.fetches && state.current.is_some() {
            let never_worked = token.number > 1 && !token.accepted.load(Relaxed);
            if never_worked && token.fetched_at.elapsed() < KEEP_REJECTED {
                return false;
            }
            state.current = None;
        }
        true
    }
}

impl Token {
    pub(super) fn accept(&self) {
        if !self.accepted.load(Relaxed) {
            self.accepted.store(true, Relaxed);
        }
    }
}
