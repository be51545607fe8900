//! A server with a fixed pool of workers and a cached route is overloaded twofold, then pauses, and
//! then gets half the load that it can serve.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::Router;
use futures_util::{TryFutureExt, future::join_all};
use http::{Request, Uri};
use tokio::time::{Instant, sleep_until};
use tower::{
    BoxError, Layer, ServiceExt,
    load_shed::{LoadShed, error::Overloaded},
    service_fn,
    timeout::Timeout,
    util::BoxCloneService,
};
use tower_resilience_adaptive::{AdaptiveService, Aimd, Gradient2, Vegas};
use tower_steady::{Error, Policy, Stop, http::Body};
use tower_steady_internal::lock;

use crate::{CAPACITY, WORK, WORKERS, backend::serve, clients::transport};

const DEADLINE: Duration = Duration::from_secs(2);
/// The phases, in seconds. The server has half its load before the first and after the last.
const OVERLOAD: Range<f64> = 5.0..45.0;
const PAUSE: Range<f64> = 45.0..50.0;
const END: f64 = 100.0;
/// One call in this many goes to the cached route.
const CACHED: u32 = 5;

type Client = BoxCloneService<Request<Body>, (), BoxError>;

struct Call {
    /// When it was made, and when it ended.
    at: f64,
    ended: f64,
    is_cached: bool,
    result: Result<(), BoxError>,
}

pub(crate) async fn print() {
    println!(
        "| Client | Capacity served | From the tenth deadline | Last refusal | Last failure |"
    );
    println!("|---|--:|--:|--:|--:|");
    let plain = || Timeout::new(transport(), DEADLINE).map_response(drop).boxed_clone();
    macro_rules! wide {
        ($builder:expr) => {{
            let builder = $builder.initial_limit(20).min_limit(WORKERS as usize).max_limit(1_000);
            let algorithm = Arc::new(builder.build().expect("the limits are in order"));
            LoadShed::new(AdaptiveService::new(plain(), algorithm)).boxed_clone()
        }};
    }
    let stack = Policy::new("work").deadline(DEADLINE).build().expect("the policy is valid");
    let stack = stack.layer(transport());
    let steady = move |request: Request<Body>| stack.send(request).map_ok(drop).err_into();
    let clients = [
        ("hyper alone", plain()),
        ("tower-resilience, AIMD", wide!(Aimd::builder().latency_threshold(DEADLINE / 2))),
        ("tower-resilience, Vegas", wide!(Vegas::builder())),
        ("tower-resilience, Gradient2", wide!(Gradient2::builder())),
        ("tower-steady", service_fn(steady).boxed_clone()),
    ];
    let rows =
        clients.map(async |(name, client)| format!("| {name} {}", figures(&run(client).await)));
    join_all(rows).await.iter().for_each(|row| println!("{row}"));
    println!("\nThe last two are seconds from the end of the pause.");
}

async fn run(client: Client) -> Vec<Call> {
    let start = Instant::now();
    let time = move |seconds| start + Duration::from_secs_f64(seconds);
    let free_at = Arc::new(Mutex::new(vec![start; WORKERS as usize]));
    let address = serve(Router::new().fallback(move |uri: Uri| {
        let (mut free_at, mut done) = (lock(&free_at), Instant::now());
        let pause = time(PAUSE.start)..time(PAUSE.end);
        let after_pause = |at| if pause.contains(&at) { pause.end } else { at };
        if uri.path() != "/cached" {
            let soonest = free_at.iter_mut().min().expect("there are workers");
            *soonest = after_pause(done.max(*soonest)) + WORK;
            done = *soonest;
        }
        sleep_until(after_pause(done))
    }));

    let (mut at, mut calls) = (0.0, Vec::new());
    while at < END {
        sleep_until(time(at)).await;
        let is_cached = calls.len().is_multiple_of(CACHED as usize);
        let uri = format!("http://{address}/{}", if is_cached { "cached" } else { "work" });
        let call =
            client.clone().oneshot(Request::get(uri).body(Body::empty()).expect("it is valid"));
        calls.push(tokio::spawn(async move {
            let result = call.await;
            Call { at, ended: start.elapsed().as_secs_f64(), is_cached, result }
        }));
        let load = if (OVERLOAD.start..PAUSE.end).contains(&at) { 2.0 } else { 0.5 };
        at += f64::from(CACHED - 1) / f64::from(CACHED * CAPACITY) / load;
    }
    join_all(calls).await.into_iter().map(|call| call.expect("no call panics")).collect()
}

fn figures(calls: &[Call]) -> String {
    let served = |from| {
        let span = from..OVERLOAD.end;
        let worked = |it: &&Call| span.contains(&it.ended) && !it.is_cached && it.result.is_ok();
        let capacity = f64::from(CAPACITY) * (span.end - span.start);
        format!("{:.0}%", 100.0 * calls.iter().filter(worked).count() as f64 / capacity)
    };
    let last = |is_counted: fn(&BoxError) -> bool| {
        let last = calls.iter().rfind(|call| call.result.as_ref().is_err_and(is_counted));
        match last.map(|call| call.at) {
            None => "none".to_owned(),
            Some(at) if at > END - 1.0 => format!("over {:.0} s", END - PAUSE.end - 1.0),
            Some(at) => format!("{:.1} s", at - PAUSE.end),
        }
    };
    let refusal = last(|error| {
        let stop = error.downcast_ref::<Error>().and_then(|error| error.report().stop);
        error.is::<Overloaded>() || stop == Some(Stop::AtLimit)
    });
    let settled = served(OVERLOAD.start + 10.0 * DEADLINE.as_secs_f64());
    format!("| {} | {settled} | {refusal} | {} |", served(OVERLOAD.start), last(|_| true))
}
