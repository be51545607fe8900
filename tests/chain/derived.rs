//! Derived keys are stored data: a workflow resumes under a later release with the keys it had.

use std::convert::Infallible;

use http::{Request, Response};
use tower::{Layer, service_fn};
use tower_steady::{
    CallOptions, Context, IdempotencyKey, Registry, Safety, http::Body, settings::Settings,
};

use crate::support::{Log, WINDOW, policy};

#[tokio::test(start_paused = true)]
async fn every_kind_of_derived_key_is_the_same_in_every_release() {
    let keys = Log::new();
    let note = service_fn(async |request: Request<Body>| {
        keys.push(request.headers()["idempotency-key"].to_str().unwrap().to_owned());
        Ok::<_, Infallible>(Response::new(Body::empty()))
    });
    let post = || Request::post("http://a.test/charges?page=2").body(Body::empty()).unwrap();
    let bank = policy("bank").dedupe_window(WINDOW).build().unwrap().layer(note);
    let (registry, file) = (Registry::new(), "dependency.hooks.dedupe_window = \"1h\"");
    registry.load(&<Settings>::parse("app.toml", file).unwrap().dependencies).unwrap();
    let hooks = registry.stack_for("hooks", &"a.test".parse().unwrap()).unwrap().layer(note);
    let retrier = policy("work").retrier(|_| None).unwrap().safety(Safety::Repeatable);

    let operation = IdempotencyKey::derive("order", "17");
    let work = async {
        bank.send(post()).await.unwrap();
        bank.send(post()).await.unwrap();
        let mut named = post();
        named.extensions_mut().insert(CallOptions::new().step("seat"));
        bank.send(named).await.unwrap();
        hooks.send(post()).await.unwrap();
        let nested = |key: IdempotencyKey| {
            keys.push(key.as_str().to_owned());
            bank.send(post())
        };
        retrier.run(nested).await.unwrap();
    };
    Context::detached().with_keys(b"acme", &operation).scope(work).await;
    keys.push(operation.as_str().to_owned());
    keys.push(operation.child("refund").as_str().to_owned());

    assert_eq!(
        keys.take(),
        [
            "62d9830c-9f24-8be4-8998-08b26c19ee72",
            "9bc583b7-2992-8d54-b7a9-3aa3f7bf19f3",
            "bbfaae74-d81e-865c-96d4-7a556c3dec01",
            "2adbe9df-5cee-8f67-81c6-94a45e248f94",
            "b9b7c66b-f025-851a-8673-c3cc24ff45cb",
            "88d1d9ef-7070-85fb-b1d9-48f694bb1f7c",
            "bced6694-9135-898a-b0f2-80fc05e97042",
            "0b146cb4-565e-84c9-a344-9e363dbbc467"
        ]
    );
}
