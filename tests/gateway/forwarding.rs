//! What reaches the dependency, and what comes back.

use std::convert::Infallible;

use axum::{
    Router,
    body::Body,
    extract::Request,
    routing::{get, put},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Response, Version};
use http_body_util::BodyExt;
use tokio::{sync::mpsc, time::timeout};
use tower_steady_test::{Fault, Reply, serve};

use crate::support::*;

#[tokio::test]
async fn both_versions_of_http_arrive_unchanged_but_for_the_host() {
    let dependency = answering("ok", []);
    let mut gateway = fronting(&dependency, "").await;
    let target = "/a//b/../%2F?q=a%20b&q=";
    for (http2, cookies) in [(false, &["a=1; b=2"][..]), (true, &["a=1", "b=2"])] {
        gateway.client = client(http2);
        let head = gateway.request("PATCH", target).header("authorization", "Bearer t");
        let head = cookies.iter().fold(head, |head, cookie| head.header("cookie", *cookie));
        let response = gateway.send(head, "hello").await;
        assert_eq!((response.version() == Version::HTTP_2, &**response.body()), (http2, "ok"));

        let seen = dependency.seen().pop().unwrap();
        assert_eq!(
            format!("{} {}", seen.request.method(), seen.request.uri()),
            format!("PATCH {target}")
        );
        assert_eq!(seen.request.body(), "hello");
        assert_eq!(seen.header("host"), Some(&*dependency.address().to_string()));
        assert_eq!(seen.header("cookie"), Some("a=1; b=2"));
        assert_eq!(seen.header("authorization"), Some("Bearer t"));
    }
}

#[tokio::test]
async fn hop_by_hop_headers_stop_here_both_ways() {
    let hops = [
        ("connection", "X-One , keep-alive"),
        ("connection", "x-two"),
        ("x-one", "1"),
        ("x-two", "2"),
        ("keep-alive", "timeout=5"),
        ("proxy-authorization", "Basic abc"),
        ("upgrade", "h2c"),
    ];
    let reply = Reply::new(200).with_header("set-cookie", "a=1");
    let reply = hops.iter().fold(reply, |reply, (name, value)| reply.with_header(name, value));
    let dependency = answering("", [Fault::Answer(reply)]);
    let gateway = fronting(&dependency, "").await;

    let head = gateway.request("GET", "/").header("te", "gzip, trailers");
    let head = hops.iter().fold(head, |head, (name, value)| head.header(*name, *value));
    let (response, seen) = (gateway.send(head, ()).await, dependency.seen().remove(0));
    for (name, _) in hops {
        assert_eq!((seen.header(name), header(&response, name)), (None, ""), "{name}");
    }
    assert_eq!((seen.header("te"), header(&response, "set-cookie")), (Some("trailers"), "a=1"));
}

#[tokio::test]
async fn a_callers_account_of_itself_is_believed_only_from_a_trusted_address() {
    let claims = [
        ("x-forwarded-for", "192.0.2.1"),
        ("x-forwarded-for", "192.0.2.2"),
        ("x-forwarded-host", "claimed"),
        ("x-forwarded-proto", "https"),
        ("x_forwarded_for", "192.0.2.1"),
        ("x-real-ip", "192.0.2.1"),
        ("forwarded", "for=192.0.2.1"),
        ("via", "1.1 edge"),
    ];
    let via = "1.1 edge, 1.1 tower-steady";
    let all = "192.0.2.1, 192.0.2.2, 127.0.0.1";
    for (trusted, more, expected) in [
        ("", "", ["127.0.0.1", "shop", "http", "", "", "", via]),
        ("'10.0.0.0/8', '::1'", "", ["127.0.0.1", "shop", "http", "", "", "", via]),
        (
            "'127.0.0.0/8'",
            "",
            [all, "claimed", "https", "192.0.2.1", "192.0.2.1", "for=192.0.2.1", via],
        ),
        ("", "forwarded_headers = false", [""; 7]),
        ("'127.0.0.0/8'", "forwarded_headers = false", [""; 7]),
    ] {
        let dependency = answering("ok", []);
        let tables = table("a", "/", dependency.url(""), more);
        let gateway = Gateway::start(&format!("trusted_proxies = [{trusted}]\n{tables}")).await;
        let head = gateway.request("GET", "/").header("host", "shop");
        let head = claims.iter().fold(head, |head, (name, value)| head.header(*name, *value));
        gateway.send(head, ()).await;
        let seen = dependency.seen().remove(0);
        let said = claims[1..].iter().map(|(name, _)| seen.header(name).unwrap_or_default());
        assert_eq!(Vec::from_iter(said), expected);
    }
}

#[tokio::test]
async fn the_callers_host_can_be_kept() {
    let dependency = answering("ok", []);
    let mut gateway = fronting(&dependency, "keep_host = true").await;
    gateway.send(gateway.request("GET", "/").header("host", "shop"), ()).await;
    gateway.client = client(true);
    gateway.call("GET", "/").await;
    let seen = dependency.seen();
    let hosts = seen.iter().map(|seen| seen.header("host").unwrap());
    assert_eq!(Vec::from_iter(hosts), ["shop", &gateway.address]);
    assert_eq!(seen[1].header("via"), Some("2 tower-steady"));
}

