//! The shop's one table. A program with one database needs no trait.

use sqlx::{PgConnection, SqliteConnection};

use crate::checkout::Order;

pub(crate) const SCHEMA: &str =
    "CREATE TABLE orders (id TEXT PRIMARY KEY, customer TEXT NOT NULL, item TEXT NOT NULL)";

pub(crate) trait Orders: Send + 'static {
    fn insert_order(&mut self, order: &Order) -> impl Future<Output = sqlx::Result<()>> + Send;

    async fn items_ordered(&mut self) -> sqlx::Result<Vec<String>>;
}

macro_rules! impl_orders {
    ($($connection:ty),+) => {$(
        impl Orders for $connection {
            async fn insert_order(&mut self, order: &Order) -> sqlx::Result<()> {
                let insert = sqlx::query("INSERT INTO orders VALUES ($1, $2, $3)");
                let insert = insert.bind(&order.id).bind(&order.customer).bind(&order.item);
                insert.execute(self).await.map(drop)
            }

            async fn items_ordered(&mut self) -> sqlx::Result<Vec<String>> {
                sqlx::query_scalar("SELECT item FROM orders").fetch_all(self).await
            }
        }
    )+};
}

impl_orders!(PgConnection, SqliteConnection);
