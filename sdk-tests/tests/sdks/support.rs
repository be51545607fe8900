//! A mock API behind a faulty hop, and the checks that each SDK must pass.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::{sync::Notify, time};
use tower::service_fn;
use tower_steady::{BoxError, Outcome, with_report};
use tower_steady_test::{Fault, Proxy, Reply, serve};

/// Answers every request with `body`, and counts those that reach it.
pub fn api(body: &'static str, faults: Vec<Fault>) -> (Proxy, Arc<AtomicUsize>) {
    let handled = Arc::new(AtomicUsize::new(0));
    let counter = handled.clone();
    let service = service_fn(move |_| {
        counter.fetch_add(1, SeqCst);
        async move { Ok::<_, Infallible>(Response::new(body.to_owned())) }
    });
    (Proxy::to_service(service, faults), handled)
}

/// An error in a form that all three SDKs can read.
pub fn failure(status: u16) -> Reply {
    Reply::new(status).with_body(r#"{"message":"no","error":{"message":"no"}}"#)
}

/// One call of an SDK to the API at a URL.
pub trait Call: AsyncFn(String) -> Result<(), BoxError> {}
impl<F: AsyncFn(String) -> Result<(), BoxError>> Call for F {}

/// The faults that `call` gets past, once and three times in a row, with one effect.
pub async fn recoveries(body: &'static str, call: impl Call) -> Vec<String> {
    let statuses = [408, 409, 429, 500, 502, 503, 504, 529];
    let answers = statuses.map(|status| (status.to_string(), Fault::Answer(failure(status))));
    let limited = Fault::Answer(failure(403).with_header("retry-after", "0"));
    let others = [("403 with a wait".to_owned(), limited), ("reset".to_owned(), Fault::Reset)];
    let cases = answers.iter().chain(&others).flat_map(|fault| [(fault, 1), (fault, 3)]);
    let tries = cases.map(async |((name, fault), times)| {
        let (server, handled) = api(body, vec![fault.clone(); times]);
        let recovered = call(server.url("")).await.is_ok() && handled.load(SeqCst) == 1;
        recovered.then(|| format!("{name} x{times}"))
    });
    futures_util::future::join_all(tries).await.into_iter().flatten().collect()
}

/// The faults that an SDK gets past alone, but not over the stack.
pub async fn lost_recoveries(
    body: &'static str,
    alone: impl Call,
    steady: impl Call,
) -> Vec<String> {
    let (alone, steady) = tokio::join!(recoveries(body, alone), recoveries(body, steady));
    println!("alone: {alone:?}\nover the stack: {steady:?}");
    assert!(!alone.is_empty());
    alone.into_iter().filter(|fault| !steady.contains(fault)).collect()
}

/// Checks that the SDK gets past each of these faults only by applying a write twice whenever the
/// fault follows the work, and that the stack then reports doubt.
pub async fn are_unsafe(
    faults: &[String],
    body: &'static str,
    alone: impl Call,
    steady: impl Call,
) {
    for name in faults.iter().filter_map(|fault| fault.split(' ').next()) {
        let after_work =
            name.parse().map_or(Fault::DropReply, |it| Fault::ReplaceReply(failure(it)));
        assert!(!name.starts_with('4'), "a {name} comes before any work");
        let (server, handled) = api(body, vec![after_work.clone()]);
        assert!(alone(server.url("")).await.is_ok() && handled.load(SeqCst) == 2, "{name}");
        assert!(is_in_doubt(body, after_work, &steady).await, "{name}");
    }
}

/// Whether a write that meets `fault` after its work is applied once, and reported as unknown.
pub async fn is_in_doubt(body: &'static str, fault: Fault, write: impl Call) -> bool {
    let (server, handled) = api(body, vec![fault]);
    let heard = with_report(write(server.url(""))).await;
    heard.response.is_err() && heard.report.outcome.is_unknown() && handled.load(SeqCst) == 1
}

/// Checks the outcome of a write that is lost, refused or done.
pub async fn reports_each_outcome(body: &'static str, write: impl Call) {
    use tower_steady::{OutcomeExt, Report};

    assert!(is_in_doubt(body, Fault::DropReply, &write).await);
    let (server, _) = api(body, vec![Fault::DropReply, Fault::Answer(failure(422))]);
    let lost = write(server.url("")).await.unwrap_err();
    assert!(Report::find(&*lost).unwrap().outcome.is_unknown(), "{lost}");
    assert_eq!(with_report(write(server.url(""))).await.outcome(), Outcome::Failed);
    assert_eq!(with_report(write(server.url(""))).await.outcome(), Outcome::Succeeded);
}

/// Whether the stream that `open` gives has a second `event` after `seconds` of silence.
pub async fn holds_through<S: Stream<Item = Result<T, E>>, T, E>(
    seconds: u64,
    event: &'static str,
    open: impl AsyncFn(String) -> S,
) -> bool {
    let speak = Arc::new(Notify::new());
    let told = speak.clone();
    let server = serve(service_fn(move |_: Request<_>| {
        let told = told.clone();
        let events = stream::iter([()]).chain(stream::once(async move { told.notified().await }));
        let frames = events.map(move |()| Ok::<_, Infallible>(Frame::data(Bytes::from(event))));
        let head = Response::builder().header("content-type", "text/event-stream");
        async move { head.body(StreamBody::new(frames)) }
    }));
    let mut events = pin!(open(server.url("")).await);
    assert!(matches!(events.next().await, Some(Ok(_))));

    // The clock is paused only for the silence, in which no socket has anything to say.
    time::pause();
    let stayed_silent = time::timeout(Duration::from_secs(seconds), events.next()).await.is_err();
    time::resume();
    speak.notify_one();
    stayed_silent && matches!(events.next().await, Some(Ok(_)))
}
