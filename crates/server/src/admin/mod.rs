//! An HTTP service for operators: what is in doubt, ways to settle it, and the dial.
//!
//! **It has no authentication of its own**, and shows every tenant's keys.
//!
//! | Request | Does |
//! |---|---|
//! | `GET /unresolved` | Lists what is in doubt or set aside. Takes `namespace`, `key`, `operation_id` and `limit`. |
//! | `POST /resolve` | Takes an `id` from the list, an `outcome`, and optionally a `result` and a `call`'s number |
//! | `POST /abandon`, `POST /redrive` | Take an `id` from the list |
//! | `GET /dial`, `PUT /dial/NAME`, `DELETE /dial/NAME` | Read, turn and reset dials. With no name, it is the dial for all, and the stricter wins. |
//!
//! An `outcome` is `succeeded`, `refused`, `not-applied` or `rerun`, as
//! [`Resolution`](tower_steady_dedupe::Resolution) has them, and `/redrive` is short for the last. To say `not-applied` of a
//! write that is logged as succeeded, undo it first, and then resolve that `call` with
//! `"undone": true`.
//!
//! `limit` is 100 unless given, and at most 10,000, and the list says if there are `more`. `key` and
//! `operation_id` match an operation or any of its calls. A POST needs
//! `content-type: application/json`, and gets 409 if the operation is running, is settled, or has
//! made another write since it was listed.
//!
//! ```
//! # use {http::Request, tower::ServiceExt};
//! # use tower_steady_dedupe::{Dedupe, MemoryStore};
//! # use tower_steady_server::{admin::Admin, dedupe::{DedupeLayer, Scope}};
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let layer = DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "orders", Scope::single_tenant());
//! let admin = Admin::new().source(layer);
//!
//! let listing = admin.oneshot(Request::get("/unresolved").body(String::new())?).await?;
//! assert_eq!(listing.status(), 200);
//! # Ok(()) }
//! ```

mod act;
mod dial;
mod listing;
mod source;

use std::{
    convert::Infallible,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, request::Parts};
use http_body_util::{BodyExt, Limited};
use serde_json::{Value, json};
use tower_service::Service;
use tower_steady_budget::{Budget, Dial};
use tower_steady_core::BoxError;
use tower_steady_dedupe::StoreError;
use tower_steady_http::Body;

use self::dial::Dials;
pub use self::source::Source;

const MAX_BODY: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(30);

/// The admin service. Mount it behind your own authentication. See the [module](self).
#[derive(Clone, Default)]
pub struct Admin {
    sources: Vec<Arc<dyn Source>>,
    dials: Dials,
}

/// A status, and what to tell the operator.
struct Problem(StatusCode, String);

impl Problem {
    fn bad_request(detail: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, detail.into())
    }

    fn not_found(detail: &str) -> Self {
        Self(StatusCode::NOT_FOUND, detail.into())
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        let status = match error.is_rejection() {
            true => StatusCode::BAD_REQUEST,
            false => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.to_string())
    }
}

impl Admin {
    /// One with no sources and no dials.
    pub fn new() -> Self {
        Self::default()
    }

    /// One that serves `all` at `/dial`, such as a registry's dial. [`new`](Self::new) makes its own.
    pub fn with_dial(all: Dial) -> Self {
        Self { sources: Vec::new(), dials: Dials { all, budgets: Vec::new() } }
    }

    /// Adds a dedupe layer, a `RunOnce`, an `Outbox` or any other [`Source`].
    #[must_use]
    pub fn source(mut self, source: impl Source) -> Self {
        self.sources.push(Arc::new(source));
        self
    }

    /// Adds the dial of a dependency's `budget`, at `/dial/NAME`. It acts on this process alone.
    #[must_use]
    pub fn dial(mut self, name: &str, budget: &Budget) -> Self {
        self.dials.all.attach(budget);
        self.dials.budgets.push((name.into(), budget.clone()));
        self
    }

    async fn route(&self, head: &Parts, body: &[u8]) -> Result<Value, Problem> {
        let path = head.uri.path().trim_end_matches('/');
        match (&head.method, path) {
            (&Method::GET, "/unresolved") => {
                listing::list(&self.sources, head.uri.query().unwrap_or_default()).await
            }
            (&Method::POST, "/resolve" | "/abandon" | "/redrive") => {
                act::act(&self.sources, head, path, body).await
            }
            (method, "/dial") => self.dials.serve(method, None, body),
            (method, _) if path.starts_with("/dial/") => {
                self.dials.serve(method, path.strip_prefix("/dial/"), body)
            }
            _ => Err(Problem::not_found(
                "the routes are GET /unresolved, POST /resolve, /abandon and /redrive, and /dial",
            )),
        }
    }
}

impl<B> Service<Request<B>> for Admin
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (admin, (head, body)) = (self.clone(), request.map(Body::new).into_parts());
        let serve = async move {
            let body = Limited::new(body, MAX_BODY).collect().await.map(|body| body.to_bytes());
            let unread = |_| Problem::bad_request("the body is broken, or is over 1 MiB");
            admin.route(&head, &body.map_err(unread)?).await
        };
        Box::pin(async {
            let late = |_| Err(StoreError::new(format!("no answer within {TIMEOUT:?}")).into());
            Ok(respond(tokio::time::timeout(TIMEOUT, serve).await.unwrap_or_else(late)))
        })
    }
}

fn respond(result: Result<Value, Problem>) -> Response<Body> {
    let (status, document) = match result {
        Ok(document) => (StatusCode::OK, document),
        Err(Problem(status, detail)) => (status, json!({ "error": detail })),
    };
    let mut response = crate::dedupe::status::json_response(&document);
    *response.status_mut() = status;
    response
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sources: Vec<_> = self.sources.iter().map(|source| source.namespace()).collect();
        f.debug_struct("Admin").field("sources", &sources).finish_non_exhaustive()
    }
}
