//! A caller with a plain HTTP client.

use std::time::Duration;

use reqwest::{Client, StatusCode};
use tokio::{sync::watch, time::sleep};

use crate::checkout::Cart;

/// Checks out an item that nobody else wants. Returns it, with the final answer if one came.
pub(super) async fn check_out(
    number: u32,
    client: Client,
    replicas: watch::Receiver<[String; 2]>,
) -> (String, Option<StatusCode>) {
    let item = format!("{} {number}", if number % 31 == 7 { "rare" } else { "item" });
    let card = match number {
        _ if number.is_multiple_of(50) => "slow",
        _ if number % 13 == 5 => "declined",
        _ => "good",
    };
    let cart = Cart { item, card: card.into() };
    // A tenth never come back.
    let tries = if never_returns(number) { 1 } else { 200 };
    for attempt in 0..tries {
        let url = replicas.borrow()[(number / 10 + attempt) as usize % 2].clone();
        // Seven customers use each key.
        let request = client.post(url).bearer_auth(format!("customer-{}", number % 7));
        let reply = request.header("idempotency-key", number / 7).json(&cart).send().await;
        match reply.map(|reply| reply.status()) {
            Ok(status) if !status.is_server_error() && status != StatusCode::CONFLICT => {
                return (cart.item, Some(status));
            }
            _ => sleep(Duration::from_millis(100)).await,
        }
    }
    (cart.item, None)
}

pub(super) fn never_returns(number: u32) -> bool {
    number.is_multiple_of(10)
}
