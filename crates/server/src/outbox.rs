//! What HTTP replies mean to an [`Outbox`](tower_steady_dedupe::outbox::Outbox).

use http::Response;
use tower_steady_core::{Effect, Error};

use crate::journal::judge;

/// What a relay's closure returns for a call through a stack, on hyper or reqwest.
///
/// It judges as the journal does: a 422 sets the entry aside, and a 401 or a 429 has it sent again.
/// It logs the status or the error of a call that did not succeed.
///
/// ```
/// # use {tower_steady_core::Effect, tower_steady_server::outbox::effect_of};
/// assert_eq!(effect_of(Ok(http::Response::new(()))), Effect::Succeeded);
/// ```
pub fn effect_of<B>(result: Result<impl Into<Response<B>>, Error>) -> Effect {
    let (effect, result) = judge(result.map(Into::into));
    match result {
        _ if effect == Effect::Succeeded => {}
        Ok(reply) => tracing::warn!(status = reply.status().as_u16(), "a delivery failed"),
        Err(error) => tracing::warn!(%error, "a delivery failed"),
    }
    effect
}
