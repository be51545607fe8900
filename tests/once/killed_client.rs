//! The `reconcile` example's client, in a process that is killed.

use std::{fs, path::Path, time::Duration};

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;
use tower_steady::{Effect, IdempotencyKey, Outcome};
use tower_steady_examples::payments;
use tower_steady_examples::reconcile::client::{Client, TOKEN};
use tower_steady_test::{Fault, Proxy, serve};

use crate::{process, support::*};

const TEST: &str = "killed_client::a_killed_client_charges_once_and_its_journal_agrees";

fn key() -> IdempotencyKey {
    IdempotencyKey::derive("charge", "order-17")
}

async fn start(folder: &Path, name: &str, url: &str) -> Client {
    Client::start(&folder.join(name), url, DAY).await.unwrap()
}

async fn doomed(folder: &Path, url: &str, moment: &str) {
    let client = start(folder, "journal.db", url).await;
    if moment.ends_with("the send") {
        // A second client does the sending, so that this one can halt on either side of it.
        let sender = start(folder, "other.db", url).await;
        let send = async || -> (Effect, ()) {
            if moment == "after the send" {
                sender.charge(&key(), 1200).await.unwrap();
            }
            process::halt()
        };
        client
            .journal
            .send(&key(), &json!({"amount": 1200, "currency": "eur"}), send)
            .await
            .unwrap();
    }
    client.charge(&key(), 1200).await.unwrap();
    process::halt()
}

async fn kill_and_restart(moment: &str, fault: Fault, settled_by: &[&str]) {
    let (server_folder, folder) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let store = format!("sqlite://{}", server_folder.path().join("server.db").display());
    let server = serve(payments::app(&store, Duration::ZERO).await.unwrap().router);
    let hop = Proxy::to_address(server.address(), [fault.clone()]);
    let client = start(folder.path(), "journal.db", &server.url("")).await;

    let mut child = process::spawn(TEST, &[folder.path().to_str().unwrap(), &hop.url(""), moment]);
    if fault == Fault::Pass {
        assert!(process::kill_when_halted(child).await);
    } else {
        hop.wait_for(1).await;
        while fault != Fault::Stall(DAY) && client.amounts_charged().await.unwrap().is_empty() {
            sleep(SECOND / 50).await;
        }
        child.kill().await.unwrap();
    }

    let mut ways = Vec::new();
    for entry in client.journal.unresolved().await.unwrap() {
        ways.push(client.reconcile(&entry).await.unwrap().1);
    }
    assert_eq!(ways, settled_by, "{moment}");
    assert_eq!(client.journal.outcome(&key()).await.unwrap(), Some(Outcome::Succeeded));
    assert_eq!(client.charge(&key(), 1200).await.unwrap(), Outcome::Succeeded);
    assert_eq!(client.amounts_charged().await.unwrap(), [1200], "{moment}");

    let files = fs::read_dir(folder.path()).unwrap().map(|file| fs::read(file.unwrap().path()));
    let stored =
        String::from_utf8_lossy(&files.flatten().flatten().collect::<Vec<_>>()).into_owned();
    assert!(stored.contains(key().as_str()) && !stored.contains(TOKEN));
}

#[tokio::test]
async fn a_killed_client_charges_once_and_its_journal_agrees() {
    if let Some([folder, url, moment]) = process::arguments() {
        return doomed(folder.as_ref(), &url, &moment).await;
    }
    join_all([
        kill_and_restart("before the send", Fault::Pass, &["a repeat"]),
        kill_and_restart("request on its way", Fault::Stall(DAY), &["a repeat"]),
        kill_and_restart("reply on its way", Fault::StallReply(DAY), &["the status route"]),
        kill_and_restart("after the send", Fault::Pass, &["the status route"]),
        kill_and_restart("outcome stored", Fault::Pass, &[]),
    ])
    .await;
}
