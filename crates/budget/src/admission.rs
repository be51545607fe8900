//! The thin async side of the gate: one retry's wait, and its permit.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Poll, ready},
};

use tokio::time::sleep_until;
use tower_steady_core::{
    Stop,
    layer::{Ask, Permit, Signal},
};

use crate::{budget::Inner, gate::Ticket, waiters::Turn};

pub(crate) async fn admit(budget: Arc<Inner>, ask: Ask) -> Result<Box<dyn Permit>, Stop> {
    let mut waiting = Waiting { budget: &budget, ticket: Ticket::new(ask) };
    let mut alarm = pin!(sleep_until(ask.not_before));
    let turn = poll_fn(|cx| {
        let ticket = &mut waiting.ticket;
        loop {
            if let Poll::Ready(decision) =
                budget.with(|gate, now| gate.poll(now, ticket, cx.waker()))
            {
                return Poll::Ready(decision);
            }
            alarm.as_mut().reset(ticket.alarm);
            ready!(alarm.as_mut().poll(cx));
        }
    })
    .await?;
    drop(waiting);
    Ok(Box::new(InFlight { budget, turn, signal: Signal::Neutral }))
}

/// Gives up a retry's place if it is cancelled.
struct Waiting<'a> {
    budget: &'a Inner,
    ticket: Ticket,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.ticket.is_waiting() {
            self.budget.with(|gate, now| gate.leave(now, &mut self.ticket));
        }
    }
}

struct InFlight {
    budget: Arc<Inner>,
    turn: Turn,
    signal: Signal,
}

impl Permit for InFlight {
    fn finish(mut self: Box<Self>, signal: Signal) {
        self.signal = signal;
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.budget.with(|gate, now| gate.retry_ended(now, self.turn, self.signal));
    }
}
