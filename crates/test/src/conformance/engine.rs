//! A transactional store under the real engine.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, resume_unwind},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use tokio::time::{sleep, timeout};
use tower_steady_dedupe::{
    Answer, Dedupe, Ending, Fingerprint, Finished, Intent, Operation, RecordId, TransactionalStore,
};

use super::{LONG, SHORT, new_id};

/// Runs `work` as the operation `id`, and returns the name of the engine's answer.
pub(super) async fn run<C: Send + 'static>(
    dedupe: &Dedupe<C>,
    id: &RecordId,
    work: impl AsyncFnOnce(Operation<C>) -> Ending,
) -> &'static str {
    let intent = Intent::new(id.clone(), Fingerprint::default(), LONG);
    // The engine would take a broken rule's panic for the work's failure.
    let panicked = Cell::new(None);
    let running = dedupe.run_attached(intent, async |operation| {
        let ended = AssertUnwindSafe(work(operation)).catch_unwind().await;
        let ending = ended.map_err(|panic| panicked.set(Some(panic))).unwrap_or(Ending::Failure);
        Finished { ending, data: "reply".into(), value: () }
    });
    let answer = timeout(Duration::from_secs(30), running).await.expect("an operation ends");
    if let Some(panic) = panicked.take() {
        resume_unwind(panic);
    }
    if let Answer::Replayed(record) = &answer {
        assert_eq!(record.data, "reply", "a replay has the recorded reply");
    }
    answer.as_str()
}

pub(super) async fn check<S: TransactionalStore + Clone>(
    store: &S,
    write: &impl AsyncFn(&mut S::Connection, i64),
    is_written: &impl AsyncFn(i64) -> bool,
) {
    // Engines share nothing but their store, as replicas do.
    let replicas = [(); 2].map(|()| Dedupe::transactional(store.clone()).wait(LONG));
    let writing = |number, ending| {
        async move |operation: Operation<S::Connection>| {
            // It is refused if a duplicate has just committed.
            let Ok(mut transaction) = operation.transaction().await else { return Ending::Failure };
            write(&mut transaction, number).await;
            ending
        }
    };

    for (ending, stands, then) in [
        (Ending::Success, true, "replayed"),
        (Ending::Refusal, false, "replayed"),
        (Ending::Failure, false, "ran"),
    ] {
        let (id, [first, second]) = (new_id(), rand::random());
        assert_eq!(run(&replicas[0], &id, writing(first, ending)).await, "ran", "a new key runs");
        assert_eq!(is_written(first).await, stands, "writes stand only after a success");
        let again = run(&replicas[1], &id, writing(second, Ending::Success)).await;
        assert_eq!(again, then, "only a failure frees its key");
        assert_eq!(is_written(second).await, then == "ran", "a replay writes nothing");
    }

    let (id, numbers): (_, [i64; 6]) = (new_id(), rand::random());
    let racing = numbers.iter().zip(replicas.iter().cycle());
    join_all(racing.map(|(&number, dedupe)| run(dedupe, &id, writing(number, Ending::Success))))
        .await;
    let mut written = 0;
    for number in numbers {
        written += usize::from(is_written(number).await);
    }
    assert_eq!(written, 1, "of duplicates at once, one writes");

    for takes_first in [false, true] {
        let (id, sends) = (new_id(), Cell::new(0));
        for (dedupe, ending) in replicas.iter().zip([Ending::Failure, Ending::Success]) {
            let number = rand::random();
            let work = async |operation: Operation<S::Connection>| {
                if takes_first {
                    operation.transaction().await.expect("taking the transaction");
                }
                let send = async {
                    sleep(SHORT).await;
                    Ok(sends.replace(sends.get() + 1))
                };
                let sent = operation.step("send", send).await.expect(
                    "a step is logged while its operation's transaction is open, so a store with \
                     one writer needs a side store",
                );
                assert_eq!(sent, 0, "a rerun gets the step's first result");
                writing(number, ending)(operation).await
            };
            assert_eq!(run(dedupe, &id, work).await, "ran", "an operation with a step runs");
            assert_eq!(is_written(number).await, ending == Ending::Success, "and commits once");
        }
        assert_eq!(sends.get(), 1, "a step runs once");
    }
    join_all(replicas.iter().map(Dedupe::drain)).await;
}
