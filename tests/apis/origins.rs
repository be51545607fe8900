//! Credentials stay with their origin when a server redirects to another.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::Full;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{Layer, ServiceExt, service_fn};
use tower_http::follow_redirect::{
    FollowRedirectLayer,
    policy::{Action, Attempt, FilterCredentials, PolicyExt, redirect_fn},
};
use tower_steady::{BoxError, Credentials, Endpoints, Error, Policy, http::Body};
use tower_steady_test::{Server, serve};

use crate::{mock::Mock, reqwest_builder, support::*};

/// A server, and the heads that it has seen.
struct Host {
    server: Server,
    heads: Arc<Mutex<Vec<HeaderMap>>>,
}

impl Host {
    /// Redirects `/away` to `elsewhere` and `/home` to itself, and answers anything else.
    fn start(elsewhere: String) -> Self {
        let heads = Arc::<Mutex<Vec<_>>>::default();
        let seen = heads.clone();
        let server = serve(service_fn(move |request: Request<_>| {
            seen.lock().unwrap().push(request.headers().clone());
            let response = match request.uri().path() {
                "/away" => Response::builder().status(302).header("location", &elsewhere),
                "/home" => Response::builder().status(302).header("location", "/"),
                _ => Response::builder(),
            };
            async { Ok::<_, Infallible>(response.body(String::new()).unwrap()) }
        }));
        Self { server, heads }
    }

    /// For each request, whether any of its headers holds a secret.
    fn secrets(&self) -> Vec<bool> {
        let is_secret = |value: &HeaderValue| value.to_str().unwrap().contains("secret");
        self.heads.lock().unwrap().iter().map(|head| head.values().any(is_secret)).collect()
    }
}

fn hosts() -> (Host, Host) {
    let other = Host::start(String::new());
    (Host::start(other.server.url("/")), other)
}

fn bearer() -> Credentials {
    Credentials::bearer(async || Ok::<_, Infallible>("secret".to_owned()))
}

fn api_key() -> Credentials {
    let fetch = async || Ok::<_, Infallible>(HeaderValue::from_static("secret"));
    Credentials::new(fetch, |key, _, _, headers| {
        headers.insert("x-api-key", key.clone());
        Ok(())
    })
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_manuals_redirect_layer_takes_no_credential_to_another_host() {
    for credentials in [bearer(), api_key()] {
        let (api, other) = hosts();
        let only_reads = redirect_fn(|hop: &Attempt<'_>| {
            Ok::<_, Error>(if hop.previous_method().is_safe() {
                Action::Follow
            } else {
                Action::Stop
            })
        });
        let policy = PolicyExt::and::<_, Full<Bytes>, Error>(
            FilterCredentials::new().remove_all(),
            only_reads,
        );
        let transport = credentials.layer(Client::builder(TokioExecutor::new()).build_http());
        let client = FollowRedirectLayer::with_policy(policy)
            .layer(plain().build().unwrap().layer(transport));
        for path in ["/away", "/home"] {
            let request = Request::get(api.server.url(path)).header("cookie", "secret");
            let response = client.clone().oneshot(request.body(Full::<Bytes>::default()).unwrap());
            assert_eq!(response.await.unwrap().status(), 200);
        }
        assert_eq!((api.secrets(), other.secrets()), (vec![true; 3], vec![false]));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn reqwest_takes_no_credential_to_another_host() {
    for (credentials, follows) in [(bearer(), true), (api_key(), false)] {
        let (api, other) = hosts();
        let (stack, url) = (plain().build().unwrap(), api.server.url("/away"));
        let client = stack.reqwest(reqwest_builder()).unwrap().credentials(credentials.clone());
        let transport = tower_steady::reqwest::transport(reqwest_builder()).unwrap();
        let chain = reqwest_middleware::ClientBuilder::new(transport);
        let chain = chain.with(stack.reqwest_middleware()).with(credentials).build();
        let upload = reqwest::Body::wrap(streamed(stream::iter(["data"])));

        let results = [
            client.post(&url).body(upload).send().await.map_err(BoxError::from),
            client.get(&url).send().await.map_err(BoxError::from),
            chain.get(&url).send().await.map_err(BoxError::from),
        ];
        for result in results {
            assert_eq!(result.is_ok(), follows);
            result.err().inspect(|error| assert!(error.to_string().contains("Policy::none")));
        }
        // With a key in a header of its own, the streamed request is not sent at all.
        assert_eq!(api.secrets(), vec![true; 2 + usize::from(follows)]);
        assert!(!other.secrets().contains(&true));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_client_that_follows_no_redirect_can_stream_with_any_credential() {
    let (api, other) = hosts();
    let builder = reqwest_builder().redirect(reqwest::redirect::Policy::none());
    let client =
        plain().build().unwrap().reqwest(builder).unwrap().credentials(api_key().trust_redirects());
    let upload = reqwest::Body::wrap(streamed(stream::iter(["data"])));
    assert_eq!(
        client.post(api.server.url("/away")).body(upload).send().await.unwrap().status(),
        302
    );
    assert_eq!((api.secrets(), other.secrets()), (vec![true], vec![]));
}

async fn signed(policy: Policy, credentials: &Credentials, urls: &[&str]) -> Vec<bool> {
    let mock = Mock::new([]);
    let client = policy.build().unwrap().layer(credentials.layer(mock.clone()));
    for url in urls {
        client.send(Request::get(*url).body(Body::empty()).unwrap()).await.unwrap();
    }
    mock.seen().iter().map(|seen| seen.header("authorization").is_some()).collect()
}

#[tokio::test(start_paused = true)]
async fn each_client_signs_only_the_origin_of_its_first_request() {
    let credentials = bearer();
    let same = ["https://api.test/a", "https://API.test:443/b?c"];
    assert_eq!(signed(plain(), &credentials, &same).await, [true; 2]);
    let others = ["https://b.test/", "http://b.test/", "https://b.test:8443/", "https://b.test.c/"];
    assert_eq!(signed(plain(), &credentials, &others).await, [true, false, false, false]);
    assert_eq!(signed(plain(), &credentials, &["/a", "https://b.test/"]).await, [true, false]);
}

#[tokio::test(start_paused = true)]
async fn every_replica_is_signed() {
    let replicas = Endpoints::new(["http://10.0.0.1:7001", "https://b.test", "c.test:81"]).unwrap();
    assert_eq!(signed(plain().endpoints(replicas), &bearer(), &["/"; 30]).await, [true; 30]);
}

#[tokio::test(start_paused = true)]
async fn declared_origins_replace_the_first_requests() {
    let credentials = bearer().origins(["https://a.test", " https://b.test/"]).unwrap();
    let urls = ["https://c.test/", "https://a.test/x", "https://b.test/"];
    assert_eq!(signed(plain(), &credentials, &urls).await, [false, true, true]);
    for bad in ["a.test", "https://a.test/v1", ""] {
        let error = bearer().origins(["https://a.test", bad]).unwrap_err().to_string();
        assert_eq!(error, "`origins` entry 2 is not a URL like https://host:port");
    }
}
