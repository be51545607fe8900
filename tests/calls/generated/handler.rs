//! Running a generated program as a handler would.

use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, join_all};
use http::Request;
use http_body_util::BodyExt;
use tower_steady::{
    BoxError, CallOptions, OutcomeExt, Steady, dedupe::Operation, http::Body, once::Failure,
};

use super::{
    program::{Difference, Fate, Node},
    world::{Process, World},
};
use crate::bank::Transport;

/// A write as its handler means it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Write {
    pub(super) place: String,
    pub(super) host: &'static str,
    pub(super) account: &'static str,
    pub(super) detail: String,
    pub(super) fate: Fate,
    form: Form,
}

/// How a write's request shows what it asks.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Plain,
    AccountInToken,
    Multipart,
}

/// What a handler was told: a write, and the number of the effect in its reply.
pub(super) type Told = Vec<(Write, usize)>;

pub(super) struct Handler {
    pub(super) operation: Operation<()>,
    pub(super) client: Steady<Transport>,
    pub(super) process: Process,
    pub(super) world: Arc<World>,
    pub(super) name: Option<&'static str>,
    /// It changes in each run, unless names do: a call whose name and token both change is stopped.
    pub(super) token: usize,
}

/// A write's reply.
enum Reply {
    Applied(Told),
    Declined,
    Throttled,
}

impl Reply {
    fn or_retry_later(self) -> Result<Told, BoxError> {
        match self {
            Self::Applied(told) => Ok(told),
            Self::Declined => Ok(Vec::new()),
            Self::Throttled => Err("throttled".into()),
        }
    }
}

