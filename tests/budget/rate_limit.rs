//! Declared rate limits: pacing, shared pauses and keys.

use std::{
    future::ready,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::join_all, stream};
use http::{HeaderName, Request, Response, response::Builder};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep, timeout};
use tower::{
    BoxError, Layer, ServiceExt, limit::ConcurrencyLimit, service_fn, util::BoxCloneSyncService,
};
use tower_steady::{
    Budget, CallOptions, Error, Outcome, OutcomeExt, Policy, RateLimit, RateLimitKey, RateLimited,
    Registry, RetryLayer, Stack, Steady, Stop, Verdict, budget::BreakerOpen, http::Body,
    settings::Settings,
};
use tower_steady_internal::lock;
use tower_steady_retry::Cloned;

use crate::support::ms;

type Transport = BoxCloneSyncService<Request<Body>, Response<String>, BoxError>;

/// Each request's path, and the milliseconds from the start to its arrival.
#[derive(Clone, Default)]
struct Arrivals(Arc<Mutex<Vec<(String, u64)>>>);

impl Arrivals {
    /// A server that takes `latency`. `reply` is given the path and the time of arrival.
    fn server(
        &self,
        latency: u64,
        reply: impl FnMut(&str, u64) -> Builder + Send + 'static,
    ) -> Transport {
        let (arrivals, start, reply) = (self.clone(), Instant::now(), Arc::new(Mutex::new(reply)));
        Transport::new(service_fn(move |request: Request<Body>| {
            let (path, at) = (request.uri().path(), start.elapsed().as_millis() as u64);
            lock(&arrivals.0).push((path.to_owned(), at));
            let response = lock(&reply)(path, at).body(String::new());
            sleep(ms(latency)).map(|()| Ok(response?))
        }))
    }

    fn at(&self, path: &str) -> Vec<u64> {
        lock(&self.0).iter().filter(|(each, _)| each == path).map(|&(_, at)| at).collect()
    }
}

fn ok() -> Builder {
    Response::builder()
}

fn wait(seconds: u32) -> Builder {
    ok().status(429).header("retry-after", seconds)
}

fn limited(per_second: u32) -> Policy {
    Policy::new("search").rate_limit(RateLimit::per_second(per_second).unwrap()).seeded(1)
}

/// The path doubles as the tenant.
async fn get(client: &Steady<Transport>, path: &str) -> Result<u16, Error> {
    let request = Request::get(path).header("x-tenant", path).body(Body::empty()).unwrap();
    client.send(request).await.map(|response| response.status().as_u16())
}

/// Calls to a server that allows 50 requests in any second, over a network that delays each by up
/// to 20 ms. Gives the arrivals of those that got a 429, and the seconds that all the calls took.
async fn use_quota(arrivals: &Arrivals, declared: u32, at_once: usize) -> (Vec<u64>, f64) {
    let (throttled, mut accepted) = (Arc::new(Mutex::new(Vec::new())), Vec::new());
    let (seen, mut rng) = (throttled.clone(), SmallRng::seed_from_u64(1));
    let server = arrivals.server(20, move |_, at| {
        let counted_at = at + rng.random_range(0..20);
        accepted.retain(|&earlier| counted_at < earlier + 1_000);
        if accepted.len() >= 50 {
            lock(&seen).push(at);
            return wait(1);
        }
        accepted.push(counted_at);
        ok()
    });
    let (client, start) = (limited(declared).build().unwrap().layer(server), Instant::now());
    stream::iter(0..5_000).map(|_| get(&client, "/")).buffer_unordered(at_once).count().await;
    (lock(&throttled).clone(), start.elapsed().as_secs_f64())
}

#[tokio::test(start_paused = true)]
async fn a_declared_rate_uses_nearly_all_of_a_quota_and_draws_no_429() {
    for at_once in [4, 5_000] {
        let arrivals = Arrivals::default();
        let (throttled, seconds) = use_quota(&arrivals, 50, at_once).await;
        assert_eq!((arrivals.at("/").len(), throttled), (5_000, vec![]));
        assert!(5_000.0 / seconds > 0.95 * 50.0, "{seconds} s");
    }
}

