//! The job that undoes checkouts whose customers never came back. A scheduler posts to it.

use std::time::Duration;

use axum::{
    extract::State,
    http::{Response, StatusCode},
};
use futures_util::TryStreamExt;
use tower_steady::{
    BoxError,
    dedupe::{LoggedCall, Unresolved},
    server::{DedupeLayer, Resolution},
};

use crate::{checkout::Unavailable, clients::Clients};

pub(crate) async fn reconcile<C: Send + 'static>(
    State((mut clients, orders, patience)): State<(Clients, DedupeLayer<C>, Duration)>,
) -> Result<(), Unavailable> {
    let mut unresolved = orders.unresolved();
    while let Some(checkout) = unresolved.try_next().await? {
        // Once it is abandoned, no rerun can commit an order for what is being refunded.
        if checkout.age >= patience
            && orders.abandon(&checkout.id).await?
            && let Err(error) = cancel(&mut clients, &orders, &checkout).await
        {
            tracing::warn!(%error, id = ?checkout.id, "a checkout is left for the next pass");
        }
    }
    Ok(())
}

async fn cancel<C: Send + 'static>(
    clients: &mut Clients,
    orders: &DedupeLayer<C>,
    checkout: &Unresolved,
) -> Result<(), BoxError> {
    // Both dependencies name what they made by its key, and undo it at most once.
    for LoggedCall { dependency, step, key, .. } in &checkout.calls {
        let key = key.as_ref().ok_or("a call had no key")?.as_str();
        if dependency == "payments" {
            clients.payments.post("/refunds").json(key).send().await?.error_for_status()?;
        } else if step.ends_with("/Reserve") {
            clients.stock.release(key.to_owned()).await?;
        }
    }
    let reply = Response::builder().status(StatusCode::GONE).body("the checkout expired".into())?;
    orders.resolve(&checkout.id, Resolution::Finished(reply)).await?;
    Ok(())
}
