//! Ordinary apps and SDKs work through the gateway as they do without it.

use std::iter;

use tower_steady_test::Fault;

use crate::{
    servers::{Server, python},
    support::*,
};

#[tokio::test]
#[ignore = "needs OpenAI's SDK"]
async fn openais_sdk_adds_no_retries_to_the_gateways() {
    let dependency =
        answering("{}", iter::once(Fault::DropReply).chain(iter::repeat(Fault::status(503))));
    let gateway = fronting(&dependency, "").await;
    let mut sdk = python(&format!("openai_calls.py http://{}/v1", gateway.address));
    let output = sdk.env("NO_PROXY", "127.0.0.1").output().await.unwrap();
    assert_eq!(output.stdout, b"502\n503\n", "{output:?}");
    let methods = Vec::from_iter(dependency.seen().iter().map(|it| it.request.method().clone()));
    assert_eq!(methods, ["POST", "GET", "GET", "GET"]);
}

#[tokio::test]
#[ignore = "needs FastAPI and Flask"]
async fn a_keyed_post_follows_a_redirect_for_a_trailing_slash_and_applies_once() {
    let (fastapi, flask) = tokio::join!(Server::uvicorn(), Server::gunicorn());
    for (server, path, statuses) in [
        (&fastapi, "/orders", &[307, 201][..]),
        (&flask, "/orders", &[308, 201]),
        (&flask, "/form", &[302]),
    ] {
        let settings = dedupe("sqlite://r.db") + "strip_prefix = true";
        let gateway = Gateway::start(&table("api", "/shop", server.url(), &settings)).await;
        for _ in 0..2 {
            let mut target = format!("/shop{path}");
            for &status in statuses {
                let response =
                    gateway.post(&target, "k", &[("authorization", "a"), ("order", path)]).await;
                assert_eq!(response.status(), status, "{target}");
                target = header(&response, "location").into();
            }
        }
        assert_eq!(server.effects().iter().filter(|(order, _)| order == path).count(), 1);
        assert_eq!(gateway.unresolved().await.len(), 0);
    }
}
