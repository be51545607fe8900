//! Throughput on a store that is empty, holds 100,000 records, and holds a million.
//!
//! A tenth of the records have expired, and each round starts a new engine, so its sweeper is at
//! work while it is timed.

use std::time::Duration;

use axum::Router;
use tower_steady_dedupe::{Dedupe, Fingerprint, MemoryStore, Record, RecordId, State, Store};
use tower_steady_load::{CHARGE, Keys, Load, bare, deduped, per_second, race};
use tower_steady_store::RedisStore;

use crate::{columns::cell, databases::Database};

pub(crate) const SIZES: [u32; 3] = [0, 100_000, 1_000_000];

pub(crate) async fn memory() -> [f64; 3] {
    let store = || MemoryStore::with_capacity(usize::MAX, usize::MAX);
    let stores = each_size(async |size| filled(store(), size).await).await;
    rates(8000, |n| deduped(bare(), Dedupe::leased(stores[n].clone()))).await
}

pub(crate) async fn redis(redis: &str) -> [f64; 3] {
    let stores = each_size(async |size| {
        let database = SIZES.iter().position(|&other| other == size).unwrap() + 1;
        let client = redis::Client::open(format!("{redis}/{database}")).unwrap();
        filled(RedisStore::new(client).await.unwrap(), size).await
    })
    .await;
    rates(3200, |n| deduped(bare(), Dedupe::leased(stores[n].clone()))).await
}

pub(crate) async fn sql<D: Database>(server: &str) {
    let databases = each_size(async |size| {
        let database = D::new(server).await;
        database.fill(size).await;
        database
    })
    .await;
    for (size, rate) in SIZES.iter().zip(rates(640, |n| databases[n].app(0)).await) {
        cell(&size.to_string(), format_args!("{rate:.0}"));
    }
}

async fn each_size<T>(make: impl AsyncFn(u32) -> T) -> [T; 3] {
    [make(SIZES[0]).await, make(SIZES[1]).await, make(SIZES[2]).await]
}

async fn rates(requests: u64, app: impl Fn(usize) -> Router) -> [f64; 3] {
    race(Load::new(Keys::New, 16, requests), async |n| app(n).into()).await.map(per_second)
}

async fn filled<S: Store>(store: S, size: u32) -> S {
    const AT_ONCE: u32 = 500;
    let put = async |number: u32| {
        let id = RecordId::new("requests", "acct", &format!("{number:036}").parse().unwrap());
        let ttl = Duration::from_secs(if number < size / 10 { 0 } else { 3600 });
        let record =
            Record::new(State::Succeeded, Fingerprint::default(), CHARGE.repeat(2).into(), ttl);
        store.claim(&id, &record).await.unwrap();
    };
    for first in (0..size).step_by(AT_ONCE as usize) {
        futures_util::future::join_all((first..first + AT_ONCE).map(&put)).await;
    }
    store
}
