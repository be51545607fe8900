use std::{
    mem,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tower::{Layer, Service};
use tower_steady_core::{BoxError, Error};

use super::Credentials;

/// Goes between a stack and its transport, or its tonic channel.
impl<S> Layer<S> for Credentials {
    type Service = Authorized<S>;

    fn layer(&self, transport: S) -> Authorized<S> {
        Authorized { transport, credentials: self.clone() }
    }
}

/// The transport `S`, with [`Credentials`] on each request.
#[derive(Clone, Debug)]
pub struct Authorized<S> {
    transport: S,
    credentials: Credentials,
}

impl<S, B, R> Service<Request<B>> for Authorized<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>> + Clone + Send + 'static,
    S::Future: Send,
    B: Send + 'static,
{
    type Response = Response<R>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response<R>, Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.transport.poll_ready(cx).map_err(Error::new)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        // The instance that is ready makes the call, and its clone stays.
        let clone = self.clone();
        let Self { mut transport, credentials } = mem::replace(self, clone);
        Box::pin(async move {
            let (mut head, body) = request.into_parts();
            let token = credentials.0.sign(&head.method, &head.uri, &mut head.headers).await?;
            let sent = transport.call(Request::from_parts(head, body));
            let mut response = sent.await.map_err(Error::new)?;
            if let Some(mark) = credentials.check(&token, response.status(), response.headers()) {
                response.extensions_mut().insert(mark);
            }
            Ok(response)
        })
    }
}
