use std::{
    fmt,
    sync::{Mutex, PoisonError},
};

use bytes::Bytes;
use http::{HeaderMap, Request};
use tokio::{sync::watch, time::Instant};

use crate::Fault;

/// One request, as it arrived.
#[derive(Clone)]
#[non_exhaustive]
pub struct Seen<R = Request<Bytes>> {
    /// The request. An HTTP body holds what has arrived so far, up to 16 MiB.
    pub request: R,
    /// What was done to it.
    pub fault: Fault,
    /// When it arrived.
    pub at: Instant,
}

impl Seen {
    /// The first value of the header called `name`, if it is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.request.headers().get(name)?.to_str().ok()
    }

    /// The trailers that ended the body.
    pub fn trailers(&self) -> Option<&HeaderMap> {
        self.request.extensions().get()
    }
}

/// Leaves out the request, which may hold credentials.
impl<R> fmt::Debug for Seen<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fault, at, .. } = self;
        f.debug_struct("Seen").field("fault", fault).field("at", at).finish_non_exhaustive()
    }
}

/// The faults still to come, and the requests so far.
pub(crate) struct Script<R> {
    faults: Mutex<Box<dyn Iterator<Item = Fault> + Send>>,
    log: watch::Sender<Vec<Seen<R>>>,
}

impl<R: Clone> Script<R> {
    pub(crate) fn new(faults: impl Iterator<Item = Fault> + Send + 'static) -> Self {
        Self { faults: Mutex::new(Box::new(faults)), log: watch::Sender::default() }
    }

    pub(crate) fn replace(&self, faults: impl Iterator<Item = Fault> + Send + 'static) {
        *self.faults.lock().unwrap_or_else(PoisonError::into_inner) = Box::new(faults);
    }

    /// Logs `request`, and gives its place in the log and its fault.
    pub(crate) fn admit(&self, request: R) -> (usize, Fault) {
        // Held to the end, so that the log keeps the script's order.
        let mut faults = self.faults.lock().unwrap_or_else(PoisonError::into_inner);
        let fault = faults.next().unwrap_or(Fault::Pass);
        let place = self.log.borrow().len();
        let seen = Seen { request, fault: fault.clone(), at: Instant::now() };
        self.log.send_modify(|log| log.push(seen));
        (place, fault)
    }

    pub(crate) fn amend(&self, place: usize, change: impl FnOnce(&mut R)) {
        self.log.send_modify(|log| change(&mut log[place].request));
    }

    pub(crate) fn seen(&self) -> Vec<Seen<R>> {
        self.log.borrow().clone()
    }

    pub(crate) async fn wait_for(&self, count: usize) {
        // `self` holds the sender, so the channel cannot close.
        _ = self.log.subscribe().wait_for(|log| log.len() >= count).await;
    }
}

impl<R> fmt::Debug for Script<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Script").field("seen", &self.log.borrow().len()).finish_non_exhaustive()
    }
}
