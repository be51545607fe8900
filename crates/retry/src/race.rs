use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tower::Service;
use tower_steady_core::{
    BoxError,
    layer::{Ask, Moment, Timer},
};

use crate::{
    Judge, Replay,
    call::{Call, Judged},
    flight::Flight,
    launch::Launch,
};

/// The hedges of one read, running beside its first attempt.
pub(crate) struct Race<F, H> {
    flights: Vec<Pin<Box<Flight<F, H>>>>,
    /// When the next hedge is due, and how long after it the one that follows.
    next: Option<(Moment, Duration)>,
    launch: Option<Launch>,
    timer: Timer,
}

impl<F, H> Race<F, H> {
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
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>>,
{
    #[inline]
    pub(crate) fn start_race(&self) -> Option<Box<Race<S::Future, P::Held>>> {
        let hedge = self.policy().hedge.as_ref()?;
        hedge.covers(self.ledger.course.safety).then(|| {
            let next = hedge.delay().map(|delay| (self.ledger.course.started + delay, delay));
            Box::new(Race { flights: Vec::new(), next, launch: None, timer: Timer::default() })
        })
    }

    /// Sends hedges as they fall due, until one of them ends.
    pub(crate) fn poll_race(
        &mut self,
        race: &mut Race<S::Future, P::Held>,
        cx: &mut Context<'_>,
    ) -> Poll<Judged<P::Held>> {
        loop {
            for index in 0..race.flights.len() {
                if let Poll::Ready(judged) = self.poll_flight(race.flights[index].as_mut(), cx) {
                    race.flights.swap_remove(index);
                    return Poll::Ready(judged);
                }
            }
            let allowed = self.ledger.course.has_attempts_left(self.policy());
            let Some((due, delay)) = race.next.filter(|_| allowed) else { return Poll::Pending };
            ready!(race.timer.poll_until(due, cx));
            let now = Moment::now();
            if !self.config.protocol.can_hedge(&self.saved) {
                // The first attempt may yet send the rest of the body: look again, ever less often.
                let pause = (now - self.ledger.course.started).max(Duration::from_millis(1));
                let may_yet = self.config.protocol.can_rebuild(&self.saved);
                race.next = may_yet.then_some((now + pause, delay));
                continue;
            }
            let launch =
                race.launch.get_or_insert_with(|| self.ask(Ask::between(now.into(), now.into())));
            let launched = ready!(self.poll_launch(launch, cx));
            race.stop_hedging();
            if let Ok(flight) = launched {
                race.flights.push(Box::pin(flight));
                race.next = Some((now + delay, delay));
            }
        }
    }
}
