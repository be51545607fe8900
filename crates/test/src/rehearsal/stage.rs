use std::fmt;

use http::{Request, Response};
use http_body_util::BodyExt;
use tower::{BoxError, Service, ServiceExt};
use tower_steady_dedupe::{Dedupe, TransactionalStore};
use tower_steady_store::SqliteStore;

pub(super) type Connection = <SqliteStore as TransactionalStore>::Connection;

/// What one run of a rehearsal's work builds itself from.
#[derive(Clone)]
pub struct Stage {
    pub(super) dedupe: Dedupe<Connection>,
    pub(super) store: SqliteStore,
    pub(super) provider: String,
    pub(super) run: usize,
}

impl Stage {
    /// A transactional engine on SQLite, whose commits the rehearsal watches.
    pub fn dedupe(&self) -> Dedupe<Connection> {
        self.dedupe.clone()
    }

    /// The engine's store. It outlasts a crash, so create your tables in its pool `IF NOT EXISTS`.
    pub fn store(&self) -> &SqliteStore {
        &self.store
    }

    /// The provider's URL for `path`, which is empty or starts with `/`. It plays every dependency.
    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.provider)
    }

    /// Which run of the scenario this is, from 1. Use it to play a deploy between runs.
    pub fn run(&self) -> usize {
        self.run
    }

    /// Gives `request` to your service, such as an axum router, as a client that retries would.
    ///
    /// # Errors
    ///
    /// With the reply, unless that ends the operation: a 2xx, a 303 or a 4xx that would not pass.
    pub async fn send<S, In, Out>(&self, service: S, request: Request<In>) -> Result<(), BoxError>
    where
        S: Service<Request<In>, Response = Response<Out>, Error: Into<BoxError>>,
        Out: http_body::Body<Error: Into<BoxError>>,
    {
        let (head, body) = service.oneshot(request).await.map_err(Into::into)?.into_parts();
        let body = body.collect().await.map_err(Into::into)?.to_bytes();
        let may_pass = match head.status.as_u16() {
            409 => head.headers.contains_key(http::header::RETRY_AFTER),
            200..300 | 303 => false,
            status => !(400..500).contains(&status) || [401, 403, 408, 425, 429].contains(&status),
        };
        if may_pass {
            return Err(format!("{}: {}", head.status, String::from_utf8_lossy(&body)).into());
        }
        Ok(())
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage").field("run", &self.run).finish_non_exhaustive()
    }
}
