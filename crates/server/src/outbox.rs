//! What HTTP replies mean to an [`Outbox`], and how the admin service sees one.

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use http::Response;
use serde_json::Value;
use tower_steady_core::{Effect, Error};
use tower_steady_dedupe::{RecordId, Resolution, StoreError, Unresolved, store::async_trait};
use tower_steady_outbox::{Outbox, SetAsideReason};

use crate::{admin::Source, journal::judge};

/// What a relay's closure returns for a call through a stack, on hyper or reqwest.
///
/// It judges as the journal does: a 422 sets the entry aside, and a 401 or a 429 has it sent again.
/// But no redirect is a success: a 303 may come from a login proxy, so its effect is unknown.
/// It logs the status or the error of a call that did not succeed.
///
/// ```
/// # use {tower_steady_core::Effect, tower_steady_server::outbox::effect_of};
/// assert_eq!(effect_of(Ok(http::Response::new(()))), Effect::Succeeded);
/// ```
pub fn effect_of<B>(result: Result<impl Into<Response<B>>, Error>) -> Effect {
    let (effect, result) = judge(result.map(Into::into));
    let is_redirect = result.as_ref().is_ok_and(|reply| reply.status().is_redirection());
    let effect = if effect == Effect::Succeeded && is_redirect { Effect::Unknown } else { effect };
    match result {
        _ if effect == Effect::Succeeded => {}
        Ok(reply) => tracing::warn!(status = reply.status().as_u16(), "a delivery failed"),
        Err(error) => tracing::warn!(%error, "a delivery failed"),
    }
    effect
}

/// Lists the entries that are set aside, each with its id as its scope, and its label and
/// destination as its name.
#[async_trait]
impl<C: Send + 'static> Source for Outbox<C> {
    fn namespace(&self) -> &str {
        self.backlog().namespace()
    }

    fn unresolved(&self) -> BoxStream<'_, Result<Unresolved, StoreError>> {
        let entries = self.backlog().set_aside().map_ok(|entry| {
            let reason = match entry.reason {
                Some(SetAsideReason::Refused) => "the dependency refused it",
                Some(SetAsideReason::Unreadable) => "the relay could not read its payload",
                Some(SetAsideReason::Expired) => "it was not delivered within its age limit",
                _ => "it may have been delivered, so it is not sent again",
            };
            let id = RecordId::new(self.namespace(), entry.id.to_string(), &entry.key);
            let mut listed = Unresolved::new(id, entry.age, reason);
            listed.name = match (entry.label, entry.destination) {
                (label, destination) if destination.is_empty() => label,
                (Some(label), destination) => Some(format!("{label}, to {destination}")),
                (None, destination) => Some(format!("to {destination}")),
            };
            listed
        });
        entries.boxed()
    }

    async fn resolve(&self, id: &RecordId, found: Resolution<Value>) -> Result<bool, StoreError> {
        let number = str::from_utf8(id.scope()).ok().and_then(|scope| scope.parse().ok());
        let Some(number) = number else { return Ok(false) };
        let entry = self.backlog().find(number).await?.filter(|entry| entry.key == id.key());
        match (entry, found) {
            (None, _) | (_, Resolution::Unknown) => return Ok(false),
            (Some(entry), Resolution::Rerun | Resolution::NotApplied) => {
                self.backlog().redrive(&entry).await?
            }
            (Some(entry), Resolution::Finished(_) | Resolution::Refused(_)) => {
                self.backlog().discard(&entry).await?
            }
        }
        Ok(true)
    }
}
