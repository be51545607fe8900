//! One reqwest client for each endpoint.

use std::sync::Arc;

use reqwest::{ClientBuilder, Request, Response};
use tower_steady_core::BoxError;
use tower_steady_endpoints::{Endpoint, PerEndpoint};

use super::{Client, error::without_url, transport};
use crate::Stack;

impl Stack {
    /// As [`reqwest`](Self::reqwest), with a client of its own for each of the stack's endpoints.
    /// Each connects to its endpoint's address while TLS checks the name, and is replaced if its
    /// connections go dead. See [`PerEndpoint`].
    ///
    /// ```
    /// use tower_steady::{Endpoints, Policy};
    ///
    /// # fn main() -> Result<(), tower::BoxError> {
    /// # let _ = rustls::crypto::ring::default_provider().install_default();
    /// let replicas = Endpoints::new(["https://orders.internal"])?.resolving();
    /// let stack = Policy::new("orders").endpoints(replicas).build()?;
    /// let orders = stack.reqwest_per_endpoint(reqwest::Client::builder)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If reqwest cannot build a client from what `builder` gives.
    pub fn reqwest_per_endpoint(
        &self,
        builder: impl Fn() -> ClientBuilder + Send + 'static,
    ) -> reqwest::Result<Client> {
        let for_requests = transport(builder())?;
        let clients = PerEndpoint::new(move |endpoint| {
            Ok(transport(match endpoint.uri().host().zip(endpoint.address()) {
                Some((name, address)) => builder().resolve(name, address),
                None => builder(),
            })?)
        });
        Ok(Client(Arc::new((self.clone(), for_requests, Some(clients))), None))
    }
}

impl Client {
    /// Makes one attempt, with any credentials, through its endpoint's client if there is one.
    pub(super) async fn sign_and_send(
        &self,
        request: Request,
        endpoint: Option<Endpoint>,
    ) -> Result<Response, BoxError> {
        let send = |request| async {
            match (&*self.0, &endpoint) {
                ((.., Some(clients)), Some(endpoint)) => {
                    let result = clients.send(Some(endpoint), request).await;
                    result.map_err(|it| it.downcast().map_or_else(|it| it, |it| without_url(*it)))
                }
                ((_, shared, _), _) => shared.execute(request).await.map_err(without_url),
            }
        };
        match &self.1 {
            Some(credentials) => credentials.send_reqwest(request, send).await,
            None => send(request).await,
        }
    }
}
