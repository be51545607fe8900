use std::time::Duration;

use tower_steady_core::layer::{Deadline, Moment};

use crate::{Activity, Expiry};

/// The limit when no deadline is set anywhere.
const IDLE_LIMIT: Duration = Duration::from_secs(30);

/// Tells a deadline layer what a request type has to say about time.
pub trait Cover<Req> {
    /// The request as the inner service takes it.
    type Request;

    /// Reads the request's own limits into `terms`.
    fn prepare(&self, request: Req, terms: &mut Terms) -> Self::Request;
}

/// Carries a call's deadline on into a response that is still arriving.
pub trait CoverResponse<Res> {
    /// The response as the caller gets it.
    type Response;

    /// Binds the rest of the response to `expiry`, unless the call opted out.
    fn cover(response: Res, expiry: Option<Expiry>) -> Self::Response;
}

/// The [`Cover`] for any request and response: the call ends when the inner future does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plain;

impl<Req> Cover<Req> for Plain {
    type Request = Req;

    #[inline]
    fn prepare(&self, request: Req, _: &mut Terms) -> Req {
        request
    }
}

impl<Res> CoverResponse<Res> for Plain {
    type Response = Res;

    #[inline]
    fn cover(response: Res, _: Option<Expiry>) -> Res {
        response
    }
}

/// The limits on one call. The soonest wins.
#[derive(Debug)]
pub struct Terms {
    /// The dependency's limit, which a route may replace.
    pub dependency: Option<Duration>,
    /// The caller's limit. Running out of it says nothing of the dependency's health.
    pub caller: Option<Duration>,
    /// Whether the deadline stops at the response's head, for streams that live on.
    pub head_only: bool,
    inherited: Option<Deadline>,
    pub(crate) upload: Option<Activity>,
}

impl Terms {
    #[inline]
    pub(crate) fn new(dependency: Option<Duration>) -> Self {
        let inherited = Deadline::inherited();
        Self { dependency, caller: None, head_only: false, inherited, upload: None }
    }

    /// Where the request's body reports progress, if this call has only an idle limit. Set the
    /// other fields first.
    #[doc(hidden)]
    pub fn watch_upload(&mut self) -> Option<Activity> {
        let idle = self.dependency.is_none() && self.caller.is_none() && self.inherited.is_none();
        self.upload = idle.then(Activity::default);
        self.upload.clone()
    }

    /// The deadline of a call that began at `start`.
    #[inline]
    pub(crate) fn deadline(&self, start: Moment) -> Deadline {
        let per_call =
            self.caller.map(|limit| Deadline::total(start, limit).soonest(self.inherited));
        let own = self.dependency.map(|limit| Deadline::total(start, limit));
        match (own, per_call.or(self.inherited)) {
            (Some(own), Some(callers)) if callers.at < own.at => callers,
            (Some(own), _) => own.own(),
            (None, Some(callers)) => callers,
            (None, None) => Deadline::idle(start, IDLE_LIMIT).own(),
        }
    }
}
