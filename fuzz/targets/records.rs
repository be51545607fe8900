//! Damaged stored data: a reply, a typed result, a record's id and a Redis value. Whatever a
//! record holds, its work must not run again.

#![no_main]

// Only a Redis server could hand these bytes to the public API.
#[allow(dead_code)]
#[path = "../../crates/store/src/format.rs"]
mod format;
#[allow(dead_code)]
#[path = "../../crates/store/src/redis/value.rs"]
mod redis;

use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use serde_json::Value;
use tower_steady::{
    dedupe::{Dedupe, Listing, MemoryStore, Record, RecordId, State, Store, store::Fence},
    once::{RunOnce, Task},
};
use tower_steady_fuzz::{block_on, layer, post};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&state, data)) = input.split_first() else { return };
    let state = [State::Succeeded, State::Refused, State::Failed][usize::from(state % 3)];
    let data = Bytes::copy_from_slice(data);

    assert!(RecordId::from_bytes(&data).is_none_or(|id| id.as_bytes() == data));
    _ = redis::decode(data.clone(), Some(0));

    block_on(async {
        let store = MemoryStore::new();
        let damage = async |namespace| {
            let (id, record) =
                store.list(namespace, Listing::All).try_next().await.unwrap().unwrap();
            let fence = Fence { token: record.token, lapsed: false };
            let damaged = Record { state, data: data.clone(), ..record };
            assert!(store.swap(&id, fence, Some(&damaged)).await.unwrap());
            (id, damaged.token)
        };

        let layer = layer(&store);
        post(&layer, b"", b"").await.unwrap();
        let (id, token) = damage("requests").await;
        _ = post(&layer, b"", b"").await.unwrap().into_body().collect().await;
        assert_eq!(store.get(&id).await.unwrap().unwrap().token, token);

        let once = RunOnce::new(Dedupe::leased(store.clone()), "jobs", Duration::MAX).unwrap();
        let task = Task::new("", "k".parse().unwrap());
        _ = once.run(&task, async |_| Ok(Value::Null)).await;
        damage("once/jobs").await;
        _ = once.run::<Value, _>(&task, async |_| panic!("it ran again")).await;
    });
});
