use std::{fmt, time::Duration};

use tower_steady_core::{Error, Report, Reported, Safety, Verdict};

use crate::{Judge, Replay};

type Classifier<Res> = Box<dyn Fn(Result<&Res, &Error>) -> Option<Verdict> + Send + Sync>;

/// The protocol for any request that is `Clone`.
///
/// Until told more, it takes each request for a write, each response for a success, and each
/// error for a transient failure that may have applied. So only keyed requests are retried.
pub struct Cloned<Req, Res, Out = Res> {
    safety: fn(&Req) -> Safety,
    classifiers: Vec<Classifier<Res>>,
    finish: fn(Res, Report) -> Out,
}

impl<Req, Res> Cloned<Req, Res> {
    /// The protocol with those defaults.
    pub fn new() -> Self {
        Self { safety: |_| Safety::Write, classifiers: Vec::new(), finish: |response, _| response }
    }

    /// Returns each response beside its report, as errors always are.
    pub fn reported(self) -> Cloned<Req, Res, Reported<Res>> {
        let finish = |response, report| Reported { response, report };
        Cloned { safety: self.safety, classifiers: self.classifiers, finish }
    }
}

impl<Req, Res, Out> Cloned<Req, Res, Out> {
    /// Says which requests are reads or are safe to repeat.
    pub fn safety(self, safety: fn(&Req) -> Safety) -> Self {
        Self { safety, ..self }
    }

    /// Adds a classifier. They are asked in order, and one that returns `None` passes.
    pub fn classify(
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
    fn convert(&self, request: Req) -> Req {
        request
    }

    #[inline]
    fn save(&self, request: &mut Req) -> (Req, Safety) {
        (request.clone(), (self.safety)(request))
    }

    fn rebuild(&self, saved: &mut Req) -> Option<Req> {
        Some(saved.clone())
    }
}

impl<Req: Clone, Res, Out> Judge<Req, Res> for Cloned<Req, Res, Out> {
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
        (self.finish)(response, report)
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