#[tokio::test]
async fn requests_are_spread_over_the_urls_that_work_and_each_names_its_own_host() {
    let mut replicas = [(); 3].map(|()| answering("ok", []));
    replicas[2].go_down().await;
    let hosts = replicas.each_ref().map(|replica| replica.address().to_string());
    let hosts = [hosts[0].clone(), hosts[1].replace("127.0.0.1", "localhost"), hosts[2].clone()];
    let urls = hosts.each_ref().map(|host| format!("http://{host}"));
    let gateway = Gateway::start(&format!("[dependency.api]\nprefix = '/'\nurls = {urls:?}")).await;
    for _ in 0..10 {
        let calls = futures_util::future::join_all((0..6).map(|_| gateway.call("POST", "/"))).await;
        assert!(calls.iter().all(|response| response.body() == "ok"));
    }
    for (replica, host) in replicas.iter().zip(&hosts).take(2) {
        let seen = replica.seen();
        assert!(!seen.is_empty() && seen.iter().all(|seen| seen.header("host") == Some(host)));
    }
}

#[tokio::test]
async fn a_grpc_call_names_its_dependency_and_not_the_address_that_was_found() {
    let dependency = answering("", []);
    let url = dependency.url("").replace("127.0.0.1", "localhost");
    let gateway = Gateway::start(&table("api", "/", url, "")).await;
    for _ in 0..5 {
        let head = gateway.request("POST", "/a.B/C").header("content-type", "application/grpc");
        gateway.send(head, ()).await;
        assert_eq!(dependency.seen().pop().unwrap().request.uri().host(), Some("localhost"));
    }
}

#[tokio::test]
async fn only_an_internal_dependency_hears_of_time_and_attempts_and_only_afresh() {
    for internal in [false, true] {
        let dependency = answering("ok", [Fault::status(503)]);
        let gateway = fronting(&dependency, &format!("internal = {internal}")).await;
        let head = gateway.request("GET", "/").header("request-timeout-ms", 20_000);
        let head = head.header("retry-attempt", 7).header("x-envoy-attempt-count", 8);
        assert_eq!(gateway.send(head, ()).await.status(), 200);

        for (seen, attempt) in dependency.seen().iter().zip([None, Some("1")]) {
            let time = seen.header("request-timeout-ms").map(|ms| ms.parse::<u32>().unwrap());
            assert_eq!(time.map(|ms| (1..20_000).contains(&ms)), internal.then_some(true));
            assert_eq!(seen.header("retry-attempt"), attempt.filter(|_| internal));
            assert_eq!(seen.header("x-envoy-attempt-count"), None);
        }
    }
}

#[tokio::test]
async fn a_body_of_unknown_length_arrives_whole_on_every_attempt() {
    let dependency = answering("ok", []);
    let mut gateway = fronting(&dependency, "").await;
    gateway.client = client(true);
    for method in ["PUT", "GET"] {
        dependency.inject([Fault::DropReply]);
        let body = Body::from_stream(stream::iter(["he", "llo"].map(Ok::<_, Infallible>)));
        assert_eq!(gateway.send(gateway.request(method, "/"), body).await.status(), 200);
    }
    let bodies: Vec<_> =
        dependency.seen().into_iter().map(|seen| seen.request.into_body()).collect();
    assert_eq!(bodies, ["hello"; 4]);
}

#[tokio::test]
async fn a_grpc_stream_flows_both_ways_at_once_and_keeps_its_trailers() {
    let echo = serve(Router::new().fallback(async |request: Request| {
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let body = request.into_body().with_trailers(async { Some(Ok(trailers)) });
        Response::builder()
            .header("content-type", "application/grpc")
            .body(Body::new(body))
            .unwrap()
    }));
    let gateway = Gateway::start(&table("echo", "/", echo.url(""), "")).await;

    let (sender, mut receiver) = mpsc::channel::<Result<_, Infallible>>(1);
    let upload = Body::from_stream(stream::poll_fn(move |cx| receiver.poll_recv(cx)));
    let head =
        gateway.request("POST", "/echo.Echo/Chat").header("content-type", "application/grpc");
    let exchange = async {
        let response = client(true).request(head.body(upload).unwrap()).await.unwrap();
        assert_eq!(verdict(&response), (200, "", ""));
        let mut body = response.into_body();
        for message in ["one", "two"] {
            sender.send(Ok(message)).await.unwrap();
            assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), message);
        }
        drop(sender);
        assert_eq!(body.collect().await.unwrap().trailers().unwrap()["grpc-status"], "0");
    };
    timeout(PATIENCE, exchange).await.unwrap();
}

/// 128 MiB each way, unless `STEADY_TRANSFER_MIB` gives a size.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_large_upload_and_download_take_little_memory() {
    static MIB: [u8; 1 << 20] = [b'x'; 1 << 20];
    let size: usize = std::env::var("STEADY_TRANSFER_MIB").map_or(128, |mib| mib.parse().unwrap());
    let large = move || {
        Body::from_stream(stream::repeat(Ok::<_, Infallible>(Bytes::from_static(&MIB))).take(size))
    };
    async fn length(body: Body) -> String {
        let lengths = body.into_data_stream().map(|data| data.unwrap().len());
        lengths.fold(0, async |sum, length| sum + length).await.to_string()
    }
    let store = serve(Router::new().route("/", put(length).merge(get(async move || large()))));
    let mut gateway = Gateway::start(&table("store", "/", store.url(""), "")).await;

    for http2 in [false, true] {
        gateway.client = client(http2);
        let uploaded = gateway.send(gateway.request("PUT", "/"), large()).await.into_body();
        let download = gateway.client.request(gateway.request("GET", "/").body(().into()).unwrap());
        let downloaded = length(Body::new(download.await.unwrap().into_body())).await;
        assert_eq!([uploaded, downloaded], [(); 2].map(|()| (size << 20).to_string()));
    }
    let peak = gateway.peak_memory() >> 10;
    println!("{size} MiB each way: a peak of {:.1} MiB", peak as f64 / 1024.0);
    assert!(peak < 50 << 10);
}