#[tokio::test(start_paused = true)]
async fn with_twice_the_real_rate_declared_nothing_is_sent_during_a_wait() {
    let arrivals = Arrivals::default();
    let (throttled, _) = use_quota(&arrivals, 100, 100).await;
    assert!((1..500).contains(&throttled.len()), "{}", throttled.len());
    let sent = arrivals.at("/");
    for heard_at in throttled.iter().map(|at| at + 20) {
        assert!(!sent.iter().any(|at| (heard_at + 1..heard_at + 1_000).contains(at)), "{heard_at}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_turn_is_past_its_deadline_is_not_sent_and_told_so_at_once() {
    let arrivals = Arrivals::default();
    let client =
        limited(10).deadline(ms(1_000)).build().unwrap().layer(arrivals.server(1, |_, _| ok()));
    let start = Instant::now();
    let timed = |result| (result, start.elapsed());
    let ended = join_all((0..30).map(|_| get(&client, "/").map(timed))).await;

    assert_eq!(arrivals.at("/"), (0..10).map(|turn| turn * 103).collect::<Vec<_>>());
    for (result, after) in &ended[10..] {
        let error = result.as_ref().unwrap_err();
        assert_eq!(
            (error.outcome(), error.report().stop),
            (Outcome::NotSent, Some(Stop::RateLimited))
        );
        assert_eq!(
            (error.find(), *after),
            (Some(&RateLimited::NoTurnFor(ms(1_030))), Duration::ZERO)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn under_a_full_queue_the_calls_that_are_sent_have_time_for_their_answers() {
    let arrivals = Arrivals::default();
    let client = limited(50).deadline(ms(2_000)).build().unwrap();
    let client = client.layer(arrivals.server(700, |_, _| ok()));
    let call = async |index: u64| {
        sleep(ms(index * 5)).await;
        get(&client, "/").await
    };
    let ended = join_all((0..6_000).map(call)).await;
    assert!(
        ended.iter().all(|it| it.as_ref().err().is_none_or(|it| it.outcome() == Outcome::NotSent))
    );
    assert!(ended.iter().flatten().count() > 30 * 50 * 95 / 100);
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_dropped_give_their_turns_back() {
    let arrivals = Arrivals::default();
    let client = limited(10).build().unwrap().layer(arrivals.server(1, |_, _| ok()));
    timeout(ms(50), join_all((0..100).map(|_| get(&client, "/")))).await.unwrap_err();
    get(&client, "/").await.unwrap();
    assert_eq!(arrivals.at("/"), [0, 103]);
}

#[tokio::test(start_paused = true)]
async fn the_calls_behind_dropped_ones_move_up() {
    let arrivals = Arrivals::default();
    let client = limited(10).build().unwrap().layer(arrivals.server(1, |_, _| ok()));
    let dropped = timeout(ms(50), join_all((0..20).map(|_| get(&client, "/"))));
    _ = tokio::join!(biased; dropped, get(&client, "/"), get(&client, "/"));
    assert_eq!(arrivals.at("/"), [0, 103, 206]);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_that_is_no_longer_polled_costs_only_its_own_turn() {
    let arrivals = Arrivals::default();
    let client = limited(10).build().unwrap().layer(arrivals.server(0, |_, _| ok()));
    get(&client, "/").await.unwrap();
    let mut forgotten = get(&client, "/forgotten").boxed();
    assert!((&mut forgotten).now_or_never().is_none());
    join_all((0..3).map(|_| get(&client, "/"))).await;
    assert_eq!(arrivals.at("/"), [0, 206, 299, 402]);
    assert_eq!(forgotten.await.unwrap(), 200);
}

#[tokio::test(start_paused = true)]
async fn calls_that_waited_for_the_transport_do_not_go_together() {
    let arrivals = Arrivals::default();
    let server = arrivals.server(0, |_, _| ok());
    let stalls_once = service_fn(move |request: Request<Body>| {
        let stall = ms(if request.uri() == "/first" { 2_000 } else { 0 });
        let reply = server.clone().oneshot(request);
        sleep(stall).then(|()| reply)
    });
    let one_at_a_time = Transport::new(ConcurrencyLimit::new(stalls_once, 1));
    let client = limited(10).build().unwrap().layer(one_at_a_time);
    _ = tokio::join!(biased; get(&client, "/first"), join_all((0..10).map(|_| get(&client, "/"))));
    let sent = arrivals.at("/");
    assert!(sent.len() == 10 && sent.is_sorted_by(|a, b| b - a >= 90), "{sent:?}");
}

#[tokio::test(start_paused = true)]
async fn a_pause_ends_at_once_the_waiting_calls_that_cannot_outlast_it() {
    let client = limited(1).deadline(ms(20_000)).build().unwrap();
    let client = client.layer(Arrivals::default().server(10, |_, _| wait(600)));
    let start = Instant::now();
    let ended = join_all((0..15).map(|_| get(&client, "/"))).await;
    assert!(ended[1..].iter().all(|it| it.as_ref().unwrap_err().outcome() == Outcome::NotSent));
    assert_eq!(start.elapsed(), ms(10));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_times_out_leaves_the_others_time_to_wait() {
    let server = service_fn(async |request: Request<Body>| {
        sleep(ms(if request.uri() == "/hung" { 60_000 } else { 10 })).await;
        Ok(Response::new(String::new()))
    });
    let client = limited(10).deadline(ms(5_000)).build().unwrap().layer(Transport::new(server));
    get(&client, "/").await.unwrap();
    get(&client, "/hung").await.unwrap_err();
    assert!(join_all((0..10).map(|_| get(&client, "/"))).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_higher_rate_reaches_the_calls_that_are_waiting() {
    let (arrivals, limit) = (Arrivals::default(), RateLimit::new(1, ms(86_400_000)).unwrap());
    let client = Policy::new("search").rate_limit(limit.clone()).build().unwrap();
    let client = client.layer(arrivals.server(1, |_, _| ok()));
    let raise = sleep(ms(1_000)).map(|()| limit.set(&RateLimit::per_second(10).unwrap()).unwrap());
    tokio::join!(join_all((0..3).map(|_| get(&client, "/"))), raise);
    assert_eq!(arrivals.at("/"), [0, 1_103, 1_206]);
}

#[tokio::test(start_paused = true)]
async fn a_key_is_the_same_whether_a_header_an_option_or_a_handle_names_it() {
    let (arrivals, limit) = (Arrivals::default(), RateLimit::per_second(1).unwrap());
    let client = |policy: Policy| policy.build().unwrap().layer(arrivals.server(0, |_, _| ok()));
    let whole = Policy::new("search").rate_limit(limit.clone());
    let whole = client(whole.rate_limit_header(HeaderName::from_static("x-tenant")));
    let part = client(Policy::new("search").rate_limit(limit.for_key(7_u64)));
    let by_option = Request::builder().extension(CallOptions::new().rate_limit_key(7_u8));
    let by_header = Request::builder().header("x-tenant", "7");
    let twice = Request::builder().extension(CallOptions::new().rate_limit_key("7"));
    for (client, request) in
        [(&whole, by_option), (&whole, by_header), (&part, Request::builder()), (&part, twice)]
    {
        client.send(request.body(Body::empty()).unwrap()).await.unwrap();
    }
    assert_eq!(arrivals.at("/"), [0, 1_030, 2_060, 3_090]);
}

#[test]
fn one_keys_handle_cannot_change_the_rate_or_burst_of_the_others() {
    let limit = RateLimit::per_second(1).unwrap();
    let error = limit.for_key("premium").with_burst(100).unwrap_err().to_string();
    assert!(
        error.starts_with("`burst` must be set before the limit is cloned or split"),
        "{error}"
    );
    let error = limit.for_key("premium").set(&limit).unwrap_err().to_string();
    assert!(error.starts_with("`rate_limit` has one rate for all its keys"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_retry_joins_the_back_of_the_queue() {
    let arrivals = Arrivals::default();
    let server = arrivals.server(1, |_, at| ok().status(if at == 0 { 502 } else { 200 }));
    let client = limited(10).build().unwrap().layer(server);
    let five = |path| join_all((0..5).map(|_| get(&client, path)));
    let later = sleep(ms(400)).then(|()| five("/later"));
    _ = tokio::join!(biased; get(&client, "/retried"), five("/waiting"), later);
    assert_eq!(arrivals.at("/waiting"), [103, 206, 309, 412, 515]);
    assert_eq!(arrivals.at("/retried"), [0, 618]);
}

#[tokio::test(start_paused = true)]
async fn a_pool_of_workers_that_keeps_the_queue_full_still_gets_its_retries() {
    // The last pool's queue is longer than the limit on silence.
    for (deadline, workers) in [(None, 16), (Some(ms(5_000)), 100), (None, 2_000)] {
        let mut statuses = (1..).map(|count| if count % 47 == 0 { 503 } else { 200 });
        let server =
            Arrivals::default().server(20, move |_, _| ok().status(statuses.next().unwrap()));
        let policy = deadline.into_iter().fold(limited(50), Policy::deadline);
        let client = policy.build().unwrap().layer(server);
        let calls = stream::iter(0..3_000).map(|_| get(&client, "/")).buffer_unordered(workers);
        let failed = calls.filter(|status| ready(!matches!(status, Ok(200)))).count().await;
        assert_eq!(failed, 0, "{workers} workers");
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_breaker_answers_the_whole_queue_within_a_turn_or_two() {
    let policy = limited(10).budget(Budget::builder().breaker(true).build().unwrap());
    let client =
        policy.build().unwrap().layer(Arrivals::default().server(10, |_, _| ok().status(500)));
    join_all((0..10).map(|_| get(&client, "/"))).await;
    let start = Instant::now();
    let ended = join_all((0..200).map(|_| get(&client, "/"))).await;
    assert!(start.elapsed() < ms(250), "{:?}", start.elapsed());
    assert!(
        ended
            .iter()
            .filter(|it| it.as_ref().is_err_and(|error| error.find::<BreakerOpen>().is_some()))
            .count()
            >= 199
    );
}

#[tokio::test(start_paused = true)]
async fn one_tenants_slow_calls_do_not_keep_anothers_from_waiting() {
    let server = service_fn(async |request: Request<Body>| {
        sleep(ms(if request.uri() == "/hung" { 60_000 } else { 10 })).await;
        Ok(Response::new(String::new()))
    });
    let policy = limited(10).rate_limit_header(HeaderName::from_static("x-tenant"));
    let client = policy.deadline(ms(2_000)).build().unwrap().layer(Transport::new(server));
    for _ in 0..30 {
        get(&client, "/hung").await.unwrap_err();
    }
    assert!(join_all((0..15).map(|_| get(&client, "/quick"))).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_wait_or_a_spent_quota_pauses_other_calls_only_if_a_rate_is_declared() {
    let spent = || ok().header("x-ratelimit-remaining", 0).header("x-ratelimit-reset", 40);
    let room = || ok().header("x-ratelimit-remaining", 1).header("x-ratelimit-reset", 40);
    for (policy, reply, next_at) in [
        (limited(1_000), (|| wait(40)) as fn() -> Builder, 40_010),
        (limited(1_000), spent, 40_010),
        (limited(1_000), room, 10),
        (Policy::new("search"), || wait(40), 10),
        (Policy::new("search"), spent, 10),
    ] {
        let arrivals = Arrivals::default();
        let server =
            arrivals.server(10, move |path, _| if path == "/first" { reply() } else { ok() });
        let client = policy.max_attempts(1).build().unwrap().layer(server);
        get(&client, "/first").await.unwrap();
        assert_eq!(get(&client, "/next").await.unwrap(), 200);
        assert_eq!(arrivals.at("/next"), [next_at]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_was_waiting_for_the_transport_waits_out_a_pause_too() {
    let arrivals = Arrivals::default();
    let server = arrivals.server(500, |path, _| if path == "/first" { wait(5) } else { ok() });
    let one_at_a_time = Transport::new(ConcurrencyLimit::new(server, 1));
    let client = limited(10).max_attempts(1).build().unwrap().layer(one_at_a_time);
    join_all([get(&client, "/first"), get(&client, "/next")]).await;
    assert_eq!(arrivals.at("/next"), [5_500]);
}

#[tokio::test(start_paused = true)]
async fn one_tenants_429s_delay_no_other_tenant() {
    let arrivals = Arrivals::default();
    let server = arrivals.server(1, |path, _| if path == "/noisy" { wait(1) } else { ok() });
    let policy = limited(10).rate_limit_header(HeaderName::from_static("x-tenant"));
    let policy = policy.budget(Budget::builder().breaker(true).build().unwrap());
    let client = policy.build().unwrap().layer(Transport::new(ConcurrencyLimit::new(server, 2)));
    let quiet = async {
        sleep(ms(15_000)).await;
        join_all((0..3).map(|_| get(&client, "/quiet"))).await
    };
    tokio::join!(join_all((0..30).map(|_| get(&client, "/noisy"))), quiet);
    assert_eq!(arrivals.at("/quiet"), [15_000, 15_103, 15_206]);
    assert!(arrivals.at("/noisy").is_sorted_by(|earlier, later| later - earlier > 1_000));
}

#[tokio::test(start_paused = true)]
async fn one_tenants_429s_with_no_wait_leave_the_others_their_retries() {
    let mut statuses = (1..).map(|count| if count % 20 == 0 { 503 } else { 200 });
    let arrivals = Arrivals::default();
    let server = arrivals.server(10, move |path, _| {
        ok().status(if path == "/noisy" { 429 } else { statuses.next().unwrap() })
    });
    let policy = limited(100).rate_limit_header(HeaderName::from_static("x-tenant"));
    let client = &policy.deadline(ms(10_000)).build().unwrap().layer(server);
    let calls = |path, apart: u64| {
        join_all(
            (0..30_000 / apart)
                .map(move |it| sleep(ms(it * apart)).then(move |()| get(client, path))),
        )
    };
    let (_, quiet) = tokio::join!(calls("/noisy", 25), calls("/quiet", 50));
    assert!(quiet.iter().all(|status| matches!(status, Ok(200))));
    assert!(arrivals.at("/noisy").len() < 1_210, "{}", arrivals.at("/noisy").len());
}

#[tokio::test(start_paused = true)]
async fn a_call_a_retrier_and_any_service_can_name_their_keys() {
    let limit = || RateLimit::per_second(1).unwrap();
    let seconds_for_a_b_a =
        async |call: &dyn Fn(&'static str) -> futures_util::future::BoxFuture<'static, ()>| {
            let start = Instant::now();
            join_all(["a", "b", "a"].map(|key| call(key).map(|()| start.elapsed().as_secs()))).await
        };

    let client = limited(1).build().unwrap().layer(Arrivals::default().server(1, |_, _| ok()));
    let by_options = |key| {
        let request = Request::get("/").extension(CallOptions::new().rate_limit_key(key));
        client.send(request.body(Body::empty()).unwrap()).map(|it| drop(it.unwrap())).boxed()
    };
    assert_eq!(seconds_for_a_b_a(&by_options).await, [0, 0, 1]);

    let retrier = limited(1).retrier(|_| None).unwrap();
    let by_retrier = |key| {
        let retrier = retrier.rate_limit_key(key);
        async move { retrier.run(|_| async { Ok::<_, Error>(()) }).await.unwrap() }.boxed()
    };
    assert_eq!(seconds_for_a_b_a(&by_retrier).await, [0, 0, 1]);

    let adapter = Cloned::new().rate_limit_key(|key: &&'static str| RateLimitKey::new(key));
    let service = RetryLayer::new(adapter).rate_limit(limit());
    let service = service.layer(service_fn(|_: &'static str| ready(Ok::<_, Error>(()))));
    let by_request = |key| service.clone().oneshot(key).map(Result::unwrap).boxed();
    assert_eq!(seconds_for_a_b_a(&by_request).await, [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn an_error_that_is_classified_as_throttled_pauses_a_retrier() {
    let throttled = |_: &Error| Some(Verdict::not_applied().throttled().retry_after(ms(7_000)));
    let (retrier, start) =
        (limited(100).max_attempts(1).retrier(throttled).unwrap(), Instant::now());
    retrier.run(async |_| Err::<(), _>("slow down")).await.unwrap_err();
    assert_eq!(retrier.run(async |_| Ok::<_, Error>(start.elapsed().as_secs())).await.unwrap(), 7);
}

fn load(registry: &Registry, table: &str) -> Result<Stack, BoxError> {
    let text = format!("[dependency.search]\nmax_attempts = 1\nrate_limit = {table}");
    registry.load(&<Settings>::parse("app.toml", &text)?.dependencies)?;
    Ok(registry.stack("search").unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_reload_changes_the_rate_and_keeps_a_pause() {
    let (registry, arrivals) = (Registry::new(), Arrivals::default());
    let server = arrivals.server(0, |path, _| if path == "/first" { wait(9) } else { ok() });
    let client = load(&registry, "{ calls = 100, per = '1s' }").unwrap().layer(server);
    sleep(ms(100)).await;
    get(&client, "/first").await.unwrap();
    load(&registry, "{ calls = 60, per = '1m', burst = 2 }").unwrap();
    join_all((0..3).map(|_| get(&client, "/next"))).await;
    assert_eq!(arrivals.at("/next").iter().map(|at| at / 1_000).collect::<Vec<_>>(), [9, 9, 10]);
}

#[tokio::test(start_paused = true)]
async fn each_host_of_a_dependency_has_a_rate_of_its_own() {
    let (registry, arrivals) = (Registry::new(), Arrivals::default());
    load(&registry, "{ calls = 1, per = '1s' }").unwrap();
    let server = arrivals.server(0, |_, _| ok());
    for host in ["a.test", "b.test", "a.test"] {
        let stack = registry.stack_for("search", &host.parse().unwrap()).unwrap();
        get(&stack.layer(server.clone()), &format!("http://{host}/")).await.unwrap();
    }
    assert_eq!(arrivals.at("/"), [0, 0, 1_030]);
}

#[test]
fn a_bad_rate_is_named() {
    for (table, problem) in [
        ("{ calls = 0, per = '1s' }", "rate_limit.calls: `calls` must be at least 1"),
        ("{ calls = -5, per = '1s' }", "invalid value: integer `-5`"),
        ("{ calls = 5, per = '0s' }", "rate_limit.per: `per` must be above zero"),
        ("{ calls = 5, per = '1000y' }", "at most 31 days"),
        ("{ calls = 5, per = 1 }", "a duration in quotes and with its unit"),
        ("{ calls = 5 }", "missing field `per`"),
        ("{ calls = 5, per = '1s', burst = 0 }", "rate_limit.burst: `burst` must be at least 1"),
        (
            "{ calls = 5, per = '1s', header = 'a b' }",
            "rate_limit.header: invalid HTTP header name",
        ),
        ("'50/s'", "a table such as `{ calls = 50, per = \"1s\" }`"),
    ] {
        let error = load(&Registry::new(), table).unwrap_err().to_string();
        assert!(error.starts_with("app.toml:3: ") && error.contains(problem), "{error}");
    }
    let split = Policy::new("search").rate_limit_header(HeaderName::from_static("x-tenant"));
    assert_eq!(split.build().unwrap_err().to_string(), "`rate_limit_header` needs a `rate_limit`");
}

#[tokio::test(flavor = "multi_thread")]
async fn reqwest_calls_share_a_pause_over_real_sockets() {
    let throttle = async || (http::StatusCode::TOO_MANY_REQUESTS, [("retry-after", "600")]);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(throttle)).into_future());
    #[expect(deprecated, reason = "no connection here uses TLS")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let stack = limited(1_000).deadline(ms(60_000)).build().unwrap();
    let client = stack.reqwest(reqwest::Client::builder().no_proxy()).unwrap();
    let get = |tenant| client.get(&url).options(CallOptions::new().rate_limit_key(tenant)).send();

    assert_eq!(get("a").await.unwrap().status(), 429);
    assert_eq!(get("a").await.report().stop, Some(Stop::RateLimited));
    assert_eq!(get("b").await.unwrap().status(), 429);
}
