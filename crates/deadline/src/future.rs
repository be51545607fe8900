use std::{
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use tower_steady_core::{BoxError, Error, Outcome, Report, Stop, internal::CallScope};
use tower_steady_internal::Timestamp;

use crate::{cover::LimitResponse, limits::Expiry};

/// How much later than a retry layer, whose report is fuller, a [`Role::Backstop`] ends the call.
const GRACE: Duration = Duration::from_millis(2);

pin_project! {
    /// The future of a [`DeadlineService`](crate::DeadlineService).
    #[derive(Debug)]
    pub struct ResponseFuture<F, C> {
        // `None` once the deadline has passed.
        #[pin]
        pub(crate) inner: Option<F>,
        pub(crate) role: Role,
        pub(crate) expiry: Option<Expiry>,
        pub(crate) scope: CallScope,
        pub(crate) cover: PhantomData<fn(C)>,
    }
}

/// What is left for this layer to do about its deadline.
#[derive(Debug)]
pub(crate) enum Role {
    /// A retry layer took the deadline. This one ends only what a layer in between keeps running.
    Backstop,
    /// No retry layer took the deadline, so this one enforces it.
    Enforces { polled: bool },
    /// The deadline passed before the call could start.
    Refused(Option<Error>),
}

impl<F, C, Res, E> Future for ResponseFuture<F, C>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
    C: LimitResponse<Res>,
{
    type Output = Result<C::Response, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let expiry = this.expiry.as_mut().expect("polled after completion");
        if let Some(inner) = this.inner.as_mut().as_pin_mut()
            && this.role.may_poll(expiry)
        {
            let _entered = this.scope.enter();
            if let Poll::Ready(result) = inner.poll(cx) {
                let expiry = this.expiry.take().and_then(Expiry::for_body);
                return Poll::Ready(result.map(|res| C::cover(res, expiry)).map_err(Error::new));
            }
        }
        let error = ready!(this.role.poll_error(expiry, cx));
        this.inner.set(None);
        Poll::Ready(Err(error))
    }
}

impl Role {
    /// Most transports send on the first poll, which a caller can put off past the deadline.
    #[inline]
    fn may_poll(&mut self, expiry: &Expiry) -> bool {
        if let Self::Enforces { polled: polled @ false } = self {
            *polled = Timestamp::now() < expiry.deadline.at;
            return *polled;
        }
        true
    }

    /// Ready when this layer must end the call.
    fn poll_error(&mut self, expiry: &mut Expiry, cx: &mut Context<'_>) -> Poll<Error> {
        let timed_out = match self {
            Self::Refused(error) => {
                return Poll::Ready(error.take().expect("polled after completion"));
            }
            Self::Enforces { polled: false } => expiry.deadline.timed_out(),
            Self::Enforces { polled: true } => ready!(expiry.poll_passed(true, Duration::ZERO, cx)),
            // A retry layer times each attempt's silence itself.
            Self::Backstop => ready!(expiry.poll_passed(false, GRACE, cx)),
        };
        let report = Report::new(Outcome::Unknown { key: None }, 1, Some(Stop::Deadline));
        Poll::Ready(Error::new(timed_out).with_report(report))
    }
}
