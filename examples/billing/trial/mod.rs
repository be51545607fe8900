//! Runs the service through kills and a deploy, plays its operator, and audits it.

mod bank;

use std::{
    collections::BTreeSet,
    process::Stdio,
    time::{Duration, SystemTime},
};

use reqwest::Client;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, SqliteConnection};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::{sleep, timeout},
};
use tower_steady::BoxError;

use self::bank::{Books, PAYOUTS, Shared};
use crate::{
    Args,
    ledger::{Ledger, Renewal, SCHEMA, Subscription},
    replica::{CONFIG, Config},
};

const PATIENCE: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(10);
/// In a test build, the way back into this program is through one of its tests.
const ARGS: &[&str] = if cfg!(test) { &["on_sqlite", "--nocapture"] } else { &[] };

pub(crate) async fn run(args: Args) -> Result<(), BoxError> {
    let Some(url) = &args.store else {
        let folder = tempfile::tempdir()?;
        let url = format!("sqlite://{}", folder.path().join("billing.db").display());
        let mut ledger = SqliteConnection::connect(&format!("{url}?mode=rwc")).await?;
        ledger.execute(SCHEMA).await?;
        return try_out(&args, url, &mut ledger).await;
    };
    ensure(url.starts_with("postgres"), "the store's URL must start with postgres://")?;
    let schema = format!("billing_{}", uuid::Uuid::now_v7().simple());
    let joint = if url.contains('?') { '&' } else { '?' };
    let url = format!("{url}{joint}options=-c%20search_path%3D{schema}");
    let mut ledger = PgConnection::connect(&url).await?;
    ledger.execute(AssertSqlSafe(format!("CREATE SCHEMA {schema}; {SCHEMA}"))).await?;
    let result = try_out(&args, url, &mut ledger).await;
    ledger.execute(AssertSqlSafe(format!("DROP SCHEMA {schema} CASCADE"))).await?;
    result
}

/// A fifth fall back to their second card, and one in fifty has no good card.
fn cards_of(number: u32) -> &'static str {
    match (number % 50, number % 5) {
        (49, _) => "expired,expired",
        (_, 1) => "expired,good",
        _ => "good,other",
    }
}

async fn try_out(args: &Args, store: String, ledger: &mut impl Ledger) -> Result<(), BoxError> {
    for number in 0..args.subscriptions {
        let (id, cards) = (format!("sub-{number}"), cards_of(number).into());
        ledger.add_subscription(Subscription { id, cards }).await?;
    }
    let payable = (0..args.subscriptions).filter(|&it| cards_of(it).contains("good")).count();
    let books = Shared::default();
    let bank = tower_steady_test::serve(bank::router(books.clone()));
    let config =
        Config { store, bank: bank.url(""), month: SystemTime::now(), sends_currency: false };

    let month = async {
        let replicas = kill_and_deploy(args.kills as usize, payable, config, &books).await?;
        let (client, mut resolved) = (Client::builder().no_proxy().build()?, BTreeSet::new());
        let is_paid = || books.lock().unwrap().transfers.len() >= PAYOUTS - 1;
        // A crashed run is listed once its lease has lapsed, so the list must stay empty that long.
        let mut quiet_rounds = 0;
        while quiet_rounds < 8 {
            let listed = operate(&client, &replicas[0].admin, &books, &mut resolved).await?;
            let is_done = listed == 0 && is_paid() && ledger.renewals().await?.len() >= payable;
            quiet_rounds = if is_done { quiet_rounds + 1 } else { 0 };
            sleep(Duration::from_millis(500)).await;
        }
        let example =
            resolved.first().map(|name| format!(", such as `{name}`")).unwrap_or_default();
        println!(
            "stopped by the deploy, and finished from the admin service: {}{example}",
            resolved.len()
        );
        Ok::<_, BoxError>(())
    };
    timeout(PATIENCE, month).await.map_err(|_| "a renewal or a payout never finished")??;
    let renewals = ledger.renewals().await?;
    audit(&books.lock().unwrap(), renewals, payable)
}

