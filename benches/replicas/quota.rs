//! 5,000 calls to a server that allows 50 requests in any second, and answers the rest with 429.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::Router;
use futures_util::{StreamExt, future::join_all, stream};
use http::{Request, StatusCode, header::RETRY_AFTER};
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_steady::{Policy, RateLimit, http::Body};
use tower_steady_internal::lock;

use crate::{backend::serve, clients::transport};

const QUOTA: u32 = 50;
const CALLS: usize = 5_000;
const AT_ONCE: usize = 100;
const SECOND: Duration = Duration::from_secs(1);
const LATENCY: Duration = Duration::from_millis(20);
/// A request that arrives this soon after a 429 was sent before the client had read it.
const ON_THE_WAY: Duration = Duration::from_millis(5);

#[derive(Default)]
struct Server {
    /// When the requests of the last second were accepted.
    accepted: VecDeque<Instant>,
    /// The first 429 of the latest wait.
    told_to_wait: Option<Instant>,
    requests: u32,
    throttled: u32,
    during_wait: u32,
}

impl Server {
    fn admit(&mut self, now: Instant) -> bool {
        self.told_to_wait.take_if(|at| now - *at >= SECOND);
        self.requests += 1;
        self.during_wait += u32::from(self.told_to_wait.is_some_and(|at| now - at > ON_THE_WAY));
        self.accepted.retain(|&at| now - at < SECOND);
        let fits = self.accepted.len() < QUOTA as usize;
        if fits {
            self.accepted.push_back(now);
        } else {
            self.throttled += 1;
            self.told_to_wait.get_or_insert(now);
        }
        fits
    }
}

pub(crate) async fn print() {
    println!("| Declared | Calls failed | 429s | Quota used | Sent during a `Retry-After` |");
    println!("|---|--:|--:|--:|--:|");
    let rows = join_all([None, Some(QUOTA), Some(2 * QUOTA)].map(run)).await;
    rows.iter().for_each(|row| println!("{row}"));
}

async fn run(declared: Option<u32>) -> String {
    let server = Arc::<Mutex<Server>>::default();
    let shared = server.clone();
    let address = serve(Router::new().fallback(async move || {
        if !lock(&shared).admit(Instant::now()) {
            return Err((StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")]));
        }
        sleep(LATENCY).await;
        Ok(())
    }));
    let limit = declared.map(|rate| RateLimit::per_second(rate).expect("it is above zero"));
    let policy = limit.into_iter().fold(Policy::new("search"), Policy::rate_limit);
    let client = policy.build().expect("the policy is valid").layer(transport());

    let start = Instant::now();
    let request = || Request::get(format!("http://{address}/")).body(Body::empty());
    let calls = stream::iter(0..CALLS).map(|_| client.send(request().expect("it is valid")));
    let succeeded = calls.buffer_unordered(AT_ONCE).filter(|result| {
        std::future::ready(result.as_ref().is_ok_and(|response| response.status().is_success()))
    });
    let succeeded = succeeded.count().await;

    let Server { requests, throttled, during_wait, .. } = *lock(&server);
    format!(
        "| {} | {} | {:.2}% | {:.1}% | {during_wait} |",
        declared.map_or("Nothing".into(), |rate| format!("{rate} a second")),
        CALLS - succeeded,
        100.0 * f64::from(throttled) / f64::from(requests),
        100.0 * succeeded as f64 / start.elapsed().as_secs_f64().ceil() / f64::from(QUOTA),
    )
}
