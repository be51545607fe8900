//! The engine used directly, for what HTTP never asks of it.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tower_steady_core::Context;
use tower_steady_dedupe::{
    Answer, Dedupe, Ending, Fingerprint, Finished, Intent, MemoryStore, RecordId, Store,
};

use crate::support::secs;

fn id(key: &str) -> RecordId {
    RecordId::new("jobs", "", &key.parse().unwrap())
}

fn intent(key: &str, retention: Duration) -> Intent {
    Intent::new(id(key), Fingerprint::default(), retention)
}

fn ended(ending: Ending) -> Finished<()> {
    Finished { ending, data: "result".into(), value: () }
}

async fn succeed(dedupe: &Dedupe, intent: Intent) -> &'static str {
    dedupe.run(intent, async |_| ended(Ending::Success)).await.as_str()
}

#[tokio::test(start_paused = true)]
async fn a_note_is_stored_before_the_work_and_kept_until_it_is_settled() {
    let dedupe = Dedupe::leased(MemoryStore::new());
    let send = async |_| {
        assert_eq!(dedupe.get(&id("k")).await.unwrap().unwrap().data, "payload");
        ended(Ending::Unknown)
    };
    let answer = dedupe.run_attached(intent("k", secs(1)).note("payload"), send).await;
    assert!(matches!(answer, Answer::Ran(ran) if !ran.key_is_free));
    sleep(secs(100)).await;
    assert_eq!(succeed(&dedupe, intent("k", secs(1))).await, "unknown");

    let dedupe = dedupe.rerun_abandoned();
    for ending in [Ending::NotApplied, Ending::Unknown, Ending::Success] {
        let answer = dedupe.run(intent("k", secs(1)), async move |operation| {
            let abandoned = operation.abandoned().unwrap();
            assert_eq!((&abandoned.data[..], abandoned.age), (&b"payload"[..], secs(100)));
            ended(ending)
        });
        assert!(matches!(answer.await, Answer::Ran(ran) if ran.may_have_applied));
    }
    assert_eq!(dedupe.get(&id("k")).await.unwrap().unwrap().data, "result");
}

#[tokio::test(start_paused = true)]
async fn an_intent_older_than_its_retention_is_refused_and_never_rerun() {
    let store = MemoryStore::new();
    let (dedupe, now) = (Dedupe::leased(store.clone()), store.now().await.unwrap());
    let early = intent("early", secs(60)).issued_at(now + secs(100));
    assert_eq!(succeed(&dedupe, early.clone()).await, "ran");
    let mut answers = Vec::new();
    for _ in 0..300 {
        sleep(secs(1)).await;
        answers.push(succeed(&dedupe, early.clone()).await);
    }
    answers.dedup();
    assert_eq!(answers, ["replayed", "expired"]);
}

#[tokio::test(start_paused = true)]
async fn attached_work_shares_its_callers_deadline_and_fate() {
    let dedupe = Dedupe::leased(MemoryStore::new()).wait(Duration::ZERO);
    let began = Instant::now();
    let endless = |key| {
        dedupe.run_attached(intent(key, secs(60)), |_| std::future::pending::<Finished<()>>())
    };
    let answer = Context::current().with_timeout(secs(2)).scope(endless("late")).await;
    assert_eq!((answer.as_str(), began.elapsed()), ("unknown", secs(2)));

    timeout(secs(1), endless("dropped")).await.unwrap_err();
    assert_eq!(succeed(&dedupe, intent("dropped", secs(60))).await, "in-progress");
    sleep(secs(30)).await;
    assert_eq!(succeed(&dedupe, intent("dropped", secs(60))).await, "unknown");
}
