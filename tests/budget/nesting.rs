//! Generated programs: two dependencies, each behind any order of the four layers, where one's
//! service calls the other. Every retry layer is a clone of one, configured apart.

use std::{
    collections::{HashMap, HashSet},
    future::ready,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::Either};
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use tower::{BoxError, Layer, Service, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_steady::{
    BudgetLayer, DeadlineLayer, Endpoint, Endpoints, Error, IdempotencyKey, IdempotencyKeyLayer,
    Outcome, RetryLayer, Verdict,
    idempotency::{Stamp, next_key},
    retry::Cloned,
};
use tower_steady_internal::lock;

const HOUR: Duration = Duration::from_secs(3_600);

#[derive(Clone, Default)]
struct Write {
    id: u32,
    key: Option<IdempotencyKey>,
    /// The host that a retry layer's endpoints chose.
    host: Option<String>,
}

type Client = BoxCloneSyncService<Write, (), BoxError>;

/// A user's own stamp. One that derives gives equal keys to equal requests, to any dependency.
#[derive(Clone, Copy)]
struct OwnStamp {
    derives: bool,
}

impl Stamp<Write> for OwnStamp {
    fn stamp(&self, write: &mut Write) -> Option<IdempotencyKey> {
        let derived = || IdempotencyKey::derive("write", write.id.to_string());
        let key = || if self.derives { derived() } else { next_key(&[b"own"]) };
        Some(write.key.get_or_insert_with(key).clone())
    }

    fn key(&self, write: &mut Write) -> Option<IdempotencyKey> {
        write.key.clone()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Deadline,
    Budget,
    Retry,
    RetryWithEndpoints,
    Field,
    Stamp,
    DerivingStamp,
}

/// A dependency as its user has described it.
#[derive(Debug)]
struct Dependency {
    name: &'static str,
    /// Whether it applies each key once. Only then do its key layers declare a window.
    dedupes: bool,
    /// Outermost first.
    layers: Vec<Part>,
}

/// What has happened at the dependencies.
#[derive(Default)]
struct Ledger {
    keys: HashSet<(&'static str, IdempotencyKey)>,
    effects: HashMap<(&'static str, u32), u32>,
    misdelivered: u32,
    repeats: u32,
}

fn boxed<S>(service: S) -> Client
where
    S: Service<Write, Response = (), Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
{
    Client::new(service.map_err(Into::into))
}

impl Dependency {
    fn generate(name: &'static str, rng: &mut SmallRng) -> Self {
        use Part::*;
        let parts = [Deadline, Budget, Retry, RetryWithEndpoints, Field, Stamp, DerivingStamp];
        let layers = (0..rng.random_range(0..=5)).map(|_| *parts.choose(rng).unwrap()).collect();
        Self { name, dedupes: rng.random(), layers }
    }

    fn client(&self, retry: &RetryLayer<Cloned<Write, ()>>, transport: Client) -> Client {
        fn keys<K>(layer: IdempotencyKeyLayer<K>, dedupes: bool) -> IdempotencyKeyLayer<K> {
            if dedupes { layer.dedupe_window(HOUR) } else { layer }
        }
        self.layers.iter().rev().fold(transport, |inner, part| match part {
            Part::Deadline => boxed(DeadlineLayer::new(Duration::from_secs(5)).layer(inner)),
            Part::Budget => boxed(BudgetLayer::default().layer(inner)),
            Part::Retry => boxed(retry.layer(inner)),
            Part::RetryWithEndpoints => {
                boxed(retry.clone().endpoints(Endpoints::new([self.name]).unwrap()).layer(inner))
            }
            Part::Field => {
                let layer =
                    IdempotencyKeyLayer::field(self.name, |write: &mut Write| &mut write.key);
                boxed(keys(layer, self.dedupes).layer(inner))
            }
            Part::Stamp | Part::DerivingStamp => {
                let stamp = OwnStamp { derives: *part == Part::DerivingStamp };
                boxed(keys(IdempotencyKeyLayer::new(stamp), self.dedupes).layer(inner))
            }
        })
    }

    /// The dependency itself. It refuses a quarter of its requests, and loses a third of its replies.
    fn server(&self, ledger: &Arc<Mutex<Ledger>>, seed: u64) -> Client {
        let (name, dedupes, ledger) = (self.name, self.dedupes, ledger.clone());
        let rng = Arc::new(Mutex::new(SmallRng::seed_from_u64(seed)));
        boxed(service_fn(move |write: Write| {
            let (ledger, rng) = (&mut *lock(&ledger), &mut *lock(&rng));
            ledger.misdelivered += u32::from(write.host.is_some_and(|host| host != name));
            if rng.random_ratio(1, 4) {
                return ready(Err("refused"));
            }
            let is_new =
                write.key.filter(|_| dedupes).is_none_or(|key| ledger.keys.insert((name, key)));
            *ledger.effects.entry((name, write.id)).or_default() += u32::from(is_new);
            ledger.repeats += u32::from(!is_new);
            ready(if rng.random_ratio(1, 3) { Err("the reply was lost") } else { Ok(()) })
        }))
    }
}

/// Runs the program that `seed` stands for, and says how many keyed writes were safely repeated.
async fn check(seed: u64) -> u32 {
    let (mut rng, ledger) = (SmallRng::seed_from_u64(seed), Arc::default());
    let [bank, mail] = ["bank", "mail"].map(|name| Dependency::generate(name, &mut rng));
    let adapter = Cloned::<Write, ()>::new()
        .address(|write, to: &Endpoint| write.host = to.uri().host().map(str::to_owned))
        .classifier(|result| {
            let error = result.err()?;
            let is_refused =
                !error.has_report() && error.causes().any(|it| it.to_string() == "refused");
            is_refused.then_some(Verdict::not_sent().transient())
        });
    let retry = RetryLayer::new(adapter).seeded(seed);

    let (mailer, bank_server) =
        (mail.client(&retry, mail.server(&ledger, seed)), bank.server(&ledger, !seed));
    // The bank's service mails a receipt, from inside its own `call` or from its future. A write
    // that no retry layer sees is hidden from those outside it, so such a program mails nothing.
    let (calls_at_once, is_seen) = (
        rng.random(),
        mail.layers.iter().any(|part| matches!(part, Part::Retry | Part::RetryWithEndpoints)),
    );
    let transport = boxed(service_fn(move |write: Write| {
        let (receipt, mut mailer) = (Write { id: write.id, ..Write::default() }, mailer.clone());
        let mailed = match (is_seen, calls_at_once) {
            (false, _) => Either::Left(ready(Ok(())).boxed()),
            (true, true) => Either::Left(mailer.call(receipt)),
            (true, false) => Either::Right(mailer.oneshot(receipt)),
        };
        let bank_server = bank_server.clone();
        async move {
            mailed.await?;
            bank_server.oneshot(write).await
        }
    }));
    let client = bank.client(&retry, transport);

    for id in 0..6 {
        let result = client.clone().oneshot(Write { id, ..Write::default() }).await;
        let ledger = lock(&ledger);
        let [charges, mails] =
            ["bank", "mail"].map(|name| *ledger.effects.get(&(name, id)).unwrap_or(&0));
        let program = format!("seed {seed}, write {id}: {bank:?} around {mail:?}");
        assert!(charges <= 1 && mails <= 1, "{charges} charges and {mails} mails; {program}");
        assert_eq!(ledger.misdelivered, 0, "{program}");
        match result.map_err(|error| Error::new(error).outcome()) {
            Ok(()) => assert_eq!(charges, 1, "{program}"),
            Err(Outcome::Unknown { .. }) => {}
            Err(_) => assert_eq!(charges, 0, "{program}"),
        }
    }
    lock(&ledger).repeats
}

#[tokio::test(start_paused = true)]
async fn no_order_or_nesting_delivers_a_write_twice_or_to_the_wrong_place() {
    let seeds = std::env::var("PROPERTY_CASES").map_or(3_000, |count| count.parse().unwrap());
    let mut repeats = 0;
    for seed in 0..seeds {
        repeats += u64::from(check(seed).await);
    }
    assert!(repeats > seeds / 20, "only {repeats} keyed writes were retried");
}

#[tokio::test(start_paused = true)]
async fn clones_of_a_retry_layer_keep_their_own_endpoints() {
    let adapter =
        Cloned::<String, String>::new().address(|host, to: &Endpoint| *host = to.to_string());
    let (base, echo) = (RetryLayer::new(adapter), service_fn(async |host| Ok::<_, BoxError>(host)));
    let [a, b] = ["a:1", "b:2"].map(|host| base.clone().endpoints(Endpoints::new([host]).unwrap()));
    for (layer, expected) in [(a, "a:1"), (b, "b:2"), (base, "as written")] {
        assert_eq!(layer.layer(echo).oneshot("as written".into()).await.unwrap(), expected);
    }
}
