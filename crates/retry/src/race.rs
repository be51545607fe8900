use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tower::Service;
use tower_steady_core::{
    BoxError, Error,
    layer::{Ask, Moment, Timer},
};

use crate::{
    Judge, Replay,
    call::Call,
    flight::{Flight, Judged, Plan},
    launch::Launch,
};

/// The hedges of one read, running beside its first attempt.
pub(crate) struct Race<S, F, H> {
    flights: Vec<(Pin<Box<Flight<F, H>>>, Plan)>,
    /// When the next hedge is due, and how long after it the one that follows.
    next: Option<(Moment, Duration)>,
    launch: Option<Launch<S>>,
    timer: Timer,
}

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
    pub(crate) fn start_race(&self) -> Option<Box<Race<S, S::Future, P::Held>>> {
        let hedge = self.policy().hedge.as_ref()?;
        hedge.covers(self.ledger.course.safety).then(|| {
            let next = hedge.delay().map(|delay| (self.ledger.course.started + delay, delay));
            Box::new(Race { flights: Vec::new(), next, launch: None, timer: Timer::default() })
        })
    }

    /// Has a hedge's plan stand in the ledger while `work` runs.
    fn with_plan<R>(&mut self, plan: &mut Plan, work: impl FnOnce(&mut Self) -> R) -> R {
        mem::swap(&mut self.ledger.plan, plan);
        let result = work(self);
        mem::swap(&mut self.ledger.plan, plan);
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
                let (flight, plan) = &mut race.flights[index];
                let polled = self.with_plan(plan, |call| call.poll_flight(flight.as_mut(), cx));
                if let Poll::Ready(result) = polled {
                    return Poll::Ready((result, race.flights.swap_remove(index).1.judged()));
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
            let mut plan = Plan::default();
            let launched = ready!(self.with_plan(&mut plan, |call| call.poll_launch(launch, cx)));
            race.stop_hedging();
            if let Ok(flight) = launched {
                race.flights.push((Box::pin(flight), plan));
                race.next = Some((now + delay, delay));
            }
        }
    }
}
