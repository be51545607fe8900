//! Credentials as a `reqwest-middleware` middleware.

use http::{Extensions, Uri};
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next};
use tower_steady_endpoints::Endpoint;

use super::{
    error::{ForbiddenRedirect, unsendable},
    hops::Hops,
};
use crate::{Credentials, credentials::HasCustomCredentials};

/// Add it after the stack's middleware. The wait for a token is then part of an attempt, which
/// [`Middleware::credentials`](super::Middleware::credentials) avoids.
#[async_trait::async_trait]
impl Middleware for Credentials {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let uri = Uri::try_from(request.url().as_str()).map_err(unsendable);
        let (mut head, ()) = http::Request::new(()).into_parts();
        (head.method, head.uri) = (request.method().clone(), uri.map_err(Error::middleware)?);
        head.headers = std::mem::take(request.headers_mut());
        extensions.get::<Endpoint>().map(|endpoint| head.extensions.insert(endpoint.clone()));

        let signed = self.wait_and_sign(&mut head).await.map_err(Error::middleware)?;
        if head.extensions.get::<HasCustomCredentials>().is_some() {
            if request.body().is_some_and(|body| body.as_bytes().is_none()) {
                return Err(Error::middleware(unsendable(ForbiddenRedirect)));
            }
            Hops::forbid_redirects();
        }
        *request.headers_mut() = head.headers;
        let mut response = next.run(request, extensions).await?;
        if let Some(signed) = signed.filter(|it| it.check(response.status(), response.headers())) {
            response.extensions_mut().insert(signed);
        }
        Ok(response)
    }
}
