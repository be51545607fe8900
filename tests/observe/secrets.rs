//! A secret is planted in every place that can hold one, and is looked for in all that we show.

use std::{error::Error, fmt::Debug, iter, pin::pin};

use axum::{Extension, Router, routing::post};
use futures_util::{TryStreamExt, poll};
use http::{Request, StatusCode, request::Builder};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use metrics_exporter_prometheus::PrometheusRecorder;
use tonic::transport::Channel;
use tonic_prost::ProstCodec;
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_steady::{
    CallOptions, Context, IdempotencyKey, InboundLayer, OutcomeExt, ProxyLayer, Scope, Stack,
    dedupe::{Dedupe, Listing, MemoryStore, Operation},
    http::Body,
    server::DedupeLayer,
};
use tower_steady_store::{PgStore, RedisStore, SqliteStore};
use tower_steady_test::{Fault, Proxy, Reply, serve};

use crate::support::{Tracing, keyed_policy, ms, recorder};

const SECRET: &str = "hunter2";

#[track_caller]
fn check_text(text: &str) {
    let as_numbers = SECRET.bytes().map(|byte| byte.to_string()).collect::<Vec<_>>().join(", ");
    let leak = text.lines().find(|line| line.contains(SECRET) || line.contains(&as_numbers));
    assert_eq!(leak, None);
}

#[track_caller]
fn check(value: &impl Debug) {
    check_text(&format!("{value:?}"));
}

