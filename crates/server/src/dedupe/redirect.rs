//! A request that follows a 307 or a 308 under the same key.
//!
//! The redirect stays on record, since a server may have done work before it. The request to its
//! location gets a record of its own. So each of the two runs once, whichever is sent again.

use std::sync::{Arc, Mutex};

use http::{StatusCode, Uri, header::LOCATION, request::Parts};
use tower_steady_dedupe::{Answer, Dedupe, Finished, Intent, Operation, Record, RecordId, Status};
use tower_steady_internal::lock;
use tower_steady_wire::headers;

use super::recorded;
use crate::proxy::forwarded::claimed_origin;

const MAX_REDIRECTS: usize = 5;

/// The URL that a caller asked for. A caller can lie about it, and gains only a request that it
/// could have made under another key.
pub(super) struct Target {
    uri: Uri,
    origin: Option<Uri>,
}

impl Target {
    pub(super) fn of(head: &Parts) -> Self {
        Self { uri: head.uri.clone(), origin: claimed_origin(head) }
    }

    fn has_path_of(&self, url: &Uri) -> bool {
        (url.path(), url.query()) == (self.uri.path(), self.uri.query())
    }

    fn has_origin_of(&self, url: &Uri) -> bool {
        let origin = self.origin.as_ref();
        origin.is_some_and(|it| (it.scheme(), it.authority()) == (url.scheme(), url.authority()))
    }
}

/// As [`Dedupe::run`], but goes past the records of redirects that lead to `target`.
pub(super) async fn run<C: Send + 'static, T: Send + 'static, F>(
    dedupe: &Dedupe<C>,
    mut id: RecordId,
    target: Target,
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
    // The fingerprint has the path, but not the scheme or the host. So a request that follows a
    // redirect to the same path looks like a duplicate, and only its origin tells them apart.
    let has_first_path = match &answer {
        _ if lock(&unstarted).is_none() => return answer,
        Answer::Mismatch => false,
        Answer::Replayed(record) if location(record).is_some() => true,
        _ => return answer,
    };
    for _ in 0..MAX_REDIRECTS {
        let location = match dedupe.status(&id).await {
            Ok(Status::Recorded(record)) => location(&record),
            Ok(_) => None,
            Err(error) => return error.into(),
        };
        let Some(location) = location else { break };
        // Record ids are stored data.
        id = RecordId::new(id.namespace(), [id.scope(), b"\0redirected"].concat(), &id.key());
        if target.has_path_of(&location) && (!has_first_path || target.has_origin_of(&location)) {
            return run(id).await;
        }
    }
    answer
}

/// Where a recorded reply told its caller to send the same request.
fn location(record: &Record) -> Option<Uri> {
    let reply = recorded::decode(record.data.clone())?;
    let keeps_method =
        matches!(reply.status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    headers::text(&reply.headers, LOCATION).filter(|_| keeps_method)?.parse().ok()
}
