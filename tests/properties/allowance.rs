//! The allowance's arithmetic, against a list of every call and retry.

use std::time::Duration;

use rand::{RngExt, seq::IndexedRandom};
use tokio::time::{Instant, advance};
use tower_steady_internal::Allowance;

use crate::cases;

const WINDOW: Duration = Duration::from_secs(10);
/// The allowance keeps time in these steps, and rounds against the retry.
const STEP: Duration = Duration::from_millis(100);

fn within(span: Duration, times: &[Instant]) -> u64 {
    let now = Instant::now();
    (times.len() - times.partition_point(|&at| now - at >= span)) as u64
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_granted_only_within_the_ceiling_and_refused_only_near_it() {
    for mut dice in cases(60) {
        let per_mille = *[0, 1, 70, 200, 290, 999, 2500].choose(&mut dice).unwrap();
        let reserve = dice.random_range(0..12);
        let allowance = Allowance::new(per_mille as f64 / 1000.0, reserve);
        let ceiling = |calls| calls * per_mille / 1000 + u64::from(reserve);
        let (mut calls, mut retries) = (Vec::new(), Vec::new());
        for _ in 0..300 {
            let longest = *[1, 30, 300, 300, 4000].choose(&mut dice).unwrap();
            advance(Duration::from_millis(dice.random_range(0..longest))).await;
            let now = Instant::now();
            for _ in 0..dice.random_range(0..10) {
                allowance.deposit(now.into());
                calls.push(now);
            }
            for _ in 0..dice.random_range(0..6) {
                let room = allowance.balance(now.into()).room;
                assert_eq!(allowance.try_withdraw(now.into()), room > 0);
                if room > 0 {
                    retries.push(now);
                    assert!(within(WINDOW, &retries) <= ceiling(within(WINDOW, &calls)));
                } else {
                    let least = ceiling(within(WINDOW - 2 * STEP, &calls));
                    assert!(within(WINDOW + STEP, &retries) >= least);
                }
            }
        }
        assert_eq!(allowance.deposits(), calls.len() as u64);
    }
}
