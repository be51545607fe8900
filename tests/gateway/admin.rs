//! The admin port.

use tower_steady_test::Fault;

use crate::support::*;

#[tokio::test]
async fn the_dial_turns_one_dependency_or_all_and_outlasts_a_reload() {
    let dependency = answering("ok", []);
    let tables =
        table("a", "/a", dependency.url(""), "") + &table("b", "/b", dependency.url(""), "");
    let mut gateway = Gateway::start(&tables).await;
    let retrying = async |gateway: &Gateway| {
        let mut retried = Vec::new();
        for path in ["/a", "/b"] {
            dependency.inject([Fault::status(503)]);
            let response = gateway.call("GET", path).await;
            retried.push(verdict(&response) != (503, "failed", "false"));
        }
        retried
    };

    assert_eq!(json(&gateway.ask_admin("PUT", "/dial/a", "off").await)["a"]["switched_off"], true);
    gateway.reload(&format!("{ADDRESSES}{}", tables.replace("\n\n", "\nmax_attempts = 2\n"))).await;
    assert_eq!(retrying(&gateway).await, [false, true]);
    gateway.ask_admin("PUT", "/dial", "off\n").await;
    assert_eq!(retrying(&gateway).await, [false, false]);
    gateway.ask_admin("DELETE", "/dial", "").await;
    assert_eq!(json(&gateway.ask_admin("PUT", "/dial/a", "0.05").await)["a"]["ratio"], 0.05);
    assert_eq!(retrying(&gateway).await, [true, true]);

    for (path, body, status) in
        [("/dial", "-1", 400), ("/dial", "NaN", 400), ("/dial/c", "off", 404)]
    {
        assert_eq!(gateway.ask_admin("PUT", path, body).await.status(), status);
    }
    assert_eq!(json(&gateway.ask_admin("DELETE", "/dial/a", "").await)["a"]["ratio"], 0.2);
}

#[tokio::test]
async fn the_admin_routes_are_not_on_the_public_port() {
    let dependency = answering("ok", []);
    let file = "listen = \"127.0.0.1:0\"\n".to_owned() + &table("a", "/a", dependency.url(""), "");
    let gateway = Gateway::from_file(&file).await;
    for path in ["/metrics", "/dial", "/unresolved"] {
        assert_eq!(gateway.call("GET", path).await.status(), 404);
    }
}

#[tokio::test]
async fn an_admin_address_beyond_loopback_needs_a_token() {
    let file = |address, token| {
        format!("listen = \"127.0.0.1:0\"\nadmin = \"{address}:9090\"\n{token}\n")
            + &table("a", "/", "http://127.0.0.1:1".into(), "")
    };
    for address in ["0.0.0.0", "[::]", "192.0.2.1"] {
        let said = check(&file(address, "")).await.unwrap_err();
        assert!(said.contains(":2: admin: is not a loopback address"), "{said}");
        assert!(
            check(&file(address, "admin_token = \"\""))
                .await
                .unwrap_err()
                .contains(":3: admin_token")
        );
        assert!(
            !check(&file(address, "admin_token = \"hunter2\"")).await.unwrap().contains("hunter2")
        );
    }
    assert!(check(&file("[::1]", "")).await.is_ok());
}

#[tokio::test]
async fn a_token_guards_every_admin_route() {
    let dependency = answering("ok", []);
    let tables =
        "admin_token = \"${TEST_SECRET}\"\n".to_owned() + &table("a", "/", dependency.url(""), "");
    let gateway = Gateway::start(&tables).await;
    for (method, path) in
        [("GET", "/metrics"), ("GET", "/dial"), ("PUT", "/dial/a"), ("GET", "/unresolved")]
    {
        assert_eq!(gateway.ask_admin(method, path, "off").await.status(), 401);
        for (credential, status) in [("Bearer hunter", 401), ("Bearer hunter2", 200)] {
            let head = gateway.request(method, "").uri(format!("http://{}{path}", gateway.admin));
            let response = gateway.send(head.header("authorization", credential), "off").await;
            assert_eq!(response.status(), status);
        }
    }
}

#[tokio::test]
async fn health_needs_no_token_and_fails_while_the_gateway_drains() {
    let dependency = answering("ok", [Fault::Stall(PATIENCE)]);
    let tables = "admin_token = 'hunter2'\n".to_owned() + &table("a", "/", dependency.url(""), "");
    let gateway = Gateway::start(&tables).await;
    assert_eq!(gateway.ask_admin("GET", "/health", "").await.status(), 200);
    tokio::select! {
        _ = gateway.call("GET", "/") => panic!("the gateway stayed healthy"),
        () = async {
            dependency.wait_for(1).await;
            gateway.signal("TERM").await;
            while gateway.ask_admin("GET", "/health", "").await.status() != 503 {}
        } => {}
    }
}

#[tokio::test]
async fn the_metrics_token_reads_only_metrics() {
    let tokens = "admin_token = 'all'\nmetrics_token = '${TEST_SECRET}'\n".to_owned();
    let dependency = answering("ok", []);
    let gateway = Gateway::start(&(tokens + &table("a", "/", dependency.url(""), ""))).await;
    for (method, path, status) in
        [("GET", "/metrics", 200), ("GET", "/unresolved", 401), ("PUT", "/dial", 401)]
    {
        let head = gateway.request(method, "").uri(format!("http://{}{path}", gateway.admin));
        assert_eq!(
            gateway.send(head.header("authorization", "Bearer hunter2"), "off").await.status(),
            status
        );
    }
}

#[tokio::test]
async fn each_series_starts_at_zero_and_names_its_dependency() {
    let dependency = answering("ok", [Fault::DropReply, Fault::Stall(PATIENCE)]);
    let gateway = fronting(&dependency, &(dedupe("sqlite://r.db") + "max_requests = 1")).await;
    let series = [
        r#"steady_calls_total{dependency="api",outcome="unknown"}"#,
        r#"steady_dedupe_total{dependency="api",layer="api",result="ran"}"#,
        r#"steady_gateway_responses_total{dependency="api",status="502"}"#,
        r#"steady_gateway_responses_total{dependency="api",status="503"}"#,
        r#"steady_gateway_refusals_total{dependency="api",problem="overloaded"}"#,
        &format!(
            r#"steady_gateway_replica_attempts_total{{dependency="api",replica="{}",status="none"}}"#,
            dependency.address()
        ),
    ];
    let values = async || futures_util::future::join_all(series.map(|it| gateway.metric(it))).await;
    assert_eq!(values().await, [0; 6]);
    gateway.post("/", "k", &[("authorization", "a")]).await;
    let _stalled =
        tokio::spawn(gateway.client.request(gateway.request("GET", "/").body(().into()).unwrap()));
    dependency.wait_for(2).await;
    assert_eq!(gateway.call("GET", "/").await.status(), 503);
    assert_eq!(values().await, [1; 6]);
}
