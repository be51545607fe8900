//! Runs the shop through a bad day, and audits it.

mod audit;
mod customer;
mod dependencies;
mod replica;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use reqwest::{Client, StatusCode};
use serde_json::Value;
use sqlx::{
    AssertSqlSafe, Connection, Executor, PgConnection, SqliteConnection,
    sqlite::SqliteConnectOptions,
};
use tokio::{
    sync::{Semaphore, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tower_steady::{BoxError, IdempotencyKey};

use self::{audit::ensure, dependencies::Dependencies, replica::Replica};
use crate::{
    Args,
    database::{Orders, SCHEMA},
    server::Config,
};

const CUSTOMERS_AT_ONCE: usize = 16;
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) async fn run(args: Args) -> Result<(), BoxError> {
    let Some(url) = &args.store else {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("shop.db");
        let options = SqliteConnectOptions::new().filename(&path).create_if_missing(true);
        let mut database = SqliteConnection::connect_with(&options).await?;
        database.execute(SCHEMA).await?;
        return rehearse(&args, format!("sqlite://{}", path.display()), &mut database).await;
    };
    ensure(url.starts_with("postgres"), "the store's URL must start with postgres://")?;
    let schema = format!("shop_{}", uuid::Uuid::now_v7().simple());
    let joint = if url.contains('?') { '&' } else { '?' };
    let url = format!("{url}{joint}options=-c%20search_path%3D{schema}");
    let mut database = PgConnection::connect(&url).await?;
    database.execute(AssertSqlSafe(format!("CREATE SCHEMA {schema}; {SCHEMA}"))).await?;
    let result = rehearse(&args, url, &mut database).await;
    database.execute(AssertSqlSafe(format!("DROP SCHEMA {schema} CASCADE"))).await?;
    result
}

async fn rehearse(args: &Args, store: String, database: &mut impl Orders) -> Result<(), BoxError> {
    let mut world = Dependencies::start();
    let config = Config {
        store,
        payments: world.payments.url(""),
        stock: world.stock.iter().map(|replica| replica.url("")).collect(),
        mail: world.mail.url(""),
        admin_token: IdempotencyKey::random().as_str().into(),
        patience: Duration::ZERO,
    };
    let client = Client::builder().no_proxy().timeout(PATIENCE).build()?;
    let answers = trade(args, &config, &client, &mut world).await?;

    let ordered = database.items_ordered().await?;
    let (orders, mut tally) = (audit::distinct("orders", &ordered)?, BTreeMap::<_, u32>::new());
    for (item, answer) in &answers {
        let is_true = answer.is_none_or(|it| (it == StatusCode::CREATED) == orders.contains(item));
        ensure(is_true, format!("{item} was answered with {answer:?}, falsely"))?;
        *tally.entry(answer.map_or("none".into(), |it| it.as_u16().to_string())).or_default() += 1;
    }
    println!("final answers: {tally:?}; orders committed: {}", orders.len());

    let replica = Replica::start(&config, 0).await?;
    let admin = |path| format!("http://{}/admin/{path}", replica.address);
    let unresolved = async || {
        let request = client.get(admin("unresolved?limit=10000")).bearer_auth(&config.admin_token);
        let mut listing: Value = request.send().await?.error_for_status()?.json().await?;
        Ok::<Vec<Value>, BoxError>(serde_json::from_value(listing["unresolved"].take())?)
    };
    let listing = unresolved().await?;
    let charges = audit::strays_are_listed(&world.books.lock().charges, &orders, &listing)?;
    let holds = audit::strays_are_listed(&world.books.lock().holds, &orders, &listing)?;
    println!(
        "unresolved: {}, which list all {charges} charges and {holds} holds with no order",
        listing.len()
    );

    let settle = async {
        while !unresolved().await?.is_empty() || world.books.lock().mails.made.len() < orders.len()
        {
            client.post(admin("reconcile")).bearer_auth(&config.admin_token).send().await?;
            sleep(Duration::from_millis(200)).await;
        }
        Ok::<_, BoxError>(())
    };
    timeout(PATIENCE, settle)
        .await
        .map_err(|_| "a checkout stays unresolved, or a mail unsent")??;
    replica.stop().await?;
    println!("after the reconciling job, unresolved: 0");
    audit::books_match(&world.books.lock(), &orders)
}

/// Lets every customer check out while replicas are killed. Returns their items and answers.
async fn trade(
    &Args { orders, kills, .. }: &Args,
    config: &Config,
    client: &Client,
    world: &mut Dependencies,
) -> Result<Vec<(String, Option<StatusCode>)>, BoxError> {
    let mut replicas = [Replica::start(config, 10).await?, Replica::start(config, 11).await?];
    let urls_of = |replicas: &[Replica; 2]| replicas.each_ref().map(|it| it.front.url("/checkout"));
    let (urls, room) =
        (watch::Sender::new(urls_of(&replicas)), Arc::new(Semaphore::new(CUSTOMERS_AT_ONCE)));
    let (mut customers, mut killed) = (JoinSet::new(), 0);
    for number in 0..orders {
        let place = room.clone().acquire_owned().await?;
        let customer = customer::check_out(number, client.clone(), urls.subscribe());
        customers.spawn(async move { (number, customer.await, drop(place)) });

        let kills_due = u64::from(number) * (u64::from(kills) + 1) / u64::from(orders);
        if kills_due > killed.into() {
            let victim = &mut replicas[killed as usize % 2];
            victim.kill().await?;
            *victim = Replica::start(config, 12 + killed).await?;
            urls.send_replace(urls_of(&replicas));
            killed += 1;
        }
        // One replica of the stock service is down for the middle third.
        if number == orders / 3 {
            world.stock[0].go_down().await;
        } else if number == orders / 3 * 2 {
            world.stock[0].come_up();
        }
    }
    let mut answers = Vec::new();
    for (number, (item, answer), ()) in customers.join_all().await {
        let is_answered = answer.is_some() || customer::never_returns(number);
        ensure(is_answered, format!("{item} never got an answer"))?;
        answers.push((item, answer));
    }
    for replica in replicas {
        replica.stop().await?;
    }
    let tokens = world.books.lock().tokens.len();
    println!(
        "{orders} customers, a tenth of whom tried only once; {killed} kills; {tokens} tokens"
    );
    Ok(answers)
}
