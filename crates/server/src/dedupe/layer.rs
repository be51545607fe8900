use std::{fmt, pin::Pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::{HeaderMap, HeaderName, Request, request::Parts};
use tower_layer::Layer;
use tower_steady_core::{ConfigError, IdempotencyKey};
use tower_steady_dedupe::{
    Dedupe, Fingerprint, Finished, Listing, RecordId, State, Status, StoreError, Unresolved,
    store::Records,
};
use tower_steady_wire::headers::IDEMPOTENCY_KEY;

use super::{
    DedupeService, EventId, KeyRule, Resolution, Scope, StatusRoute,
    recorded::{self, Recorded},
    resolution,
};

type KeyFromBody = dyn Fn(&Parts, &[u8]) -> Option<String> + Send + Sync;
type FingerprintBody = dyn Fn(&Parts, &[u8]) -> Option<Fingerprint> + Send + Sync;
type BoundHeaders = dyn Fn(&Parts) -> HeaderMap + Send + Sync;
type ReconcileFuture = Pin<Box<dyn Future<Output = Resolution> + Send>>;
pub(super) type Reconcile = dyn Fn(RecordId, Request<Bytes>) -> ReconcileFuture + Send + Sync;

/// Runs each keyed request once, and gives its duplicates the recorded reply.
///
/// Put authentication and rate limits outside it: nothing inside runs for a replay. A handler
/// takes its [`Operation`](super::Operation) and, in transactional mode, a [`Tx`](super::Tx).
///
/// # Replies
///
/// - A keyed handler is told that its caller accepts no encoding, so that every duplicate can read
///   the reply. A replay has no `Set-Cookie` or hop-by-hop headers.
/// - A handler's 409 says `request-outcome: failed`, so that it is not taken for `in-progress`. A
///   4xx that says `unknown`, or a body that fails, counts as a 5xx. A recorded refusal or failure
///   carries `should-retry: false`.
/// - In transactional mode a reply waits for its commit. If a deferred constraint refuses that, the
///   caller gets `handler-failed` with the cause and `should-retry: false`, and nothing is recorded.
/// - In leased mode a streamed success reaches its first caller while it is recorded, and must end
///   within `work_limit`. If it breaks, the body ends in an error and duplicates get a failure.
/// - Around a `ProxyLayer`, the key stays free if the request was never sent, or had no effect and
///   may pass later, as after a 429. A redirect is replayed and is not listed as unresolved. An event
///   stream may outlast `work_limit`, and is kept only if it ends in the first half of that.
///
/// # Requests
///
/// The order of JSON members, JSON white space and escapes, and a multipart boundary do not make
/// two requests differ; every digit does. JSON nested over 128 deep is compared byte for byte.
///
/// Request bodies take at most `2 × max_running + max_waiting` times `max_request` of memory. A
/// handler waits for a connection for at most half of the time that its caller has left.
///
/// # gRPC
///
/// - Only `OK` is a success. `INVALID_ARGUMENT`, `NOT_FOUND`, `ALREADY_EXISTS`,
///   `FAILED_PRECONDITION`, `OUT_OF_RANGE` and `UNIMPLEMENTED` count as a 4xx. `PERMISSION_DENIED`,
///   `UNAUTHENTICATED`, `RESOURCE_EXHAUSTED` and `ABORTED` count as a 429, and the rest as a 5xx.
/// - After the head, `OUT_OF_RANGE` and `RESOURCE_EXHAUSTED` count as a 5xx too, since they may mean
///   a reply that was too large to send.
/// - A refusal of a client stream says `unknown`, since earlier messages may have applied.
/// - A transactional reply is held until its status arrives. Any reply over 16 times `max_reply` fails.
///
/// # Example
///
/// ```
/// # use {http::{Request, Response}, tower::{Layer, ServiceExt, service_fn}};
/// # use tower_steady_dedupe::{Dedupe, MemoryStore};
/// # use tower_steady_server::dedupe::{DedupeLayer, Scope};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), http::Error> {
/// let dedupe = Dedupe::leased(MemoryStore::new());
/// let layer = DedupeLayer::new(dedupe, "payments", Scope::single_tenant());
/// let service = layer.layer(service_fn(async |_| Response::builder().body(String::new())));
///
/// for replayed in [false, true] {
///     let request = Request::post("/").header("idempotency-key", "k").body(String::new())?;
///     let response = service.clone().oneshot(request).await?;
///     assert_eq!(response.headers().contains_key("idempotent-replayed"), replayed);
/// }
/// # Ok(()) }
/// ```
pub struct DedupeLayer<C = ()>(pub(super) Arc<SharedLayer<C>>);

pub(super) struct SharedLayer<C> {
    pub(super) dedupe: Dedupe<C>,
    pub(super) settings: Settings,
}

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) scope: Scope,
    pub(super) namespace: String,
    pub(super) retention: Duration,
    pub(super) key_header: HeaderName,
    pub(super) key_rule: Arc<dyn Fn(&Parts) -> KeyRule + Send + Sync>,
    pub(super) key_from_body: Option<Arc<KeyFromBody>>,
    /// Set for an inbox.
    pub(super) event_id: Option<EventId>,
    pub(super) fingerprint: Option<Arc<FingerprintBody>>,
    pub(super) max_request: usize,
    pub(super) max_reply: usize,
    pub(super) reconcile: Option<Arc<Reconcile>>,
    pub(super) bound_headers: Option<Arc<BoundHeaders>>,
    pub(super) follows_redirects: bool,
    pub(super) resend_window: Option<Duration>,
}

