//! An HTTP service for operators: what is in doubt, ways to settle it, and the dial.
//!
//! **It has no authentication of its own**, and shows every tenant's keys.
//!
//! | Request | Does |
//! |---|---|
//! | `GET /unresolved` | Lists what is in doubt or set aside. Takes `namespace`, `key`, `operation_id` and `limit`. |
//! | `POST /resolve` | Takes an `id` from the list, an `outcome`, and optionally a `result` |
//! | `POST /abandon`, `POST /redrive` | Take an `id` from the list |
//! | `GET /dial`, `PUT /dial/NAME`, `DELETE /dial/NAME` | Read, turn and reset dials |
//!
//! `limit` is 100 unless given, and at most 10,000, and the list says if there are `more`. `key` and
//! `operation_id` match an operation or any of its calls. A POST needs
//! `content-type: application/json`, and gets 409 if the operation is running or settled.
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
use http::{HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Limited};
use serde_json::{Value, json};
use tower_service::Service;
use tower_steady_budget::Budget;
use tower_steady_core::BoxError;
use tower_steady_dedupe::{RecordId, StoreError};
use tower_steady_http::Body;

pub use self::source::{Action, Source};

const MAX_BODY: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(30);

/// The admin service. Mount it behind your own authentication. See the [module](self).
#[derive(Clone, Default)]
pub struct Admin {
    sources: Vec<Arc<dyn Source>>,
    budgets: Vec<(String, Budget)>,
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
        Self(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
    }
}

impl Admin {
    /// One with no sources and no dials.
    pub fn new() -> Self {
        Self::default()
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
        self.budgets.push((name.into(), budget.clone()));
        self
    }

    async fn route(&self, head: &Parts, body: &[u8]) -> Result<Value, Problem> {
        let path = head.uri.path().trim_end_matches('/');
        match (&head.method, path) {
            (&Method::GET, "/unresolved") => {
                listing::list(&self.sources, head.uri.query().unwrap_or_default()).await
            }
            (&Method::POST, "/resolve" | "/abandon" | "/redrive") => {
                self.act(head, path, body).await
            }
            (method, "/dial") => dial::serve(&self.budgets, method, None, body),
            (method, _) if path.starts_with("/dial/") => {
                dial::serve(&self.budgets, method, path.strip_prefix("/dial/"), body)
            }
            _ => Err(Problem::not_found(
                "the routes are GET /unresolved, POST /resolve, /abandon and /redrive, and /dial",
            )),
        }
    }

    async fn act(&self, head: &Parts, path: &str, body: &[u8]) -> Result<Value, Problem> {
        // A form on another site cannot send this type, so a browser's cookie is not enough.
        let media = head.headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
        if !media.is_some_and(|media| media.to_ascii_lowercase().starts_with(b"application/json")) {
            let detail = "the content type must be application/json";
            return Err(Problem(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail.into()));
        }
        let asked: Value = serde_json::from_slice(body)
            .map_err(|error| Problem::bad_request(format!("the body is not JSON: {error}")))?;
        let id = asked["id"].as_str().and_then(|id| RecordId::from_bytes(&hex::decode(id).ok()?));
        let id = id.ok_or_else(|| Problem::bad_request("`id` must be one from /unresolved"))?;
        let action = match (path, asked["outcome"].as_str()) {
            ("/abandon", _) => Action::Abandon,
            ("/redrive", _) => Action::Redrive,
            (_, Some("succeeded")) => Action::Succeeded(asked["result"].clone()),
            (_, Some("refused")) => Action::Refused(asked["result"].clone()),
            (_, Some("not-applied")) => Action::NotApplied,
            _ => {
                let detail = "`outcome` must be `succeeded`, `refused` or `not-applied`";
                return Err(Problem::bad_request(detail));
            }
        };
        let source = self.sources.iter().find(|source| source.namespace() == id.namespace());
        let source = source.ok_or_else(|| Problem::not_found("no source has that namespace"))?;
        if !source.act(&id, action).await? {
            let detail = "nothing was changed: it is running or settled, or does not allow this";
            return Err(Problem(StatusCode::CONFLICT, detail.into()));
        }
        tracing::warn!(?id, route = path, "an operator acted on an operation");
        Ok(json!({ "changed": true }))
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
