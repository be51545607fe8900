//! Keyed POSTs through two gateways to nginx over HTTP/2, Node and gunicorn, while each part restarts.
//!
//! Each server has busy callers, and callers that pause for about its keep-alive time. nginx
//! forwards the same traffic to Node and gunicorn, for comparison. `STEADY_SOAK_SECONDS` sets the time.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ops::Range,
    sync::Mutex,
    time::{Duration, SystemTime},
};

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use itertools::{Itertools, iproduct};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep};
use tower_steady_tests::ms;

use crate::{servers::Server, streams::events, support::*};

/// Each lane has connections of its own. The first is busy, and each of the others has one caller.
const LANES: usize = 13;
const BUSY_CALLERS: usize = 4;
const RESTART_EVERY: Duration = Duration::from_millis(1_500);

struct Backend {
    name: &'static str,
    server: Server,
    /// In milliseconds, around the time at which it closes an idle connection.
    pauses: Range<u64>,
}

struct Order {
    name: String,
    backend: &'static str,
    by_nginx: bool,
    is_done: bool,
    answered_at: f64,
}

struct Soak {
    client: Client<HttpConnector, Body>,
    gateways: Mutex<[String; 2]>,
    nginx: Server,
    end: Instant,
}

impl Soak {
    fn gateway(&self, turn: usize) -> String {
        self.gateways.lock().unwrap()[turn % 2].clone()
    }

    async fn post(&self, address: &str, lane: &str, order: &str) -> Option<Response<()>> {
        let head = Request::post(format!("http://{address}/{lane}/orders/"));
        let head = head.header("idempotency-key", order).header("order", order);
        let response = self.client.request(head.body("amount=5".into()).unwrap()).await.ok()?;
        let (head, body) = response.into_parts();
        body.collect().await.ok().map(|_| Response::from_parts(head, ()))
    }

    /// Sends the order to each gateway in turn, until it is done or its outcome is unknown for good.
    async fn through_gateways(&self, lane: &str, order: &str, first: usize) -> bool {
        let start = Instant::now();
        for turn in first.. {
            match self.post(&self.gateway(turn), lane, order).await.as_ref().map(verdict) {
                Some((201, ..)) => break,
                Some((_, "unknown", "false")) => return false,
                other => assert!(start.elapsed() < PATIENCE, "{order}: {other:?}"),
            }
            sleep(ms(20)).await;
        }
        true
    }

    async fn call(&self, backend: &Backend, caller: usize, by_nginx: bool) -> Vec<Order> {
        let (mut random, mut orders) = (StdRng::seed_from_u64(caller as u64), Vec::new());
        let number = caller.saturating_sub(BUSY_CALLERS - 1);
        let lane = format!("{}{number}", backend.name);
        while Instant::now() < self.end {
            let name = format!("{lane}-{caller}-{by_nginx}-{}", orders.len());
            let is_done = if by_nginx {
                // nginx's 502 does not say whether the request arrived.
                let answer = self.post(&self.nginx.address().to_string(), &lane, &name).await;
                answer.is_some_and(|response| response.status() == 201)
            } else {
                // The pauses are a gateway's only if the same one takes each request.
                self.through_gateways(&lane, &name, caller).await
            };
            let answered_at = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
            orders.push(Order { name, backend: backend.name, by_nginx, is_done, answered_at });
            sleep(ms(random.random_range(if number == 0 {
                0..40
            } else {
                backend.pauses.clone()
            })))
            .await;
        }
        orders
    }

    async fn keep_a_stream_open(&self, lane: &str, turn: usize) {
        loop {
            let request = Request::get(format!("http://{}/{lane}/events", self.gateway(turn)));
            if let Ok(response) = self.client.request(request.body(().into()).unwrap()).await {
                _ = response.into_body().collect().await;
            }
            sleep(ms(100)).await;
        }
    }
}

fn gateway_file(backends: &[Backend], store: &str) -> String {
    let tables = iproduct!(backends, 0..LANES).map(|(Backend { name, server, .. }, lane)| {
        let more =
            format!("strip_prefix = true\nhttp2 = {}\ndedupe.store = '{store}'", *name == "nginx");
        table(&format!("{name}{lane}"), &format!("/{name}{lane}"), server.url(), &more)
    });
    "access_log = false\ndrain_delay = '500ms'\ndrain_timeout = '10s'\n".to_owned()
        + &tables.collect::<String>()
}

