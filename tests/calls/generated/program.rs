//! Handlers, as data, and what each means to do.

use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};
use http::Request;
use http_body_util::BodyExt;
use rand::{RngExt, rngs::SmallRng};
use tower_steady::{BoxError, CallOptions, OutcomeExt, Steady, dedupe::Operation, http::Body};

use super::world::{Process, World};
use crate::bank::Transport;

/// What the provider does with a write that it has not applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fate {
    Applied,
    Declined,
    /// In the first run only.
    DeclinedAtFirst,
    ThrottledAtFirst,
}

/// How a pair of writes differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Difference {
    Nothing,
    Header,
    Host,
}

#[derive(Clone, Debug)]
pub(super) enum Node {
    Call(Fate),
    /// Both are made, whatever becomes of the first.
    Pair(Difference),
    /// The second is made if the first is declined or throttled.
    Fallback(Fate),
    /// Sent once more, and marked, if its outcome is unknown.
    Resend,
    /// A write of a price that changes with each run.
    Price,
    /// A write in a step, whose name a deploy may change.
    Wrapped,
    /// Two identical writes, each in a step of its own, that begin in any order.
    WrappedTwins,
    /// An effect through an SDK, with a key or without.
    Unseen {
        has_key: bool,
    },
    /// Three named writes. The first is throttled at first, and the others are made all the same.
    Batch,
    Sequence(Vec<Node>),
    Concurrent(Vec<Node>),
}

#[derive(Clone, Debug)]
pub(super) struct Program {
    pub(super) root: Node,
    /// What its calls' names start with in the first run, and in later ones, if they have names.
    pub(super) names: [Option<&'static str>; 2],
}

pub(super) const NAMES: [[Option<&str>; 2]; 4] =
    [[None, None], [Some("old"); 2], [None, Some("new")], [Some("old"), Some("new")]];

pub(super) fn leaves() -> Vec<Node> {
    use {Difference::*, Fate::*, Node::*};
    let calls = [Applied, Declined, ThrottledAtFirst].map(Call);
    let fallbacks = [Applied, Declined, DeclinedAtFirst, ThrottledAtFirst].map(Fallback);
    let others = [
        Resend,
        Price,
        Wrapped,
        WrappedTwins,
        Unseen { has_key: true },
        Unseen { has_key: false },
        Batch,
    ];
    calls
        .into_iter()
        .chain(fallbacks)
        .chain([Nothing, Header, Host].map(Pair))
        .chain(others)
        .collect()
}

impl Node {
    pub(super) fn random(random: &mut SmallRng, depth: usize) -> Self {
        if depth == 0 || depth < 3 && random.random_bool(0.5) {
            let mut leaves = leaves();
            return leaves.swap_remove(random.random_range(0..leaves.len()));
        }
        let parts =
            (0..random.random_range(2..4)).map(|_| Self::random(random, depth - 1)).collect();
        if random.random_bool(0.6) { Self::Sequence(parts) } else { Self::Concurrent(parts) }
    }

    /// Each leaf, and its place in the tree.
    pub(super) fn leaves(&self, place: String) -> Vec<(String, &Self)> {
        match self {
            Self::Sequence(parts) | Self::Concurrent(parts) => {
                let parts = parts.iter().enumerate();
                parts.flat_map(|(index, part)| part.leaves(format!("{place}{index}"))).collect()
            }
            leaf => vec![(place, leaf)],
        }
    }

    /// How many effects a leaf is meant to have.
    pub(super) fn intended(&self) -> usize {
        match self {
            Self::Call(Fate::Declined) => 0,
            Self::Pair(_) | Self::WrappedTwins => 2,
            Self::Batch => 3,
            _ => 1,
        }
    }
}

/// A write as its handler means it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Write {
    pub(super) place: String,
    pub(super) host: &'static str,
    pub(super) account: &'static str,
    pub(super) detail: String,
    pub(super) fate: Fate,
}

/// What a handler was told: a write, and the number of the effect in its reply.
pub(super) type Told = Vec<(Write, usize)>;

pub(super) struct Handler {
    pub(super) operation: Operation<()>,
    pub(super) client: Steady<Transport>,
    pub(super) process: Process,
    pub(super) world: Arc<World>,
    pub(super) name: Option<&'static str>,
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
        };
        let (plain, operation) = (write("", Fate::Applied), &self.operation);
        let named = |suffix: &str| match self.name {
            Some(name) => CallOptions::new().step(format!("{name} {place}{suffix}")),
            None => CallOptions::new(),
        };
        let send = async |write: &Write, options| self.send(write, options).await?.or_retry_later();
        match *leaf {
            Node::Call(fate) => send(&write("", fate), named("")).await,
            Node::Pair(difference) => {
                let second = match difference {
                    Difference::Nothing => plain.clone(),
                    Difference::Header => Write { account: "b", ..plain.clone() },
                    Difference::Host => Write { host: "b", ..plain.clone() },
                };
                all([send(&plain, named(" first")).await, send(&second, named(" second")).await])
            }
            Node::Fallback(fate) => match self.send(&write("card a", fate), named("")).await? {
                Reply::Applied(told) => Ok(told),
                _ => send(&write("card b", Fate::Applied), named("")).await,
            },
            Node::Resend => match send(&plain, named("")).await {
                Err(error) if error.outcome().is_unknown() => {
                    send(&plain, named("").resend()).await
                }
                ended => ended,
            },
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
            Node::Unseen { has_key } => {
                let key = has_key.then(|| operation.key(place).as_str().to_owned());
                let call = async { Ok(self.process.call_unseen(&plain, key).await?) };
                let effect = match has_key {
                    true => operation.repeatable_step(place, call).await?,
                    false => operation.step(place, call).await?,
                };
                Ok(vec![(plain.clone(), effect)])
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

    async fn send(&self, write: &Write, options: CallOptions) -> Result<Reply, BoxError> {
        let request = Request::post(format!("http://{}.test/charges", write.host))
            .header("account", write.account)
            .header("authorization", format!("Bearer token-{}", self.world.run()))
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
