use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tower::Service;
use tower_steady_core::{
    BoxError, Error,
    layer::{Ask, Enclosure, Moment, Timer},
};

use crate::{
    Judge, Replay,
    call::Call,
    flight::{Flight, Judged, Plan},
    launch::Launch,
};

/// The hedges of one read, running beside its first attempt.
pub(crate) struct Race<S, F, H> {
    flights: Vec<Rival<F, H>>,
    /// When the next hedge is due, and how long after it the one that follows.
    next: Option<(Moment, Duration)>,
    launch: Option<Launch<S>>,
    timer: Timer,
}

type Rival<F, H> = (Pin<Box<Flight<F, H>>>, Own);

/// What a hedge does not share with the attempt beside it.
type Own = (Plan, Enclosure);

impl<S, F, H> Race<S, F, H> {
    pub(crate) fn has_flights(&self) -> bool {
        !self.flights.is_empty()
    }

    pub(crate) fn stop_hedging(&mut self) {
        (self.next, self.launch) = (None, None);
    }
}

impl<S, P, Req> Call<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    #[inline]
    #[expect(clippy::type_complexity, reason = "an alias would need the same parameters")]
    pub(crate) fn start_race(&self) -> Option<Box<Race<S, S::Future, P::Held>>> {
        let hedge = self.policy().hedge.as_ref()?;
        hedge.covers(self.ledger.course.safety).then(|| {
            let next = hedge.delay().map(|delay| (self.ledger.course.started + delay, delay));
            Box::new(Race { flights: Vec::new(), next, launch: None, timer: Timer::default() })
        })
    }

    /// Has a hedge's own parts stand in the ledger while `work` runs.
    fn as_hedge<R>(&mut self, own: &mut Own, work: impl FnOnce(&mut Self) -> R) -> R {
        let mut swap = |call: &mut Self| {
            mem::swap(&mut call.ledger.plan, &mut own.0);
            mem::swap(&mut call.ledger.enclosure, &mut own.1);
        };
        swap(self);
        let result = work(self);
        swap(self);
        result
    }

    /// Sends hedges as they fall due, until one of them ends.
    pub(crate) fn poll_race(
        &mut self,
        race: &mut Race<S, S::Future, P::Held>,
        cx: &mut Context<'_>,
    ) -> Poll<(Result<P::Held, Error>, Judged)> {
        loop {
            for index in 0..race.flights.len() {
                let (flight, own) = &mut race.flights[index];
                let mut landing = None;
                _ = self.as_hedge(own, |call| call.poll_flight(flight.as_mut(), cx, &mut landing));
                if let Some(result) = landing {
                    return Poll::Ready((result, race.flights.swap_remove(index).1.0.judged()));
                }
            }
            let allowed = self.ledger.course.has_attempts_left(self.policy());
            let Some((due, delay)) = race.next.filter(|_| allowed) else { return Poll::Pending };
            ready!(race.timer.poll_until(due, cx));
            let now = Moment::now();
            if !self.protocol().can_hedge(&self.saved) {
                // The first attempt may yet send the rest of the body: look again, ever less often.
                let pause = (now - self.ledger.course.started).max(Duration::from_millis(1));
                let may_yet = self.protocol().can_rebuild(&self.saved);
                race.next = may_yet.then_some((now + pause, delay));
                continue;
            }
            let launch =
                race.launch.get_or_insert_with(|| self.ask(Ask::between(now.into(), now.into())));
            let mut own = (Plan::default(), self.ledger.enclosure.copy());
            let launched = ready!(self.as_hedge(&mut own, |call| call.poll_launch(launch, cx)));
            race.stop_hedging();
            if let Ok(flight) = launched {
                race.flights.push((Box::pin(flight), own));
                race.next = Some((now + delay, delay));
            }
        }
    }
}
