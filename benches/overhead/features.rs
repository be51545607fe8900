//! What each feature adds to a call. Here the bare service is the stack without that feature.

use std::{convert::Infallible, future::pending, sync::LazyLock, time::Duration};

use futures_util::future::join_all;
use http::{HeaderName, Request, Response, Uri};
use tokio::runtime::Builder;
use tower::{
    BoxError, Layer,
    balance::p2c::Balance,
    buffer::Buffer,
    discover::ServiceList,
    load::{CompleteOnResponse, PeakEwmaDiscover},
    service_fn,
};
use tower_steady::{Budget, Credentials, Endpoints, Policy, Preset, RateLimit, http::Body};

use crate::{
    harness::{Entrant, entrant},
    web::{self, Post, accept, policy, sending, stack},
};

fn posts() -> impl Fn() -> Post + Clone + Send + 'static {
    web::posts(Uri::from_static(web::URI), 4, 1 << 10)
}

fn with(name: &'static str, policy: Policy) -> Entrant {
    sending(name, policy.build().unwrap().layer(accept()), posts())
}

pub(crate) fn endpoints(count: usize) -> Vec<Entrant> {
    let list = Endpoints::new((1..=count).map(|port| format!("http://10.0.0.1:{port}"))).unwrap();
    // A `Buffer` starts its task on the runtime where it is made, so the first call makes it.
    let balanced: &_ = Box::leak(Box::new(LazyLock::new(move || {
        let (services, decay) = (ServiceList::new(vec![accept(); count]), Duration::from_secs(10));
        let usual = Duration::from_millis(1);
        let loads = PeakEwmaDiscover::new(services, usual, decay, CompleteOnResponse::default());
        stack().layer(Buffer::<Request<Body>, _>::new(Balance::new(loads), 1024))
    })));
    vec![
        with("bare", policy()),
        with("steady", policy().endpoints(list)),
        entrant("`Balance`", service_fn(|post: Post| balanced.send(post)), posts()),
    ]
}

/// After calls time out, the limit follows every attempt for twelve deadlines.
pub(crate) fn limit() -> Vec<Entrant> {
    let budget = Budget::default();
    let silent = service_fn(|_: Request<Body>| pending::<Result<Response<String>, BoxError>>());
    let client = policy().max_attempts(1).budget(budget.clone()).build().unwrap().layer(silent);
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(join_all((0..8).map(|_| client.send(posts()()))));
    vec![with("bare", policy()), with("steady", policy().budget(budget))]
}

/// The rate is so high that no call waits.
pub(crate) fn rate_limit(keys: u32) -> Vec<Entrant> {
    let (post, tenant) = (posts(), HeaderName::from_static("x-tenant"));
    let limit = RateLimit::per_second(1_000_000_000).unwrap().with_burst(1_000).unwrap();
    let limited = policy().rate_limit(limit).rate_limit_header(tenant.clone());
    let post = move || {
        let mut request = post();
        request.headers_mut().insert(&tenant, rand::random_range(0..keys).into());
        request
    };
    let client = |policy: Policy| policy.build().unwrap().layer(accept());
    vec![sending("bare", client(policy()), post.clone()), sending("steady", client(limited), post)]
}

pub(crate) fn preset() -> Vec<Entrant> {
    vec![with("bare", policy()), with("steady", policy().preset(Preset::Stripe))]
}

pub(crate) fn credentials() -> Vec<Entrant> {
    let token = Credentials::bearer(|| async { Ok::<_, Infallible>(String::from("sk_test_1")) });
    vec![with("bare", policy()), sending("steady", stack().layer(token.layer(accept())), posts())]
}
