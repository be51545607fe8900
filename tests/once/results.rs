//! What work's errors and results come to, on its first run and on later ones.

use std::{cell::Cell, io};

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use tower_steady::{
    BoxError, Policy, Verdict,
    dedupe::Operation,
    once::{Failure, Handled},
};

use crate::support::*;

const WRAPPINGS: [fn(Failure) -> BoxError; 5] = [
    |bare| bare.into(),
    |failure| anyhow::Error::new(failure).into(),
    |failure| Err::<(), _>(failure).context("charging").context("order 17").unwrap_err().into(),
    |failure| anyhow::Error::from_boxed(failure.into()).into(),
    |failure| io::Error::other(failure).into(),
];

#[tokio::test(start_paused = true)]
async fn a_failure_is_found_anywhere_in_an_errors_chain() {
    for wrap in WRAPPINGS {
        let once = leased();
        let fail =
            async |key, failure| once.run::<(), _>(&task(key), async |_| Err(wrap(failure))).await;
        assert_eq!(summary(fail("a", Failure::not_applied("busy")).await), "redeliver NotApplied");
        let refused = fail("b", Failure::permanent("no such sku")).await.into_result();
        assert_eq!(refused.unwrap_err().to_string(), "the task failed for good: no such sku");
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_attempts_failure_does_not_speak_for_earlier_ones() {
    let bank = Policy::new("bank").dedupe_window(DAY).max_attempts(2);
    let bank = bank.retrier(|_| Some(Verdict::unknown().transient())).unwrap();
    let tried = Cell::new(false);
    let attempt = async |_| -> Result<(), BoxError> {
        Err(if tried.replace(true) { Failure::permanent("no").into() } else { "timed out".into() })
    };
    let handled = leased().run(&task("m"), async |_| Ok(bank.run(attempt).await?)).await;
    assert_eq!(summary(handled), "aside Unknown");
}

#[tokio::test(start_paused = true)]
async fn a_permanent_failure_after_an_unkeyed_write_is_unknown() {
    let (once, mail) = (leased(), Policy::new("mail").retrier(|_| None).unwrap());
    let work = async |_| {
        mail.run(async |_| Ok::<_, BoxError>(())).await?;
        Err::<(), _>(Failure::permanent("sold out").into())
    };
    assert_eq!(summary(once.run(&task("m"), work).await), "aside Unknown");
    assert_eq!(once.unresolved().await.unwrap(), [task("m")]);
}

#[tokio::test(start_paused = true)]
async fn work_may_return_an_anyhow_result() {
    async fn charge(_: Operation) -> anyhow::Result<u32> {
        Err(Failure::permanent("declined")).context("charging")
    }
    assert_eq!(summary(leased().try_run(&task("m"), charge).await), "aside Permanent");
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(dead_code, reason = "the test compares what `Debug` shows")]
struct Booking {
    #[serde(skip)]
    token: u32,
    seat: Option<Option<u32>>,
    price: f64,
}

#[tokio::test(start_paused = true)]
async fn the_first_run_and_a_resume_get_the_same_result() {
    for (price, readable) in [(0.1, true), (f64::NAN, false)] {
        let (once, booking) = (leased(), Booking { token: 7, seat: Some(None), price });
        let run = async || match once.run(&task("m"), async |_| Ok(booking.clone())).await {
            Handled::Acknowledge { result, .. } => result.map(|kept| format!("{kept:?}")),
            other => panic!("{other:?}"),
        };
        let first = run().await;
        assert_eq!(first, run().await);
        assert_eq!(first.is_ok(), readable);
    }
}
