//! A payments API in which each charge commits together with the record of its key.

use std::{pin::Pin, time::Duration};

use axum::{
    Extension, Json, Router,
    body::Bytes,
    extract::{FromRequest, Path, Request},
    http::{StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::{
    ColumnIndex, Database, Decode, Encode, Executor, IntoArguments, Pool, SqlitePool, Type,
    sqlite::SqliteConnectOptions,
};
use tower_steady::{
    BoxError,
    dedupe::Dedupe,
    server::{DedupeLayer, NotApplied, Scope, Tx},
    store::SqliteStore,
};

const SCHEMA: &str = "CREATE TABLE IF NOT EXISTS charges (
    account TEXT, id TEXT, amount BIGINT NOT NULL, currency TEXT NOT NULL, PRIMARY KEY (account, id)
)";

/// The API, on its database.
#[expect(missing_debug_implementations, reason = "it holds a future")]
pub struct App {
    /// Its routes.
    pub router: Router,
    /// Await this after serving, so that charges whose callers have left can finish.
    pub drain: Pin<Box<dyn Future<Output = ()> + Send>>,
}

/// Opens `sqlite://PATH` or `postgres://…`. Each charge takes `work`.
pub async fn app(store_url: &str, work: Duration) -> Result<App, BoxError> {
    match store_url.split_once(':') {
        Some(("sqlite", _)) => {
            let options = store_url.parse::<SqliteConnectOptions>()?.create_if_missing(true);
            let pool = SqlitePool::connect_with(options).await?;
            let store = SqliteStore::new(pool.clone()).await?;
            pool.execute(SCHEMA).await?;
            Ok(routes(pool, Dedupe::transactional(store), work))
        }
        #[cfg(feature = "postgres")]
        Some(("postgres" | "postgresql", _)) => {
            let pool =
                sqlx::postgres::PgPoolOptions::new().max_connections(32).connect(store_url).await?;
            let store = tower_steady::store::PgStore::new(pool.clone()).await?;
            // Replicas that start together take turns.
            let mut setup = pool.begin_with("BEGIN; SELECT pg_advisory_xact_lock(1)").await?;
            setup.execute(SCHEMA).await?;
            setup.commit().await?;
            Ok(routes(pool, Dedupe::transactional(store), work))
        }
        _ => Err("the store's URL must start with sqlite:// or postgres://".into()),
    }
}

/// The bounds are only there to let one function serve both databases.
fn routes<Db>(pool: Pool<Db>, dedupe: Dedupe<Db::Connection>, work: Duration) -> App
where
    Db: Database<Arguments: IntoArguments<Db>>,
    for<'a> &'a mut Db::Connection: Executor<'a, Database = Db>,
    for<'a> String: Type<Db> + Encode<'a, Db> + Decode<'a, Db>,
    for<'a> i64: Type<Db> + Encode<'a, Db> + Decode<'a, Db>,
    usize: ColumnIndex<Db::Row>,
{
    let create = move |Extension(Account(account)), mut tx: Tx<Db::Connection>, new: NewCharge| async move {
        let id = format!("ch_{}", uuid::Uuid::now_v7().simple());
        let insert = sqlx::query("INSERT INTO charges VALUES ($1, $2, $3, $4)");
        insert
            .bind(account)
            .bind(&id)
            .bind(new.amount)
            .bind(&new.currency)
            .execute(&mut *tx)
            .await?;
        if !work.is_zero() {
            tokio::time::sleep(work).await;
        }
        let location = [(header::LOCATION, format!("/v1/charges/{id}"))];
        Ok::<_, ApiError>((
            StatusCode::CREATED,
            location,
            Json(charge((id, new.amount, new.currency))),
        ))
    };
    let list = |Extension(Account(account)), Extension::<Pool<Db>>(pool)| async move {
        let sql = "SELECT id, amount, currency FROM charges WHERE account = $1 ORDER BY id";
        let rows = sqlx::query_as(sql).bind(account).fetch_all(&pool).await?;
        Ok::<_, ApiError>(Json(json!({ "data": rows.into_iter().map(charge).collect::<Value>() })))
    };
    let show = |Extension(Account(account)), Extension::<Pool<Db>>(pool), Path::<String>(id)| async move {
        let sql = "SELECT id, amount, currency FROM charges WHERE account = $1 AND id = $2";
        // PostgreSQL refuses a NUL in text, and no charge has one.
        let id = if id.contains('\0') { String::new() } else { id };
        let row = sqlx::query_as(sql).bind(account).bind(id).fetch_optional(&pool).await?;
        row.map(charge).map(Json).ok_or(ApiError(StatusCode::NOT_FOUND, "no such charge".into()))
    };

    let layer = DedupeLayer::new(dedupe.clone(), "payments", Scope::from_extension::<Account>());
    let router = Router::new()
        .route("/v1/charges", post(create).get(list))
        .route("/v1/charges/{id}", get(show))
        .route("/v1/idempotency-status", axum::routing::get_service(layer.status_route()))
        .route_layer(layer)
        .layer(middleware::from_fn(authenticate))
        .layer(Extension(pool));
    App { router, drain: Box::pin(async move { dedupe.drain().await }) }
}

fn charge((id, amount, currency): (String, i64, String)) -> Value {
    json!({ "id": id, "object": "charge", "amount": amount, "currency": currency })
}

#[derive(Clone)]
struct Account(String);

impl AsRef<[u8]> for Account {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

/// Any bearer token is accepted. Its hash names the account, so the token is never stored.
async fn authenticate(mut request: Request, next: Next) -> Result<Response, ApiError> {
    let header = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match header.and_then(|header| header.trim().split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            let account = Account(blake3::hash(token.trim().as_bytes()).to_string());
            request.extensions_mut().insert(account);
            Ok(next.run(request).await)
        }
        _ => Err(ApiError(StatusCode::UNAUTHORIZED, "send `Authorization: Bearer TOKEN`".into())),
    }
}

#[derive(Deserialize)]
struct NewCharge {
    amount: i64,
    currency: String,
}

impl<S: Send + Sync> FromRequest<S> for NewCharge {
    type Rejection = (NotApplied, ApiError);

    async fn from_request(request: Request, state: &S) -> Result<Self, Self::Rejection> {
        let refuse = |complaint| (NotApplied, ApiError(StatusCode::BAD_REQUEST, complaint));
        let media = request.headers().get(header::CONTENT_TYPE).cloned();
        let body =
            Bytes::from_request(request, state).await.map_err(|no| refuse(no.body_text()))?;
        let media = media.as_ref().and_then(|value| value.to_str().ok()).unwrap_or_default();
        Self::parse(media, &body).and_then(Self::check).map_err(refuse)
    }
}

impl NewCharge {
    fn parse(content_type: &str, body: &[u8]) -> Result<Self, String> {
        let media = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
        if media == "application/x-www-form-urlencoded" {
            let form = serde_urlencoded::Deserializer::new(form_urlencoded::parse(body));
            serde_path_to_error::deserialize(form).map_err(|error| format!("bad form: {error}"))
        } else if media != "application/json" && !media.ends_with("+json") {
            Err("`Content-Type` must be application/json or application/x-www-form-urlencoded"
                .into())
        } else if body.starts_with(b"{") {
            Json::from_bytes(body).map(|Json(new)| new).map_err(|no| no.body_text())
        } else {
            // serde would fill the fields from an array, in order.
            Err("the body must be a JSON object with `amount` and `currency`, in UTF-8".into())
        }
    }

    fn check(self) -> Result<Self, String> {
        // A form's decoder puts the replacement character for bytes that are not UTF-8.
        let unprintable = |c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER;
        if self.amount <= 0 {
            Err("`amount` must be positive".into())
        } else if self.currency.trim().is_empty() || self.currency.contains(unprintable) {
            Err("`currency` must be printable UTF-8, and not blank".into())
        } else {
            Ok(self)
        }
    }
}

struct ApiError(StatusCode, String);

/// The layer rolls the charge back, so the caller may retry.
impl From<sqlx::Error> for ApiError {
    fn from(error: sqlx::Error) -> Self {
        tracing::warn!(%error, "a query failed");
        Self(StatusCode::SERVICE_UNAVAILABLE, "the database is unavailable".into())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let kind = if self.0.is_server_error() { "api_error" } else { "invalid_request_error" };
        (self.0, Json(json!({ "error": { "type": kind, "message": self.1 } }))).into_response()
    }
}
