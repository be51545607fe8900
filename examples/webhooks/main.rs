//! Webhooks in both directions: an outbox that is fair to each subscriber, and an inbox.

mod receiver;
mod sender;

use std::{collections::HashMap, iter, time::Duration};

use clap::Parser;
use sender::{Sender, Subscriber};
use standardwebhooks::Webhook;
use tokio::time::{sleep, timeout};
use tower_steady::{BoxError, store::SqliteStore};
use tower_steady_test::{Fault, Proxy};

const SECRET: &str = "whsec_dGhlIGV4YW1wbGUncyBzZWNyZXQ=";
const ORDERS: u32 = 10;
const KINDS: [&str; 2] = ["order.packed", "order.shipped"];

/// Sends signed events to four subscribers: one healthy, one that loses replies, one that hangs and
/// one that is paused for a while. Checks that each event that arrived applied once, and in order.
#[derive(Parser)]
struct Args {}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    Args::parse();
    run().await
}

async fn run() -> Result<(), BoxError> {
    // reqwest's default features would choose a TLS provider by themselves.
    #[expect(deprecated, reason = "loopback calls need no post-quantum keys")]
    let _ = rustls::crypto::ring::default_provider().install_default();

    let folder = tempfile::tempdir()?;
    let (mut subscribers, mut receivers) = (HashMap::new(), HashMap::new());
    for (name, faults) in [
        ("healthy", vec![]),
        ("lossy", vec![Fault::DropReply, Fault::Pass, Fault::DropReply, Fault::status(503)]),
        ("hung", iter::repeat_n(Fault::Stall(Duration::from_secs(3600)), 1000).collect()),
        ("paused", vec![]),
    ] {
        let store = SqliteStore::open(folder.path().join(name)).await?;
        let app = receiver::app(store.clone(), Webhook::new(SECRET)?).await?;
        let server = Proxy::to_service(app, faults);
        let subscriber = Subscriber { url: server.url("/events"), secret: Webhook::new(SECRET)? };
        subscribers.insert(name.to_owned(), subscriber);
        receivers.insert(name, (store, server));
    }
    let sender = Sender::start(SqliteStore::open(folder.path().join("shop")).await?, subscribers)?;
    let backlog = sender.outbox.backlog();
    backlog.destination("paused").pause(Duration::MAX).await?;
    for kind in KINDS {
        for order in 0..ORDERS {
            sender.publish(kind, order).await?;
        }
    }

    for name in ["healthy", "lossy", "paused"] {
        let (destination, (store, server)) = (backlog.destination(name), &receivers[name]);
        destination.resume().await?;
        timeout(Duration::from_secs(30), async {
            while destination.stats().await.is_ok_and(|stats| stats.waiting > 0) {
                sleep(Duration::from_millis(20)).await;
            }
        })
        .await?;
        let events = sqlx::query_scalar("SELECT type FROM events ORDER BY order_id, rowid");
        let events: Vec<String> = events.fetch_all(store.pool()).await?;
        println!("{name}: {} events applied, from {} requests", events.len(), server.seen().len());
        if events != KINDS.repeat(ORDERS as usize) {
            return Err("an event was lost, applied twice or applied out of order".into());
        }
    }
    println!("hung: {} events still wait", backlog.destination("hung").stats().await?.waiting);

    let forged =
        reqwest::Client::builder().no_proxy().build()?.post(receivers["healthy"].1.url("/events"));
    let status = forged.header("webhook-id", "forged").body("{}").send().await?.status();
    println!("An unsigned event gets {status}");
    sender.relay.drain(Duration::from_millis(500)).await;
    if status == 401 { Ok(()) } else { Err("an unsigned event was let in".into()) }
}

#[tokio::test]
async fn each_event_applies_once_and_in_order_beside_a_hung_subscriber() {
    run().await.unwrap();
}
