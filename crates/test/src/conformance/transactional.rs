use std::time::Duration;

use tokio::time::{sleep, timeout};
use tower_steady_dedupe::{
    Fingerprint, RecordId, State, TransactionalStore,
    store::{Begun, Hold, HoldOptions},
};

use super::{LONG, SHORT, assert_same, engine, get, new_id, outlast_short, put, record};

/// Checks the primitives of [`TransactionalStore`], and then runs operations and steps on it through
/// the real engine. `write` puts a number in a table of yours through the connection, and
/// `is_written` looks for it from outside the transaction.
///
/// # Panics
///
/// If the store fails, or breaks a rule.
pub async fn check_transactions<S: TransactionalStore + Clone>(
    store: &S,
    write: impl AsyncFn(&mut S::Connection, i64),
    is_written: impl AsyncFn(i64) -> bool,
) {
    let start_writing = async |id: &RecordId| {
        let (mut hold, number) = (take(store, id).await, rand::random());
        write(hold.connection_mut(), number).await;
        assert_eq!(hold.open().await.expect("opening again"), None, "opening twice is harmless");
        assert!(!is_written(number).await, "a write is not seen before its commit");
        assert_eq!(get(store, id).await, None, "a held key has no record");
        (hold, number)
    };

    for undo in [false, true] {
        let (id, done) = (new_id(), record(State::Succeeded, LONG));
        put(store, &id, record(State::Refused, SHORT)).await;
        outlast_short().await;
        let (hold, number) = start_writing(&id).await;
        let rival = async {
            match store.begin(&id, lasting(LONG)).await.expect("beginning") {
                Begun::Held(mut hold) => {
                    assert_same(hold.open().await.expect("opening"), &done, "a key has one holder");
                }
                Begun::Found(found) => assert_same(Some(found), &done, "a rival gets the record"),
                Begun::Logged => panic!("the key has no call log"),
                Begun::Busy => {
                    let held = store.is_held(&id).await.expect("probing");
                    assert!(
                        held || get(store, &id).await.is_some(),
                        "a busy key is seen to be held"
                    );
                }
            }
        };
        let commit = async {
            outlast_short().await;
            hold.commit(&done, undo).await.expect("committing over an expired record");
        };
        tokio::join!(rival, commit);
        assert_eq!(is_written(number).await, !undo, "writes commit unless they are undone");
        let Ok(Begun::Found(found)) = store.begin(&id, lasting(Duration::MAX)).await else {
            panic!("a committed key cannot be held again");
        };
        assert_same(Some(found), &done, "the record commits");
        assert!(!store.is_held(&new_id()).await.expect("probing"), "a free key is not held");
    }

    for dropped in [false, true] {
        let id = new_id();
        let (hold, number) = start_writing(&id).await;
        if dropped {
            drop(hold)
        } else {
            hold.rollback().await.expect("rolling back")
        }
        take(store, &id)
            .await
            .commit(&record(State::Succeeded, LONG), false)
            .await
            .expect("committing");
        assert!(!is_written(number).await, "a hold that ends without a commit writes nothing");
    }

    engine::check(store, &write, &is_written).await;
}

fn lasting(limit: Duration) -> HoldOptions {
    HoldOptions { fingerprint: Fingerprint::default(), limit, has_lease: false }
}

/// Holds a key that is free, or soon will be.
async fn take<S: TransactionalStore>(store: &S, id: &RecordId) -> Box<dyn Hold<S::Connection>> {
    let taking = async {
        loop {
            match store.begin(id, lasting(LONG)).await.expect("beginning") {
                Begun::Held(mut hold) => {
                    assert_eq!(hold.open().await.expect("opening"), None, "a free key opens");
                    return hold;
                }
                Begun::Found(_) | Begun::Logged => panic!("a free key has no record or call log"),
                Begun::Busy => sleep(SHORT).await,
            }
        }
    };
    timeout(Duration::from_secs(10), taking).await.expect("a key is freed when its hold ends")
}
