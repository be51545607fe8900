use std::convert::Infallible;

use axum::{
    extract::FromRequestParts,
    response::{IntoResponse, IntoResponseParts, Response, ResponseParts},
};
use http::request::Parts;
use tower_steady_wire::Problem;

use super::{NotApplied, Operation, Tx, TxError};

impl<C: Send + 'static, S: Sync> FromRequestParts<S> for Tx<C> {
    type Rejection = TxError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, TxError> {
        Self::take(&head.extensions).await
    }
}

impl<C: Send + 'static, S: Sync> FromRequestParts<S> for Operation<C> {
    type Rejection = TxError;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, TxError> {
        Self::of(&head.extensions)
    }
}

impl IntoResponse for TxError {
    fn into_response(self) -> Response {
        let problem = match self {
            Self::MissingKey => Problem::MissingKey,
            Self::MissingLayer | Self::Refused(_) => Problem::HandlerFailed,
        };
        problem.response(false, &self.to_string()).map(axum::body::Body::from)
    }
}

impl IntoResponseParts for NotApplied {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}
