//! Putting a token on each attempt, and replacing it when the dependency rejects it.

mod service;
mod token;

use std::{fmt, sync::Arc};

use http::{Extensions, HeaderMap, HeaderValue, Method, StatusCode, Uri, header::AUTHORIZATION};
use tower_steady_core::{Advice, BoxError, Effect, Verdict};

pub use self::service::Authorized;
use self::token::{Token, TokenCache};

const UNAUTHENTICATED: u8 = 16;

/// A token for one dependency, put on each attempt. Clones share it.
///
/// It is fetched at first use, and again after a 401 or gRPC's `UNAUTHENTICATED`: once, however
/// many calls are waiting. Each rejected call is then sent once more, under the same key.
///
/// A fetch runs in a task of its own, for at most 30 seconds. It belongs to no call, so it has no
/// caller's deadline, and is not one of a handler's writes.
///
/// The second send has no backoff, and spends neither an attempt nor the budget. With the dial off,
/// the token is replaced but the call is not resent. If a fetch fails, its calls are `NotSent`. While
/// every token is rejected, there is about one fetch a second.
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
pub struct Credentials(pub(crate) Arc<TokenCache>);

impl Credentials {
    /// Sends what `fetch` gives as `authorization: Bearer`.
    pub fn bearer<F, E>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self::new(fetch, |token, _, _, headers| {
            // A token that is read from a file often ends in a newline.
            let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))?;
            value.set_sensitive(true);
            headers.try_insert(AUTHORIZATION, value)?;
            Ok(())
        })
    }

    /// Has `sign` put what `fetch` gives into each attempt's headers.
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
        let (fetch, sign) = (Arc::new(fetch), Arc::new(sign));
        Self(Arc::new(TokenCache::new(Box::new(move || {
            let (fetch, sign) = (fetch.clone(), sign.clone());
            Box::pin(async move {
                let token = fetch().await.map_err(Into::into)?;
                let signer: token::Signer =
                    Box::new(move |method, uri, headers| sign(&token, method, uri, headers));
                Ok(signer)
            })
        }))))
    }

    /// Takes in the response to an attempt that had `token`, and says whether to resend it.
    pub(crate) fn check(
        &self,
        token: &Token,
        status: StatusCode,
        headers: &HeaderMap,
    ) -> Option<TokenReplaced> {
        if status != StatusCode::UNAUTHORIZED && crate::grpc::code(headers) != Some(UNAUTHENTICATED)
        {
            token.accept();
            return None;
        }
        self.0.reject(token).then_some(TokenReplaced)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

/// Marks a response that rejected a token which the next attempt will not have.
#[derive(Clone, Copy)]
pub(crate) struct TokenReplaced;

/// A 401 says that the request was not applied (RFC 9110, 15.5.2), unless something else in the
/// response has left it in doubt. Then only a request that is safe to repeat goes again.
pub(crate) fn allow_resend(mut verdict: Verdict, response: &Extensions) -> Verdict {
    if response.get::<TokenReplaced>().is_some() {
        match verdict.effect {
            Effect::Succeeded | Effect::RefusalReplayed => return verdict,
            Effect::Refused => verdict.effect = Effect::NotApplied,
            _ => {}
        }
        verdict.advice = Advice::Resend;
    }
    verdict
}
