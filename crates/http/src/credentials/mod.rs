//! Putting a token on each attempt, and replacing it when it expires or is rejected.

mod origin;
mod service;
mod token;

use std::{fmt, sync::Arc, time::Duration};

use futures_util::TryFutureExt;
use http::{
    Extensions, HeaderMap, HeaderValue, Method, StatusCode, Uri,
    header::{AUTHORIZATION, COOKIE},
    request::Parts,
};
use tower_steady_core::{Advice, BoxError, ConfigError, Effect, Error, Stop, Verdict};
use tower_steady_wire::{grpc, headers};

pub use self::service::{Authorized, AuthorizedFuture};
use self::{
    origin::Origins,
    token::{FETCH_INTERVAL, NoCredentials, SharedFetch, Signer, Token, TokenCache},
};

/// A token for one dependency, put on each attempt. Clones share it.
///
/// - **It stays with its origin.** Each client signs only requests to the scheme, host and port of
///   its first request, or to its stack's endpoints. Others go unsigned, so a redirect cannot take
///   the token elsewhere. [`origins`](Self::origins) allows more.
/// - **It is fetched once**, however many calls are waiting: at first use, after a 401 or gRPC's
///   `UNAUTHENTICATED`, and ahead of a [stated expiry](Self::expiring).
/// - **A rejected call is sent once more**, under the same key. That has no backoff, and spends
///   neither an attempt nor the budget. With the dial off, the call is not resent.
/// - **Fetches are at least a second apart.** Until the next, calls get a failed fetch's error and
///   are `NotSent`, and a rejected token stays in use.
///
/// A fetch runs in a task of its own, for at most 25 seconds. It belongs to no call, so it has no
/// caller's deadline, and is not one of a handler's writes.
///
/// ```
/// use tower::{BoxError, Layer};
/// use tower_steady::{Credentials, Policy};
///
/// # async fn log_in() -> Result<String, BoxError> { Ok("token".into()) }
/// # let transport = tower::service_fn(async |_: http::Request<String>| Ok::<_, BoxError>(()));
/// let credentials = Credentials::bearer(log_in);
/// let client = Policy::new("payments").build()?.layer(credentials.layer(transport));
/// # Ok::<(), BoxError>(())
/// ```
#[derive(Clone)]
pub struct Credentials {
    tokens: Arc<TokenCache>,
    origins: Origins,
    /// Whether the token may go in a header that reqwest would send on to another host in a
    /// redirect.
    forbids_redirects: bool,
}

