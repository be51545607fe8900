//! Following a gRPC response from its head to the status in its trailers.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Extensions, StatusCode};
use http_body::Frame;
use tower_steady_core::{BoxError, Report, Verdict, layer::lock};
use tower_steady_retry::Sequel;

use super::{Reply, Rules, collect, grpc::Rpc};

/// The report of a call that goes on after its head. The response's extensions hold one.
#[derive(Clone, Debug)]
pub(crate) struct Tail(Arc<Mutex<Sequel>>);

impl Tail {
    pub(crate) fn report(&self) -> Report {
        lock(&self.0).report()
    }
}

/// The body's hold on a [`Tail`]. Dropping it early gives the call up.
pub(crate) struct Watch {
    tail: Tail,
    rules: Arc<Rules>,
    rpc: Rpc,
    flowing: bool,
    ended: bool,
}

impl Watch {
    pub(super) fn start(
        sequel: Sequel,
        rules: Arc<Rules>,
        rpc: Rpc,
        head: &mut Extensions,
    ) -> Self {
        let tail = Tail(Arc::new(Mutex::new(sequel)));
        head.insert(tail.clone());
        Self { tail, rules, rpc, flowing: false, ended: false }
    }

    pub(crate) fn see(&mut self, next: Option<&Result<Frame<Bytes>, BoxError>>) {
        if self.ended {
            return;
        }
        let verdict: Verdict = match next.map(|frame| frame.as_ref().map(Frame::trailers_ref)) {
            Some(Ok(None)) => {
                if !std::mem::replace(&mut self.flowing, true) {
                    self.rpc.partial = true;
                    lock(&self.tail.0).flows();
                }
                return;
            }
            Some(Ok(Some(headers))) => {
                self.rpc.judge(&self.rules, Reply { status: StatusCode::OK, headers, body: &[] })
            }
            Some(Err(_)) | None => self.rpc.broken(&self.rules, collect::CUT),
        };
        self.ended = true;
        lock(&self.tail.0).end(verdict);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.ended {
            lock(&self.tail.0).abandon();
        }
    }
}
