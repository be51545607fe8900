//! Books trips in steps that each happen once, through crashes, timeouts and compensation.

use std::{
    future::pending,
    sync::Mutex,
    time::{Duration, SystemTime},
};

use clap::Parser;
use tokio::sync::Notify;
use tower_steady::{
    BoxError,
    dedupe::Dedupe,
    once::{Failure, Reason, RunOnce, Task, WorkflowPass},
    store::SqliteStore,
};

const STEP_LIMIT: Duration = Duration::from_millis(200);
const RUN_LIMIT: Duration = Duration::from_secs(3);
const RETENTION: Duration = Duration::from_secs(30 * 86_400);

/// Runs a workflow through four kinds of trouble, and fails if an effect is doubled or lost.
#[derive(Parser)]
struct Args {}

/// The workflow. It returns whether the trip is booked, or why it must be resumed.
async fn book_trip(pass: &WorkflowPass, supplier: &Supplier) -> Result<bool, Reason> {
    let mut booked = Vec::new();
    for part in ["flight", "hotel", "car"] {
        let book = format!("book {part}");
        match pass.step(&book, STEP_LIMIT, supplier.ask(&book), supplier.find(&book)).await {
            Ok(booking) => booked.push(booking),
            Err(Reason::Permanent(_)) => {
                let pass = pass.compensating();
                for booking in booked.iter().rev() {
                    let undo = format!("cancel #{booking}");
                    pass.step(&undo, STEP_LIMIT, supplier.ask(&undo), supplier.find(&undo)).await?;
                }
                return Ok(false);
            }
            Err(unsettled) => return Err(unsettled),
        }
    }
    Ok(true)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    Args::parse();
    all_trips().await
}

async fn all_trips() -> Result<(), BoxError> {
    let booked = ["book flight", "book hotel", "book car"];
    let undone = ["book flight", "book hotel", "cancel #2", "cancel #1"];
    let (at_once, too_late) = (Duration::ZERO, RUN_LIMIT);
    let calm = Supplier::default;
    tokio::try_join!(
        trip("crash", Supplier { crash_after: "book hotel", ..calm() }, at_once, &booked),
        trip("slow step", Supplier { hang_after: "book hotel", ..calm() }, at_once, &booked),
        trip("late resume", Supplier { hang_after: "book hotel", ..calm() }, too_late, &undone),
        trip(
            "crash while undoing",
            Supplier { sold_out: "book car", crash_after: "cancel #2", ..calm() },
            at_once,
            &undone
        ),
    )?;
    Ok(())
}

/// Starts a worker again and again on the same file, `downtime` apart, until the trip is settled.
async fn trip(
    name: &str,
    supplier: Supplier,
    downtime: Duration,
    expected: &[&str],
) -> Result<(), BoxError> {
    let (folder, began) = (tempfile::tempdir()?, SystemTime::now());
    let booked = loop {
        let store = SqliteStore::open(folder.path().join("steps.db")).await?;
        let dedupe = Dedupe::leased(store).lease(Duration::from_millis(300))?;
        let steps = RunOnce::new(dedupe, "trips", RETENTION)?;
        let pass =
            WorkflowPass::new(&steps, Task::new("acme", "trip-17".parse()?), began, RUN_LIMIT);
        tokio::select! {
            () = supplier.crash.notified() => println!("{name}: the worker crashed"),
            ended = book_trip(&pass, &supplier) => match ended {
                Ok(booked) => break booked,
                Err(Reason::Expired) => return Err(Reason::Expired.into()),
                Err(reason) => println!("{name}: {reason}"),
            },
        }
        tokio::time::sleep(downtime).await;
    };
    let done = supplier.done.into_inner()?;
    println!("{name}: booked: {booked}; the supplier did {done:?}");
    if done == expected { Ok(()) } else { Err(format!("{name}: expected {expected:?}").into()) }
}

/// Does whatever it is asked, as often as it is asked.
#[derive(Default)]
struct Supplier {
    done: Mutex<Vec<String>>,
    sold_out: &'static str,
    hang_after: &'static str,
    crash_after: &'static str,
    crash: Notify,
}

impl Supplier {
    async fn ask(&self, action: &str) -> Result<usize, BoxError> {
        if action == self.sold_out {
            return Err(Failure::permanent("sold out").into());
        }
        self.done.lock().unwrap().push(action.to_owned());
        if action == self.crash_after {
            self.crash.notify_one();
        }
        if action == self.crash_after || action == self.hang_after {
            return pending().await;
        }
        Ok(self.done.lock().unwrap().len())
    }

    async fn find(&self, action: &str) -> Result<Option<usize>, BoxError> {
        Ok(self.done.lock().unwrap().iter().position(|done| done == action).map(|at| at + 1))
    }
}

#[tokio::test]
async fn each_step_happens_once() {
    all_trips().await.unwrap();
}
