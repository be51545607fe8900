//! One reqwest client for each endpoint.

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
        Ok(Client::new(self, for_requests, Some(clients)))
    }
}

/// Makes one attempt through its endpoint's client.
pub(super) async fn send(
    clients: &PerEndpoint<reqwest::Client>,
    endpoint: Endpoint,
    request: Request,
) -> Result<Response, BoxError> {
    let result = clients.send(Some(&endpoint), request).await;
    result.map_err(|error| error.downcast().map_or_else(|other| other, |it| without_url(*it)))
}
