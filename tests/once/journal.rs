//! The journal's rules.

use std::{future::pending, time::Duration};

use http::{Request, Response};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, service_fn};
use tower_steady::{
    Context, Effect, IdempotencyKey, Outcome, Policy, Report,
    dedupe::MemoryStore,
    journal::{Entry, Journal, JournalError, judge},
};

use crate::support::*;

fn journal() -> Journal {
    Journal::new(MemoryStore::new(), "payments", DAY).unwrap()
}

fn key() -> IdempotencyKey {
    IdempotencyKey::derive("charge", "17")
}

/// The outcome of sending the one operation, and whether it was really sent.
async fn send(journal: &Journal, effect: Effect) -> (&'static str, bool) {
    let sent = journal.send(&key(), &1200, async || (effect, ())).await.unwrap();
    (sent.outcome.as_str(), sent.response.is_some())
}

async fn in_doubt(journal: &Journal) -> Entry {
    assert_eq!(send(journal, Effect::Unknown).await, ("unknown", true));
    journal.unresolved().await.unwrap().remove(0)
}

#[tokio::test(start_paused = true)]
async fn the_entry_is_stored_before_the_send_and_the_outcome_after() {
    let journal = journal();
    let look = async || (Effect::Succeeded, journal.unresolved().await.unwrap());
    let seen = journal.send(&key(), &("eur", 1200), look).await.unwrap().response.unwrap();
    assert_eq!((seen[0].key(), seen[0].payload()), (&key(), Ok(("eur".to_owned(), 1200))));
    assert!(journal.unresolved().await.unwrap().is_empty());
    assert_eq!(journal.outcome(&key()).await.unwrap(), Some(Outcome::Succeeded));
}

#[tokio::test(start_paused = true)]
async fn only_what_is_unsettled_is_sent_again() {
    for (effect, first, second) in [
        (Effect::Succeeded, "succeeded", ("succeeded", false)),
        (Effect::Refused, "failed", ("failed", false)),
        (Effect::NotApplied, "failed", ("succeeded", true)),
        (Effect::NotSent, "not-sent", ("succeeded", true)),
        (Effect::Unknown, "unknown", ("succeeded", true)),
    ] {
        let journal = journal();
        assert_eq!(send(&journal, effect).await, (first, true));
        assert_eq!(send(&journal, Effect::Succeeded).await, second);
    }
}