/// nginx as its manual sets it up to keep connections alive. It cannot forward over HTTP/2.
async fn nginx_in_front(backends: &[Backend]) -> Server {
    let lanes =
        || iproduct!(backends, 0..LANES).map(|(it, lane)| (format!("{}{lane}", it.name), it));
    let upstreams = lanes().map(|(lane, it)| {
        format!("upstream {lane} {{ server {}; keepalive 16; }}", it.server.address())
    });
    let locations =
        lanes().map(|(lane, _)| format!("location /{lane}/ {{ proxy_pass http://{lane}/; }}"));
    let (upstreams, locations) = (upstreams.collect::<String>(), locations.collect::<String>());
    let keep_alive = "proxy_http_version 1.1; proxy_set_header Connection '';";
    Server::nginx(|address| {
        format!("{keep_alive} {upstreams} server {{ listen {address}; {locations} }}")
    })
    .await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs nginx, Node and gunicorn"]
async fn nothing_is_doubled_or_sent_late_and_each_key_in_doubt_is_listed() {
    let seconds = env::var("STEADY_SOAK_SECONDS").map_or(8, |seconds| seconds.parse().unwrap());
    let (source, folder) = (events(Duration::from_secs(86_400)), tempfile::tempdir().unwrap());
    let streams = source.url("");
    let (nginx, node, gunicorn) = tokio::join!(
        Server::nginx_http2("keepalive_timeout 2s;", &streams),
        Server::node(2_000),
        Server::gunicorn()
    );
    let backends = [
        Backend { name: "nginx", server: nginx, pauses: 1_980..2_020 },
        // Node allows a second more than it says.
        Backend { name: "node", server: node, pauses: 2_980..3_020 },
        Backend { name: "gunicorn", server: gunicorn, pauses: 1_950..3_050 },
    ];
    let file = gateway_file(&backends, &format!("sqlite://{}/r.db", folder.path().display()));
    let mut gateways = [Gateway::start(&file).await, Gateway::start(&file).await];
    let soak = Soak {
        client: client(false),
        gateways: Mutex::new(gateways.each_ref().map(|it| it.address.clone())),
        nginx: nginx_in_front(&backends[1..]).await,
        end: Instant::now() + Duration::from_secs(seconds),
    };

    let mut draining = Vec::new();
    let restarts = async {
        for part in (0..5).cycle() {
            sleep(RESTART_EVERY).await;
            if let Some(backend) = backends.get(part) {
                backend.server.restart();
                continue;
            }
            let next = Gateway::start(&file).await;
            soak.gateways.lock().unwrap()[part - 3] = next.address.clone();
            let old = std::mem::replace(&mut gateways[part - 3], next);
            old.signal("TERM").await;
            draining.push(old);
        }
    };
    // One gateway has more streams open than nginx allows on a connection.
    let streams =
        (0..140).map(|_| ("nginx0", 0)).chain([("nginx0", 1), ("node0", 0), ("node0", 1)]);
    let streams = join_all(streams.map(|(lane, turn)| soak.keep_a_stream_open(lane, turn)));
    let callers = iproduct!(&backends, 0..BUSY_CALLERS + LANES - 1, [false, true]);
    let callers = callers.filter(|(backend, _, by_nginx)| !(*by_nginx && backend.name == "nginx"));
    let orders = tokio::select! {
        orders = join_all(callers.map(|(backend, caller, by_nginx)| soak.call(backend, caller, by_nginx))) => orders,
        () = restarts => unreachable!(),
        _ = streams => unreachable!(),
    };

    let effects = backends.iter().flat_map(|it| it.server.effects()).into_group_map();
    let (mut counts, mut unknown) = (BTreeMap::<_, [u32; 2]>::new(), BTreeSet::new());
    for Order { name, backend, by_nginx, is_done, answered_at } in orders.into_iter().flatten() {
        counts.entry((backend, by_nginx)).or_default()[usize::from(is_done)] += 1;
        match effects.get(&name).map(Vec::as_slice) {
            _ if by_nginx => continue,
            Some([_]) if is_done => continue,
            Some(&[time]) => assert!(time <= answered_at, "{name} was applied late"),
            None => assert!(!is_done, "{name} was lost"),
            Some(_) => panic!("{name} was doubled"),
        }
        unknown.insert(name);
    }
    for ((backend, by_nginx), [lost, done]) in counts {
        let (proxy, fate) = if by_nginx { ("nginx", "lost") } else { ("the gateways", "unknown") };
        println!("to {backend} through {proxy}: {done} done, {lost} {fate}");
        assert!(by_nginx || done > 10 * lost);
    }
    let listed = gateways[0].unresolved().await;
    assert_eq!(
        BTreeSet::from_iter(listed.iter().map(|it| it["key"].as_str().unwrap().to_owned())),
        unknown
    );
}
