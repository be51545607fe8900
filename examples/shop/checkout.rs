//! The handler.

use axum::{
    Extension, Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tonic::Code;
use tower_steady::{
    BoxError,
    outbox::Outbox,
    server::{NotApplied, Operation},
};

use crate::{clients::Clients, database::Orders};

/// Who is logged in.
pub(crate) type Customer = String;

#[derive(Deserialize, Serialize)]
pub(crate) struct Cart {
    pub(crate) item: String,
    pub(crate) card: String,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Order {
    pub(crate) id: String,
    pub(crate) customer: Customer,
    pub(crate) item: String,
}

pub(crate) async fn checkout<C: Orders>(
    State((Clients { mut stock, payments, .. }, receipts)): State<(Clients, Outbox<C>)>,
    Extension(customer): Extension<Customer>,
    operation: Operation<C>,
    Json(Cart { item, card }): Json<Cart>,
) -> Result<Response, Unavailable> {
    let order = Order { id: operation.uuid("order").to_string(), customer, item };

    let hold = match stock.reserve(order.item.clone()).await {
        Err(status) if status.code() == Code::FailedPrecondition => {
            return Ok((StatusCode::GONE, "sold out").into_response());
        }
        reserved => reserved?.into_inner(),
    };

    let charge = json!({ "order": order.id, "item": order.item, "card": card });
    let charged = payments.post("/charges").json(&charge).send().await?;
    if charged.status() == StatusCode::PAYMENT_REQUIRED {
        stock.release(hold).await?;
        operation.mark_compensated();
        return Ok((StatusCode::PAYMENT_REQUIRED, "the card was declined").into_response());
    }
    charged.error_for_status()?;

    let mut tx = operation.transaction().await?;
    tx.insert_order(&order).await?;
    receipts.add(&mut tx, &order).await?;
    Ok((StatusCode::CREATED, Json(order)).into_response())
}

/// Any error of a handler's.
pub(crate) struct Unavailable(BoxError);

impl<E: Into<BoxError>> From<E> for Unavailable {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Unavailable {
    fn into_response(self) -> Response {
        tracing::warn!(error = %self.0, "a request failed");
        // The handler has no effects but its transaction and its calls, which the layer sees.
        (NotApplied, StatusCode::SERVICE_UNAVAILABLE).into_response()
    }
}
