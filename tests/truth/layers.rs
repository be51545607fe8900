//! tower-http's layers, inside ours and outside them.

use axum::{Router, body::Body as AnyBody, response::Redirect};
use futures_util::future::join_all;
use http::{Request, Response, StatusCode};
use itertools::iproduct;
use tower::{Layer, ServiceExt, util::MapResponse};
use tower_http::{
    catch_panic::CatchPanicLayer,
    compression::CompressionLayer,
    follow_redirect::{
        FollowRedirectLayer,
        policy::{Action, Attempt, redirect_fn},
    },
    timeout::TimeoutLayer,
};
use tower_steady::{Outcome, OutcomeExt, http::Body};
use tower_steady_tests::ms;

use crate::{
    backend,
    callers::{hyper, policy},
    effects::Effects,
    proxies::reserve_port,
};

fn timeout() -> TimeoutLayer {
    TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, ms(500))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn outcomes_are_true_with_a_servers_layers_in_either_order() {
    type Wrap = fn(Router) -> Router;
    let layers: [(&str, &str, Wrap); 3] = [
        ("timeout", "slow", |routes| routes.layer(timeout())),
        ("compression", "dies", |routes| routes.layer(CompressionLayer::new())),
        ("catch-panic", "panics", |routes| routes.layer(CatchPanicLayer::new())),
    ];
    let effects = Effects::default();
    let cells = iproduct!(layers, ["alone", "inside", "outside"], [false, true]);
    let cells = cells.filter(|&(_, order, keyed)| !(keyed && order == "alone"));
    join_all(cells.map(async |((name, failure, theirs), order, keyed)| {
        let routes = match (order, backend::handler(&effects)) {
            ("alone", routes) => theirs(routes),
            ("inside", routes) => backend::with_our_layers(theirs(routes)),
            (_, routes) => theirs(backend::with_our_layers(routes)),
        };
        let address = backend::serve(routes, &effects).await;
        let client = policy(keyed).internal().build().unwrap().layer(hyper(false));
        for failure in ["works", "refuses", "unavailable", failure] {
            let path = format!("/{failure}.{name}.{order}.keyed-{keyed}");
            let request = Request::post(format!("http://{address}{path}"));
            let request = request.header("accept-encoding", "gzip").body(Body::from("order"));
            effects.report(&path, client.send(request.unwrap()).await.outcome());
        }
    }))
    .await;
    assert!(effects.assert_truthful()["succeeded"] >= 10);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_clients_timeout_layer_leaves_a_write_unknown_in_either_order() {
    let effects = Effects::default();
    let address = backend::serve(backend::handler(&effects), &effects).await;
    let request = |path| Request::post(format!("http://{address}{path}")).body(Body::from("order"));
    let stack = policy(false).build().unwrap();
    let transport =
        || hyper(false).map_response(|response: Response<_>| response.map(AnyBody::new));

    let inside = stack.layer(timeout().layer(transport()));
    let outside = MapResponse::new(stack.layer(transport()), |response: Response<_>| {
        response.map(AnyBody::new)
    });
    let (inside, outside) = tokio::join!(
        inside.oneshot(request("/slow.inside").unwrap()),
        timeout().layer(outside).oneshot(request("/slow.outside").unwrap()),
    );
    assert!(inside.outcome().is_unknown() && outside.outcome().is_unknown());
    effects.report("/slow.inside", inside.outcome());
    effects.report("/slow.outside", outside.outcome());
    effects.assert_truthful();
}

/// The policy that the manual gives, since a redirect layer's result is only its last request's.
fn reads_only<E>(hop: &Attempt<'_>) -> Result<Action, E> {
    Ok(if hop.previous_method().is_safe() { Action::Follow } else { Action::Stop })
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn outcomes_are_true_when_only_reads_follow_redirects_in_either_order() {
    let effects = Effects::default();
    let address = backend::serve(backend::handler(&effects), &effects).await;
    let stack = policy(false).build().unwrap();
    for (failure, expected) in
        [("see-other", Outcome::Succeeded), ("moved", Outcome::Unknown { key: None })]
    {
        let request = |path: &str| {
            Request::post(format!("http://{address}{path}")).body(AnyBody::from("order")).unwrap()
        };
        let path = format!("/{failure}.outside");
        let outside = FollowRedirectLayer::with_policy(redirect_fn(reads_only))
            .layer(stack.layer(hyper(false)));
        let outcome = outside.oneshot(request(&path)).await.outcome();
        assert_eq!(outcome, expected);
        effects.report(&path, outcome);

        let path = format!("/{failure}.inside");
        let inside = FollowRedirectLayer::with_policy(redirect_fn(reads_only)).layer(hyper(false));
        let inside = inside.map_request(|request: Request<Body>| request.map(AnyBody::new));
        let outcome = stack.layer(inside).oneshot(request(&path)).await.outcome();
        assert_eq!(outcome, expected);
        effects.report(&path, outcome);
    }
    effects.assert_truthful();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_later_hops_refused_connection_does_not_repeat_a_write() {
    let (effects, closed) = (Effects::default(), reserve_port());
    let (applied, onward) = (effects.clone(), format!("http://{}", closed.local_addr().unwrap()));
    let routes = Router::new().fallback(async move || {
        applied.apply("/");
        Redirect::to(&onward)
    });
    let address = backend::serve(routes, &effects).await;
    let inside = FollowRedirectLayer::new().layer(hyper(false));
    let inside = inside.map_request(|request: Request<Body>| request.map(AnyBody::new));
    let request = Request::post(format!("http://{address}/")).body(Body::from("order")).unwrap();
    let client = policy(false).build().unwrap().layer(inside);
    effects.report("/", client.oneshot(request).await.outcome());
    assert_eq!(effects.assert_truthful()["unknown"], 1);
}
