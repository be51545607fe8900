//! Receiving a provider's events.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::{Json, Router, body::Body, routing::post};
use futures_util::future::join_all;
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use itertools::Itertools;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};
use serde_json::{Value, json};
use tower::{Layer, ServiceExt};
use tower_steady::{
    Policy, Scope,
    dedupe::{Dedupe, MemoryStore},
    server::{DedupeLayer, EventId, Tx},
};
use tower_steady_test::Mock;

use crate::{databases::on_each_database, support::*};

on_each_database! {
    events_that_come_twice_at_once_out_of_order_and_changed_each_apply_once,
    an_event_whose_handler_panicked_is_handled_when_it_comes_again,
    an_event_whose_handler_failed_after_an_unkeyed_call_does_not_make_that_call_again,
}

const EVENTS: i64 = 40;

async fn deliver(app: &Router, path: &str, body: impl Into<Body>) -> (u16, String) {
    let request = Request::post(path).header("content-type", "application/json");
    let request = request.header("idempotency-key", rand::random::<u64>()).body(body.into());
    let reply = app.clone().oneshot(request.unwrap()).await.unwrap();
    let status = reply.status().as_u16();
    let body = reply.into_body().collect().await.unwrap().to_bytes();
    (status, String::from_utf8_lossy(&body).into())
}

/// Each event but every fourth needs the one before it. Some deliveries fail after their write.
async fn replica<D: OutboxDatabase>(database: &D) -> Router {
    let handler = async |mut tx: Tx<D::Connection>, Json(event): Json<Value>| {
        let number = event["number"].as_i64().unwrap();
        // With no earlier event this inserts a null, which the table refuses.
        let insert = format!(
            "INSERT INTO effects SELECT max({number}) FROM \
             (SELECT number FROM effects UNION SELECT {number} - 1 WHERE {number} % 4 = 0) AS seen \
             WHERE number = {number} - 1"
        );
        match D::try_on(&mut tx, &insert).await {
            Ok(()) => StatusCode::from_u16(event["answer"].as_u64().unwrap() as u16).unwrap(),
            Err(_) => StatusCode::NOT_FOUND,
        }
    };
    let (dedupe, id) = (database.instance().await, EventId::json("id"));
    let inbox = DedupeLayer::inbox(dedupe, "provider", Scope::single_tenant(), id);
    Router::new().route("/events", post(handler)).route_layer(inbox)
}

async fn events_that_come_twice_at_once_out_of_order_and_changed_each_apply_once<
    D: OutboxDatabase,
>(
    database: D,
) {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(6);
    let replicas = [replica(&database).await, replica(&database).await];
    let (mut unacknowledged, mut early) = (Vec::from_iter(0..EVENTS), 0);
    for round in 0..50 {
        let again = (0..8).map(|_| random.random_range(0..EVENTS));
        let mut numbers =
            unacknowledged.iter().chain(&unacknowledged).copied().chain(again).collect_vec();
        numbers.shuffle(&mut random);
        let deliveries = numbers.iter().enumerate().map(|(place, number)| {
            let answer = [200, 200, 200, 204, 400, 409, 429, 302, 303, 500][random.random_range(0..10)];
            let event = json!({"id": format!("evt_{number}"), "number": number, "answer": answer, "try": round});
            let (app, path) = (&replicas[place % 2], format!("/events?delivery={place}"));
            async move { deliver(app, &path, event.to_string()).await.0 }
        });
        for (status, number) in join_all(deliveries).await.into_iter().zip(&numbers) {
            unacknowledged.retain(|it| it != number || status >= 300);
            early += usize::from(status == 404);
        }
        if unacknowledged.is_empty() {
            break;
        }
    }
    assert!(unacknowledged.is_empty() && early > 20, "{unacknowledged:?}, {early}");
    assert_eq!(database.rows().await, Vec::from_iter(0..EVENTS));
}

async fn an_event_whose_handler_panicked_is_handled_when_it_comes_again<D: OutboxDatabase>(
    database: D,
) {
    let app = replica(&database).await;
    for (answer, succeeds) in [(json!("no number"), false), (json!(200), true), (json!(200), true)]
    {
        let event = json!({"id": "evt_0", "number": 0, "answer": answer});
        assert_eq!(deliver(&app, "/events", event.to_string()).await.0 == 200, succeeds);
    }
    assert_eq!(database.rows().await, [0]);
}

