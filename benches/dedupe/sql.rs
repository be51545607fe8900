//! Each mode on an SQL store, beside the same writes without it.

use std::time::Duration;

use axum::{Router, body::Bytes, routing::post};
use tower_steady::{Effect, IdempotencyKey};
use tower_steady_dedupe::Dedupe;
use tower_steady_load::{CHARGE, Keys, Load, charged, deduped, per_second, race, round};
use tower_steady_outbox::journal::Journal;
use tower_steady_server::dedupe::{DedupeLayer, EventId, Scope};

use crate::{
    columns::{cell, verdict},
    databases::{DAY, Database},
};

pub(crate) async fn modes<D: Database>(server: &str) {
    transactional(&D::new(server).await).await;
    leased(&D::new(server).await).await;
    calls(&D::new(server).await).await;
}

async fn rates<const N: usize>(load: Load, apps: &[Router; N]) -> [f64; N] {
    race(load, async |n| apps[n].clone().into()).await.map(per_second)
}

/// Beside the handler's write in a transaction of its own.
async fn transactional<D: Database>(database: &D) {
    let pool = database.pool();
    let bare = async move |_: Bytes| {
        D::write_in_transaction(&mut pool.acquire().await.unwrap()).await;
        charged()
    };
    let bare = Router::new().route("/charges", post(bare)).with_state(());
    let (dedupe, id) =
        (Dedupe::transactional(database.store()), EventId::header("idempotency-key"));
    let inbox = DedupeLayer::inbox(dedupe, "events", Scope::single_tenant(), id);
    for (name, app, clients, requests, target) in [
        ("Transactional, 1", database.app(0), 1, 100, None),
        ("Transactional, 16", database.app(0), 16, 480, D::TARGET),
        ("An inbox, 16", D::with_calls(0, Duration::ZERO).layer(inbox), 16, 480, None),
    ] {
        let [bare, ours] =
            rates(Load::new(Keys::New, clients, requests), &[bare.clone(), app]).await;
        let verdict = target.map_or("", |target| verdict(ours / bare >= target));
        cell(name, format_args!("{ours:.0} ({:.0}%){verdict}", 100.0 * ours / bare));
    }
}

/// Beside two bare writes with a commit each, the least that these cost if they share none.
async fn leased<D: Database>(database: &D) {
    let pool = database.pool();
    let two_commits = async move |_: Bytes| {
        for _ in 0..2 {
            D::write(&mut pool.acquire().await.unwrap()).await;
        }
        charged()
    };
    let journal = Journal::new(database.store(), "journal", DAY).unwrap();
    let journaled = async move |_: Bytes| {
        let key = IdempotencyKey::random();
        journal.send(&key, &CHARGE, || async { (Effect::Succeeded, ()) }).await.unwrap();
        charged()
    };
    let charges = Router::new().route("/charges", post(async |_: Bytes| charged()));
    let apps = [
        Router::new().route("/charges", post(two_commits)).with_state(()),
        deduped(charges, Dedupe::leased(database.store())),
        Router::new().route("/charges", post(journaled)).with_state(()),
    ];
    let [bare, leased, journal] = rates(Load::new(Keys::New, 64, 256), &apps).await;
    for (name, ours) in [("Leased, 64", leased), ("Journal, 64", journal)] {
        cell(name, format_args!("{ours:.0} ({:.1}×){}", ours / bare, verdict(ours >= 2.0 * bare)));
    }
}

/// Handlers whose writes to a dependency are logged first.
async fn calls<D: Database>(database: &D) {
    let mut each = Vec::new();
    for calls in [1, 10, 100] {
        let [rate] =
            rates(Load::new(Keys::New, 1, 100 / calls), &[database.app(calls as u32)]).await;
        each.push(format!("{rate:.0}"));
    }
    cell("1/10/100 calls, 1", each.join("/"));

    let apps = [database.app(1)];
    let [rate] = rates(Load::new(Keys::New, 16, 160), &apps).await;
    let commits = async |load: Load| {
        let commits = database.commits(round(&apps[0].clone().into(), load)).await;
        commits as f64 / load.requests as f64
    };
    let alone = commits(Load::new(Keys::New, 1, 100)).await;
    // One request from each client, since SQLite's one writer soon spaces them out.
    let shared = commits(Load::new(Keys::New, 16, 16)).await;
    // A sweep may add a commit of its own.
    let verdict = verdict(alone < 2.05 && shared < 1.75);
    cell("One call, 16", format_args!("{rate:.0} ({shared:.1} commits){verdict}"));
}

pub(crate) async fn duplicates<D: Database>(server: &str) {
    let database = D::new(server).await;
    for (name, load) in [
        ("Replays, 1", Load::new(Keys::Replayed, 1, 160)),
        ("All on each key, 16", Load::new(Keys::Contended, 16, 640)),
    ] {
        let [rate] = rates(load, &[database.app(0)]).await;
        cell(name, format_args!("{rate:.0}"));
    }
}
