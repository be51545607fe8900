//! One request in two encodings, and one reply for callers that accept different ones.

use std::{
    collections::{BTreeMap, HashMap},
    io::Write,
};

use axum::{Router, body::Body, extract::State};
use flate2::{Compression, write::GzEncoder};
use http::Request;
use prost::Message;
use tower_http::compression::CompressionLayer;
use tower_steady_dedupe::Fingerprint;
use tower_steady_server::dedupe::DedupeLayer;

use crate::support::*;

#[derive(Clone, PartialEq, Message)]
struct Order {
    #[prost(string, tag = 1)]
    request_id: String,
    #[prost(map = "string, uint32", tag = 2)]
    items: HashMap<String, u32>,
}

/// Each call gives the map another order.
fn order(count: u32) -> Vec<u8> {
    let items = (0..count).map(|item| (item.to_string(), item)).collect();
    Order { request_id: "order-1".into(), items }.encode_to_vec()
}

fn gzip(data: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

fn call(key: &str, encoding: &str, messages: &[Vec<u8>]) -> Request<Body> {
    let frame = |message: &Vec<u8>| {
        let flag = u8::from(encoding != "identity");
        [&[flag][..], &(message.len() as u32).to_be_bytes(), message].concat()
    };
    let head = head(key).header("content-type", "application/grpc");
    let body = messages.iter().flat_map(frame).collect::<Vec<_>>();
    head.header("grpc-encoding", encoding).body(body.into()).unwrap()
}

fn keyed_by_request_id() -> DedupeLayer {
    in_memory().key_from_body(|_, message| Some(Order::decode(message).ok()?.request_id))
}

#[tokio::test(start_paused = true)]
async fn a_compressed_message_is_keyed_by_its_request_id_and_never_by_the_header() {
    let (app, runs) = charging(keyed_by_request_id().max_request(10_000), secs(0));
    for (key, encoding, message, expected) in [
        ("random-1", "gzip", gzip(&order(1)), "201"),
        ("random-2", "gzip", gzip(&order(1)), "201 replayed"),
        ("random-3", "zstd", order(1), "200 malformed-key"),
        ("random-4", "gzip", order(1), "200 malformed-key"),
        ("random-5", "gzip", gzip(&[0; 10_001]), "200 malformed-key"),
    ] {
        assert_eq!(send(&app, call(key, encoding, &[message])).await.summary(), expected, "{key}");
    }
    let compressed = head("random-6").header("content-encoding", "gzip");
    let reply = send(&app, compressed.body(gzip(&order(1)).into()).unwrap()).await;
    assert_eq!((&*reply.summary(), runs.count()), ("400 malformed-key", 1));
}

#[tokio::test(start_paused = true)]
async fn a_mismatch_between_grpc_messages_names_map_fields_as_a_cause() {
    let (app, _) = charging(in_memory(), secs(0));
    send(&app, call("k", "identity", &[order(50)])).await;
    let reply = send(&app, call("k", "identity", &[order(50)])).await;
    assert_eq!(reply.summary(), "200 key-mismatch");
    assert!(reply.header("grpc-message").contains("map field"), "{reply:?}");
}

#[tokio::test(start_paused = true)]
async fn a_users_fingerprint_finds_equal_messages_in_any_encoding() {
    let layer = in_memory().fingerprint(|_, message| {
        let Order { request_id, items } = Order::decode(message).ok()?;
        let sorted = serde_json::to_vec(&BTreeMap::from_iter(items)).ok()?;
        Some(Fingerprint::builder().bytes(request_id).bytes(sorted).finish())
    });
    let (app, runs) = charging(layer, secs(0));
    let mut elsewhere = call("k", "identity", &[order(50)]);
    *elsewhere.uri_mut() = "/refunds".parse().unwrap();
    for (request, expected) in [
        (call("k", "identity", &[order(50)]), "201"),
        (call("k", "identity", &[order(50)]), "201 replayed"),
        (call("k", "gzip", &[gzip(&order(50))]), "201 replayed"),
        (call("k", "identity", &[order(49)]), "200 key-mismatch"),
        (call("k", "identity", &[order(50), order(1)]), "200 key-mismatch"),
        (elsewhere, "200 key-mismatch"),
    ] {
        assert_eq!(send(&app, request).await.summary(), expected);
    }
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_replay_is_never_in_an_encoding_that_the_duplicate_did_not_accept() {
    let text = "charged ".repeat(100);
    let app = Router::new().fallback(text.clone()).layer(CompressionLayer::new());
    let app = app.layer(in_memory());
    send(&app, head("k").header("accept-encoding", "gzip").body(Body::empty()).unwrap()).await;
    let replay = send(&app, post("k")).await;
    assert_eq!((&*replay.summary(), replay.header("content-encoding")), ("200 replayed", ""));
    assert_eq!(replay.body, text);
}

#[tokio::test(start_paused = true)]
async fn a_grpc_replay_is_not_compressed_either() {
    let (app, _) = app(in_memory(), async |_: State<Runs>, request: Request<Body>| {
        let mut grpc = tonic::server::Grpc::new(tonic_prost::ProstCodec::default())
            .send_compressed(tonic::codec::CompressionEncoding::Gzip);
        let echo = async |call: tonic::Request<Order>| Ok(tonic::Response::new(call.into_inner()));
        grpc.unary(tower::service_fn(echo), request).await
    });
    let mut first = call("k", "identity", &[order(1)]);
    first.headers_mut().insert("grpc-accept-encoding", "gzip".parse().unwrap());
    send(&app, first).await;
    let replay = send(&app, call("k", "identity", &[order(1)])).await;
    assert_eq!((&*replay.summary(), replay.header("grpc-encoding")), ("200 replayed", ""));
    assert_eq!(replay.body[5..], order(1));
}
