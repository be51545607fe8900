//! Each default limit, met exactly and then passed by far, in bounded memory and time.

mod client;
mod files;
mod server;
mod test_kit;

use std::{
    convert::Infallible,
    io::{self, Write},
    iter, process,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::runtime::Builder;
use tower_steady::http::Body;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const DAY: Duration = Duration::from_secs(86_400);
/// Each case takes a few seconds at most, so only a hang or quadratic work comes near this.
const TIME_CAP: Duration = Duration::from_secs(120);

/// Runs `test` on a paused clock, and fails if the heap ever grows by more than `memory`, or if it
/// outlasts [`TIME_CAP`].
fn capped(memory: usize, test: impl Future<Output = ()>) {
    let (_running, ended) = mpsc::channel::<()>();
    let name = thread::current().name().unwrap_or_default().to_owned();
    thread::spawn(move || {
        if ended.recv_timeout(TIME_CAP) == Err(RecvTimeoutError::Timeout) {
            // A thread cannot be stopped, and what the harness has captured would be lost.
            _ = writeln!(io::stderr(), "{name} is still running after {TIME_CAP:?}");
            process::exit(1);
        }
    });
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let heap = allocation_counter::measure(|| runtime.block_on(test));
    assert!(heap.bytes_max <= memory as u64, "{heap:?}");
}

/// A body of unknown length, whose frames are allocated as they are read.
fn streamed(size: usize) -> Body {
    let sizes = iter::repeat_n(32 * KIB, size / (32 * KIB)).chain([size % (32 * KIB)]);
    let frames = sizes.map(|size| Ok::<_, Infallible>(Frame::data(Bytes::from(vec![0; size]))));
    Body::new(StreamBody::new(stream::iter(frames)))
}

async fn length(body: impl http_body::Body<Data = Bytes, Error: std::fmt::Debug>) -> usize {
    let (mut body, mut length) = (Box::pin(body), 0);
    while let Some(frame) = body.frame().await {
        length += frame.unwrap().data_ref().map_or(0, Bytes::len);
    }
    length
}
