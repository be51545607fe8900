//! Scheduled slots, and the age past which nothing is run.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::join_all;
use tower_steady::once::{RunOnce, Task};

use crate::{
    databases::{Database, on_each_database},
    support::*,
};

on_each_database! {
    two_leaders_apply_each_slot_once,
    a_rerun_does_only_the_steps_that_are_left,
    a_slot_older_than_its_retention_is_refused,
    a_fast_clocks_slot_is_remembered_until_it_is_due,
}

async fn two_leaders_apply_each_slot_once<D: Database>(database: D) {
    let now = SystemTime::now();
    let lead = async |once: RunOnce<D::Connection>| {
        for number in 0..20 {
            let slot = Task::slot("bill", now - 60 * number * SECOND);
            let handled = once.run(&slot, |operation| write::<D>(operation, number.into())).await;
            assert_eq!(handled.into_result().unwrap(), i64::from(number));
        }
    };
    join_all([database.instance().await, database.instance().await].map(once).map(lead)).await;
    assert_eq!(database.rows().await, Vec::from_iter(0..20));
}

async fn a_rerun_does_only_the_steps_that_are_left<D: Database>(database: D) {
    let (once, slot) = (once(database.instance().await), Task::slot("bill", SystemTime::now()));
    for (failing, expected) in [
        (2, ["done 1", "redeliver NotApplied", "done 3"]),
        (0, ["replayed 1", "done 2", "replayed 3"]),
    ] {
        for (number, expected) in (1..).zip(expected) {
            let work = async |operation| match write::<D>(operation, number).await? {
                written if written == failing => Err("oops".into()),
                written => Ok(written),
            };
            assert_eq!(summary(once.run(&slot.step(&number.to_string()), work).await), expected);
        }
    }
    assert_eq!(database.rows().await, [1, 2, 3]);
}

async fn a_slot_older_than_its_retention_is_refused<D: Database>(database: D) {
    let once = once(database.instance().await);
    let slot = Task::slot("bill", SystemTime::now() - 6 * DAY);
    assert_eq!(summary(once.run(&slot, |operation| write::<D>(operation, 1)).await), "done 1");

    let old = Task::slot("bill", SystemTime::now() - 8 * DAY);
    for task in [old.step("acme"), old, Task::slot("bill", UNIX_EPOCH - DAY)] {
        assert_eq!(summary(once.run(&task, never).await), "aside Expired");
    }
}

async fn a_fast_clocks_slot_is_remembered_until_it_is_due<D: Database>(database: D) {
    let once = once(database.instance().await);
    let early = Task::slot("bill", SystemTime::now() + 3 * DAY);
    assert_eq!(summary(once.run(&early, |operation| write::<D>(operation, 1)).await), "done 1");
    let days_kept = "SELECT (expires_at - created_at) / 86400000 FROM steady_records";
    assert_eq!(database.numbers(days_kept).await, [10]);
}

#[test]
fn a_slot_is_its_job_and_its_second() {
    let noon = UNIX_EPOCH + 20_000 * DAY;
    assert_eq!(Task::slot("bill", noon), Task::slot("bill", noon + Duration::from_millis(999)));
    assert_ne!(Task::slot("bill", noon), Task::slot("bill", noon + SECOND));
    assert_ne!(Task::slot("bill", noon), Task::slot("mail", noon));
}
