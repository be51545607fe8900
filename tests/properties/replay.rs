//! Streamed request bodies under retries: random frames, pauses, trailers, errors and limits, with
//! earlier attempts still reading while later ones begin.

use std::{
    io, mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response, header::ETAG};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use rand::{RngExt, seq::IndexedRandom};
use tokio::{task::JoinHandle, time::sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{OutcomeExt, Policy, Stop, http::Body};

use crate::{Dice, cases};

#[derive(Debug, Default, PartialEq)]
struct Content {
    data: Vec<u8>,
    trailers: Option<HeaderMap>,
    fails: bool,
}

fn pause(dice: &mut Dice, longest: u64) -> Duration {
    Duration::from_millis(if dice.random() { 0 } else { dice.random_range(0..longest) })
}

fn source(dice: &mut Dice) -> (Body, Content) {
    let (mut content, mut frames) = (Content::default(), Vec::new());
    for _ in 0..dice.random_range(0..8) {
        let size = *[0, 1, 7, 100].choose(dice).unwrap();
        let data: Bytes = (0..size).map(|_| dice.random::<u8>()).collect();
        content.data.extend_from_slice(&data);
        frames.push(Ok(Frame::data(data)));
    }
    match dice.random_range(0..5) {
        0 => {
            content.fails = true;
            frames.push(Err(io::Error::other("the source broke")));
        }
        1 | 2 => {
            let trailers = HeaderMap::from_iter([(ETAG, dice.random::<u32>().into())]);
            frames.push(Ok(Frame::trailers(content.trailers.insert(trailers).clone())));
        }
        _ => {}
    }
    let timed: Vec<_> = frames.into_iter().map(|frame| (pause(dice, 60), frame)).collect();
    let frames = stream::iter(timed).then(async |(pause, frame)| {
        sleep(pause).await;
        frame
    });
    (Body::new(StreamBody::new(frames)), content)
}

/// Reads as hyper does, which trusts `is_end_stream`. It gives up after `most` frames.
async fn read(mut body: Body, pause: Duration, most: usize) -> Content {
    let mut content = Content::default();
    for _ in 0..most {
        sleep(pause).await;
        match if body.is_end_stream() { None } else { body.frame().await } {
            None => return content,
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => content.data.extend_from_slice(&data),
                Err(frame) => content.trailers = frame.into_trailers().ok(),
            },
            Some(Err(_)) => break,
        }
    }
    Content { fails: true, ..content }
}

#[tokio::test(start_paused = true)]
async fn every_attempt_gets_the_whole_body_or_an_error() {
    let (mut replayed, mut refused) = (0, 0);
    for mut dice in cases(2000) {
        let (body, sent) = source(&mut dice);
        let limit = *[0, 7, 8, 107, 300, 1 << 20].choose(&mut dice).unwrap();
        let policy = Policy::new("uploads").seeded(dice.random()).max_attempts(4);
        let policy = policy.replay_limits(limit, 1 << 20);
        let readers = Arc::<Mutex<Vec<JoinHandle<Content>>>>::default();
        let (started, dice) = (readers.clone(), Arc::new(Mutex::new(dice)));
        let transport = service_fn(move |request: Request<Body>| {
            let (dice, mut started) = (&mut *dice.lock().unwrap(), started.lock().unwrap());
            let accepts = started.len() == 3 || dice.random_ratio(1, 4);
            let most = if accepts || dice.random() { usize::MAX } else { dice.random_range(0..6) };
            started.push(tokio::spawn(read(request.into_body(), pause(dice, 80), most)));
            let answer_after = pause(dice, 200);
            async move {
                sleep(answer_after).await;
                Response::builder().status(if accepts { 200 } else { 503 }).body(String::new())
            }
        });

        let request = Request::put("/").body(body).unwrap();
        let report = policy.build().unwrap().layer(transport).oneshot(request).await.report();
        let mut readers = mem::take(&mut *readers.lock().unwrap());
        if report.stop.is_none() {
            replayed += u32::from(readers.len() > 1);
            let accepted = readers.pop().unwrap().await.unwrap();
            assert_eq!(accepted, sent, "the attempt that was accepted");
        } else {
            refused += 1;
            assert_eq!(report.stop, Some(Stop::BodyNotReplayable));
            assert!(sent.fails || sent.data.len() > limit, "it fits, and was not sent again");
        }
        for reader in readers {
            let got = reader.await.unwrap();
            assert!(got == sent || got.fails && sent.data.starts_with(&got.data), "{got:?}");
        }
    }
    assert!(replayed > 0 && refused > 0);
}
