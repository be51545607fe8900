//! A payments client that journals each charge before it sends it.

use std::{path::Path, time::Duration};

use axum::{
    body::{Body, to_bytes},
    http::{Request, Response, request::Builder},
};
use hyper_util::{client::legacy, rt::TokioExecutor};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tower::{ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use tower_steady::{
    BoxError, Effect, Error, IdempotencyKey, Outcome, Policy,
    journal::{self, Entry, Journal},
};

/// All that the journal stores of a charge. The token is added each time that it is sent.
#[derive(Serialize, Deserialize)]
struct Charge {
    amount: u32,
    currency: String,
}

pub struct Client {
    pub journal: Journal,
    http: BoxCloneSyncService<Request<Body>, Response<Body>, Error>,
    url: String,
}

pub const TOKEN: &str = "sk_test_never_stored";

impl Client {
    /// `window` is how long the server at `url` remembers a key.
    pub async fn start(file: &Path, url: &str, window: Duration) -> Result<Self, BoxError> {
        let http = ServiceBuilder::new()
            .map_response(|response: Response<_>| response.map(Body::new))
            .layer(Policy::new("payments").dedupe_window(window).build()?)
            .service(legacy::Client::builder(TokioExecutor::new()).build_http());
        let journal = journal::open(file, "payments", window).await?;
        Ok(Self { journal, http: BoxCloneSyncService::new(http), url: url.to_owned() })
    }

    pub async fn charge(&self, key: &IdempotencyKey, amount: u32) -> Result<Outcome, BoxError> {
        let charge = Charge { amount, currency: "eur".into() };
        let request = self.request(key, &charge)?;
        Ok(self.journal.send(key, &charge, || self.send(request)).await?.outcome)
    }

    /// Settles an entry in the first of three ways that works, and says which.
    pub async fn reconcile(&self, entry: &Entry) -> Result<(Outcome, &str), BoxError> {
        let (key, charge) = (entry.key(), entry.payload::<Charge>()?);
        let unknown = || Outcome::Unknown { key: Some(key.clone()) };

        let route = format!("{}/v1/idempotency-status", self.url).parse()?;
        let question = journal::status_request(self.request(key, &charge)?, route);
        let status = async || match self.read(question.map(Body::new)).await {
            Ok(body) => journal::read_status(&body),
            Err(_) => unknown(),
        };
        let outcome = self.journal.resolve(entry, status).await?;
        if !outcome.is_unknown() {
            return Ok((outcome, "the status route"));
        }

        let request = self.request(key, &charge)?;
        let sent = self.journal.repeat(entry, || self.send(request)).await?;
        if sent.response.is_some() {
            return Ok((sent.outcome, "a repeat"));
        }

        // It is too late to repeat it. In this example, a charge's amount identifies it.
        let search = async || match self.amounts_charged().await {
            Ok(amounts) if amounts.contains(&charge.amount) => Outcome::Succeeded,
            Ok(_) => Outcome::Failed,
            Err(_) => unknown(),
        };
        Ok((self.journal.resolve(entry, search).await?, "a search of the account"))
    }

    pub async fn amounts_charged(&self) -> Result<Vec<u32>, BoxError> {
        let request = self.head("/v1/charges", &IdempotencyKey::random()).body(Body::empty())?;
        let list = serde_json::from_slice::<Value>(&self.read(request).await?)?["data"].take();
        let charges: Vec<Charge> = serde_json::from_value(list)?;
        Ok(charges.iter().map(|charge| charge.amount).collect())
    }

    fn head(&self, path: &str, key: &IdempotencyKey) -> Builder {
        Request::get(format!("{}{path}", self.url))
            .header("authorization", format!("Bearer {TOKEN}"))
            .header("idempotency-key", key.as_str())
    }

    fn request(&self, key: &IdempotencyKey, charge: &Charge) -> Result<Request<String>, BoxError> {
        let head = self.head("/v1/charges", key).method("POST");
        let body = serde_json::to_string(charge)?;
        Ok(head.header("content-type", "application/json").body(body)?)
    }

    async fn send(&self, request: Request<String>) -> (Effect, impl Sized) {
        journal::judge(self.http.clone().oneshot(request.map(Body::from)).await)
    }

    async fn read(&self, request: Request<Body>) -> Result<Vec<u8>, BoxError> {
        let response = self.http.clone().oneshot(request).await?;
        Ok(to_bytes(response.into_body(), 1 << 20).await?.into())
    }
}
