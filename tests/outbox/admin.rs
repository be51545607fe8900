//! Entries that are set aside, through the admin service.

use http::Request;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::ServiceExt;
use tower_steady::{Effect, admin::Admin};

use crate::{databases::on_each_database, support::*};

on_each_database! { an_operator_can_find_redrive_and_discard_entries }

async fn an_operator_can_find_redrive_and_discard_entries<D: OutboxDatabase>(database: D) {
    let (outbox, inbox) = (database.outbox(ms(0)).await, Inbox::default());
    database.commit(&outbox, [(None, 1), (None, 2), (None, 3)]).await;
    inbox.answering(&outbox, async |_, _| Effect::Unknown).drain(DAY).await;

    let admin = Admin::new().source(outbox.clone());
    let id_of = async |number| {
        let path = format!("/unresolved?operation_id={}", inbox.keys_of(number)[0].operation_id());
        let reply = admin.clone().oneshot(Request::get(path).body(String::new()).unwrap()).await;
        let body = reply.unwrap().into_body().collect().await.unwrap().to_bytes();
        serde_json::from_slice::<Value>(&body).unwrap()["unresolved"][0]["id"].take()
    };
    let post = async |path, body: Value| {
        let request = Request::post(path).header("content-type", "application/json");
        admin.clone().oneshot(request.body(body.to_string()).unwrap()).await.unwrap().status()
    };
    let (first, second) = (id_of(1).await, id_of(2).await);
    assert_eq!(post("/redrive", json!({ "id": second })).await, 200);
    assert_eq!(post("/redrive", json!({ "id": second })).await, 409);
    assert_eq!(post("/resolve", json!({ "id": first, "outcome": "succeeded" })).await, 200);
    inbox.relay(&outbox).drain(DAY).await;
    assert_eq!(inbox.sorted(), [1, 2, 2, 3]);
    assert_eq!(set_aside(&outbox).await.len(), 1);
    assert!(id_of(3).await.is_string());
}
