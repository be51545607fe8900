//! Two schedulers bill the same minutes, through a failover, and each customer is billed once.

use std::{
    future::pending,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use clap::Parser;
use sqlx::SqliteConnection;
use tokio::sync::Notify;
use tower_steady::{
    BoxError,
    dedupe::{Dedupe, Operation},
    once::{Handled, Reason, RunOnce, Task},
    store::SqliteStore,
};

const CUSTOMERS: [&str; 3] = ["acme", "globex", "initech"];
const RETENTION: Duration = Duration::from_secs(7 * 86_400);

/// Runs a job under two leaders with skewed clocks, and fails if a slot is doubled or lost.
#[derive(Parser)]
struct Args {}

struct Scheduler {
    name: &'static str,
    billing: RunOnce<SqliteConnection>,
    /// The minute in the middle of which it dies.
    dies_in: Option<u32>,
    died: Notify,
}

impl Scheduler {
    async fn start(name: &'static str, file: &Path) -> Result<Self, BoxError> {
        let dedupe = Dedupe::transactional(SqliteStore::open(file).await?);
        let billing = RunOnce::new(dedupe, "billing", RETENTION)?;
        Ok(Self { name, billing, dies_in: None, died: Notify::new() })
    }

    /// Runs every slot from `first` that is due by its own clock. The clock decides only when a
    /// slot runs, never which slot it is.
    async fn catch_up(&self, first: u32, clock: SystemTime) -> Result<(), Reason> {
        for minute in (first..).take_while(|&minute| start_of(minute) <= clock) {
            let billed = self.bill(minute).await?;
            println!("{}: minute {minute}: billed {billed:?}", self.name);
        }
        Ok(())
    }

    /// Each customer is a step, so a rerun does only what is left.
    async fn bill(&self, minute: u32) -> Result<Vec<&str>, Reason> {
        let (slot, mut billed) = (Task::slot("bill", start_of(minute)), Vec::new());
        for customer in CUSTOMERS {
            let work = async |operation: Operation<SqliteConnection>| {
                let mut transaction = operation.transaction().await?;
                let insert = sqlx::query("INSERT INTO bills VALUES ($1, $2)");
                insert.bind(minute).bind(customer).execute(&mut *transaction).await?;
                if self.dies_in == Some(minute) && customer == "globex" {
                    self.died.notify_one();
                    pending::<()>().await;
                }
                Ok(())
            };
            match self.billing.run(&slot.step(customer), work).await {
                Handled::Acknowledge { replayed: false, .. } => billed.push(customer),
                other => other.into_result()?,
            }
        }
        Ok(billed)
    }
}

fn start_of(minute: u32) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(60) * minute
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    Args::parse();
    fail_over().await
}

async fn fail_over() -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("billing.db");
    let pool = SqliteStore::open(&file).await?.pool().clone();
    sqlx::query("CREATE TABLE bills (minute INTEGER, customer TEXT)").execute(&pool).await?;
    let now = SystemTime::now();
    let first = u32::try_from(now.duration_since(UNIX_EPOCH)?.as_secs() / 60)? - 5;

    let old = Scheduler { dies_in: Some(first + 1), ..Scheduler::start("old", &file).await? };
    tokio::select! {
        () = old.died.notified() => println!("old: died in the middle of minute {}", first + 1),
        ended = old.catch_up(first, now) => ended?,
    }

    // Both believe that they now lead, and one's clock is 90 s slow.
    let (east, west) =
        (Scheduler::start("east", &file).await?, Scheduler::start("west", &file).await?);
    let slow = now - Duration::from_secs(90);
    tokio::try_join!(east.catch_up(first, now), west.catch_up(first, slow))?;

    let Err(refusal @ Reason::Expired) = east.bill(first - 8 * 24 * 60).await else {
        return Err("a slot older than the retention was not refused".into());
    };
    println!("east: a slot from 8 days ago: {refusal}");

    let count = "SELECT count(*), count(DISTINCT minute || customer) FROM bills";
    let (bills, distinct): (u32, u32) = sqlx::query_as(count).fetch_one(&pool).await?;
    println!("6 slots of 3 customers: {bills} bills, {distinct} distinct");
    if (bills, distinct) == (18, 18) { Ok(()) } else { Err("a bill was doubled or lost".into()) }
}

#[tokio::test]
async fn each_slot_applies_once() {
    fail_over().await.unwrap();
}
