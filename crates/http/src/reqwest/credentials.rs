//! Credentials on reqwest's own request and response.

use http::Uri;
use reqwest::{Request, Response};
use tower_steady_core::BoxError;

use super::error::unsendable;
use crate::Credentials;

impl Credentials {
    pub(super) async fn send_reqwest<F: Future<Output = Result<Response, BoxError>>>(
        &self,
        mut request: Request,
        send: impl FnOnce(Request) -> F,
    ) -> Result<Response, BoxError> {
        let method = request.method().clone();
        let uri = Uri::try_from(request.url().as_str()).map_err(unsendable)?;
        let token = self.0.sign(&method, &uri, request.headers_mut()).await?;
        let mut response = send(request).await?;
        if let Some(mark) = self.check(&token, response.status(), response.headers()) {
            response.extensions_mut().insert(mark);
        }
        Ok(response)
    }
}

/// Add it after the stack's middleware.
#[cfg(feature = "reqwest-middleware")]
#[async_trait::async_trait]
impl reqwest_middleware::Middleware for Credentials {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut http::Extensions,
        next: reqwest_middleware::Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        use futures_util::TryFutureExt;

        let send = |request| next.run(request, extensions).map_err(super::middleware::cause);
        let result = self.send_reqwest(request, send).await;
        result.map_err(|cause| {
            reqwest_middleware::Error::middleware(tower_steady_core::Error::new(cause))
        })
    }
}
