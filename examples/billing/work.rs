//! What the service does for one subscription, and for one month's payouts.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tower_steady::{
    BoxError, CallOptions, Policy,
    dedupe::Operation,
    once::Failure,
    reqwest::{Client, RequestBuilder},
};

use crate::ledger::{Ledger, Subscription};

pub(crate) struct Bank {
    client: Client,
    url: String,
    /// The change that the trial deploys.
    sends_currency: bool,
}

#[derive(Deserialize)]
struct Charge {
    id: String,
}

#[derive(Deserialize, serde::Serialize)]
pub(crate) struct Payout {
    seller: String,
    amount: i64,
}

impl Bank {
    pub(crate) fn new(url: &str, sends_currency: bool) -> Result<Self, BoxError> {
        let policy = Policy::new("bank").deadline(Duration::from_secs(10));
        let stack = policy.dedupe_window(Duration::from_secs(24 * 3600)).build()?;
        let client = stack.reqwest(reqwest::Client::builder().no_proxy())?;
        Ok(Self { client, url: url.into(), sends_currency })
    }

    /// Sends a GET, checks its status, and reads its JSON.
    async fn fetch_json<T: serde::de::DeserializeOwned>(&self, path: &str) -> Result<T, BoxError> {
        let reply = self.client.get(format!("{}{path}", self.url)).send().await?;
        Ok(reply.error_for_status()?.json().await?)
    }

    fn post(&self, path: &str, mut body: Value) -> RequestBuilder {
        if self.sends_currency && path == "/charges" {
            body["currency"] = "eur".into();
        }
        self.client.post(format!("{}{path}", self.url)).json(&body)
    }
}

pub(crate) async fn renew<C: Ledger>(
    operation: Operation<C>,
    bank: &Bank,
    subscription: &Subscription,
) -> Result<(), BoxError> {
    let price: i64 = operation.remember("price", bank.fetch_json("/price")).await?;

    for card in subscription.cards.split(',') {
        let charge = json!({ "subscription": subscription.id, "card": card, "amount": price });
        let name = CallOptions::new().step("charge");
        let reply = bank.post("/charges", charge).options(name).send().await?;
        if reply.status() == StatusCode::PAYMENT_REQUIRED {
            continue;
        }
        let charge: Charge = reply.error_for_status()?.json().await?;

        let mut tx = operation.transaction().await?;
        return Ok(tx.add_renewal(&subscription.id, price, &charge.id).await?);
    }
    Err(Failure::permanent("every card was declined").into())
}

/// Returns the sellers whose accounts are closed.
pub(crate) async fn pay_out<C>(
    operation: Operation<C>,
    bank: &Bank,
) -> Result<Vec<String>, BoxError> {
    let payouts: Vec<Payout> =
        operation.remember("payouts", bank.fetch_json("/payouts-due")).await?;

    let pay = async |(line, payout): (usize, Payout)| {
        let name = CallOptions::new().step(format!("line {line}, to {}", payout.seller));
        let reply = bank.post("/transfers", json!(payout)).options(name).send().await?;
        match reply.status() {
            StatusCode::NOT_FOUND => Ok(Some(payout.seller)),
            _ => Ok(reply.error_for_status().map(|_| None)?),
        }
    };
    let lines = stream::iter(payouts.into_iter().enumerate());
    let results: Vec<_> = lines.map(pay).buffer_unordered(8).collect().await;
    results.into_iter().filter_map(Result::transpose).collect()
}
