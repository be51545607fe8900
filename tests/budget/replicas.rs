//! Choosing among endpoints, ejecting them, and following a list or a name.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use futures_util::future::join_all;
use http::{Method, Request, Response, header::HOST};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer, service_fn};
use tower_steady::{
    Classifier, Endpoints, Error, Hedge, Outcome, OutcomeExt, Policy, Registry, Report, Verdict,
    budget::Health, endpoints::NoEndpoints, http::Body, settings::Settings,
};
use tower_steady_internal::lock;

use crate::support::ms;

pub(crate) const THREE: [&str; 3] = ["http://replica:1", "http://replica:2", "http://replica:3"];
pub(crate) const REFUSED: (u16, u64) = (0, 1);
pub(crate) const WELL: (u16, u64) = (200, 10);
pub(crate) const HUNG: (u16, u64) = (200, 1_000_000);

pub(crate) fn policy(endpoints: &Endpoints) -> Policy {
    let refused =
        |error: &Error| error.find::<io::Error>().map(|_| Verdict::not_sent().transient());
    let policy = Policy::new("orders").deadline(ms(5_000)).endpoints(endpoints.clone()).seeded(1);
    policy.classifier(Classifier::new(move |result| refused(result.err()?)))
}

fn three() -> Endpoints {
    Endpoints::new(THREE).unwrap().seeded(1)
}

/// Makes `count` calls, 2 ms apart. `replica` gives a port's status and latency. Returns the
/// reports, and the port of each attempt.
pub(crate) async fn run(
    policy: Policy,
    method: Method,
    count: u64,
    replica: impl FnMut(u16) -> (u16, u64) + Send + 'static,
) -> (Vec<Report>, Vec<u16>) {
    let (replica, ports) = (Arc::new(Mutex::new(replica)), Arc::new(Mutex::new(Vec::new())));
    let seen = ports.clone();
    let client = policy.build().unwrap().layer(service_fn(move |request: Request<Body>| {
        let port = request.uri().port_u16().unwrap();
        lock(&seen).push(port);
        let (status, latency) = lock(&replica)(port);
        async move {
            sleep(ms(latency)).await;
            let response = Response::builder().status(status).body(String::new());
            response.map_err(|_| io::Error::from(io::ErrorKind::ConnectionRefused))
        }
    }));
    let call = async |index| {
        sleep(ms(2 * index)).await;
        client.send(Request::builder().method(&method).body(Body::empty()).unwrap()).await.report()
    };
    (join_all((0..count).map(call)).await, lock(&ports).clone())
}

pub(crate) fn failed(reports: &[Report]) -> usize {
    reports.iter().filter(|report| report.outcome != Outcome::Succeeded).count()
}

pub(crate) fn ejected(endpoints: &Endpoints) -> Vec<bool> {
    endpoints.status().iter().map(|status| status.ejected).collect()
}

pub(crate) fn sent_to(port: u16, ports: &[u16]) -> usize {
    ports.iter().filter(|&&each| each == port).count()
}

#[tokio::test(start_paused = true)]
async fn a_bad_replica_is_ejected_and_fails_no_read() {
    for bad in [REFUSED, (503, 1), (429, 1), HUNG] {
        let endpoints = three();
        let policy = policy(&endpoints).attempt_timeout(ms(1_000));
        let (reports, ports) =
            run(policy, Method::GET, 5_000, move |port| if port == 1 { bad } else { WELL }).await;
        assert_eq!(
            (failed(&reports), ejected(&endpoints)),
            (0, vec![true, false, false]),
            "{bad:?}"
        );
        assert!(sent_to(1, &ports) < 40, "{bad:?}: {}", sent_to(1, &ports));
    }
}

#[tokio::test(start_paused = true)]
async fn an_unkeyed_write_moves_on_only_from_a_replica_that_it_never_reached() {
    let bad_first = |bad| move |port| if port == 1 { bad } else { WELL };
    let (reports, _) = run(policy(&three()), Method::POST, 2_000, bad_first(REFUSED)).await;
    assert_eq!(failed(&reports), 0);

    let (reports, ports) = run(policy(&three()), Method::POST, 9_000, bad_first((503, 1))).await;
    assert_eq!((ports.len(), failed(&reports)), (9_000, sent_to(1, &ports)));
    assert_eq!(failed(&reports), 2, "one every ten seconds");
}

