//! Durable stores for tower-steady's dedupe engine, each behind a feature.
//!
//! | Store | Feature | Transactional | Leased | Shared by |
//! |---|---|---|---|---|
//! | `SqliteStore` | `sqlite` | yes | yes | the processes of one host |
//! | `PgStore` | `postgres` (sqlx), `tokio-postgres`, `diesel-async` or `sea-orm` | yes | yes | a fleet |
//! | `RedisStore` | `redis` | no | yes | a fleet |

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod classify;
#[cfg(any(feature = "_postgres", feature = "redis", feature = "sqlite"))]
mod format;
#[cfg(any(feature = "_postgres", feature = "sqlite"))]
mod outbox;
#[cfg(feature = "_postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "_postgres", feature = "redis"))]
mod silence;
#[cfg(any(feature = "_postgres", feature = "sqlite"))]
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;
#[cfg(any(feature = "_postgres", feature = "sqlite"))]
mod values;

#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use self::classify::classify_sqlx;
#[cfg(feature = "tokio-postgres")]
pub use self::postgres::TokioPostgresClient;
#[cfg(feature = "_postgres")]
pub use self::postgres::{Isolation, PgStore, PostgresPool};
#[cfg(feature = "redis")]
pub use self::redis::{RedisClient, RedisStore};
#[cfg(feature = "sqlite")]
pub use self::sqlite::SqliteStore;
