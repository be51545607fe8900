//! Hearing of the calls that some other code makes, such as an SDK that keeps no report.

use std::cell::RefCell;

use super::{Outcome, Report, Reported};
use crate::{Context, Safety};

tokio::task_local! {
    // The reports are gathered here and not in the `Context`, since an SDK's `Buffer` starts a call
    // in another task but ends it in this one.
    static CALLS: RefCell<MergedReports>;
}

/// The reports of the calls that have ended, merged.
#[derive(Default)]
struct MergedReports {
    reads: Option<Report>,
    writes: Option<Report>,
}

/// Runs `work`, and gives its result beside the report of the calls that it made through any stack.
///
/// Reads count only if there was no write. The outcome is `Unknown` if any write is in doubt, if
/// only some succeeded, or if no call was seen. Calls in other tasks are not seen.
///
/// ```
/// # use tower_steady_core::with_report;
/// # async fn create_issue() -> std::io::Result<u32> { Ok(17) }
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> std::io::Result<()> {
/// let created = with_report(create_issue()).await;
/// if created.report.outcome.is_unknown() {
///     println!("the issue may exist: look for it before trying again");
/// }
/// assert_eq!(created.response?, 17);
/// # Ok(()) }
/// ```
pub async fn with_report<F: IntoFuture>(work: F) -> Reported<F::Output> {
    let context = Context::current();
    let listen = async { (context.scope(work.into_future()).await, CALLS.with(RefCell::take)) };
    let (response, MergedReports { reads, writes }) = CALLS.scope(RefCell::default(), listen).await;
    // An enclosing `with_report` is told of these calls too.
    reads.iter().for_each(|report| hear(report, Safety::Read));
    writes.iter().for_each(|report| hear(report, Safety::Write));

    let none_applied =
        writes.as_ref().is_none_or(|it| matches!(it.outcome, Outcome::NotSent | Outcome::Failed));
    let unseen = Report::new(Outcome::Unknown { key: None }, 0, None);
    let mut report = writes.or(reads).unwrap_or(unseen);
    // A write is still under way, or went from another task.
    if none_applied && context.may_have_applied() {
        report.outcome = Outcome::Unknown { key: None };
    }
    Reported { response, report }
}

#[inline]
pub(super) fn hear(report: &Report, safety: Safety) {
    _ = CALLS.try_with(|calls| {
        let MergedReports { reads, writes } = &mut *calls.borrow_mut();
        let (earlier, is_write) =
            if safety == Safety::Read { (reads, false) } else { (writes, true) };
        *earlier =
            Some(earlier.take().map_or_else(|| report.clone(), |it| merge(it, report, is_write)));
    });
}

fn merge(earlier: Report, later: &Report, are_writes: bool) -> Report {
    use Outcome::*;
    let outcome = match (earlier.outcome, later.outcome.clone()) {
        (_, last) if !are_writes => last,
        (doubt @ Unknown { key: Some(_) }, _) | (_, doubt @ Unknown { .. }) => doubt,
        (Succeeded, Succeeded) => Succeeded,
        (NotSent, NotSent) => NotSent,
        (NotSent | Failed, NotSent | Failed) => Failed,
        _ => Unknown { key: None },
    };
    let stop = later.stop.or(earlier.stop).filter(|_| outcome != Succeeded);
    let attempts = earlier.attempts.saturating_add(later.attempts);
    let may_apply_again = earlier.may_apply_again || later.may_apply_again;
    Report { outcome, attempts, stop, may_apply_again }
}
