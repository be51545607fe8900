//! What the admin service lists and acts on.

use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::{Response, StatusCode, header::CONTENT_TYPE};
use serde_json::Value;
use tower_steady_dedupe::{
    RecordId, StoreError, Unresolved,
    once::{Failure, RunOnce, Task},
    store::async_trait,
};

use crate::dedupe::{DedupeLayer, Resolution};

/// Something whose work can be left in doubt, or set aside.
#[async_trait]
pub trait Source: Send + Sync + 'static {
    /// The namespace in the ids of all that it lists.
    fn namespace(&self) -> &str;

    /// What is in doubt or set aside.
    fn unresolved(&self) -> BoxStream<'_, Result<Unresolved, StoreError>>;

    /// Does what an operator asked, and returns whether anything changed.
    async fn act(&self, id: &RecordId, action: Action) -> Result<bool, StoreError>;
}

/// What an operator asks of one operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// It took effect. Duplicates get this result: for a request, as the body of a 200.
    Succeeded(Value),
    /// It has no effect, and must not run again. For a request, this is the body of a 410.
    Refused(Value),
    /// It had no effect, and may run again.
    NotApplied,
    /// It must not run again while the operator looks into it.
    Abandon,
    /// It should be sent again, under a new key if it was refused. Only a source that keeps its payload can.
    Redrive,
}

#[async_trait]
impl<C: Send + 'static> Source for DedupeLayer<C> {
    fn namespace(&self) -> &str {
        self.name()
    }

    fn unresolved(&self) -> BoxStream<'_, Result<Unresolved, StoreError>> {
        self.unresolved()
    }

    async fn act(&self, id: &RecordId, action: Action) -> Result<bool, StoreError> {
        let finished = |status, result: Value| {
            let head = Response::builder().status(status).header(CONTENT_TYPE, "application/json");
            Resolution::Finished(head.body(Bytes::from(result.to_string())).expect("a valid head"))
        };
        let found = match action {
            Action::Succeeded(result) => finished(StatusCode::OK, result),
            Action::Refused(result) => finished(StatusCode::GONE, result),
            Action::NotApplied => Resolution::NotApplied,
            Action::Abandon => return self.abandon(id).await,
            Action::Redrive => return Ok(false),
        };
        self.resolve(id, found).await
    }
}

#[async_trait]
impl<C: Send + 'static> Source for RunOnce<C> {
    fn namespace(&self) -> &str {
        self.namespace()
    }

    fn unresolved(&self) -> BoxStream<'_, Result<Unresolved, StoreError>> {
        self.dedupe().unresolved(self.namespace())
    }

    async fn act(&self, id: &RecordId, action: Action) -> Result<bool, StoreError> {
        let found = match action {
            Action::Succeeded(result) => Ok(result),
            Action::Refused(why) => {
                Err(Failure::permanent(why.as_str().unwrap_or("an operator refused it")))
            }
            Action::NotApplied => Err(Failure::not_applied("an operator found no effect")),
            Action::Abandon => return self.dedupe().abandon(id).await,
            Action::Redrive => return Ok(false),
        };
        self.resolve(&Task::new(id.scope(), id.key()), found).await
    }
}
