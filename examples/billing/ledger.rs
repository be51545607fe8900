//! The service's tables. A program with one database needs no trait.

use sqlx::{PgConnection, SqliteConnection};

pub(crate) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS subscriptions (id TEXT PRIMARY KEY, cards TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS renewals (
        subscription TEXT NOT NULL, price BIGINT NOT NULL, charge TEXT NOT NULL
    )";

pub(crate) struct Subscription {
    pub(crate) id: String,
    /// In the order to try them, with commas between.
    pub(crate) cards: String,
}

/// A subscription, its price and its charge.
pub(crate) type Renewal = (String, i64, String);

pub(crate) trait Ledger: Send + 'static {
    async fn add_subscription(&mut self, subscription: Subscription) -> sqlx::Result<()>;

    async fn add_renewal(
        &mut self,
        subscription: &str,
        price: i64,
        charge: &str,
    ) -> sqlx::Result<()>;

    /// In another order each time, so that replicas seldom meet on one.
    async fn due(&mut self) -> sqlx::Result<Vec<Subscription>>;

    async fn renewals(&mut self) -> sqlx::Result<Vec<Renewal>>;
}

macro_rules! impl_ledger {
    ($($connection:ty),+) => {$(
        impl Ledger for $connection {
            async fn add_subscription(&mut self, it: Subscription) -> sqlx::Result<()> {
                let insert = sqlx::query("INSERT INTO subscriptions VALUES ($1, $2)");
                insert.bind(it.id).bind(it.cards).execute(self).await.map(drop)
            }

            async fn add_renewal(&mut self, id: &str, price: i64, charge: &str) -> sqlx::Result<()> {
                let insert = sqlx::query("INSERT INTO renewals VALUES ($1, $2, $3)");
                insert.bind(id).bind(price).bind(charge).execute(self).await.map(drop)
            }

            async fn due(&mut self) -> sqlx::Result<Vec<Subscription>> {
                let due = "SELECT id, cards FROM subscriptions \
                    WHERE id NOT IN (SELECT subscription FROM renewals) ORDER BY random()";
                let rows = sqlx::query_as(due).fetch_all(self).await?;
                Ok(rows.into_iter().map(|(id, cards)| Subscription { id, cards }).collect())
            }

            async fn renewals(&mut self) -> sqlx::Result<Vec<Renewal>> {
                sqlx::query_as("SELECT * FROM renewals").fetch_all(self).await
            }
        }
    )+};
}

impl_ledger!(PgConnection, SqliteConnection);
