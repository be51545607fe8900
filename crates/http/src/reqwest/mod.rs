//! A [`Stack`] around reqwest, or inside `reqwest-middleware`.
//!
//! ```
//! use std::time::Duration;
//! use tower_steady::{IdempotencyKey, Outcome, OutcomeExt, Policy};
//! # use tower_steady_test::{Fault, Proxy};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! # let _ = rustls::crypto::ring::default_provider().install_default();
//! # let ok = tower::service_fn(async |_| Ok::<_, std::convert::Infallible>(http::Response::new(String::new())));
//! # let server = Proxy::to_service(ok, [Fault::DropReply]);
//! # let url = server.url("/v1/charges");
//! let payments = Policy::new("payments")
//!     .dedupe_window(Duration::from_secs(24 * 3600))
//!     .build()?
//!     .reqwest(reqwest::Client::builder())?;
//!
//! let key = IdempotencyKey::derive("charge", "order-17");
//! let result = payments.post(url).form(&[("amount", 5)]).idempotency_key(key).send().await;
//! assert_eq!((result.outcome(), result.report().attempts), (Outcome::Succeeded, 2));
//! # Ok(()) }
//! ```

mod attempt;
mod builder;
mod call;
#[cfg(feature = "reqwest-middleware")]
mod credentials;
mod error;
mod hops;
#[cfg(feature = "reqwest-middleware")]
mod middleware;
mod per_endpoint;
mod status;
mod upload;

use std::sync::{Arc, Mutex};

use futures_util::{TryFutureExt, future::Either};
use reqwest::{ClientBuilder, IntoUrl, Method, Request, Response};
use tower_steady_core::{Error, internal::CallScope};
use tower_steady_endpoints::{Endpoint, PerEndpoint};

#[cfg(feature = "reqwest-middleware")]
pub use self::middleware::Middleware;
pub use self::{builder::RequestBuilder, hops::transport, status::ResultExt};
use crate::{CallOptions, Credentials, Stack};

impl Stack {
    /// Builds a reqwest client whose calls go through this stack. See the
    /// [module's example](crate::reqwest).
    ///
    /// All of `builder`'s settings hold, but for its retries; see [`transport`].
    ///
    /// # Errors
    ///
    /// If reqwest cannot build the client.
    pub fn reqwest(&self, builder: ClientBuilder) -> reqwest::Result<Client> {
        Ok(Client::new(self, transport(builder)?, None))
    }
}

/// A reqwest client inside a [`Stack`], made by [`Stack::reqwest`]. Clones share both.
#[derive(Clone)]
pub struct Client {
    shared: Arc<SharedClient>,
    credentials: Option<Arc<Credentials>>,
}

struct SharedClient {
    stack: Stack,
    transport: reqwest::Client,
    /// What sends each attempt in place of `transport`, if each endpoint has a client of its own.
    per_endpoint: Option<PerEndpoint<reqwest::Client>>,
}

macro_rules! methods {
    ($($name:ident $method:ident),+) => {$(
        #[doc = concat!("Starts a `", stringify!($method), "` request.")]
        pub fn $name(&self, url: impl IntoUrl) -> RequestBuilder {
            self.request(Method::$method, url)
        }
    )+};
}

impl Client {
    fn new(
        stack: &Stack,
        transport: reqwest::Client,
        per_endpoint: Option<PerEndpoint<reqwest::Client>>,
    ) -> Self {
        let shared = SharedClient { stack: stack.clone(), transport, per_endpoint };
        Self { shared: Arc::new(shared), credentials: None }
    }

    methods!(get GET, head HEAD, post POST, put PUT, patch PATCH, delete DELETE);

    /// The same client, with `credentials` on each attempt.
    #[must_use]
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(Arc::new(credentials)), ..self }
    }

    /// Starts a request.
    pub fn request(&self, method: Method, url: impl IntoUrl) -> RequestBuilder {
        RequestBuilder::new(self.clone(), self.shared.transport.request(method, url))
    }

    /// Sends a request that was built elsewhere.
    ///
    /// # Errors
    ///
    /// If no attempt got a response. The error holds the call's report, and no URL.
    pub async fn execute(
        &self,
        request: Request,
        options: Option<CallOptions>,
    ) -> Result<Response, Error> {
        self.execute_in(CallScope::current(), request, options).await
    }

    async fn execute_in(
        &self,
        scope: CallScope,
        request: Request,
        options: Option<CallOptions>,
    ) -> Result<Response, Error> {
        let SharedClient { stack, transport, per_endpoint } = &*self.shared;
        let send = |request, endpoint: Option<Endpoint>| match per_endpoint.as_ref().zip(endpoint) {
            None => Either::Left(transport.execute(request).map_err(error::without_url)),
            // Boxed, so that a client with one transport carries no room for it.
            Some((clients, endpoint)) => {
                Either::Right(Box::pin(per_endpoint::send(clients, endpoint, request)))
            }
        };
        let mut shell = Mutex::new(Some(request));
        call::through(stack, self.credentials.clone(), &mut shell, options, scope, &send)?.await
    }
}

// Written by hand, since reqwest's own `Debug` would show the default headers, which may hold
// credentials.
impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