async fn an_event_whose_handler_failed_after_an_unkeyed_call_does_not_make_that_call_again<
    D: OutboxDatabase,
>(
    database: D,
) {
    async fn calls_made<C: Send + 'static>(dedupe: Dedupe<C>, status: StatusCode) -> usize {
        let mail = Mock::new([]);
        let client = Policy::new("mail").build().unwrap().layer(mail.clone());
        let handler = async move || {
            let _sent = client
                .send(Request::post("/").body(tower_steady::http::Body::empty()).unwrap())
                .await;
            status
        };
        let inbox = DedupeLayer::inbox(dedupe, "p", Scope::single_tenant(), EventId::json("id"));
        let app = Router::new().route("/", post(handler)).route_layer(inbox);
        for _ in 0..2 {
            assert!(deliver(&app, "/", json!({"id": status.as_u16()}).to_string()).await.0 >= 400);
        }
        mail.seen().len()
    }
    for status in [StatusCode::NOT_FOUND, StatusCode::INTERNAL_SERVER_ERROR] {
        assert_eq!(calls_made(database.instance().await, status).await, 1);
        assert_eq!(calls_made(Dedupe::leased(MemoryStore::new()), status).await, 1);
    }
}

/// An inbox in leased mode, whose handler gives these statuses and then 200, and its count of runs.
fn leased(id: EventId, statuses: &'static [u16]) -> (Router, Arc<AtomicUsize>) {
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let handler = async move || {
        StatusCode::from_u16(*statuses.get(counted.fetch_add(1, SeqCst)).unwrap_or(&200)).unwrap()
    };
    let inbox =
        DedupeLayer::inbox(Dedupe::leased(MemoryStore::new()), "p", Scope::single_tenant(), id);
    (Router::new().route("/{route}", post(handler)).route_layer(inbox), runs)
}

#[tokio::test(start_paused = true)]
async fn only_a_success_is_recorded_and_for_as_long_as_providers_redeliver() {
    let (app, runs) = leased(EventId::json("/event/id"), &[404, 500, 303]);
    for (expected, wait) in [(404, 0), (500, 0), (303, 0), (200, 31), (200, 0)] {
        assert_eq!(deliver(&app, "/a", r#"{"event":{"id":7}}"#).await.0, expected);
        tokio::time::advance(wait * DAY).await;
    }
    assert_eq!(runs.load(SeqCst), 4);
    assert_eq!(
        deliver(&app, "/b", r#"{"event":{"id":7}}"#).await.0,
        422,
        "it was not handled here"
    );
}

#[tokio::test]
async fn any_text_or_integer_is_an_id_and_an_event_without_one_is_told_where_it_belongs() {
    let (app, runs) = leased(EventId::json("id"), &[]);
    for id in [json!("é\n"), json!("x".repeat(5000)), json!(u64::MAX), json!(u64::MAX - 1)] {
        for body in [json!({"id": id}).to_string(), format!("\u{feff}{:#}\r\n", json!({"id": id}))]
        {
            assert_eq!(deliver(&app, "/a", body).await.0, 200);
        }
    }
    for body in ["", "{}", "[", r#"{"id":""}"#, r#"{"id":null}"#, r#"{"id":18446744073709551616}"#]
    {
        let (status, text) = deliver(&app, "/a", body).await;
        assert!(status == 400 && text.contains("no id at `/id`"), "{body}: {text}");
    }
    assert_eq!(runs.load(SeqCst), 4);
}

#[tokio::test]
async fn an_id_can_come_from_a_header() {
    let (app, runs) = leased(EventId::header("X-GitHub-Delivery"), &[]);
    for (id, body) in [("1", "a"), ("1", "b"), ("2", "a")] {
        let request = Request::post("/a").header("x-github-delivery", id).body(Body::from(body));
        assert_eq!(app.clone().oneshot(request.unwrap()).await.unwrap().status(), 200);
    }
    assert_eq!((deliver(&app, "/a", "").await.0, runs.load(SeqCst)), (400, 2));
}
