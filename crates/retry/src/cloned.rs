use std::{any::Any, fmt, marker::PhantomData, time::Duration};

use tower_steady_core::{Error, Report, Reported, Safety, Verdict};

use crate::{
    adapter::{Attempt, Judge, Judgement, Replay, RequestInfo, RequestProgress},
    rate_limit::RateLimitKey,
};

type Classifier<Res> = Box<dyn Fn(Result<&Res, &Error>) -> Option<Verdict> + Send + Sync>;
/// Points a request at an endpoint, or returns `None` if the endpoint is of another type.
type Address<Req> = Box<dyn Fn(&mut Req, &dyn Any) -> Option<()> + Send + Sync>;

/// The adapter for any request that is `Clone`.
///
/// Until told more, it takes each request for a write, each response for a success, and each
/// error for a transient failure that may have applied. So only keyed requests are retried.
pub struct Cloned<Req, Res, Out = Res> {
    safety: fn(&Req) -> Safety,
    rate_limit_key: Option<fn(&Req) -> RateLimitKey>,
    classifiers: Vec<Classifier<Res>>,
    address: Option<Address<Req>>,
    overlaps: bool,
    out: PhantomData<fn() -> Out>,
}

/// What a caller gets for a response: itself, or a [`Reported`].
pub trait Finish<Res> {
    /// Makes the caller's response from the call's last response and its report.
    fn finish(response: Res, report: Report) -> Self;
}

impl<Res> Finish<Res> for Res {
    #[inline]
    fn finish(response: Res, _: Report) -> Self {
        response
    }
}

impl<Res> Finish<Res> for Reported<Res> {
    #[inline]
    fn finish(response: Res, report: Report) -> Self {
        Self { response, report }
    }
}

impl<Req, Res> Cloned<Req, Res> {
    /// The adapter with those defaults.
    pub fn new() -> Self {
        Self {
            safety: |_| Safety::Write,
            rate_limit_key: None,
            classifiers: Vec::new(),
            address: None,
            overlaps: true,
            out: PhantomData,
        }
    }

    /// Returns each response beside its report, as errors always are.
    pub fn reported(self) -> Cloned<Req, Res, Reported<Res>> {
        let Self { safety, rate_limit_key, classifiers, address, overlaps, .. } = self;
        Cloned { safety, rate_limit_key, classifiers, address, overlaps, out: PhantomData }
    }
}

impl<Req, Res, Out> Cloned<Req, Res, Out> {
    /// Says which requests are reads or are safe to repeat.
    pub fn safety(self, safety: fn(&Req) -> Safety) -> Self {
        Self { safety, ..self }
    }

    /// Splits the layer's [`RateLimit`](crate::RateLimit) by each request's `key`.
    pub fn rate_limit_key(self, key: fn(&Req) -> RateLimitKey) -> Self {
        Self { rate_limit_key: Some(key), ..self }
    }

    /// Says how to point a request at the endpoint that was chosen for it. With `Endpoints`, `E` is
    /// `Endpoint`.
    pub fn address<E: 'static>(self, address: fn(&mut Req, &E)) -> Self
    where
        Req: 'static,
    {
        let address: Address<Req> =
            Box::new(move |request, any| any.downcast_ref().map(|to| address(request, to)));
        Self { address: Some(address), ..self }
    }

    /// Cancels an attempt that has timed out before its retry is sent, for work that holds
    /// something which the retry needs. Otherwise both run, and the first success wins.
    pub fn one_at_a_time(self) -> Self {
        Self { overlaps: false, ..self }
    }

    /// Adds a classifier. They are asked in order, and one that returns `None` passes.
    pub fn classifier(
        mut self,
        classifier: impl Fn(Result<&Res, &Error>) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        self.classifiers.push(Box::new(classifier));
        self
    }
}

impl<Req: Clone, Res, Out> Replay<Req> for Cloned<Req, Res, Out> {
    type Request = Req;
    type Saved = Req;

    #[inline]
    fn save(&self, request: Req) -> (Req, RequestInfo) {
        let mut info = RequestInfo::new((self.safety)(&request));
        info.rate_limit_key = self.rate_limit_key.map(|key| key(&request));
        (request, info)
    }

    #[inline]
    fn build(&self, saved: &mut Req, attempt: Attempt<'_>) -> Option<Req> {
        let mut request = saved.clone();
        if let (Some(address), Some(endpoint)) = (&self.address, attempt.endpoint) {
            address(&mut request, endpoint)?;
        }
        Some(request)
    }

    fn progress(&self, _: &Req) -> RequestProgress {
        RequestProgress { is_exclusive: !self.overlaps, ..RequestProgress::default() }
    }
}

impl<Req: Clone, Res, Out: Finish<Res>> Judge<Req, Res> for Cloned<Req, Res, Out> {
    type Held = Res;
    type Response = Out;

    #[inline]
    fn hold(&self, _: &Req, response: Res) -> (Res, Option<Duration>) {
        (response, None)
    }

    #[inline]
    fn classify(&self, _: &Req, result: Result<&Res, &Error>) -> Judgement {
        let default =
            if result.is_ok() { Verdict::succeeded() } else { Verdict::unknown().transient() };
        self.classifiers.iter().find_map(|classify| classify(result)).unwrap_or(default).into()
    }

    #[inline]
    fn finish(&self, _: &Req, response: Res, report: Report) -> Out {
        Out::finish(response, report)
    }
}

impl<Req, Res> Default for Cloned<Req, Res> {
    fn default() -> Self {
        Self::new()
    }
}

impl<Req, Res, Out> fmt::Debug for Cloned<Req, Res, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cloned")
            .field("classifiers", &self.classifiers.len())
            .finish_non_exhaustive()
    }
}
