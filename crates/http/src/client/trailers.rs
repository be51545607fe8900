//! Following a gRPC response from its head to the status in its trailers.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Extensions, StatusCode};
use http_body::Frame;
use tower_steady_core::{BoxError, Report, Verdict};
use tower_steady_internal::lock;
use tower_steady_retry::StreamCompletion;

use super::{
    call_log, collect,
    grpc::Rpc,
    rules::{Reply, Rules},
};
use crate::{body::FrameObserver, credentials::SignedWith};

/// The report of a call that goes on after its head. The response's extensions hold one.
#[derive(Clone, Debug)]
pub(crate) struct StreamReport(Arc<Mutex<StreamCompletion>>);

impl StreamReport {
    pub(crate) fn report(&self) -> Report {
        lock(&self.0).report()
    }
}

/// The body's hold on a [`StreamReport`]. Dropping it early gives the call up.
pub(super) struct TrailerWatcher {
    report: StreamReport,
    rules: Arc<Rules>,
    rpc: Rpc,
    signed: Option<SignedWith>,
    flowing: bool,
    ended: bool,
}

impl TrailerWatcher {
    pub(super) fn start(
        completion: StreamCompletion,
        rules: Arc<Rules>,
        rpc: Rpc,
        head: &mut Extensions,
    ) -> Self {
        let report = StreamReport(Arc::new(Mutex::new(completion)));
        head.insert(report.clone());
        Self { report, rules, rpc, signed: head.remove(), flowing: false, ended: false }
    }
}

impl FrameObserver for TrailerWatcher {
    fn see(&mut self, next: Option<&Result<Frame<Bytes>, BoxError>>) {
        if self.ended {
            return;
        }
        let verdict: Verdict = match next.map(|frame| frame.as_ref().map(Frame::trailers_ref)) {
            Some(Ok(None)) => {
                if !std::mem::replace(&mut self.flowing, true) {
                    self.rpc.partial = true;
                    lock(&self.report.0).data_arrived();
                }
                return;
            }
            Some(Ok(Some(headers))) => {
                // It is too late to resend this call, but the next one needs a new token.
                self.signed.as_ref().map(|it| it.is_replaced_after(StatusCode::OK, headers));
                let reply = Reply { status: StatusCode::OK, headers, body: &[] };
                let verdict = self.rpc.judge(&self.rules, reply);
                lock(&self.report.0).record(verdict, || call_log::record_status(headers));
                verdict
            }
            Some(Err(_)) | None => self.rpc.broken(&self.rules, collect::CUT),
        };
        self.ended = true;
        lock(&self.report.0).end(verdict);
    }
}

impl Drop for TrailerWatcher {
    fn drop(&mut self) {
        if !self.ended {
            lock(&self.report.0).abandon();
        }
    }
}
