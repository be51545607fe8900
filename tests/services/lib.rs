//! The databases and tools that `scripts/services` provides.

use std::process::Command;

use tempfile::TempDir;

/// A variable that `scripts/services` exports, such as `STEADY_REDIS_URL`.
pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is unset: use `scripts/services run`"))
}

/// The URL of a new, empty schema in the shared PostgreSQL.
pub async fn postgres_schema() -> String {
    let (url, schema) =
        (variable("STEADY_POSTGRES_URL"), format!("test_{:x}", rand::random::<u64>()));
    let pool = sqlx::PgPool::connect(&url).await.unwrap();
    sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE SCHEMA {schema}")))
        .execute(&pool)
        .await
        .unwrap();
    pool.close().await;
    format!("{url}?options=-c%20search_path%3D{schema}")
}

/// A server for one test alone, which may restart or reconfigure it. It stops when dropped.
#[derive(Debug)]
pub struct Private {
    service: &'static str,
    folder: TempDir,
    /// Where it listens. Several nodes are separated by commas, with the primaries first.
    pub url: String,
}

impl Private {
    /// Starts one of the script's services, such as `postgres` or `redis-replicated`.
    pub fn start(service: &'static str) -> Self {
        let mut private = Self { service, folder: TempDir::new().unwrap(), url: String::new() };
        private.url = private.control("start").trim().split_once('=').unwrap().1.to_owned();
        private
    }

    /// Does `stop` (as a crash), `start`, `restart`, `freeze`, `fill` or `heal`, and returns what
    /// the script printed.
    pub fn control(&self, action: &str) -> String {
        let mut script =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/services"));
        let output = script.arg(action).arg(self.folder.path()).arg(self.service).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() || std::thread::panicking(), "{complaint}");
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        self.control("stop");
    }
}
