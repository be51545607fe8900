//! Upper bounds on what a warm success allocates beyond its transport, and how large its future is. Times are the benchmarks' job.

mod memory;

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response};
use http_body_util::{Empty, Full};
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use tokio::task::yield_now;
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_steady::{
    BudgetLayer, DeadlineLayer, IdempotencyKey, IdempotencyKeyLayer, InboundLayer, Policy,
    RetryLayer, RetryPolicy, http::Body, retry::Cloned,
};

const SECOND: Duration = Duration::from_secs(1);
const CALLS: u64 = 100;

/// Allocations in each call, once the pools are warm.
fn allocations<S: Service<R, Error: Into<BoxError>>, R>(
    mut service: S,
    request: impl Fn() -> R,
) -> u64 {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let mut run = || {
        runtime.block_on(async {
            for _ in 0..CALLS {
                let ready = service.ready().await.map_err(Into::into).unwrap();
                ready.call(request()).await.map_err(Into::into).unwrap();
            }
        });
    };
    run();
    let total = allocation_counter::measure(run).count_total;
    assert!(total % CALLS <= 2, "only the runtime may allocate besides, but there were {total}");
    total / CALLS
}

async fn answer<R, T: Default>(_: R) -> Result<T, Infallible> {
    yield_now().await;
    Ok(T::default())
}

fn future_size<S: Service<R>, R>(_: &S) -> usize {
    size_of::<S::Future>()
}

#[test]
fn the_generic_layers_allocate_only_the_call_its_attempt_and_its_keys_reader() {
    type Keyed = Option<IdempotencyKey>;
    let bare = service_fn(answer::<Keyed, ()>);
    let policy = RetryPolicy { attempt_timeout: Some(SECOND), ..RetryPolicy::default() };
    let deadline = DeadlineLayer::new(5 * SECOND);
    let key = IdempotencyKeyLayer::field("bank", |key: &mut Keyed| key).dedupe_window(60 * SECOND);
    let (budget, retry) =
        (BudgetLayer::default(), RetryLayer::with_policy(Cloned::new(), policy).unwrap());
    let stack = ServiceBuilder::new().layer((&deadline, &key, &budget, &retry)).service(bare);
    assert!(
        future_size(&stack) <= future_size(&bare) + size_of::<Keyed>() + 640,
        "{}",
        future_size(&stack)
    );

    let counts = [
        allocations(stack, || None),
        allocations(deadline.layer(bare), || None),
        allocations(key.layer(bare), || None),
        allocations(budget.layer(bare), || None),
        allocations(retry.layer(bare), || None),
    ];
    assert_eq!(counts, [3, 0, 1, 0, 2]);
}

#[test]
fn an_http_calls_allocations_do_not_grow_with_its_size() {
    let stack =
        Policy::new("bank").deadline(5 * SECOND).attempt_timeout(SECOND).dedupe_window(60 * SECOND);
    let stack = stack.build().unwrap();
    for (method, headers, body, added) in
        [("GET", 1, 0, 6), ("POST", 1, 0, 8), ("POST", 40, 1 << 20, 8)]
    {
        let body: &[u8] = vec![0; body].leak();
        let uri = http::Uri::from_static("http://bank.test/charges");
        let name = |index| HeaderName::from_static(format!("x-{index}").leak());
        let names: Vec<_> = (0..headers).map(name).collect();
        let request = || {
            let request = Request::builder().method(method).uri(uri.clone());
            let value = HeaderValue::from_static("value");
            let request = names.iter().fold(request, |request, name| request.header(name, &value));
            request.body(Full::new(Bytes::from_static(body))).unwrap()
        };
        let bare = allocations(service_fn(answer::<_, Response<Empty<Bytes>>>), request);
        let steady =
            allocations(stack.layer(service_fn(answer::<_, Response<Empty<Bytes>>>)), request);
        assert!(steady <= bare + added, "{method} with {headers} headers: {steady} and {bare}");
    }
}

#[test]
fn the_inbound_layer_allocates_only_its_context() {
    let service = InboundLayer::new(SECOND).layer(service_fn(answer::<_, Response<()>>));
    assert!(allocations(service, || Request::new(())) <= 1);
}

#[test]
fn a_stacks_future_is_small() {
    let steady = Policy::new("bank").build().unwrap();
    let steady = steady.layer(service_fn(answer::<_, Response<Empty<Bytes>>>));
    let size = future_size::<_, Request<Body>>(&steady);
    assert!(size <= 384, "{size}");
}

#[test]
fn a_unary_grpc_call_adds_only_a_few_allocations() {
    use tonic::body::Body;
    let channel = service_fn(async |_: Request<Body>| {
        yield_now().await;
        Response::builder().body(Body::new(Full::new(Bytes::from_static(b"reply"))))
    });
    let request = || {
        let message = Body::new(Full::new(Bytes::from_static(b"message")));
        Request::post("/").header("content-type", "application/grpc").body(message).unwrap()
    };
    let stack = Policy::new("ledger").deadline(SECOND).build().unwrap();
    let added = allocations(stack.tonic(channel), request) - allocations(channel, request);
    assert!(added <= 16, "{added}");
}

#[test]
fn a_reqwest_call_adds_only_a_few_allocations() {
    struct Answer;
    #[async_trait::async_trait]
    impl Middleware for Answer {
        async fn handle(
            &self,
            _: reqwest::Request,
            _: &mut http::Extensions,
            _: Next<'_>,
        ) -> reqwest_middleware::Result<reqwest::Response> {
            yield_now().await;
            Ok(Response::new("{}").into())
        }
    }
    #[expect(deprecated, reason = "no connection here uses TLS")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let count = |chain: ClientBuilder| {
        let client = chain.with(Answer).build();
        allocations(service_fn(|()| client.get("http://bank.test/").send()), || ())
    };
    let chain = || ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap());
    let middleware = Policy::new("bank").build().unwrap().reqwest_middleware();
    let added = count(chain().with(middleware)) - count(chain());
    assert!(added <= 17, "{added}");
}
