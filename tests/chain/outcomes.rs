//! What a child says of itself is not said of its parent.

use axum::{
    Router,
    body::Body,
    response::{IntoResponse, Response},
};
use http::{Method, StatusCode};
use tower::{ServiceBuilder, ServiceExt, service_fn};
use tower_steady::{
    Outcome, OutcomeExt, ProxyLayer, Report, Scope,
    dedupe::{Dedupe, MemoryStore},
    server::DedupeLayer,
};

use crate::support::{Dependency, Log, WINDOW, inbound, policy};

/// A dependency that answers each call with `status` and this word on its outcome.
fn child(status: u16, outcome: &'static str) -> Dependency {
    let answer = (StatusCode::from_u16(status).unwrap(), [("request-outcome", outcome)]);
    Dependency::on(policy("child").max_attempts(1), Router::new().fallback(answer))
}

/// The two ways in which a handler makes a child's response its own.
const FORWARDINGS: [fn(Response) -> Response; 2] = [
    |whole| whole,
    |copied| (copied.status(), copied.headers().clone(), Body::empty()).into_response(),
];

/// A service that has an effect of its own, and then answers as `child` did.
fn parent(child: Dependency, forward: fn(Response) -> Response, effects: Log<()>) -> Router {
    Router::new().fallback(async move || {
        effects.push(());
        forward(child.call(Method::POST).await.unwrap())
    })
}

async fn post(server: Router) -> Report {
    Dependency::on(policy("parent"), server.layer(inbound())).call(Method::POST).await.report()
}

#[tokio::test(start_paused = true)]
async fn a_childs_not_sent_or_failed_never_describes_its_parent() {
    for (forward, word) in itertools::iproduct!(FORWARDINGS, ["not-sent", "failed"]) {
        let effects = Log::new();
        let report = post(parent(child(503, word), forward, effects.clone())).await;
        assert!(report.outcome.is_unknown(), "{report}");
        assert_eq!(effects.take().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn nor_does_it_behind_a_dedupe_layer() {
    for (forward, status) in itertools::iproduct!(FORWARDINGS, [429, 503]) {
        let dedupe = DedupeLayer::new(
            Dedupe::leased(MemoryStore::new()),
            "requests",
            Scope::single_tenant(),
        );
        let server = parent(child(status, "not-sent"), forward, Log::new()).layer(dedupe);
        let caller = Dependency::on(policy("parent").dedupe_window(WINDOW), server);
        assert_ne!(caller.call(Method::POST).await.outcome(), Outcome::NotSent);
    }
}

#[tokio::test(start_paused = true)]
async fn a_childs_doubt_is_its_parents_too() {
    for forward in FORWARDINGS {
        let report = post(parent(child(409, "unknown"), forward, Log::new())).await;
        assert!(report.outcome.is_unknown());
    }
}

#[tokio::test(start_paused = true)]
async fn a_handlers_own_word_stands_unless_a_child_wrote() {
    for (method, outcome) in
        [(Method::GET, Outcome::Failed), (Method::POST, Outcome::Unknown { key: None })]
    {
        let next = Dependency::on(policy("child"), Router::new().fallback(()));
        let server = Router::new().fallback(async move || {
            next.call(method).await.unwrap();
            (StatusCode::INTERNAL_SERVER_ERROR, [("request-outcome", "failed")])
        });
        assert_eq!(post(server).await.outcome, outcome);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pure_proxy_passes_not_sent_on() {
    let child = child(503, "not-sent");
    let proxy = ServiceBuilder::new()
        .layer(ProxyLayer::default())
        .service(service_fn(move |request| child.send(request)));
    assert_eq!(post(Router::new().fallback_service(proxy)).await.outcome, Outcome::NotSent);
}

#[tokio::test(start_paused = true)]
async fn a_childs_shedding_through_a_client_with_no_stack_is_not_its_parents() {
    let shedding = Router::new().fallback(()).layer(inbound().shed_above(0));
    assert_eq!(post(shedding.clone()).await.outcome, Outcome::NotSent);

    let parent = Router::new().fallback(async move |request: axum::extract::Request| {
        let mut received = shedding.oneshot(request).await.unwrap();
        received.extensions_mut().clear();
        received
    });
    assert!(post(parent).await.outcome.is_unknown());
}
