//! What every dedupe store must do.
//!
//! Each check panics at the first rule that the store breaks. They write under namespaces of
//! their own, take a second or two of real time, and leave a few records behind.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! tower_steady_test::conformance::check_store(&tower_steady_dedupe::MemoryStore::new()).await;
//! # }
//! ```

mod engine;
mod leased;
mod outbox;
mod transactional;

use std::time::Duration;

use bytes::Bytes;
pub use leased::check_store;
pub use outbox::check_outbox;
use tower_steady_dedupe::{Fingerprint, Record, RecordId, State, Store};
pub use transactional::check_transactions;

const LONG: Duration = Duration::from_secs(3600);
const SHORT: Duration = Duration::from_millis(20);

fn new_namespace() -> String {
    format!("conformance-{:x}", rand::random::<u64>())
}

fn id(namespace: &str, scope: &[u8], key: &str) -> RecordId {
    RecordId::new(namespace, scope, &key.parse().expect("a valid key"))
}

fn new_id() -> RecordId {
    id(&new_namespace(), b"tenant", "key")
}

fn record(state: State, ttl: Duration) -> Record {
    Record::new(state, Fingerprint(rand::random()), Bytes::from_static(b"\xff\xfe\0'data"), ttl)
}

async fn outlast_short() {
    tokio::time::sleep(SHORT * 2).await;
}

/// Asserts that `found` is `written`, less the time that has passed.
#[track_caller]
fn assert_same(found: Option<Record>, written: &Record, rule: &str) {
    let found = found.unwrap_or_else(|| panic!("{rule}: there is no record"));
    let drift = found.ttl.abs_diff(written.ttl);
    assert!(drift < Duration::from_secs(60), "{rule}: the ttl is off by {drift:?}");
    assert!(Record { ttl: written.ttl, age: written.age, ..found } == *written, "{rule}");
}

async fn get(store: &dyn Store, id: &RecordId) -> Option<Record> {
    store.get(id).await.expect("reading a record")
}

async fn put(store: &dyn Store, id: &RecordId, record: Record) -> Record {
    let found = store.claim(id, &record).await.expect("claiming a key");
    assert_eq!(found, None, "a free key can be claimed");
    record
}