#[track_caller]
fn check_error(error: &(dyn Error + 'static)) {
    for cause in iter::successors(Some(error), |error| (*error).source()) {
        check_text(&format!("{cause} {cause:?}"));
    }
}

/// Looks through the log, the spans and the metrics, which must show `name` by now.
#[track_caller]
fn check_signals(recorder: &PrometheusRecorder, name: &str) {
    let tracing = Tracing::start();
    for text in [tracing.log(), format!("{:#?}", tracing.spans()), recorder.handle().render()] {
        assert!(text.contains(name));
        check_text(&text);
    }
}

fn key() -> IdempotencyKey {
    format!("key-{SECRET}").parse().unwrap()
}

fn planted(url: &str) -> Builder {
    Request::post(format!("{url}?token={SECRET}"))
        .header("authorization", format!("Bearer {SECRET}"))
        .header("cookie", SECRET)
}

fn keyed(url: &str) -> Request<Body> {
    planted(url).extension(CallOptions::new().idempotency_key(key())).body(SECRET.into()).unwrap()
}

fn stack(name: &str) -> Stack {
    Tracing::start();
    keyed_policy(name).keyed("/").deadline(ms(1_000)).build().unwrap()
}

/// A dependency whose answers hold the secret too. One call to it ends in a broken exchange, a
/// second in a timeout, and a third in a refused connection once it has gone down.
fn failing() -> Proxy {
    let busy = Reply::new(503).with_header("set-cookie", SECRET).with_body(SECRET);
    let script = [Fault::Answer(busy), Fault::Reset, Fault::Reset, Fault::Stall(ms(60_000))];
    Proxy::to_service(Router::new(), script)
}

async fn three_ways(hop: &mut Proxy, mut call: impl AsyncFnMut()) {
    call().await;
    call().await;
    hop.go_down().await;
    call().await;
}

#[tokio::test]
async fn a_hyper_client_shows_no_secret() {
    let (recorder, mut hop) = (recorder(), failing());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let mut client = stack("via-hyper").layer(Client::builder(TokioExecutor::new()).build_http());
    let url = hop.url(&format!("/{SECRET}")).replace("//", &format!("//user:{SECRET}@"));
    three_ways(&mut hop, async || {
        let request = keyed(&url);
        check(&(request.body(), request.extensions().get::<CallOptions>()));
        let ready = ServiceExt::<Request<Body>>::ready(&mut client).await.unwrap();
        let mut call = pin!(ready.call(request));
        assert!(poll!(&mut call).is_pending());
        check(&call);
        let error = call.await.unwrap_err();
        check_error(&error);
        check(&error.report());
    })
    .await;
    check(&client);

    hop.come_up();
    hop.inject(iter::repeat(Fault::Answer(Reply::new(503).with_body(SECRET))));
    let response = client.oneshot(keyed(&url)).await.unwrap();
    check(&(&response, response.report()));
    check_signals(&recorder, "via-hyper");
}

#[tokio::test]
async fn a_key_that_we_put_on_a_request_stays_out_of_its_debug_text() {
    let transport = service_fn(async |request: Request<Body>| {
        assert_eq!(request.headers()["idempotency-key"], key().as_str());
        check(&request);
        http::Response::builder().body(String::new())
    });
    let request = Request::post("/").extension(CallOptions::new().idempotency_key(key()));
    stack("stamped")
        .layer(transport)
        .oneshot(request.body(Body::from(SECRET)).unwrap())
        .await
        .unwrap();
    check(&Context::current().with_keys(SECRET.as_bytes(), &key()));
}

#[tokio::test]
async fn a_reqwest_client_shows_no_secret() {
    let (recorder, mut hop) = (recorder(), failing());
    let _recording = metrics::set_default_local_recorder(&recorder);
    #[expect(deprecated, reason = "ring is the only provider here, and no TLS is spoken")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = reqwest::Client::builder().no_proxy().user_agent(SECRET);
    let client = stack("via-reqwest").reqwest(builder).unwrap();
    let url = hop.url(&format!("/{SECRET}")).replace("//", &format!("//user:{SECRET}@"));
    let send = async |url: &str| {
        let request = client.post(url).query(&[("token", SECRET)]).header("cookie", SECRET);
        let request = request.idempotency_key(key()).body(SECRET);
        check(&(&client, &request));
        check_error(&request.send().await.unwrap_err());
    };
    three_ways(&mut hop, async || send(&url).await).await;
    send(&url.replace("http", "ftp")).await;
    send(&format!("mailto:{SECRET}")).await;
    check_signals(&recorder, "via-reqwest");
}

#[tokio::test]
async fn a_tonic_client_shows_no_secret() {
    let (recorder, mut hop) = (recorder(), failing());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let channel = Channel::from_shared(hop.url("")).unwrap().connect_lazy();
    let stack = keyed_policy("via-tonic").keyed("/bank.Bank/Pay").deadline(ms(1_000));
    Tracing::start();
    let mut client = tonic::client::Grpc::new(stack.build().unwrap().tonic(channel));
    three_ways(&mut hop, async || {
        let mut request = tonic::Request::new(SECRET.to_owned());
        request.metadata_mut().insert("authorization", SECRET.parse().unwrap());
        request.extensions_mut().insert(CallOptions::new().idempotency_key(key()));
        client.ready().await.unwrap();
        let codec = ProstCodec::<String, String>::default();
        let call = client.unary(request, "/bank.Bank/Pay".parse().unwrap(), codec);
        let status = call.await.unwrap_err();
        check_error(&status);
        check(&status.report());
    })
    .await;
    check(&client);
    check_signals(&recorder, "via-tonic");
}

#[tokio::test]
async fn a_proxy_shows_no_secret() {
    let (recorder, mut hop) = (recorder(), failing());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let proxy = ServiceBuilder::new()
        .layer(InboundLayer::new(ms(30_000)))
        .layer(ProxyLayer::to(&hop.url("").parse().unwrap()).unwrap())
        .layer(stack("via-proxy"))
        .service(Client::builder(TokioExecutor::new()).build_http());
    three_ways(&mut hop, async || {
        let call = proxy.clone().call(keyed("/"));
        check(&call);
        let response = call.await.unwrap();
        assert!(response.status().is_server_error());
        check(&response);
        check(&response.collect().await.unwrap().to_bytes());
    })
    .await;
    let url = hop.url("").replace("//", &format!("//user:{SECRET}@"));
    check_error(&ProxyLayer::to(&url.parse().unwrap()).unwrap_err());
    check_signals(&recorder, "via-proxy");
}

async fn check_server<C: Send + 'static>(dedupe: Dedupe<C>) {
    let (recorder, _) = (recorder(), Tracing::start());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let scope = Scope::from_fn(|head| head.headers.get("cookie").cloned());
    let layer = DedupeLayer::new(dedupe.work_limit(ms(1_000)).unwrap(), "requests", scope.clone());
    let inbound = InboundLayer::new(ms(30_000)).scope(scope);
    let pay = async |Extension(operation): Extension<Operation<C>>| {
        check(&(&operation, operation.id(), Context::current()));
        (StatusCode::CREATED, [("receipt", SECRET)], SECRET)
    };
    let server = Router::new()
        .route("/pay", post(pay))
        .route("/hang", post(std::future::pending::<()>))
        .layer(layer.clone())
        .layer(inbound.clone());

    let with_key =
        |path, key: &str| planted(path).header("idempotency-key", format!("{key}{SECRET}"));
    for (request, status) in [
        (with_key("/pay", "a"), 201),
        (with_key("/pay", "a"), 201),
        (with_key("/hang", "a"), 422),
        (with_key("/hang", "b"), 500),
        (with_key("/pay", "\""), 400),
        (with_key("/pay", &"long".repeat(100)), 400),
        (with_key("/pay", "c").header("idempotency-key", SECRET), 400),
        (with_key("/pay", "d").header("request-timeout-ms", SECRET), 400),
        (planted("/pay"), 400),
    ] {
        let response = server.clone().oneshot(request.body(Body::from(SECRET)).unwrap()).await;
        let (head, body) = response.unwrap().into_parts();
        assert_eq!(head.status, status);
        if status != 201 {
            check(&(head, body.collect().await.unwrap().to_bytes()));
        }
    }
    let records: Vec<_> = layer.list(Listing::All).try_collect().await.unwrap();
    assert!(!records.is_empty());
    check(&(records, layer.status_route(), layer, inbound));
    check_signals(&recorder, "dedupe");
}

#[tokio::test]
async fn a_server_on_the_memory_store_shows_no_secret() {
    check_server(Dedupe::leased(MemoryStore::new())).await;
}

#[tokio::test]
async fn a_server_on_sqlite_shows_no_secret() {
    let folder = tempfile::Builder::new().prefix(SECRET).tempdir().unwrap();
    let open = |name| SqliteStore::open(folder.path().join(name));
    check_server(Dedupe::leased(open("leased.db").await.unwrap())).await;
    check_server(Dedupe::transactional(open("transactional.db").await.unwrap())).await;
    check_error(&open("absent/folder.db").await.unwrap_err());
}

#[tokio::test]
async fn a_database_that_cannot_be_reached_is_reported_without_its_url() {
    let tracing = Tracing::start();
    let mut closed = serve(Router::new());
    closed.go_down().await;
    let url = |scheme| format!("{scheme}://user:{SECRET}@{}/0", closed.address());

    let pool = sqlx::postgres::PgPoolOptions::new().acquire_timeout(ms(100));
    check_error(&PgStore::new(pool.connect_lazy(&url("postgres")).unwrap()).await.unwrap_err());
    check_error(&RedisStore::new(redis::Client::open(url("redis")).unwrap()).await.unwrap_err());
    check_text(&tracing.log());
}