impl Credentials {
    /// Sends what `fetch` gives as `authorization: Bearer`.
    pub fn bearer<F, E>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self { forbids_redirects: false, ..Self::new(fetch, sign_bearer) }
    }

    /// As [`bearer`](Self::bearer), where `fetch` also gives the token's lifetime. See
    /// [`expiring`](Self::expiring).
    ///
    /// ```
    /// # use {std::time::Duration, tower::BoxError, tower_steady::Credentials};
    /// # async fn log_in() -> Result<(String, u64), BoxError> { Ok(("token".into(), 3600)) }
    /// let credentials = Credentials::expiring_bearer(async || {
    ///     let (token, expires_in) = log_in().await?;
    ///     Ok::<_, BoxError>((token, Duration::from_secs(expires_in)))
    /// });
    /// ```
    pub fn expiring_bearer<F, E>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, Duration), E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self { forbids_redirects: false, ..Self::expiring(fetch, sign_bearer) }
    }

    /// Has `sign` put what `fetch` gives into each attempt's headers.
    ///
    /// If `sign` sets a header other than `authorization` and `cookie`, and the client is reqwest,
    /// see [`trust_redirects`](Self::trust_redirects).
    ///
    /// ```
    /// # use {http::HeaderValue, tower::BoxError, tower_steady::Credentials};
    /// # async fn read_key() -> Result<HeaderValue, BoxError> { Ok("key".parse()?) }
    /// let credentials = Credentials::new(read_key, |key, _method, _uri, headers| {
    ///     headers.insert("x-api-key", key.clone());
    ///     Ok(())
    /// });
    /// ```
    pub fn new<T, F, E>(
        fetch: impl Fn() -> F + Send + Sync + 'static,
        sign: impl Fn(&T, &Method, &Uri, &mut HeaderMap) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self::expiring(move || fetch().map_ok(|token| (token, Duration::MAX)), sign)
    }

    /// As [`new`](Self::new), where `fetch` also gives the token's lifetime.
    ///
    /// The first call in the last fifth of that time starts a renewal. Calls do not wait for it, or
    /// fail with it, until the token has expired.
    pub fn expiring<T, F, E>(
        fetch: impl Fn() -> F + Send + Sync + 'static,
        sign: impl Fn(&T, &Method, &Uri, &mut HeaderMap) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<(T, Duration), E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let (fetch, sign) = (Arc::new(fetch), Arc::new(sign));
        let tokens = TokenCache::new(Box::new(move || {
            let (fetch, sign) = (fetch.clone(), sign.clone());
            Box::pin(async move {
                let (token, lifetime) = fetch().await.map_err(Into::into)?;
                let signer: Signer =
                    Box::new(move |method, uri, headers| sign(&token, method, uri, headers));
                Ok((signer, lifetime))
            })
        }));
        Self { tokens: Arc::new(tokens), origins: Origins::default(), forbids_redirects: true }
    }

    /// Signs requests to these origins, in place of that of each client's first request.
    ///
    /// ```
    /// # use {tower::BoxError, tower_steady::Credentials};
    /// # async fn log_in() -> Result<String, BoxError> { Ok("token".into()) }
    /// let github = ["https://api.github.com", "https://uploads.github.com"];
    /// let credentials = Credentials::bearer(log_in).origins(github)?;
    /// # Ok::<(), BoxError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Names the first entry that is not a URL with a scheme and no path.
    pub fn origins(
        self,
        origins: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        Ok(Self { origins: Origins::declared(origins)?, ..self })
    }

    /// Declares that reqwest follows no redirect to a host that must not see the token, as when it
    /// has `redirect::Policy::none()`.
    ///
    /// reqwest takes any header but `authorization` and `cookie` along to another host. So without
    /// this, where the token is in another header, a redirect that reqwest would follow ends the
    /// call with an error. A streamed or multipart request is not sent at all, since reqwest hides
    /// its redirect until too late.
    #[must_use]
    pub fn trust_redirects(self) -> Self {
        Self { forbids_redirects: false, ..self }
    }

    /// Stops using the current token, as after it has been revoked. The next call fetches another.
    pub fn invalidate(&self) {
        self.tokens.invalidate();
    }

    /// Waits for a token and signs `head`, for a client that has no readiness to wait in.
    #[cfg(feature = "reqwest-middleware")]
    pub(crate) async fn wait_and_sign(
        &self,
        head: &mut Parts,
    ) -> Result<Option<SignedWith>, Error> {
        let fetch = self.tokens.current();
        let deadline = tower_steady_core::Context::current().deadline();
        let mut wait = fetch.clone();
        // The stack polls an attempt once more at its deadline. A request that was signed and sent
        // in that poll would be late and in doubt, so it is not sent.
        let is_late = || deadline.is_some_and(|at| tokio::time::Instant::now() >= at);
        let poll = |cx: &mut std::task::Context<'_>| match is_late() {
            true => std::task::Poll::Ready(()),
            false => futures_util::FutureExt::poll_unpin(&mut wait, cx).map(drop),
        };
        std::future::poll_fn(poll).await;
        self.sign(&fetch, head)
    }

    /// Puts the token of a finished `fetch` into `head`, unless that is for another origin.
    fn sign(&self, fetch: &SharedFetch, head: &mut Parts) -> Result<Option<SignedWith>, Error> {
        if !self.origins.allow(&head.uri, head.extensions.get()) {
            return Ok(None);
        }
        let unsent = |cause| Error::not_sent(cause, Stop::NotRetryable);
        let unfinished = || Err(NoCredentials::new("the token is still being fetched"));
        let token = fetch.peek().cloned().unwrap_or_else(unfinished).map_err(unsent)?;
        let unsigned = self.forbids_redirects.then(|| head.headers.clone());
        (token.sign)(&head.method, &head.uri, &mut head.headers)
            .map_err(|cause| unsent(NoCredentials::new(cause)))?;
        if let Some(unsigned) = unsigned {
            let mut others =
                head.headers.keys().filter(|name| ![AUTHORIZATION, COOKIE].contains(name));
            if others.any(|name| head.headers.get_all(name) != unsigned.get_all(name)) {
                head.extensions.insert(HasCustomCredentials);
            }
        }
        Ok(Some(SignedWith(token)))
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

fn sign_bearer(
    token: &impl AsRef<str>,
    _: &Method,
    _: &Uri,
    headers: &mut HeaderMap,
) -> Result<(), BoxError> {
    // A token that is read from a file often ends in a newline.
    let mut value = HeaderValue::try_from(format!("Bearer {}", token.as_ref().trim()))?;
    value.set_sensitive(true);
    headers.try_insert(AUTHORIZATION, value)?;
    Ok(())
}

/// Marks a request with a credential in a header that reqwest would take along to another host.
#[derive(Clone, Copy)]
pub(crate) struct HasCustomCredentials;

/// The token that an attempt had. Its response keeps this if it rejects the token, or still may.
#[derive(Clone)]
pub(crate) struct SignedWith(Arc<Token>);

impl SignedWith {
    /// Checks a response's head for a rejection of the token, and says whether the response should
    /// keep this.
    pub(crate) fn check(&self, status: StatusCode, head: &HeaderMap) -> bool {
        self.is_replaced_after(status, head)
            || grpc::is_open(status, head) && headers::is_grpc(head)
    }

    /// Checks a response's head or trailers. Returns true if they rejected the token, and the next
    /// attempt will have another.
    pub(crate) fn is_replaced_after(&self, status: StatusCode, fields: &HeaderMap) -> bool {
        (status == StatusCode::UNAUTHORIZED || grpc::code(fields) == Some(grpc::UNAUTHENTICATED))
            && self.0.reject()
    }
}

/// Asks for a resend if the response rejected a token that has now been replaced. `last` is the
/// response's headers, or its trailers for gRPC. A plain 401 proves that the request was not
/// applied (RFC 9110, 15.5.2). If the response also says `request-outcome: unknown`, the verdict
/// stays unknown, and the retry rules resend only a request that is safe to repeat.
pub(crate) fn allow_resend(
    mut verdict: Verdict,
    (status, last): (StatusCode, &HeaderMap),
    response: &Extensions,
) -> Verdict {
    if response.get().is_some_and(|signed: &SignedWith| signed.is_replaced_after(status, last)) {
        match verdict.effect {
            Effect::Succeeded | Effect::RefusalReplayed => return verdict,
            Effect::Refused => verdict.effect = Effect::NotApplied,
            _ => {}
        }
        verdict.advice = Advice::Resend;
    }
    verdict
}

/// The verdict on an attempt that had no token. A retry waits until there can be another fetch.
pub(crate) fn classify_error(error: &Error) -> Option<Verdict> {
    error.find::<NoCredentials>().filter(|_| error.report().attempts == 0)?;
    Some(Verdict::not_sent().transient().retry_after(FETCH_INTERVAL).blameless())
}
