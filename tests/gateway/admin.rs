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
