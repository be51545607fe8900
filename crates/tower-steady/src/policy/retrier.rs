use std::sync::{Arc, Mutex};

use tower::{Layer, ServiceExt, service_fn};
use tower_steady_budget::Budget;
use tower_steady_core::{
    BoxError, ConfigError, Error, IdempotencyKey, Reported, Safety, Verdict,
    layer::{lock, next_key},
};
use tower_steady_deadline::Plain;
use tower_steady_http::Rules;
use tower_steady_idempotency::Stamp;
use tower_steady_retry::Cloned;

use super::Policy;
use crate::stack::{self, Layers};

/// The four layers around an async closure, for work that is no `Service`. Its clones share one
/// budget.
///
/// ```
/// use std::{cell::RefCell, io::{self, ErrorKind}};
/// use tower_steady::{Policy, Verdict};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let printer = Policy::new("printer").retrier(|error| {
///     let busy = error.find::<io::Error>()?.kind() == ErrorKind::ResourceBusy;
///     busy.then_some(Verdict::not_applied().transient())
/// })?;
///
/// let keys = RefCell::new(Vec::new());
/// let page = printer.run(async |key| {
///     keys.borrow_mut().push(key);
///     let busy = keys.borrow().len() < 3;
///     if busy { Err(io::Error::from(ErrorKind::ResourceBusy)) } else { Ok("printed") }
/// });
/// assert_eq!(page.await?, "printed");
/// assert_eq!(keys.borrow()[0], keys.borrow()[2]);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Retrier {
    name: Arc<str>,
    safety: Safety,
    layers: Layers<Plain, OwnKey, Cloned<Call, (), Reported<()>>>,
}

type Call = (IdempotencyKey, Safety);

#[derive(Clone, Debug)]
struct OwnKey;

impl Stamp<Call> for OwnKey {
    fn stamp(&self, (key, _): &mut Call) -> Option<IdempotencyKey> {
        Some(key.clone())
    }
}

impl Policy {
    /// Builds a [`Retrier`] with this policy's deadline, attempts, backoff, budget and window.
    ///
    /// `classify` judges the closure's errors. One that it passes over is taken to be transient
    /// and to have perhaps applied, so it is retried only if the work is keyed or repeatable.
    ///
    /// # Errors
    ///
    /// Names a setting that makes no sense.
    pub fn retrier(
        self,
        classify: impl Fn(&Error) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Result<Retrier, ConfigError> {
        self.check()?;
        let Rules { classifiers, routes, .. } = &self.rules;
        let http_only = "applies only to HTTP and gRPC, and not to a retrier";
        ConfigError::check(classifiers.is_empty(), "classifier", http_only)?;
        ConfigError::check(routes.is_empty(), "route", http_only)?;
        let protocol = Cloned::new()
            .safety(|&(_, safety): &Call| safety)
            .classifier(move |result| classify(result.err()?));
        let layers = self.layers(Plain, OwnKey, protocol.reported())?;
        Ok(Retrier { name: self.rules.name.into(), safety: Safety::Write, layers })
    }
}

impl Retrier {
    /// A retrier on the same budget, for closures that only read or are safe to repeat.
    #[must_use]
    pub fn safety(&self, safety: Safety) -> Self {
        Self { safety, ..self.clone() }
    }

    /// The dependency's budget, with its health and its dial.
    pub fn budget(&self) -> &Budget {
        self.layers.2.budget()
    }

    /// Calls `work` for each attempt, always with the same key. The key is random, unless an
    /// enclosing task, handler or retry makes it stable.
    ///
    /// The attempts may borrow what the closure captures, but not mutably: put that in a `Mutex`.
    ///
    /// # Errors
    ///
    /// The last attempt's error, with the call's outcome.
    pub async fn run<T, E: Into<BoxError>, F: Future<Output = Result<T, E>>>(
        &self,
        work: impl FnMut(IdempotencyKey) -> F,
    ) -> Result<T, Error> {
        let key = next_key(&[self.name.as_bytes()]);
        Ok(self.run_with(key, work).await?.response)
    }

    /// As [`run`](Self::run), under a key of your own, and with the report of a success too.
    ///
    /// # Errors
    ///
    /// The last attempt's error, with the call's outcome.
    pub async fn run_with<T, E: Into<BoxError>, F: Future<Output = Result<T, E>>>(
        &self,
        key: IdempotencyKey,
        work: impl FnMut(IdempotencyKey) -> F,
    ) -> Result<Reported<T>, Error> {
        // The value goes round the layers, so that one stack serves closures of every type.
        let (work, value) = (Mutex::new(work), Mutex::new(None));
        let attempt = service_fn(|(key, _): Call| {
            let attempt = lock(&work)(key);
            async { attempt.await.map(|done| *lock(&value) = Some(done)).map_err(Error::new) }
        });
        let mut services = self.layers.layer(attempt);
        let report = stack::call(services.ready().await?, (key, self.safety)).await?.report;
        let response = lock(&value).take().expect("an attempt succeeded");
        Ok(Reported { response, report })
    }
}
