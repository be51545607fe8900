//! One replica: it runs the month's slot until it is stopped, and serves the admin service.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use sqlx::{Connection, PgConnection, PgPool, SqliteConnection};
use tokio::{net::TcpListener, sync::oneshot, time::sleep};
use tower_steady::{
    BoxError,
    admin::Admin,
    dedupe::Dedupe,
    once::{Handled, RunOnce, Task},
    store::{PgStore, SqliteStore},
};

use crate::{
    ledger::{Ledger, Subscription},
    work::{Bank, pay_out, renew},
};

/// The environment variable that holds a [`Config`], as JSON.
pub(crate) const CONFIG: &str = "BILLING_REPLICA";
pub(crate) const RETENTION: Duration = Duration::from_secs(90 * 86_400);
const PAUSE_BETWEEN_PASSES: Duration = Duration::from_millis(300);

#[derive(Deserialize, Serialize)]
pub(crate) struct Config {
    pub(crate) store: String,
    pub(crate) bank: String,
    /// When this month's billing was scheduled.
    pub(crate) month: SystemTime,
    pub(crate) sends_currency: bool,
}

pub(crate) async fn run(config: Config) -> Result<(), BoxError> {
    if let Some(path) = config.store.strip_prefix("sqlite://") {
        let dedupe = Dedupe::transactional(SqliteStore::open(path).await?);
        serve(dedupe, SqliteConnection::connect(&config.store).await?, &config).await
    } else {
        let dedupe =
            Dedupe::transactional(PgStore::new(PgPool::connect(&config.store).await?).await?);
        serve(dedupe, PgConnection::connect(&config.store).await?, &config).await
    }
}

async fn serve<C: Ledger>(
    dedupe: Dedupe<C>,
    mut ledger: C,
    config: &Config,
) -> Result<(), BoxError> {
    let bank = Bank::new(&config.bank, config.sends_currency)?;
    // A task that another replica is running can wait for the next pass.
    let billing = RunOnce::new(dedupe.wait(Duration::ZERO), "billing", RETENTION)?;

    // On loopback only. Anywhere else, put your authentication in front of it.
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on {}", listener.local_addr()?);
    let admin = axum::Router::new().fallback_service(Admin::new().source(billing.clone()));
    tokio::spawn(axum::serve(listener, admin).into_future());

    let passes = async {
        loop {
            bill(&billing, &bank, config.month, ledger.due().await?).await;
            sleep(PAUSE_BETWEEN_PASSES).await;
        }
    };
    // So that a replica never outlives the trial.
    let (ended, input_ended) = oneshot::channel();
    std::thread::spawn(|| ended.send(std::io::stdin().lines().count()));
    tokio::select! { failed = passes => failed, _ = input_ended => Ok(()) }
}

/// One pass over the month's work. Any number of replicas may make it, any number of times.
async fn bill<C: Ledger>(
    jobs: &RunOnce<C>,
    bank: &Bank,
    month: SystemTime,
    due: Vec<Subscription>,
) {
    let slot = Task::slot("billing", month);
    let renewals = stream::iter(&due).for_each_concurrent(8, async |subscription| {
        let task = slot.step(&subscription.id);
        report(&task, jobs.run(&task, |operation| renew(operation, bank, subscription)).await);
    });
    let task = slot.step("payouts");
    let payouts = jobs.run(&task, |operation| pay_out(operation, bank));
    report(&task, tokio::join!(renewals, payouts).1);
}

/// One task's failure must not keep the others from running.
fn report<T>(task: &Task, handled: Handled<T>) {
    match handled {
        Handled::Acknowledge { .. } => {}
        Handled::Redeliver { reason, .. } => tracing::info!(task = task.name(), %reason, "later"),
        Handled::SetAside(reason) => tracing::warn!(task = task.name(), %reason, "set aside"),
    }
}
