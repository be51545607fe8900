use reqwest::Response;
use tower_steady_core::Error;
use tower_steady_wire::status::is_failure;

use crate::{OutcomeExt, client::Origin};

/// Makes an error of a failing status, and keeps the call's report.
///
/// ```no_run
/// use tower_steady::{BoxError, OutcomeExt, reqwest::{Client, ResultExt}};
///
/// async fn charge(payments: &Client, url: &str) -> Result<String, BoxError> {
///     Ok(payments.post(url).send().await.error_for_status()?.text().await?)
/// }
/// # async fn caller(payments: &Client, url: &str) {
/// let in_doubt = charge(payments, url).await.is_err_and(|error| error.outcome().is_unknown());
/// # }
/// ```
pub trait ResultExt {
    /// As reqwest's method of this name, whose error has no room for a report.
    ///
    /// # Errors
    ///
    /// If the call got no response, or a 4xx or 5xx. `error.find::<reqwest::Error>()` has the status.
    fn error_for_status(self) -> Result<Response, Error>;
}

impl<E: Into<tower_steady_core::BoxError> + OutcomeExt> ResultExt for Result<Response, E> {
    fn error_for_status(self) -> Result<Response, Error> {
        let report = self.report();
        let mut response = self.map_err(|error| Error::new(error).with_report(report.clone()))?;
        if !is_failure(response.status()) {
            return Ok(response);
        }
        let Origin { dependency, key } = response.extensions_mut().remove().unwrap_or_default();
        response.error_for_status().map_err(|error| {
            let error = Error::new(error.without_url()).with_report(report);
            error.with_origin(dependency.as_deref(), key.as_ref())
        })
    }
}
