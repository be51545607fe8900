//! The provider's side: events commit with the change that they describe, and a relay signs and
//! sends them.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use serde_json::{Value, json};
use sqlx::SqliteConnection;
use standardwebhooks::Webhook;
use tower_steady::{
    BoxError, Budget, Effect, Policy,
    outbox::{Delivery, Outbox, Relay, effect_of},
    reqwest::Client,
    store::SqliteStore,
};

/// How long subscribers are told to remember a `webhook-id`.
const WINDOW: Duration = Duration::from_secs(3 * 86_400);

pub(crate) struct Subscriber {
    pub(crate) url: String,
    pub(crate) secret: Webhook,
}

pub(crate) struct Sender {
    store: SqliteStore,
    subscribers: Arc<HashMap<String, Subscriber>>,
    pub(crate) outbox: Outbox<SqliteConnection>,
    pub(crate) relay: Relay,
}

impl Sender {
    pub(crate) fn start(
        store: SqliteStore,
        subscribers: HashMap<String, Subscriber>,
    ) -> Result<Self, BoxError> {
        // The relay paces and retries each destination. The stack, which all of them share, does neither.
        let budget = Budget::builder().adaptive_limit(false).build()?;
        let stack = Policy::new("webhooks").max_attempts(1).budget(budget).build()?;
        let no_redirects = reqwest::redirect::Policy::none();
        let client = stack.reqwest(reqwest::Client::builder().no_proxy().redirect(no_redirects))?;

        let outbox = Outbox::new(store.clone(), "webhooks", WINDOW)?;
        let subscribers = Arc::new(subscribers);
        let known = subscribers.clone();
        let relay = outbox.relay_with(move |delivery, event: Value| {
            let (client, known) = (client.clone(), known.clone());
            async move { send(&client, known.get(&delivery.destination), delivery, event).await }
        });
        Ok(Self { store, subscribers, outbox, relay })
    }

    /// Tells every subscriber of a change to an order. The change itself belongs in this transaction.
    pub(crate) async fn publish(&self, kind: &str, order: u32) -> Result<(), BoxError> {
        let event = json!({ "type": kind, "order": order });
        let mut tx = self.store.pool().begin().await?;
        for name in self.subscribers.keys() {
            let entry = self.outbox.entry(&event).to(name).ordered_by(order.to_string());
            entry.label(format_args!("{kind} {order}")).add(&mut tx).await?;
        }
        Ok(tx.commit().await?)
    }
}

/// Signs each attempt afresh, since a receiver refuses an old timestamp.
async fn send(
    client: &Client,
    to: Option<&Subscriber>,
    delivery: Delivery,
    event: Value,
) -> Effect {
    let Some(Subscriber { url, secret }) = to else { return Effect::Refused };
    let (id, body) = (delivery.key.as_str(), event.to_string());
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    let Ok(signature) = secret.sign(id, now, body.as_bytes()) else { return Effect::Refused };
    let request = client
        .post(url)
        .header("content-type", "application/json")
        .header("webhook-id", id)
        .header("webhook-timestamp", now)
        .header("webhook-signature", signature);
    effect_of(request.body(body).idempotency_key(delivery.key).send().await)
}