fn all(results: impl IntoIterator<Item = Result<Told, BoxError>>) -> Result<Told, BoxError> {
    Ok(results.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
}

impl Handler {
    pub(super) fn run<'a>(
        &'a self,
        node: &'a Node,
        place: String,
    ) -> BoxFuture<'a, Result<Told, BoxError>> {
        Box::pin(async move {
            let part = |(index, part)| self.run(part, format!("{place}{index}"));
            match node {
                Node::Sequence(parts) => {
                    let mut told = Vec::new();
                    for each in parts.iter().enumerate() {
                        told.extend(part(each).await?);
                    }
                    Ok(told)
                }
                Node::Concurrent(parts) => all(join_all(parts.iter().enumerate().map(part)).await),
                leaf => self.run_leaf(leaf, &place).await,
            }
        })
    }

    async fn run_leaf(&self, leaf: &Node, place: &str) -> Result<Told, BoxError> {
        let write = |detail: &str, fate| Write {
            place: place.into(),
            host: "a",
            account: "a",
            detail: detail.into(),
            fate,
            form: Form::Plain,
        };
        let (plain, operation) = (write("", Fate::Applied), &self.operation);
        let named = |suffix: &str| match self.name {
            Some(name) => CallOptions::new().step(format!("{name} {place}{suffix}")),
            None => CallOptions::new(),
        };
        let send = async |write: &Write, options| self.send(write, options).await?.or_retry_later();
        match *leaf {
            Node::Call(fate) => send(&write("", fate), named("")).await,
            Node::Pair(Difference::Token) => {
                let pay = async |account| {
                    let write = Write { account, form: Form::AccountInToken, ..plain.clone() };
                    let pay = async { Ok(send(&write, CallOptions::new()).await?[0].1) };
                    let effect = operation.remember(&format!("{place} {account}"), pay).await?;
                    Ok(vec![(write, effect)])
                };
                let (a, b) = tokio::join!(pay("a"), pay("b"));
                all([a, b])
            }
            Node::Pair(difference) => {
                let second = match difference {
                    Difference::Nothing | Difference::Token => plain.clone(),
                    Difference::Header => Write { account: "b", ..plain.clone() },
                    Difference::Host => Write { host: "b", ..plain.clone() },
                };
                all([send(&plain, named(" first")).await, send(&second, named(" second")).await])
            }
            Node::Fallback(fate) => match self.send(&write("card a", fate), named("")).await? {
                Reply::Applied(told) => Ok(told),
                _ => send(&write("card b", Fate::Applied), named("")).await,
            },
            Node::Failover => {
                match self.send(&write("bank a", Fate::ThrottledAtFirst), named(" a")).await? {
                    Reply::Applied(told) => Ok(told),
                    _ => send(&write("bank b", Fate::Applied), named(" b")).await,
                }
            }
            Node::Resend => match send(&plain, named("")).await {
                Err(error) if error.outcome().is_unknown() => {
                    send(&plain, named("").resend()).await
                }
                ended => ended,
            },
            Node::Upload => {
                let upload = Write { form: Form::Multipart, ..plain };
                let send_twice = async {
                    let told = match send(&upload, CallOptions::new()).await {
                        Err(error) if error.outcome().is_unknown() => {
                            send(&upload, CallOptions::new().resend()).await
                        }
                        ended => ended,
                    };
                    Ok(told?[0].1)
                };
                Ok(vec![(upload.clone(), operation.remember(place, send_twice).await?)])
            }
            Node::BatchOfSteps => {
                let item = async |item: &str| {
                    let name = format!("{place} {item}");
                    let is_down = item == "x" && self.world.run() == 1;
                    let read = async { if is_down { Err("timed out".into()) } else { Ok(()) } };
                    operation.remember(&format!("account {name}"), read).await?;
                    self.call_sdk(&name, write(item, Fate::Applied)).await
                };
                all([item("x").await, item("y").await])
            }
            Node::StepFallback => {
                match self.call_sdk(place, write("card a", Fate::DeclinedAtFirst)).await {
                    Err(error) if matches!(Failure::find(&*error), Some(Failure::Permanent(_))) => {
                        self.call_sdk(place, write("card b", Fate::Applied)).await
                    }
                    ended => ended,
                }
            }
            Node::Price => {
                let read = async { Ok(self.process.read_price().await?) };
                let price: usize = operation.remember(&format!("price {place}"), read).await?;
                send(&write(&price.to_string(), Fate::Applied), named("")).await
            }
            Node::Wrapped => {
                let name = format!("{} {place}", self.name.unwrap_or("step"));
                let pay = async { Ok(send(&plain, CallOptions::new()).await?[0].1) };
                Ok(vec![(plain.clone(), operation.remember(&name, pay).await?)])
            }
            Node::WrappedTwins => {
                let twin = async |which| {
                    self.process.read_price().await?;
                    let pay = async { Ok(send(&plain, CallOptions::new()).await?[0].1) };
                    let effect = operation.remember(&format!("{place} {which}"), pay).await?;
                    Ok(vec![(plain.clone(), effect)])
                };
                let late = async {
                    // Which of the two is late changes with each run.
                    self.process.read_price().await?;
                    self.process.read_price().await?;
                    twin(self.world.run() % 2).await
                };
                let (early, late) = tokio::join!(twin((self.world.run() + 1) % 2), late);
                all([early, late])
            }
            Node::Unseen { has_key: true } => self.call_sdk(place, plain).await,
            Node::Unseen { has_key: false } => {
                let call = self.process.call_unseen(&plain, None);
                Ok(vec![(plain.clone(), operation.step(place, call).await?)])
            }
            _ => {
                let mut results = Vec::new();
                for (item, fate) in ["x", "y", "z"].into_iter().zip([
                    Fate::ThrottledAtFirst,
                    Fate::Applied,
                    Fate::Applied,
                ]) {
                    let options = CallOptions::new().step(format!("{place} {item}"));
                    results.push(send(&write(item, fate), options).await);
                }
                all(results)
            }
        }
    }

    async fn call_sdk(&self, name: &str, write: Write) -> Result<Told, BoxError> {
        let key = self.operation.key(&format!("{name} {}", write.detail)).as_str().to_owned();
        let call = self.process.call_unseen(&write, Some(key));
        let effect = self.operation.repeatable_step(name, Duration::MAX, call).await?;
        Ok(vec![(write, effect)])
    }

    async fn send(&self, write: &Write, options: CallOptions) -> Result<Reply, BoxError> {
        let request = Request::post(format!("http://{}.test/charges", write.host))
            .header("account", if write.form == Form::AccountInToken { "" } else { write.account })
            .header("authorization", format!("Bearer token-{}-{}", write.account, self.token))
            .header(
                "content-type",
                if write.form == Form::Multipart { "multipart/mixed" } else { "text/plain" },
            )
            .header("traceparent", self.world.run())
            .extension(options)
            .extension(write.clone());
        let body = Body::from(format!("{} {}", write.place, write.detail));
        let response = self.client.send(request.body(body)?).await?;
        let status = response.status().as_u16();
        let body = response.into_body().collect().await?.to_bytes();
        Ok(match (status, str::from_utf8(&body)?) {
            (201, effect) => Reply::Applied(vec![(write.clone(), effect.parse()?)]),
            (402, "no funds") => Reply::Declined,
            (429, _) => Reply::Throttled,
            other => return Err(format!("the provider answered {other:?}").into()),
        })
    }
}
