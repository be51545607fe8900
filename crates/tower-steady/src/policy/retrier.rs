use std::{
    fmt::Display,
    sync::{Arc, Mutex},
    time::Duration,
};

use tower::service_fn;
use tower_steady_budget::Budget;
use tower_steady_core::{
    BoxError, ConfigError, Error, IdempotencyKey, Reported, Safety, Verdict,
    internal::{CallKey, CallScope, CallSettings, next_key},
};
use tower_steady_deadline::{CallLimits, IdleLimit};
use tower_steady_internal::{Timestamp, lock};
use tower_steady_retry::{Cloned, RequestInfo, RetryLayer, internal::start_call};

use super::Policy;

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
    deadline: Option<Duration>,
    idle: IdleLimit,
    dedupe_window: Option<Duration>,
    budget: Budget,
    retry: Arc<RetryLayer<Cloned<IdempotencyKey, (), Reported<()>>>>,
}

impl Policy {
    /// Builds a [`Retrier`] with this policy's deadline, attempts, backoff, budget and window.
    ///
    /// `classify` judges the closure's errors. One that it passes over is taken to be transient
    /// and to have perhaps applied, so it is retried only if the work is keyed or repeatable.
    /// [`Retrier`] has an example.
    ///
    /// # Errors
    ///
    /// Names a setting that makes no sense.
    pub fn retrier(
        self,
        classify: impl Fn(&Error) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Result<Retrier, ConfigError> {
        self.check()?;
        #[cfg(feature = "http")]
        {
            let http_only = "applies only to HTTP and gRPC, and not to a retrier";
            ConfigError::check(self.rules.classifiers.is_empty(), "classifier", http_only)?;
            ConfigError::check(self.endpoints.is_none(), "endpoints", http_only)?;
            ConfigError::check(self.rules.routes.is_empty(), "route", http_only)?;
            ConfigError::check(self.rules.preset.is_none(), "preset", http_only)?;
            let is_whole = self.rules.rate_limit_header.is_none();
            ConfigError::check(is_whole, "rate_limit_header", http_only)?;
        }
        let adapter =
            Cloned::new().one_at_a_time().classifier(move |result| classify(result.err()?));
        let (retry, budget) = self.retries(adapter.reported())?;
        let Self { name, deadline, idle_timeout, dedupe_window, .. } = self;
        Ok(Retrier {
            name: name.into(),
            safety: Safety::Write,
            deadline,
            idle: idle_timeout.map(IdleLimit::Always).unwrap_or_default(),
            dedupe_window,
            budget,
            retry: Arc::new(retry),
        })
    }
}

impl Retrier {
    /// A retrier on the same budget, for closures that only read or are safe to repeat.
    #[must_use]
    pub fn safety(&self, safety: Safety) -> Self {
        Self { safety, ..self.clone() }
    }

    /// A retrier on the same budget that uses the part of the rate limit which belongs to `key`,
    /// such as one tenant's.
    #[must_use]
    pub fn rate_limit_key(&self, key: impl Display) -> Self {
        let part = self.retry.declared_rate_limit().map(|limit| limit.for_key(key));
        let retry = part.into_iter().fold(RetryLayer::clone(&self.retry), RetryLayer::rate_limit);
        Self { retry: Arc::new(retry), ..self.clone() }
    }

    /// The dependency's budget, with its health and its dial.
    pub fn budget(&self) -> &Budget {
        &self.budget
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
        // The closure's value is kept outside the driver, so that one retrier serves closures of
        // every type.
        let (work, value) = (Mutex::new(work), Mutex::new(None));
        let attempt = service_fn(|key| {
            let attempt = lock(&work)(key);
            async { attempt.await.map(|done| *lock(&value) = Some(done)).map_err(Error::new) }
        });
        let (now, limits) =
            (Timestamp::now(), CallLimits::new(self.deadline, self.idle, CallScope::current()));
        let settings = CallSettings {
            timing: Some(limits.timing(now, limits.deadline(now))),
            key: Some(CallKey { key: key.clone(), window: self.dedupe_window, reader: None }),
            budget: Some((self.budget.clone().into(), None)),
        };
        let request = (key, RequestInfo::new(self.safety));
        let call = start_call(self.retry.clone(), attempt, request, settings, limits.scope);
        let report = call.await?.report;
        let response = lock(&value).take().expect("an attempt succeeded");
        Ok(Reported { response, report })
    }
}
