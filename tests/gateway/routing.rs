//! Which dependency a request goes to, and under which path.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tower_steady_test::{Fault, Reply};

use crate::{servers::Server, support::*};

#[tokio::test]
async fn the_longest_prefix_wins_on_whole_segments() {
    let (short, long) = (answering("short", []), answering("long", []));
    let tables = table("a", "/v1", short.url(""), "") + &table("b", "/v1/pay/", long.url("/"), "");
    let gateway = Gateway::start(&tables).await;
    for (path, answer) in
        [("/v1", "short"), ("/v1/payments", "short"), ("/v1/pay", "long"), ("/v1/pay/1", "long")]
    {
        assert_eq!(gateway.call("GET", path).await.body(), answer, "{path}");
    }
    for path in ["/", "/v10", "/V1"] {
        assert_eq!(verdict(&gateway.call("GET", path).await), (404, "not-sent", ""));
    }
}

#[tokio::test]
async fn a_dependency_that_names_the_host_comes_first() {
    let [stripe, openai, rest] = ["stripe", "openai", "rest"].map(|text| answering(text, []));
    let tables = table("stripe", "/v1", stripe.url(""), "host = 'Stripe.internal'")
        + &table("openai", "/v1", openai.url(""), "host = ['openai.internal', '127.0.0.1']")
        + &table("rest", "/v1/x", rest.url(""), "");
    let mut gateway = Gateway::start(&tables).await;
    for (host, answer) in
        [("STRIPE.internal.:8080", "stripe"), ("openai.internal", "openai"), ("other", "rest")]
    {
        assert_eq!(
            gateway.send(gateway.request("GET", "/v1/x").header("host", host), ()).await.body(),
            answer
        );
    }
    gateway.client = client(true);
    assert_eq!(gateway.call("GET", "/v1/x").await.body(), "openai");
}

#[tokio::test]
async fn a_prefix_is_stripped_and_a_location_leads_back_through_the_gateway() {
    let dependency = answering("ok", []);
    let gateway =
        Gateway::start(&table("api", "/stripe/", dependency.url(""), "strip_prefix = true")).await;
    for (asked, sent, location, shown) in [
        ("/stripe", "/", dependency.url("?a#b"), "/stripe/?a#b"),
        ("/stripe?q", "/?q", dependency.url("//elsewhere/a"), "/stripe/elsewhere/a"),
        ("/stripe/v1/a%20b?q=/", "/v1/a%20b?q=/", "/v1/a".into(), "/stripe/v1/a"),
        ("/stripe/", "/", "https://elsewhere/a".into(), "https://elsewhere/a"),
        ("/stripe/", "/", "//elsewhere/a".into(), "//elsewhere/a"),
    ] {
        dependency.inject([Fault::Answer(Reply::new(302).with_header("location", &location))]);
        assert_eq!(header(&gateway.call("GET", asked).await, "location"), shown);
        assert_eq!(dependency.seen().pop().unwrap().request.uri(), sent);
    }
}

#[tokio::test]
async fn a_path_that_could_be_read_under_other_settings_is_refused() {
    let dependency = answering("ok", []);
    let routes = "route.'POST /search/'.safety = 'read'\nroute.'/orders/'.safety = 'write'";
    let tables = table("all", "/", dependency.url(""), routes)
        + &table("pay", "/pay", dependency.url(""), "");
    let gateway = Gateway::start(&tables).await;
    for path in [
        "/search/../charges",
        "/search/%2e%2E/charges",
        "/search/..;/charges",
        "/search/..%2Fcharges",
        "//pay/c",
        "/%70ay/c",
        "/PAY/c",
        "/./pay",
        "/pay;v=1/c",
        "/pay%2fc",
        "/pay\\c",
        "//orders/1",
    ] {
        assert_eq!(verdict(&gateway.call("POST", path).await), (400, "not-sent", ""), "{path}");
    }
    assert_eq!(dependency.seen().len(), 0);
    for path in
        ["/search/a%2Fb//C", "/pay/caf%C3%A9;v=1", "/a..b/.well-known", "/Payments", "/?../pay"]
    {
        assert_eq!(gateway.call("POST", path).await.status(), 200, "{path}");
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn every_generated_path_that_is_forwarded_has_the_prefix_that_nginx_finds() {
    let locations = "location = /pay { return 200 pay; } location /pay/ { return 200 pay; } location / { return 200 all; }";
    let nginx =
        Server::nginx(|address| format!("server {{ listen {address}; {locations} }}")).await;
    let tables = table("all", "/", nginx.url(), "") + &table("pay", "/pay", nginx.url(), "");
    let mut gateway = Gateway::start(&tables).await;
    let pieces = ["/", "/", "/", "pay", "pay", "%70ay", "x", ".", "..", "%2e", "%2F", "/../", ";"];
    let (mut random, mut forwarded) = (StdRng::seed_from_u64(1), 0);
    let mut answers = Vec::new();
    for _ in 0..400 {
        let rest =
            (0..random.random_range(1..5)).map(|_| pieces[random.random_range(0..pieces.len())]);
        let path = String::from_iter(["/"].into_iter().chain(rest));
        answers.push((gateway.call("GET", &path).await, path));
    }
    for (response, path) in answers {
        let chosen = gateway.logged().await["dependency"].clone();
        if response.status() == 200 {
            assert_eq!(chosen, **response.body(), "{path}");
            forwarded += 1;
        }
    }
    assert!(forwarded > 200, "{forwarded}");
}
