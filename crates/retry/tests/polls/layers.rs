//! The driver beside the layers and the work around it.

use std::{
    future::{Ready, pending, ready},
    task::Poll,
};

use tokio::time::{Instant, sleep, timeout};
use tower::{service_fn, util::AndThenLayer};
use tower_steady_core::{
    Context, IdempotencyKey,
    internal::{CallLog, CallScope, OutboundWrite, PendingEntry, next_key},
};

use super::*;

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_a_layer_that_works_on_after_the_retry_layer() {
    let answers = service_fn(async |_: u8| Ok::<_, Error>(()));
    let hangs = AndThenLayer::new(|()| pending::<Result<(), Error>>());
    let layers =
        (DeadlineLayer::new(DEADLINE), hangs, BudgetLayer::default(), RetryLayer::default());

    let call = timeout(2 * DEADLINE, layers.layer(answers).call(7));
    assert!(call.await.expect("it outlasted its deadline").unwrap_err().is_timeout());
}

#[tokio::test(start_paused = true)]
async fn retries_share_child_keys_that_the_first_attempt_never_asked_for() {
    // The second attempt fails, or is still in flight when the third goes.
    for second_takes in [ms(0), ms(4_000)] {
        let (attempts, keys) = (Mutex::new(0), Mutex::new(Vec::new()));
        let service = service_fn(async |_: u8| {
            let attempt = *lock(&attempts);
            *lock(&attempts) += 1;
            if attempt > 0 {
                lock(&keys).push([next_key(&[b"step"]), next_key(&[b"step"])]);
            }
            sleep(if attempt == 1 { second_takes } else { ms(0) }).await;
            if attempt < 2 { Err("reset") } else { Ok(()) }
        });
        let policy = RetryPolicy { attempt_timeout: Some(ms(1_000)), ..policy() };
        let retry = RetryLayer::with_policy(Cloned::new().safety(|_| Safety::Read), policy);
        (DeadlineLayer::new(DEADLINE), retry.unwrap()).layer(service).call(7).await.unwrap();

        let keys = keys.into_inner().unwrap();
        assert_eq!((keys.len(), &keys[0]), (2, &keys[1]));
        assert_ne!(keys[0][0], keys[0][1]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_limit_does_not_run_between_attempts() {
    let deadline = DeadlineLayer::new(DEADLINE).idle_timeout(HELD / 2);
    let adapter = Cloned::new().safety(|it: &Safety| *it).classifier(|it| it.ok().copied());
    let retry = RetryLayer::with_policy(adapter.reported(), policy()).unwrap();
    let mut call = call_through(deadline, retry, Safety::Read);
    call.poll_sent().unwrap().send_response(BROKEN);
    assert!(call.poll_sent().is_none());
    advance(HELD * 3 / 4).await;
    assert!(call.poll_sent().is_none());
    call.wakes_in(HELD / 4).await;
    let _silent = call.poll_sent().unwrap();
    call.wakes_in(HELD / 2).await;
}

#[tokio::test(start_paused = true)]
async fn a_write_that_the_call_log_refuses_is_not_sent_and_a_read_is_not_logged() {
    struct FullLog;
    impl CallLog for FullLog {
        fn key_derived(&self, _: &IdempotencyKey) {}

        fn append(&self, _: OutboundWrite) -> PendingEntry {
            Box::pin(async { Err("the log is full".into()) })
        }
    }
    let mut scope = CallScope::from(Context::detached().with_call_log(Some(Arc::new(FullLog))));
    let entered = scope.enter();
    let [mut read, mut write] = [Safety::Read, Safety::Write].map(|it| call(it, policy()));
    drop(entered);

    assert!(read.poll_sent().is_some());
    assert_eq!(write.poll_ended(), (Outcome::NotSent, 0, Some(Stop::NotRetryable)));
    assert!(write.sent().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_service_is_made_ready_for_each_attempt_under_the_calls_deadline() {
    #[derive(Clone, Default)]
    struct Failing(Arc<Mutex<Vec<Option<Instant>>>>);
    impl Service<u8> for Failing {
        type Response = ();
        type Error = &'static str;
        type Future = Ready<Result<(), Self::Error>>;

        fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> Poll<Result<(), Self::Error>> {
            lock(&self.0).push(Context::current().deadline());
            Poll::Ready(Ok(()))
        }

        fn call(&mut self, _: u8) -> Self::Future {
            ready(Err("reset"))
        }
    }
    let (service, deadline) = (Failing::default(), Instant::now() + DEADLINE);
    let retry = RetryLayer::new(Cloned::new().safety(|_| Safety::Read));
    (DeadlineLayer::new(DEADLINE), retry).layer(service.clone()).call(7).await.unwrap_err();
    assert_eq!(*lock(&service.0), [Some(deadline); 3]);
}