#[tokio::test(start_paused = true)]
async fn a_repeat_starts_from_unknown() {
    let journal = journal();
    in_doubt(&journal).await;
    for effect in [Effect::NotSent, Effect::NotApplied, Effect::Refused] {
        assert_eq!(send(&journal, effect).await, ("unknown", true));
    }
    assert_eq!(send(&journal, Effect::RefusalReplayed).await, ("failed", true));
    assert!(journal.unresolved().await.unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn past_the_window_it_is_kept_and_never_resent() {
    let journal = journal();
    let entry = in_doubt(&journal).await;
    // A repeat does not start the window again.
    sleep(DAY / 2).await;
    assert_eq!(send(&journal, Effect::Unknown).await, ("unknown", true));
    for wait in [DAY / 2, 40 * DAY] {
        sleep(wait).await;
        assert_eq!(send(&journal, Effect::Succeeded).await, ("unknown", false));
        let repeated = journal.repeat(&entry, async || (Effect::Succeeded, ())).await.unwrap();
        assert!(repeated.outcome.is_unknown() && repeated.response.is_none());
    }
    let found = journal.resolve(&entry, async || Outcome::Succeeded).await.unwrap();
    assert_eq!(found, Outcome::Succeeded);
    assert_eq!(journal.resolve(&entry, async || Outcome::Failed).await.unwrap(), found);
}

#[tokio::test(start_paused = true)]
async fn a_repeat_ends_before_the_window_does() {
    let journal = Journal::new(MemoryStore::new(), "payments", 20 * SECOND).unwrap();
    let (entry, start) = (in_doubt(&journal).await, Instant::now());
    sleep(10 * SECOND).await;
    let mut deadline = None;
    let hang = async || {
        deadline = Context::current().deadline();
        pending::<(Effect, ())>().await
    };
    assert!(journal.repeat(&entry, hang).await.unwrap().outcome.is_unknown());
    assert_eq!((deadline, start.elapsed()), (Some(start + 19 * SECOND), 19 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn with_no_window_nothing_is_sent_twice() {
    let journal = Journal::new(MemoryStore::new(), "mail", Duration::ZERO).unwrap();
    in_doubt(&journal).await;
    assert_eq!(send(&journal, Effect::Succeeded).await, ("unknown", false));
}

#[tokio::test(start_paused = true)]
async fn a_stale_entry_is_not_begun_afresh() {
    let journal = journal().retention(DAY).unwrap();
    let entry = in_doubt(&journal).await;
    send(&journal, Effect::Succeeded).await;
    sleep(2 * DAY).await;
    let repeated = journal.repeat(&entry, async || (Effect::Succeeded, ())).await.unwrap();
    assert!(repeated.outcome.is_unknown() && repeated.response.is_none());
    assert_eq!(journal.outcome(&key()).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_send_that_panics_or_is_dropped_stays_listed() {
    let (journal, dropped) = (journal(), IdempotencyKey::random());
    let panicked = journal.send::<(), _>(&key(), &1, async || panic!("oops")).await.unwrap();
    assert!(panicked.outcome.is_unknown());
    sleep(SECOND).await;
    assert!(timeout(SECOND, journal.send::<(), _>(&dropped, &2, pending)).await.is_err());
    let listed = journal.unresolved().await.unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(Entry::key)), [&key(), &dropped]);
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_journalled_is_not_sent() {
    let (journal, mut sends) = (journal(), 0);
    in_doubt(&journal).await;
    let full = Journal::new(MemoryStore::with_capacity(0, 0), "payments", DAY).unwrap();
    let mut refusal = async |journal: &Journal, payload: String| {
        let send = async || (Effect::Succeeded, sends += 1);
        journal.send(&key(), &payload, send).await.unwrap_err()
    };
    assert!(matches!(refusal(&full, "a".into()).await, JournalError::Store(_)));
    assert!(matches!(refusal(&journal, "other".into()).await, JournalError::Mismatch));
    assert!(matches!(refusal(&journal, "x".repeat(3 << 20)).await, JournalError::Payload(_)));
    assert_eq!(sends, 0);
}

#[test]
fn a_refusal_that_may_pass_does_not_close_the_operation() {
    for (status, replayed, outcome, expected) in [
        (402, "false", Outcome::Failed, Effect::Refused),
        (402, "true", Outcome::Failed, Effect::RefusalReplayed),
        (402, " True", Outcome::Failed, Effect::RefusalReplayed),
        (402, "true, true", Outcome::Failed, Effect::RefusalReplayed),
        (401, "false", Outcome::Failed, Effect::NotApplied),
        (429, "false", Outcome::Failed, Effect::NotApplied),
        (503, "false", Outcome::Failed, Effect::NotApplied),
        (500, "true", Outcome::Unknown { key: None }, Effect::Unknown),
    ] {
        let reply = Response::builder().status(status).header("idempotent-replayed", replayed);
        let reply = reply.extension(Report::new(outcome, 1, None)).body(()).unwrap();
        assert_eq!(judge(Ok(reply)).0, expected, "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_unkeyed_write_beside_a_failed_send_leaves_it_unknown() {
    let journal = journal();
    let mail = Policy::new("mail").retrier(|_| None).unwrap();
    let send = async || (Effect::NotSent, mail.run(async |_| Ok::<_, &str>(())).await);
    let sent = journal.send(&key(), &1, send).await.unwrap();
    assert!(sent.outcome.is_unknown());
    assert_eq!(journal.unresolved().await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_send_that_follows_one_in_doubt_in_the_same_closure_is_not_forgotten() {
    for last in [Effect::NotSent, Effect::NotApplied, Effect::Refused] {
        let journal = journal();
        let bank = Policy::new("bank").dedupe_window(DAY).retrier(|_| None).unwrap();
        let send = async || (last, bank.run(async |_| Err::<(), _>("timed out")).await);
        assert!(journal.send(&key(), &1, send).await.unwrap().outcome.is_unknown(), "{last:?}");
        assert_eq!(journal.unresolved().await.unwrap().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_send_that_meets_a_timeout_layer_or_a_redirect_stays_unresolved() {
    for status in [408, 302] {
        let server =
            service_fn(
                move |_| async move { Response::builder().status(status).body(String::new()) },
            );
        let client = Policy::new("bank").build().unwrap().layer(server);
        let post =
            async || judge(client.send(Request::post("/").body(String::new()).unwrap()).await);
        let journal = journal();
        assert!(journal.send(&key(), &1, post).await.unwrap().outcome.is_unknown(), "{status}");
        assert_eq!(journal.unresolved().await.unwrap().len(), 1);
    }
}

#[test]
fn a_grpc_refusal_is_judged_by_its_code() {
    for (code, expected) in [(9, Effect::Refused), (16, Effect::NotApplied)] {
        let reply = Response::builder().header("grpc-status", code);
        let reply = reply.extension(Report::new(Outcome::Failed, 1, None)).body(()).unwrap();
        assert_eq!(judge(Ok(reply)).0, expected, "{code}");
    }
}
