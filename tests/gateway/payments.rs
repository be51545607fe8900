//! What the payments example takes for a charge.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use http::Request;
use serde_json::Value;
use tower::ServiceExt;
use tower_steady_examples::payments;

const FORM: &str = "application/x-www-form-urlencoded";
const JSON: &str = "application/json";

#[tokio::test]
async fn a_charge_is_read_however_it_is_spelt_or_else_its_fault_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let store = format!("sqlite://{}/payments.db", folder.path().display());
    let app = payments::app(&store, Duration::ZERO).await.unwrap().router;
    let cases: [(&str, &[u8], _); 12] = [
        (JSON, b"\xef\xbb\xbf{\"amount\":5,\"currency\":\"eur\"}\r\n", None),
        ("Application/JSON ; charset=UTF-8", br#" {"amount":5,"currency":"eur"}"#, None),
        ("Application/X-WWW-Form-URLEncoded; charset=utf-8", b"amount=5&currency=eur", None),
        (FORM, b"\xef\xbb\xbfamount=5&currency=eur\r\n", None),
        (JSON, br#"[5,"eur"]"#, Some("JSON object")),
        (JSON, b"\xff\xfe{\0", Some("UTF-8")),
        (JSON, b"{\"amount\":5,\"currency\":\"\xff\"}", Some("currency")),
        (JSON, br#"{"amount":5,"amount":6,"currency":"eur"}"#, Some("duplicate field `amount`")),
        (FORM, b"amount=5&currency=%ff", Some("`currency` must be printable UTF-8")),
        (FORM, b"amount=5&currency=\xff", Some("`currency` must be printable UTF-8")),
        (FORM, b"amount=five&currency=eur", Some("amount")),
        ("text/plain", b"amount=5&currency=eur", Some("`Content-Type` must be")),
    ];
    for (key, (media, body, fault)) in cases.into_iter().enumerate() {
        let request = Request::post("/v1/charges").header("authorization", "Bearer alice");
        let request = request.header("idempotency-key", key).header("content-type", media);
        let response = app.clone().oneshot(request.body(Body::from(body)).unwrap()).await.unwrap();
        let status = response.status();
        let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        let reply: Value = serde_json::from_slice(&body).unwrap();
        let as_expected = match fault {
            None => status == 201 && reply["amount"] == 5 && reply["currency"] == "eur",
            Some(fault) => status == 400 && reply["error"]["message"].to_string().contains(fault),
        };
        assert!(as_expected, "case {key}: {status} {reply}");
    }
}
