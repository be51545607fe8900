//! Where a `Buffer` belongs.

use std::convert::Infallible;

use http::{Request, Response};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_steady::{CallOptions, Context, http::Body};

use crate::support::{WINDOW, ms, policy};

/// Answers with the request's own headers.
async fn echo(request: Request<Body>) -> Result<Response<Body>, Infallible> {
    let mut response = Response::new(Body::empty());
    *response.headers_mut() = request.into_parts().0.headers;
    Ok(response)
}

/// Whether two runs of one handler announce its deadline, and whether they send the same key.
async fn inherits<S, B>(client: S) -> (bool, bool)
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>> + Clone,
{
    let run = async || {
        let context = Context::detached().with_deadline(ms(1_000));
        let call = client.clone().oneshot(Request::post("/").body(Body::empty()).unwrap());
        let call = context.with_keys(b"acme", &"k1".parse().unwrap()).scope(call);
        call.await.map_err(Into::into).unwrap().into_parts().0.headers
    };
    let (first, second) = (run().await, run().await);
    (
        first.contains_key("request-timeout-ms"),
        first["idempotency-key"] == second["idempotency-key"],
    )
}

#[tokio::test(start_paused = true)]
async fn a_context_reaches_a_stack_with_a_buffer_inside_but_not_one_behind_a_buffer() {
    let stack = policy("next").dedupe_window(WINDOW).build().unwrap();
    let inside = ServiceBuilder::new().layer(&stack).buffer(8).service(service_fn(echo));
    assert_eq!(inherits(inside).await, (true, true));
    let outside = ServiceBuilder::new().buffer(8).layer(&stack).service(service_fn(echo));
    assert_eq!(inherits(outside).await, (false, false));
}

#[tokio::test(start_paused = true)]
async fn a_context_in_the_request_passes_through_a_buffer() {
    let stack = policy("next").dedupe_window(WINDOW).build().unwrap();
    let carry = |mut request: Request<Body>| {
        request.extensions_mut().insert(CallOptions::new().context(Context::current()));
        request
    };
    let client = ServiceBuilder::new().map_request(carry).buffer(8).layer(&stack);
    assert_eq!(inherits(client.service(service_fn(echo))).await, (true, true));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_made_in_a_handler_keeps_its_context_when_spawned() {
    let stack = policy("next").dedupe_window(WINDOW).build().unwrap();
    let client = ServiceBuilder::new().layer(&stack).service(service_fn(echo));
    let spawning = service_fn(|request| {
        let task = tokio::spawn(client.send(request));
        async { task.await.unwrap() }
    });
    assert_eq!(inherits(spawning).await, (true, true));
}
