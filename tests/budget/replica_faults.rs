//! Replicas that look better than they are, addresses that do not work, and generated mixes of
//! faults beside round robin.

use std::{
    future::{pending, ready},
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::{Method, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Layer, service_fn};
use tower_steady::{Endpoint, Endpoints, Policy, http::Body};
use tower_steady_internal::lock;

use crate::{
    replicas::{THREE, ejected, policy, run, sent_to},
    support::ms,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    Refuses,
    /// Answers this status in a millisecond.
    Status(u16),
    Hangs,
    /// Sends the head, and then nothing.
    Stalls,
    /// Sends the head, and then drops the connection.
    Breaks,
}

/// A reply whose head and body each take half of `latency`.
async fn reply(fault: Fault, latency: Duration) -> Result<Response<Body>, BoxError> {
    sleep(if matches!(fault, Fault::Refuses | Fault::Status(_)) { ms(1) } else { latency / 2 })
        .await;
    let frame = async move {
        match fault {
            Fault::Stalls => pending().await,
            Fault::Breaks => return Err(BoxError::from("reset")),
            _ => sleep(latency / 2).await,
        }
        Ok(Frame::data(Bytes::from("whole")))
    };
    match fault {
        Fault::Refuses => Err(io::Error::from(io::ErrorKind::ConnectionRefused).into()),
        Fault::Status(status) => Ok(Response::builder().status(status).body(Body::empty())?),
        Fault::Hangs => pending().await,
        _ => Ok(Response::new(Body::new(StreamBody::new(stream::once(frame).boxed())))),
    }
}

async fn is_whole<B: http_body::Body, E>(
    call: impl Future<Output = Result<Response<B>, E>>,
) -> bool {
    match call.await {
        Ok(response) if response.status().is_success() => response.collect().await.is_ok(),
        _ => false,
    }
}

/// Makes `count` calls and reads their bodies. `replica` is given the endpoint of each attempt.
/// Returns how many calls failed.
async fn call(
    policy: Policy,
    method: Method,
    (count, apart): (u32, Duration),
    replica: impl FnMut(SocketAddr) -> (Fault, Duration) + Send + 'static,
) -> usize {
    let replica = Arc::new(Mutex::new(replica));
    let client = policy.build().unwrap().layer(service_fn(move |request: Request<Body>| {
        let address = request.extensions().get().and_then(Endpoint::address);
        let port = request.uri().port_u16().unwrap();
        let (fault, latency) = lock(&replica)(address.unwrap_or(([0; 4], port).into()));
        reply(fault, latency)
    }));
    let call = async |index| {
        sleep(apart * index).await;
        is_whole(client.send(Request::builder().method(&method).body(Body::empty()).unwrap())).await
    };
    join_all((0..count).map(call)).await.into_iter().filter(|is_whole| !is_whole).count()
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_refuses_quickly_gets_no_more_than_its_share() {
    for (status, others_take) in [(404, 3), (404, 50), (401, 1_000)] {
        let endpoints = Endpoints::new(&THREE[..2]).unwrap().seeded(1);
        let replica = move |port| if port == 1 { (status, 1) } else { (200, others_take) };
        // Until a success has come, there is nothing to compare a refusal with.
        run(policy(&endpoints), Method::GET, 10, replica).await;
        let (_, ports) = run(policy(&endpoints), Method::GET, 5_000, replica).await;
        assert!(sent_to(1, &ports) <= 2_500, "{others_take} ms: {}", sent_to(1, &ports));
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_whose_bodies_stall_or_break_is_ejected() {
    for fault in [Fault::Stalls, Fault::Breaks] {
        let endpoints = Endpoints::new(THREE).unwrap().seeded(1);
        let replica =
            move |to: SocketAddr| (if to.port() == 1 { fault } else { Fault::None }, ms(40));
        let failed = call(policy(&endpoints), Method::GET, (10_000, ms(2)), replica).await;
        assert!(failed < 50, "{fault:?}: {failed}");
        assert_eq!(ejected(&endpoints), [true, false, false], "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_read_late_or_never_is_no_mark_against_its_replica() {
    let endpoints = Endpoints::new(THREE).unwrap().seeded(1);
    let client = policy(&endpoints).build().unwrap();
    let client = client.layer(service_fn(|_| reply(Fault::None, ms(10))));
    let mut unread = Vec::new();
    for _ in 0..50 {
        unread.push(client.send(Request::new(Body::empty())).await.unwrap());
    }
    sleep(ms(60_000)).await;
    drop(unread);
    for status in endpoints.status() {
        assert!(!status.ejected && status.in_flight == 0 && status.latency < ms(10), "{status:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_quiet_spell_a_name_is_looked_up_before_it_is_used() {
    // The second resolver never answers again, so its last answer must do.
    for (lookup_takes, reached) in [(ms(300), 2), (Duration::MAX, 1)] {
        let host = Arc::new(AtomicU8::new(1));
        let answer = host.clone();
        let endpoints =
            Endpoints::new(["http://orders.test:7"]).unwrap().resolving_with(move |_, port| {
                let host = answer.load(Relaxed);
                async move {
                    sleep(if host == 1 { ms(1) } else { lookup_takes }).await;
                    Ok(vec![([10, 0, 0, host], port).into()])
                }
            });
        call(policy(&endpoints), Method::POST, (2, ms(10)), |_| (Fault::None, ms(2))).await;
        host.store(2, Relaxed);
        sleep(ms(25_000)).await;
        let only = move |to: SocketAddr| {
            assert_eq!(to.ip(), IpAddr::from([10, 0, 0, reached]));
            (Fault::None, ms(2))
        };
        assert_eq!(call(policy(&endpoints), Method::POST, (5, ms(10)), only).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn no_call_fails_because_one_address_family_does_not_work() {
    let cases = [(true, Fault::Refuses), (true, Fault::Hangs), (false, Fault::Refuses)];
    for ((is_ipv6_broken, fault), seed) in cases.into_iter().cycle().zip(0..60) {
        let both =
            |last: u8| [IpAddr::from([10, 0, 0, last]), Ipv6Addr::from_bits(last.into()).into()];
        let lookup =
            move |_, port| ready(Ok((2..6).flat_map(both).map(|ip| (ip, port).into()).collect()));
        let endpoints = Endpoints::new(["http://orders.test:7"]).unwrap().seeded(seed);
        let replica = move |to: SocketAddr| {
            let is_broken = !to.ip().is_unspecified() && to.is_ipv6() == is_ipv6_broken;
            (if is_broken { fault } else { Fault::None }, ms(20))
        };
        let policy = policy(&endpoints.resolving_with(lookup));
        let failed = call(policy, Method::POST, (200, ms(1 << (seed % 11))), replica).await;
        assert_eq!(failed, 0, "seed {seed}");
    }
}

/// Replicas of unequal speed, some of which are faulty for a part of the run.
#[derive(Clone, Debug)]
struct Fleet {
    /// Each one's fault, the share of attempts that it hits, and its latency.
    replicas: Vec<(Fault, f64, Duration)>,
    faulty: std::ops::Range<Duration>,
    apart: Duration,
    method: Method,
}

impl Fleet {
    const CALLS: u32 = 1_000;

    fn generate(seed: u64) -> Self {
        use Fault::*;
        let rng = &mut SmallRng::seed_from_u64(seed);
        let faults =
            [Refuses, Status(401), Status(404), Status(500), Status(503), Hangs, Stalls, Breaks];
        let (size, usual) = (rng.random_range(2..=8), ms(2 << rng.random_range(0..8)));
        let faulty = rng.random_range(0..=size / 2);
        let replicas = (0..size).map(|index| {
            let fault =
                if index < faulty { faults[rng.random_range(..faults.len())] } else { None };
            let share = if rng.random() { 1.0 } else { rng.random_range(0.2..1.0) };
            (fault, share, usual.mul_f64(rng.random_range(1.0..2.0)))
        });
        let (replicas, apart) = (replicas.collect(), ms(2 << rng.random_range(0..9)));
        let from = (apart * Self::CALLS).mul_f64(rng.random_range(0.05..0.3));
        let faulty = from..from + (apart * Self::CALLS).mul_f64(rng.random_range(0.3..1.0));
        Self {
            replicas,
            faulty,
            apart,
            method: if rng.random() { Method::GET } else { Method::POST },
        }
    }

    fn replica(&self, seed: u64) -> impl FnMut(SocketAddr) -> (Fault, Duration) + use<> {
        let (fleet, start, mut rng) = (self.clone(), Instant::now(), SmallRng::seed_from_u64(seed));
        move |to| {
            let (fault, share, latency) = fleet.replicas[usize::from(to.port() - 1)];
            let hits = fleet.faulty.contains(&start.elapsed()) && rng.random_bool(share);
            (if hits { fault } else { Fault::None }, latency)
        }
    }
}

/// The stack makes one attempt, so that retries cannot hide a poor choice. `STEADY_FLEETS` sets
/// how many are generated.
#[tokio::test(start_paused = true)]
async fn on_generated_fleets_the_choice_of_endpoint_fails_no_more_calls_than_round_robin() {
    let fleets = std::env::var("STEADY_FLEETS").map_or(100, |count| count.parse().unwrap());
    let (mut worse, mut totals) = (Vec::new(), [0, 0]);
    for seed in 0..fleets {
        let (fleet, calls) = (Fleet::generate(seed), Fleet::CALLS);
        let ports = 1..=fleet.replicas.len() as u16;
        let endpoints = Endpoints::new(ports.clone().map(|port| format!("replica:{port}")));
        let policy = policy(&endpoints.unwrap().seeded(seed)).max_attempts(1);
        let ours =
            call(policy, fleet.method.clone(), (calls, fleet.apart), fleet.replica(seed)).await;

        let replica = Mutex::new(fleet.replica(seed));
        let in_turn = (0..calls).zip(ports.cycle()).map(async |(index, port)| {
            sleep(fleet.apart * index).await;
            let (fault, latency) = lock(&replica)(([0; 4], port).into());
            timeout(ms(5_000), is_whole(reply(fault, latency))).await != Ok(true)
        });
        let floor = join_all(in_turn).await.into_iter().filter(|&failed| failed).count();
        // Random choice and random faults each stray from round robin's count by about its root.
        if ours > floor + 3 * floor.isqrt() {
            worse.push(format!("seed {seed}: {ours} against {floor}, {fleet:?}"));
        }
        totals = [totals[0] + ours, totals[1] + floor];
    }
    println!("{} calls failed, against {} with round robin", totals[0], totals[1]);
    assert!(worse.is_empty(), "{} of {fleets}:\n{}", worse.len(), worse.join("\n"));
}
