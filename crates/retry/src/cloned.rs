use std::{fmt, marker::PhantomData, time::Duration};

use tower_steady_core::{Error, Report, Reported, Safety, Verdict, layer::AttachedKey};
use tower_steady_endpoints::Endpoint;

use crate::adapter::{Attempt, Judge, Replay};

type Classifier<Res> = Box<dyn Fn(Result<&Res, &Error>) -> Option<Verdict> + Send + Sync>;

/// The adapter for any request that is `Clone`.
///
/// Until told more, it takes each request for a write, each response for a success, and each
/// error for a transient failure that may have applied. So only keyed requests are retried.
pub struct Cloned<Req, Res, Out = Res> {
    safety: fn(&Req) -> Safety,
    classifiers: Vec<Classifier<Res>>,
    address: fn(&mut Req, &Endpoint),
    overlaps: bool,
    out: PhantomData<fn() -> Out>,
}

/// What a caller gets for a response: itself, or a [`Reported`].
pub trait Finish<Res> {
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
            classifiers: Vec::new(),
            address: |_, _| (),
            overlaps: true,
            out: PhantomData,
        }
    }

    /// Returns each response beside its report, as errors always are.
    pub fn reported(self) -> Cloned<Req, Res, Reported<Res>> {
        let Self { safety, classifiers, address, overlaps, .. } = self;
        Cloned { safety, classifiers, address, overlaps, out: PhantomData }
    }
}

impl<Req, Res, Out> Cloned<Req, Res, Out> {
    /// Says which requests are reads or are safe to repeat.
    pub fn safety(self, safety: fn(&Req) -> Safety) -> Self {
        Self { safety, ..self }
    }

    /// Says how to point a request at the endpoint that was chosen for it.
    pub fn address(self, address: fn(&mut Req, &Endpoint)) -> Self {
        Self { address, ..self }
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

impl<Req: Clone + 'static, Res, Out> Replay<Req> for Cloned<Req, Res, Out> {
    type Request = Req;
    type Saved = Req;

    #[inline]
    fn save(&self, request: Req) -> (Req, Safety) {
        let safety = (self.safety)(&request);
        (request, safety)
    }

    #[inline]
    fn build(&self, saved: &mut Req, _: Attempt) -> Option<Req> {
        Some(saved.clone())
    }

    fn address(&self, request: &mut Req, endpoint: &Endpoint) {
        (self.address)(request, endpoint);
    }

    fn can_overlap(&self, _: &Req) -> bool {
        self.overlaps
    }

    #[inline]
    fn carries(&self, saved: &mut Req, key: &AttachedKey) -> bool {
        key.is_on(saved)
    }
}

impl<Req: Clone + 'static, Res, Out: Finish<Res>> Judge<Req, Res> for Cloned<Req, Res, Out> {
    type Held = Res;
    type Response = Out;

    #[inline]
    fn hold(&self, _: &Req, response: Res) -> (Res, Option<Duration>) {
        (response, None)
    }

    #[inline]
    fn classify(&self, _: &Req, result: Result<&Res, &Error>) -> Verdict {
        let default =
            if result.is_ok() { Verdict::succeeded() } else { Verdict::unknown().transient() };
        self.classifiers.iter().find_map(|classify| classify(result)).unwrap_or(default)
    }

    #[inline]
    fn finish(&self, response: Res, report: Report) -> Out {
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