#[tokio::test(start_paused = true)]
async fn retries_and_hedges_go_to_untried_replicas_and_at_once_after_a_refusal() {
    let start = Instant::now();
    let (reports, mut ports) = run(policy(&three()), Method::POST, 1, |_| REFUSED).await;
    ports.sort();
    assert_eq!(
        (&reports[0].outcome, ports, start.elapsed()),
        (&Outcome::NotSent, vec![1, 2, 3], ms(3))
    );

    let hedged = policy(&three()).hedge(Hedge::after(ms(50)));
    let (_, mut ports) = run(hedged, Method::GET, 1, |_| HUNG).await;
    ports.sort();
    assert_eq!(ports, [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_replica_gets_less_and_equal_ones_share() {
    let slow_first = |port| if port == 1 { (200, 200) } else { WELL };
    let (_, ports) = run(policy(&three()), Method::GET, 3_000, slow_first).await;
    let [slow, second, third] = [1, 2, 3].map(|port| sent_to(port, &ports));
    assert!(slow < 150 && second > 1_200 && third > 1_200, "{slow}, {second}, {third}");
}

#[tokio::test(start_paused = true)]
async fn none_is_ejected_for_what_all_do_alike() {
    for share in [0.05, 0.3, 0.9, 1.0] {
        let (endpoints, mut dice) = (three(), SmallRng::seed_from_u64(2));
        let watched = endpoints.clone();
        let flaky = move |_| {
            assert_eq!(ejected(&watched), [false; 3], "at {share}");
            if dice.random_bool(share) { (503, 10) } else { WELL }
        };
        run(policy(&endpoints), Method::GET, 10_000, flaky).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_recovers_is_probed_and_eased_back_in() {
    let (endpoints, start) = (three(), Instant::now());
    let restarting =
        move |port| if port == 1 && start.elapsed() < ms(2_000) { REFUSED } else { WELL };
    let (reports, ports) = run(policy(&endpoints), Method::GET, 10_000, restarting).await;
    assert_eq!((failed(&reports), ejected(&endpoints)), (0, vec![false; 3]));
    let [early, late] = [&ports[2_000..3_000], &ports[9_000..]].map(|ports| sent_to(1, ports));
    assert!((1..200).contains(&early) && late > 280, "{early}, {late}");
}

#[tokio::test(start_paused = true)]
async fn the_dependency_is_healthy_while_its_endpoints_in_use_are() {
    let policy = policy(&three());
    let budget = tower_steady::Budget::default();
    let start = Instant::now();
    let two_down = move |port| if port == 3 || start.elapsed() < ms(500) { WELL } else { (503, 1) };
    let (reports, _) = run(policy.budget(budget.clone()), Method::GET, 2_000, two_down).await;
    assert_eq!((failed(&reports), budget.snapshot().health), (0, Health::Healthy));
}

#[tokio::test(start_paused = true)]
async fn an_empty_list_or_one_that_is_all_down_is_not_sent_and_recovers() {
    let endpoints = Endpoints::new([""; 0]).unwrap();
    let answer = service_fn(async |_| Ok::<_, BoxError>(Response::new(String::new())));
    let client = policy(&endpoints).build().unwrap().layer(answer);
    let error = client.send(Request::new(Body::empty())).await.unwrap_err();
    assert!(error.outcome() == Outcome::NotSent && error.find::<NoEndpoints>().is_some());

    endpoints.set(THREE).unwrap();
    assert_eq!(client.send(Request::new(Body::empty())).await.outcome(), Outcome::Succeeded);
    let (reports, _) = run(policy(&endpoints), Method::POST, 50, |_| REFUSED).await;
    assert!(reports.iter().all(|report| report.outcome == Outcome::NotSent));
    assert_eq!(failed(&run(policy(&endpoints), Method::POST, 50, |_| WELL).await.0), 0);
}

#[test]
fn a_bad_entry_is_named_by_its_position_and_changes_nothing() {
    let endpoints = three();
    for (entry, problem) in [
        ("", "must be a URL"),
        ("http://user:secret@host", "must not hold a user name"),
        ("http://host:99999", "must have a port"),
        ("http://host/v1", "must have no path"),
    ] {
        let error = endpoints.set(["http://a", entry]).unwrap_err().to_string();
        assert!(error.starts_with(&format!("`urls` entry 2 {problem}")), "{error}");
    }
    assert_eq!(endpoints.status().len(), 3);
    endpoints.set([" http://a:1/ ", "http://A:1", "[::1]:2"]).unwrap();
    assert_eq!(endpoints.status().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_name_stands_for_its_addresses_and_is_looked_up_again() {
    let found = Arc::new(Mutex::new(None::<Vec<SocketAddr>>));
    let answer = found.clone();
    let lookup =
        move |_, _| std::future::ready(lock(&answer).clone().ok_or(io::ErrorKind::NotFound.into()));
    let echo = service_fn(async |request: Request<Body>| {
        let host = request.headers().get(HOST).map_or("", |host| host.to_str().unwrap());
        Ok::<_, BoxError>(
            Response::builder()
                .header("to", format!("{} {host}", request.uri()))
                .body(String::new())?,
        )
    });
    for (scheme, found_as) in
        [("http", "10.0.0.{}:7/a orders.test:7"), ("https", "orders.test:7/a ")]
    {
        let endpoints = Endpoints::new([format!("{scheme}://orders.test:7")]).unwrap();
        let client =
            policy(&endpoints.clone().resolving_with(lookup.clone())).build().unwrap().layer(echo);
        let after = async |addresses: Option<&[u8]>| {
            *lock(&found) =
                addresses.map(|it| it.iter().map(|&last| ([10, 0, 0, last], 7).into()).collect());
            sleep(ms(10_000)).await;
            let call = || client.send(Request::get("/a").body(Body::empty()).unwrap());
            call().await.unwrap();
            sleep(ms(1)).await;
            (
                endpoints.status().len(),
                call().await.unwrap().headers()["to"].to_str().unwrap().to_owned(),
            )
        };
        let at = |last| (1, format!("{scheme}://{}", found_as.replace("{}", last)));
        assert_eq!(after(None).await, (1, format!("{scheme}://orders.test:7/a ")));
        assert_eq!(after(Some(&[1, 2])).await.0, 2);
        assert_eq!(after(Some(&[3])).await, at("3"));
        assert_eq!(after(None).await, at("3"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_the_health_of_the_urls_that_stay() {
    let (registry, urls) = (Registry::new(), |last| {
        format!("dependency.orders.urls = ['http://10.0.0.1:1', 'http://10.0.0.1:{last}']")
    });
    let load = |text: String| {
        registry.load(&<Settings>::parse("app.toml", &text)?.dependencies)?;
        Ok::<_, BoxError>(registry.stack("orders").unwrap().endpoints().unwrap().clone())
    };
    let before = load(urls(2)).unwrap();
    run(policy(&before), Method::GET, 100, |port| if port == 1 { REFUSED } else { WELL }).await;

    let after = load(urls(3)).unwrap();
    assert_eq!(ejected(&after), [true, false]);
    assert_eq!(after.status()[1].endpoint.to_string(), "10.0.0.1:3");
    let refused = load("dependency.orders.urls = ['orders:80']".into()).unwrap_err().to_string();
    assert!(
        refused.starts_with("app.toml:1: dependency.orders.urls: `urls` entry 1 must start"),
        "{refused}"
    );
}

#[tokio::test(start_paused = true)]
async fn once_all_are_tried_a_retry_avoids_the_one_that_refused() {
    for seed in 0..20 {
        let endpoints = Endpoints::new(&THREE[..2]).unwrap().seeded(seed);
        let mut live = [(503, 10), WELL].into_iter();
        let one_down = move |port| if port == 1 { REFUSED } else { live.next().unwrap() };
        let (reports, ports) = run(policy(&endpoints), Method::GET, 1, one_down).await;
        assert_eq!(failed(&reports), 0, "{ports:?}");
    }
}