impl<C: Send + 'static> DedupeLayer<C> {
    /// Deduplicates through `dedupe`, within each request's `scope`.
    ///
    /// `name` keeps this service's records apart from those of others on the same store. Keep it
    /// the same across replicas and releases.
    pub fn new(dedupe: Dedupe<C>, name: &str, scope: Scope) -> Self {
        dedupe.monitor(name);
        let settings = Settings {
            scope,
            namespace: name.into(),
            retention: Duration::from_secs(24 * 3600),
            key_header: IDEMPOTENCY_KEY,
            key_rule: Arc::new(KeyRule::by_method),
            key_from_body: None,
            event_id: None,
            fingerprint: None,
            max_request: 2 << 20,
            max_reply: 2 << 20,
            reconcile: None,
            bound_headers: None,
            follows_redirects: false,
            resend_window: None,
        };
        Self(Arc::new(SharedLayer { dedupe, settings }))
    }

    pub(super) fn with(self, change: impl FnOnce(&mut SharedLayer<C>)) -> Self {
        let mut shared =
            SharedLayer { dedupe: self.0.dedupe.clone(), settings: self.0.settings.clone() };
        change(&mut shared);
        Self(Arc::new(shared))
    }

    /// How long a reply is kept: 24 hours unless set. Clients must stop retrying before that.
    ///
    /// # Errors
    ///
    /// If it is zero.
    pub fn retention(self, retention: Duration) -> Result<Self, ConfigError> {
        ConfigError::check(!retention.is_zero(), "retention", "must be above zero")?;
        Ok(self.with(|shared| shared.settings.retention = retention))
    }

    /// The header or metadata that holds the key: `idempotency-key` unless set.
    pub fn key_header(self, name: HeaderName) -> Self {
        self.with(|shared| shared.settings.key_header = name)
    }

    /// Says which requests need a key: [`KeyRule::by_method`] unless set. A keyed request is read
    /// to its end before it runs, so bidirectional streams must be `Ignored`.
    pub fn keys(self, rule: impl Fn(&Parts) -> KeyRule + Send + Sync + 'static) -> Self {
        self.with(|shared| shared.settings.key_rule = Arc::new(rule))
    }

    /// Takes the key from the body where `key` finds one, and otherwise from the header. For
    /// gRPC it is given the first message, with any gzip undone.
    ///
    /// A request whose compression may hide a key is refused, even if it has the header. Put a
    /// layer that decompresses HTTP bodies outside this one.
    pub fn key_from_body(
        self,
        key: impl Fn(&Parts, &[u8]) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.with(|shared| shared.settings.key_from_body = Some(Arc::new(key)))
    }

    /// Compares bodies by what `fingerprint` makes of them, where it gives `Some`. The method, path
    /// and query must still match. For gRPC it is given each message, with any gzip undone.
    ///
    /// Use it where equal requests can differ in their bytes, as protobuf messages with a map field
    /// do. Fingerprints are stored, so a change to it makes earlier requests mismatch. The status
    /// route cannot match such a request to a client's `request-fingerprint`.
    ///
    /// ```
    /// # use tower_steady_dedupe::{Dedupe, Fingerprint, MemoryStore};
    /// # use tower_steady_server::dedupe::{DedupeLayer, Scope};
    /// # let layer = DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "a", Scope::single_tenant());
    /// // A form's fields may come in any order.
    /// let layer = layer.fingerprint(|_, form| {
    ///     let mut fields: Vec<_> = form.split(|&byte| byte == b'&').collect();
    ///     fields.sort();
    ///     Some(Fingerprint::builder().bytes(fields.join(&b'&')).finish())
    /// });
    /// ```
    pub fn fingerprint(
        self,
        fingerprint: impl Fn(&Parts, &[u8]) -> Option<Fingerprint> + Send + Sync + 'static,
    ) -> Self {
        self.with(|shared| shared.settings.fingerprint = Some(Arc::new(fingerprint)))
    }

    /// The most bytes in a keyed request's body: 2 MiB unless set. A larger one gets 413.
    pub fn max_request(self, bytes: usize) -> Self {
        self.with(|shared| shared.settings.max_request = bytes)
    }

    /// The most bytes of a reply's body that are kept: 2 MiB unless set. The first caller gets a
    /// larger one whole, and a duplicate is told that it was not kept.
    pub fn max_reply(self, bytes: usize) -> Self {
        self.with(|shared| shared.settings.max_reply = bytes)
    }

    /// A service that tells a client what became of its key. Mount it behind authentication.
    pub fn status_route(&self) -> StatusRoute<C> {
        StatusRoute(self.clone())
    }

    /// Names the record of a tenant's key.
    pub fn record_id(&self, scope: impl AsRef<[u8]>, key: &IdempotencyKey) -> RecordId {
        RecordId::new(&self.0.settings.namespace, scope, key)
    }

    /// Lists this layer's records.
    pub fn list(&self, listing: Listing) -> Records<'_> {
        self.0.dedupe.list(&self.0.settings.namespace, listing)
    }

    /// The name that it was given, which is the namespace of its records.
    pub fn name(&self) -> &str {
        &self.0.settings.namespace
    }

    /// The engine that it runs requests by.
    pub fn dedupe(&self) -> &Dedupe<C> {
        &self.0.dedupe
    }

    /// The requests that are in doubt, each with the writes that it logged. See
    /// [`Dedupe::unresolved`].
    pub fn unresolved(&self) -> BoxStream<'_, Result<Unresolved, StoreError>> {
        self.0.dedupe.unresolved(self.name())
    }

    /// Stops an unresolved request from being rerun. See [`Dedupe::abandon`].
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn abandon(&self, id: &RecordId) -> Result<bool, StoreError> {
        self.0.dedupe.abandon(id).await
    }

    /// Resolves a request that is [unresolved](Self::unresolved). Returns whether it did: a request
    /// that is running, is not in doubt or has made another write since it was listed is left alone.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn resolve(&self, id: &RecordId, found: Resolution) -> Result<bool, StoreError> {
        if matches!(found, Resolution::Rerun) {
            return self.0.dedupe.rerun(id).await;
        }
        let Finished { ending, data, .. } = resolution::classify(found);
        let mut binding = None;
        if self.0.settings.bound_headers.is_some() {
            binding = self.recorded(id).await?.and_then(|(_, reply)| reply.binding);
        }
        let data = recorded::bind(data, binding.as_ref());
        self.0.dedupe.resolve(id, ending, data, self.0.settings.retention).await
    }

    /// What is stored of a request that has finished or was abandoned.
    pub(super) async fn recorded(
        &self,
        id: &RecordId,
    ) -> Result<Option<(State, Recorded)>, StoreError> {
        let Status::Recorded(record) = self.0.dedupe.status(id).await? else { return Ok(None) };
        Ok(recorded::decode(record.data).map(|reply| (record.state, reply)))
    }

    /// As [`resolve`](Self::resolve), for a reply or a refusal that is to commit with your own
    /// transaction on `connection`. See [`Dedupe::resolve_in`].
    ///
    /// # Errors
    ///
    /// If the store fails, or the resolution is of another kind.
    pub async fn resolve_in(
        &self,
        connection: &mut C,
        id: &RecordId,
        found: Resolution,
    ) -> Result<bool, StoreError> {
        let Finished { ending, data, .. } = resolution::classify(found);
        self.0.dedupe.resolve_in(connection, id, ending, data, self.0.settings.retention).await
    }
}

impl DedupeLayer {
    /// When a duplicate finds that the first request crashed, asks `reconcile` what became of it,
    /// rather than answering that the outcome is unknown. It is given the duplicate, and runs in
    /// one place at a time.
    pub fn reconcile<F: Future<Output = Resolution> + Send + 'static>(
        self,
        reconcile: impl Fn(RecordId, Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> Self {
        self.with(|shared| {
            shared.dedupe = shared.dedupe.clone().rerun_abandoned();
            shared.settings.reconcile =
                Some(Arc::new(move |id, request| Box::pin(reconcile(id, request))));
        })
    }
}

impl<S, C> Layer<S> for DedupeLayer<C> {
    type Service = DedupeService<S, C>;

    fn layer(&self, inner: S) -> DedupeService<S, C> {
        DedupeService { inner, layer: self.clone() }
    }
}

impl<C> Clone for DedupeLayer<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C> fmt::Debug for DedupeLayer<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DedupeLayer")
            .field("dedupe", &self.0.dedupe)
            .field("namespace", &self.0.settings.namespace)
            .field("retention", &self.0.settings.retention)
            .finish_non_exhaustive()
    }
}
