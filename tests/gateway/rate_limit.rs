//! A dependency's declared rate limit, as the gateway's callers meet it.

use std::time::Duration;

use tower_steady_test::Fault;

use crate::support::*;

#[tokio::test]
async fn a_paused_tenant_gets_a_429_with_the_wait_and_others_are_forwarded() {
    let dependency = answering("ok", [Fault::retry_after(429, Duration::from_secs(600))]);
    let limit = "rate_limit = { calls = 100, per = '1s', header = 'x-tenant' }";
    let gateway = fronting(&dependency, &format!("deadline = '20s'\n{limit}")).await;
    let call = |tenant| gateway.send(gateway.request("POST", "/").header("x-tenant", tenant), ());
    assert_eq!(call("a").await.status(), 429);

    let refused = call("a").await;
    assert_eq!(verdict(&refused), (429, "not-sent", ""));
    assert!((500..=600).contains(&header(&refused, "retry-after").parse::<u32>().unwrap()));
    assert_eq!(call("b").await.body(), "ok");
    let stops = r#"steady_stops_total{dependency="api",reason="rate-limited"}"#;
    let waits = r#"steady_rate_limit_wait_seconds_count{dependency="api"}"#;
    assert_eq!((gateway.metric(stops).await, gateway.metric(waits).await), (1, 2));
}
