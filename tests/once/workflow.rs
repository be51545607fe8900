//! A workflow's steps, also in processes that are killed.

use std::{
    cell::Cell,
    fs,
    future::pending,
    io::Write,
    path::Path,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};
use tower_steady::{
    BoxError, Context, Policy,
    dedupe::{Dedupe, MemoryStore},
    once::{Failure, Reason, RunOnce, WorkflowPass},
    store::SqliteStore,
};

use crate::{process, support::*};

const KILLED: &str = "workflow::killed_at_any_point_it_ends_as_if_never_killed";

/// Makes a trip in `folder`, whose ledger gets a line for each effect, with the call's key. It
/// halts before a step, or before or after its effect, at the `halt_at`th such point.
async fn trip(folder: &Path, sold_out: &str, halt_at: usize) {
    let store = SqliteStore::open(folder.join("steps.db")).await.unwrap();
    let steps = once(Dedupe::leased(store).lease(SECOND / 10).unwrap());
    let pass = WorkflowPass::new(&steps, task("trip"), SystemTime::now(), DAY);
    let supplier = Policy::new("supplier").retrier(|_| None).unwrap();
    let (ledger, points) = (folder.join("ledger"), Cell::new(0));
    let point = || {
        if points.replace(points.get() + 1) == halt_at {
            process::halt();
        }
    };
    let step = async |pass: &WorkflowPass, name: &str| {
        let act = async {
            point();
            if name == sold_out {
                return Err(Failure::permanent("sold out").into());
            }
            let line = supplier.run(async |key| {
                let line = format!("{name}: {}", key.as_str());
                let mut file = fs::File::options().create(true).append(true).open(&ledger)?;
                writeln!(file, "{line}").map(|()| line)
            });
            Ok(line.await.inspect(|_| point())?)
        };
        let find = async {
            let lines = fs::read_to_string(&ledger).unwrap_or_default();
            Ok(lines.lines().find(|line| line.starts_with(name)).map(str::to_owned))
        };
        point();
        pass.step(name, 30 * SECOND, act, find).await
    };
    let mut booked = Vec::new();
    for part in ["flight", "hotel", "car"] {
        match step(&pass, part).await {
            Ok(booking) => booked.push(booking),
            Err(Reason::Permanent(_)) => {
                while let Some(booking) = booked.pop() {
                    step(&pass.compensating(), &format!("cancel {booking}")).await.unwrap();
                }
            }
            Err(reason) => panic!("{reason}"),
        }
    }
    point();
}

#[tokio::test]
async fn killed_at_any_point_it_ends_as_if_never_killed() {
    if let Some([folder, sold_out, halt_at]) = process::arguments() {
        return trip(folder.as_ref(), &sold_out, halt_at.parse().unwrap()).await;
    }
    for (sold_out, effects, points) in [("", 3, 10), ("car", 4, 15)] {
        let ledger_after = async |halt_at: usize| {
            let folder = tempfile::tempdir().unwrap();
            let arguments = [folder.path().to_str().unwrap(), sold_out, &halt_at.to_string()];
            let killed = process::kill_when_halted(process::spawn(KILLED, &arguments)).await;
            assert_eq!(killed, halt_at < points);
            trip(folder.path(), sold_out, usize::MAX).await;
            fs::read_to_string(folder.path().join("ledger")).unwrap()
        };
        let unharmed = ledger_after(points).await;
        assert_eq!(unharmed.lines().count(), effects);
        let ledgers: Vec<_> = stream::iter(0..points).map(ledger_after).buffered(4).collect().await;
        assert_eq!(ledgers, vec![unharmed; points]);
    }
}

fn steps() -> RunOnce {
    once(Dedupe::leased(MemoryStore::new()))
}

async fn unasked<T>() -> Result<T, BoxError> {
    Err(Failure::permanent("this should not have been asked").into())
}

#[tokio::test(start_paused = true)]
async fn a_step_gets_the_sooner_of_its_own_deadline_and_the_runs() {
    let pass =
        WorkflowPass::new(&steps(), task("trip"), SystemTime::now() - 50 * SECOND, 60 * SECOND);
    let left = async || Ok(Context::current().deadline().unwrap() - Instant::now());
    assert_eq!(pass.step("short", SECOND, left(), unasked()).await.unwrap(), SECOND);
    let long: Duration = pass.step("long", 30 * SECOND, left(), unasked()).await.unwrap();
    assert!((5 * SECOND..=10 * SECOND).contains(&long), "{long:?}");
}

#[tokio::test(start_paused = true)]
async fn a_step_in_doubt_is_reconciled_before_anything_else_even_days_later() {
    let (steps, began) = (steps(), SystemTime::now());
    let pass = WorkflowPass::new(&steps, task("trip"), began, DAY);
    assert_eq!(pass.step("flight", SECOND, async { Ok(1) }, unasked()).await.unwrap(), 1);
    for name in ["hotel", "car"] {
        let hung = pass.step::<u32>(name, SECOND, pending(), unasked()).await;
        assert!(matches!(hung, Err(Reason::Unknown(_))));
    }
    sleep(3 * DAY).await;

    let pass = WorkflowPass::new(&steps, task("trip"), began - 3 * DAY, DAY);
    assert_eq!(pass.step::<u32>("flight", SECOND, unasked(), unasked()).await.unwrap(), 1);
    let no_answer = pass.step::<u32>("hotel", SECOND, unasked(), pending()).await;
    assert!(matches!(no_answer, Err(Reason::Unknown(_))));

    let pass = WorkflowPass::new(&steps, task("trip"), began - 3 * DAY, DAY);
    assert_eq!(pass.step("hotel", SECOND, unasked(), async { Ok(Some(2)) }).await.unwrap(), 2);
    let late = pass.step("car", SECOND, async { Ok(3) }, async { Ok(None) }).await.unwrap_err();
    assert_eq!(late.to_string(), "the task failed for good: the run is out of time");
    let undone = pass.compensating().step("cancel", SECOND, async { Ok(4) }, unasked()).await;
    assert_eq!(undone.unwrap(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_run_older_than_its_retention_is_refused() {
    let pass = WorkflowPass::new(&steps(), task("trip"), SystemTime::now() - 8 * DAY, 30 * DAY);
    let refused = pass.step("flight", SECOND, async { Ok(1) }, unasked()).await;
    assert!(matches!(refused, Err(Reason::Expired)));
}

#[tokio::test(start_paused = true)]
async fn using_a_steps_name_twice_in_one_pass_is_an_error() {
    let (steps, paid) = (steps(), Cell::new(0));
    for _resume in 0..2 {
        let pass = WorkflowPass::new(&steps, task("order"), SystemTime::now(), DAY);
        let pay = async || Ok(paid.replace(paid.get() + 1));
        assert_eq!(pass.step("pay seller", SECOND, pay(), unasked()).await.unwrap(), 0);
        for same_pass in [pass.clone(), pass.compensating()] {
            let error = same_pass.step("pay seller", SECOND, pay(), unasked()).await.unwrap_err();
            assert!(error.to_string().contains("`pay seller`"), "{error}");
        }
    }
    assert_eq!(paid.get(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_lookup_that_fails_for_good_leaves_its_step_in_doubt() {
    let steps = steps();
    for act_hangs in [true, false] {
        let pass = WorkflowPass::new(&steps, task("trip"), SystemTime::now(), Duration::MAX);
        let act = async { if act_hangs { pending().await } else { Ok(1) } };
        let ended = pass.step("hotel", SECOND, act, unasked()).await;
        assert!(matches!(ended, Err(Reason::Unknown(_))), "{ended:?}");
    }
}