/// Spreads the kills over the month's charges, and deploys halfway by killing every replica.
async fn kill_and_deploy(
    kills: usize,
    payable: usize,
    mut config: Config,
    books: &Shared,
) -> Result<Vec<Replica>, BoxError> {
    let mut replicas = Vec::new();
    for _ in 0..3 {
        replicas.push(Replica::start(&config).await?);
    }
    for number in 0..=kills {
        while books.lock().unwrap().charges.len() < payable * (number + 1) * 4 / 5 / (kills + 1) {
            sleep(POLL).await;
        }
        let is_deploy = number == kills / 2;
        config.sends_currency |= is_deploy;
        let victims = if is_deploy { &mut replicas[..] } else { &mut replicas[number % 3..][..1] };
        for victim in victims.iter_mut() {
            victim.process.kill().await?;
        }
        for victim in victims {
            *victim = Replica::start(&config).await?;
        }
    }
    println!("{kills} kills, and a deploy that adds a field to every charge");
    Ok(replicas)
}

/// Looks up at the bank each call of each task that has diverged, and tells the admin service what
/// became of it. Returns how many tasks are listed.
async fn operate(
    client: &Client,
    admin: &str,
    books: &Shared,
    resolved: &mut BTreeSet<String>,
) -> Result<usize, BoxError> {
    let listing = client.get(format!("{admin}/unresolved?limit=10000")).send().await?;
    let listing: Value = listing.json().await?;
    let tasks = listing["unresolved"].as_array().ok_or(format!("the listing failed: {listing}"))?;
    for task in tasks.iter().filter(|task| task["reason"].to_string().contains("diverged")) {
        for call in task["calls"].as_array().into_iter().flatten() {
            let key = call["key"].as_str().ok_or("a call has no key")?;
            let (outcome, result) = match books.lock().unwrap().keys.get(key) {
                Some((_, status, reply)) if status.is_success() => ("succeeded", reply.clone()),
                _ => ("not-applied", Value::Null),
            };
            let found = json!({ "id": task["id"], "call": call["call"], "outcome": outcome, "result": result });
            // A 409 says that a replica is running it just now, and the next round tries again.
            if client
                .post(format!("{admin}/resolve"))
                .json(&found)
                .send()
                .await?
                .status()
                .is_success()
            {
                resolved.insert(task["name"].as_str().ok_or("a task has no name")?.into());
            }
        }
    }
    Ok(tasks.len())
}

fn audit(books: &Books, mut renewals: Vec<Renewal>, payable: usize) -> Result<(), BoxError> {
    let renewal_of = |charge: &Value| {
        let text = |field: &str| charge[field].as_str().unwrap_or_default().to_owned();
        (text("subscription"), charge["amount"].as_i64().unwrap_or_default(), text("id"))
    };
    let mut charges: Vec<_> = books.charges.iter().map(renewal_of).collect();
    charges.sort();
    renewals.sort();
    let charged: BTreeSet<_> = charges.iter().map(|charge| &charge.0).collect();
    println!(
        "{payable} subscriptions have a good card: {} charges to {} of them, and {} renewals",
        charges.len(),
        charged.len(),
        renewals.len()
    );
    ensure(charges.len() == payable && charged.len() == payable, "a charge was doubled or lost")?;
    ensure(charges == renewals, "a renewal does not match its charge")?;

    let sellers = |lines: &[Value]| {
        let mut sellers: Vec<_> = lines.iter().map(|line| line["seller"].to_string()).collect();
        sellers.retain(|seller| !seller.contains("closed"));
        sellers.sort();
        sellers
    };
    println!("{PAYOUTS} payouts, one to a closed account: {} transfers", books.transfers.len());
    ensure(
        sellers(&books.transfers) == sellers(&bank::payouts_due()),
        "a payout was doubled or lost",
    )
}

fn ensure(holds: bool, otherwise: &str) -> Result<(), BoxError> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

struct Replica {
    process: Child,
    admin: String,
}

impl Replica {
    async fn start(config: &Config) -> Result<Self, BoxError> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(ARGS).env(CONFIG, serde_json::to_string(config)?);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(process.stdout.as_mut().expect("it is piped")).lines();
        let admin = loop {
            let line = lines.next_line().await?.ok_or("a replica did not start")?;
            if let Some((_, address)) = line.split_once("listening on ") {
                break format!("http://{address}");
            }
        };
        Ok(Self { process, admin })
    }
}
