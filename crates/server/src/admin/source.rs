//! What the admin service lists and acts on.

use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::{Response, StatusCode, header::CONTENT_TYPE};
use serde_json::Value;
use tower_steady_dedupe::{RecordId, Resolution, StoreError, Unresolved, store::async_trait};
use tower_steady_once::{RunOnce, Task};

use crate::dedupe::DedupeLayer;

/// Something whose work can be left in doubt, or set aside. Each method that acts returns whether
/// anything changed.
#[async_trait]
pub trait Source: Send + Sync + 'static {
    /// The namespace in the ids of all that it lists.
    fn namespace(&self) -> &str;

    /// What is in doubt or set aside.
    fn unresolved(&self) -> BoxStream<'_, Result<Unresolved, StoreError>>;

    /// The operation as it is listed now, if it has a call log.
    async fn find(&self, _id: &RecordId) -> Result<Option<Unresolved>, StoreError> {
        Ok(None)
    }

    /// Records what an operator `found` of an operation.
    async fn resolve(&self, id: &RecordId, found: Resolution<Value>) -> Result<bool, StoreError>;

    /// Records what an operator `found` of the operation's call with this number.
    async fn resolve_call(
        &self,
        _id: &RecordId,
        _number: usize,
        _found: Resolution<Value>,
    ) -> Result<bool, StoreError> {
        Ok(false)
    }

    /// Stops an operation's reruns, while the operator looks into it.
    async fn abandon(&self, _id: &RecordId) -> Result<bool, StoreError> {
        Ok(false)
    }
}

/// A result is the body of a 200, and a refusal's reason that of a 410.
#[async_trait]
impl<C: Send + 'static> Source for DedupeLayer<C> {
    fn namespace(&self) -> &str {
        self.name()
    }

    fn unresolved(&self) -> BoxStream<'_, Result<Unresolved, StoreError>> {
        self.unresolved()
    }

    async fn find(&self, id: &RecordId) -> Result<Option<Unresolved>, StoreError> {
        self.dedupe().find_unresolved(id).await
    }

    async fn resolve(&self, id: &RecordId, found: Resolution<Value>) -> Result<bool, StoreError> {
        let reply = |status, json: String| {
            let head = Response::builder().status(status).header(CONTENT_TYPE, "application/json");
            head.body(Bytes::from(json)).expect("a valid head")
        };
        let found = match found {
            Resolution::Refused(reason) => {
                let is_json = serde_json::from_str::<Value>(&reason).is_ok();
                let json = if is_json { reason } else { Value::from(reason).to_string() };
                Resolution::Finished(reply(StatusCode::GONE, json))
            }
            found => found.map(|result| reply(StatusCode::OK, result.to_string())),
        };
        self.resolve(id, found).await
    }

    async fn resolve_call(
        &self,
        id: &RecordId,
        number: usize,
        found: Resolution<Value>,
    ) -> Result<bool, StoreError> {
        self.dedupe().resolve_call(id, number, found).await
    }

    async fn abandon(&self, id: &RecordId) -> Result<bool, StoreError> {
        self.abandon(id).await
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

    async fn find(&self, id: &RecordId) -> Result<Option<Unresolved>, StoreError> {
        self.dedupe().find_unresolved(id).await
    }

    async fn resolve(&self, id: &RecordId, found: Resolution<Value>) -> Result<bool, StoreError> {
        self.resolve::<Value>(&Task::of(id), found).await
    }

    async fn resolve_call(
        &self,
        id: &RecordId,
        number: usize,
        found: Resolution<Value>,
    ) -> Result<bool, StoreError> {
        self.dedupe().resolve_call(id, number, found).await
    }

    async fn abandon(&self, id: &RecordId) -> Result<bool, StoreError> {
        self.dedupe().abandon(id).await
    }
}
