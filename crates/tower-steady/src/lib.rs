//! Safe retries for tower. Under default settings there is no duplicate effect, no retry storm,
//! no attempt past the deadline, and each call has a truthful [`Outcome`].
//!
//! New here? Start with the [tutorial](guide::tutorial) and the [concepts](guide::concepts), and
//! read the [caveats](guide::caveats) before you ship.
//!
//! A [`Policy`] describes one dependency and builds its [`Stack`]:
//!
//! ```
//! use std::time::Duration;
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower::Layer;
//! use tower_steady::{Outcome, OutcomeExt, Policy, http::Body};
//! # use tower_steady_test::{Fault, Proxy};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! # let ok = tower::service_fn(async |_| Ok::<_, std::convert::Infallible>(http::Response::new(String::new())));
//! # let server = Proxy::to_service(ok, [Fault::DropReply]);
//! # let url = server.url("/v1/charges");
//! let payments = Policy::new("payments")
//!     .deadline(Duration::from_secs(5))
//!     .dedupe_window(Duration::from_secs(24 * 3600))
//!     .build()?
//!     .layer(Client::builder(TokioExecutor::new()).build_http());
//!
//! // The first reply is lost, and the retry carries the same key.
//! let result = payments.send(http::Request::post(url).body(Body::from("amount=5"))?).await;
//! assert_eq!((result.outcome(), result.report().attempts), (Outcome::Succeeded, 2));
//! # Ok(()) }
//! ```
//!
//! The stack is [`DeadlineLayer`], [`IdempotencyKeyLayer`], [`BudgetLayer`] and [`RetryLayer`], in
//! that order. Each also works alone, on any request type.
//!
//! | Feature | Adds |
//! |---|---|
//! | `http` (default) | Stacks for HTTP and gRPC, and the inbound and proxy layers. A [`Retrier`] needs none of it. |
//! | `reqwest`, `reqwest-middleware`, `tonic` | Those clients; for tonic, servers too |
//! | `service-config` | Policies from gRPC service config JSON |
//! | `settings` | Policies from a TOML file, and a registry that reloads them |
//! | `serde` | Serialization of keys, outcomes and reports |
//! | `opentelemetry` | Trace context, sent with each attempt and read by the inbound layer |
//! | `dedupe` | Run-once for messages, steps and slots, and the client's journal |
//! | `server`, `axum` | The dedupe layer for HTTP and gRPC servers, and its axum extractors |
//! | `sqlite`, `postgres`, `redis` | Durable stores. The SQL ones use sqlx. |
//! | `tokio-postgres`, `diesel-async`, `sea-orm` | The PostgreSQL store, on that library |

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "service-config")]
mod grpc_code;
#[cfg(all(doc, not(doctest)))]
pub mod guide;
#[cfg(feature = "dedupe")]
pub mod journal;
#[cfg(feature = "dedupe")]
pub mod outbox;
mod policy;
#[cfg(feature = "settings")]
mod registry;
#[cfg(feature = "settings")]
pub mod settings;

pub use policy::{Policy, Retrier};
#[cfg(feature = "service-config")]
pub use policy::{ServiceConfig, ServiceConfigError};
#[cfg(feature = "settings")]
pub use registry::Registry;
pub use tower_steady_budget::{self as budget, Budget, BudgetLayer, Dial};
pub use tower_steady_core::{
    Advice, BoxError, ChildEffects, ConfigError, Context, Effect, Error, IdempotencyKey,
    InvalidKey, OperationId, Outcome, Report, Reported, Safety, Scoped, Stop, TimedOut, Verdict,
    spawn, spawn_blocking, with_report,
};
pub use tower_steady_deadline::DeadlineLayer;
#[cfg(feature = "dedupe")]
pub use tower_steady_dedupe as dedupe;
pub use tower_steady_endpoints::{self as endpoints, Endpoint, Endpoints, PerEndpoint};
#[cfg(feature = "reqwest")]
pub use tower_steady_http::reqwest;
#[cfg(feature = "tonic")]
pub use tower_steady_http::tonic::SteadyChannel;
#[cfg(feature = "http")]
pub use tower_steady_http::{
    CallOptions, Classifier, Credentials, OutcomeExt, Preset, ResponseBody, Route, Stack, Steady,
};
pub use tower_steady_idempotency::{self as idempotency, IdempotencyKeyLayer};
#[cfg(feature = "dedupe")]
pub use tower_steady_once as once;
pub use tower_steady_retry::{
    Backoff, Hedge, Jitter, RateLimit, RateLimitKey, RateLimited, RetryLayer, RetryPolicy,
};
#[cfg(feature = "http")]
pub use tower_steady_server::{
    Caller, InboundBody, InboundFuture, InboundLayer, InboundService, Proxied, ProxyBody,
    ProxyFuture, ProxyLayer, ProxyService, Scope, await_continue,
};
#[cfg(feature = "server")]
pub use tower_steady_server::{admin, dedupe as server};
#[cfg(any(
    feature = "diesel-async",
    feature = "postgres",
    feature = "redis",
    feature = "sea-orm",
    feature = "sqlite",
    feature = "tokio-postgres"
))]
pub use tower_steady_store as store;

/// The deadline layer's service, and how it is adapted to a request type.
pub mod deadline {
    pub use tower_steady_deadline::{
        CallLimits, DeadlineLayer, DeadlineService, Expiry, IdleLimit, LimitResponse, Plain,
        ReadLimits, ResponseFuture,
    };
}

/// Bodies, headers and rules for HTTP and gRPC.
#[cfg(feature = "http")]
pub mod http {
    #[cfg(feature = "reqwest")]
    pub use tower_steady_http::reqwest;
    #[cfg(feature = "tonic")]
    pub use tower_steady_http::tonic;
    pub use tower_steady_http::{
        Authorized, AuthorizedFuture, Body, Buffered, CallOptions, Classifier, Credentials, Http,
        OutcomeExt, Preset, Problem, Reloadable, Reply, ResponseBody, Route, Rules, Stack, Steady,
        SteadyFuture, Timed, headers,
    };
}

/// The retry layer's service, and how it is adapted to a request type.
pub mod retry {
    pub use tower_steady_retry::{
        Attempt, Backoff, Balancer, CloneService, Cloned, Finish, Hedge, Jitter, Judge, Judgement,
        Lease, NextEndpoint, RateLimit, RateLimitKey, RateLimited, Replay, RequestInfo,
        RequestProgress, RequestSummary, ResponseFuture, RetryLayer, RetryPolicy, RetryService,
        Signal, StreamCompletion, Timestamp,
    };
}
