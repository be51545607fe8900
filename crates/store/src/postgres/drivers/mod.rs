//! One [`Driver`](super::driver::Driver) for each database library.

#[cfg(any(feature = "diesel-async", feature = "tokio-postgres"))]
mod deadpool;
#[cfg(feature = "diesel-async")]
mod diesel;
#[cfg(any(feature = "diesel-async", feature = "sea-orm", feature = "tokio-postgres"))]
mod idle;
#[cfg(feature = "sea-orm")]
mod sea_orm;
#[cfg(feature = "postgres")]
mod sqlx;
#[cfg(feature = "tokio-postgres")]
mod tokio_postgres;

#[cfg(feature = "tokio-postgres")]
pub use self::tokio_postgres::TokioPostgresClient;
