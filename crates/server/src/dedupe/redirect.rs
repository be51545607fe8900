//! A request that follows a 307 or a 308 under the same key.
//!
//! The redirect stays on record, since a server may have done work before it. The request to its
//! location gets a record of its own. So each of the two runs once, whichever is sent again.

use std::sync::{Arc, Mutex};

use http::{StatusCode, Uri, header::LOCATION};
use tower_steady_dedupe::{Answer, Dedupe, Finished, Intent, Operation, RecordId, Status};
use tower_steady_internal::lock;
use tower_steady_wire::headers;

use super::recorded;

const MAX_REDIRECTS: usize = 5;

/// As [`Dedupe::run`], but goes past the records of redirects that lead to `target`.
pub(super) async fn run<C: Send + 'static, T: Send + 'static, F>(
    dedupe: &Dedupe<C>,
    mut id: RecordId,
    target: Uri,
    intent: impl Fn(RecordId) -> Intent,
    work: impl FnOnce(Operation<C>) -> F + Send + 'static,
) -> Answer<T>
where
    F: Future<Output = Finished<T>> + Send + 'static,
{
    let unstarted = Arc::new(Mutex::new(Some(work)));
    let run = |id| {
        let unstarted = unstarted.clone();
        let work = move |operation| {
            let work = lock(&unstarted).take();
            work.expect("only work that has not started is offered again")(operation)
        };
        dedupe.run(intent(id), work)
    };
    let answer = run(id.clone()).await;
    if !matches!(answer, Answer::Mismatch) || lock(&unstarted).is_none() {
        return answer;
    }
    for _ in 0..MAX_REDIRECTS {
        let location = match dedupe.status(&id).await {
            Ok(status) => location(status),
            Err(error) => return error.into(),
        };
        let Some(location) = location else { break };
        // Record ids are stored data.
        id = RecordId::new(id.namespace(), [id.scope(), b"\0redirected"].concat(), &id.key());
        if (location.path(), location.query()) == (target.path(), target.query()) {
            return run(id).await;
        }
    }
    answer
}

/// Where a recorded reply told its caller to send the same request.
fn location(status: Status) -> Option<Uri> {
    let Status::Recorded(record) = status else { return None };
    let reply = recorded::decode(record.data)?;
    let keeps_method =
        matches!(reply.status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    headers::text(&reply.headers, LOCATION).filter(|_| keeps_method)?.parse().ok()
}
