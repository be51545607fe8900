//! The layer on a tonic server, called by a tonic client.

use std::convert::Infallible;

use futures_util::stream;
use prost::Message;
use sqlx::SqliteConnection;
use tonic::{
    Code, Request, Response, Status,
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_prost::ProstCodec;
use tower::service_fn;
use tower_steady_server::dedupe::{DedupeLayer, NotApplied, Scope, Tx};

use crate::databases::{Database, Sqlite};

#[derive(Clone, PartialEq, Message)]
struct Entry {
    #[prost(string, tag = 1)]
    request_id: String,
    /// The status to end with, after the write.
    #[prost(int32, tag = 2)]
    code: i32,
    /// How many messages to send before that status.
    #[prost(uint32, tag = 3)]
    messages: u32,
    #[prost(bool, tag = 4)]
    skip_write: bool,
}

async fn post(
    request: Request<Entry>,
) -> Result<Response<tonic::codegen::BoxStream<String>>, Status> {
    let Entry { code, messages, skip_write, .. } = *request.get_ref();
    if skip_write {
        return Err(NotApplied::status(Status::new(code.into(), "nothing was done")));
    }
    let mut tx = Tx::<SqliteConnection>::take(request.extensions()).await?;
    Sqlite::write(&mut tx, code.into()).await;
    let end = (code != 0).then(|| Status::new(code.into(), "as asked"));
    if messages == 0 {
        return Err(end.unwrap());
    }
    let messages = (0..messages).map(|_| Ok(format!("{:>1000}", rand::random::<u64>())));
    Ok(Response::new(Box::pin(stream::iter(messages.chain(end.map(Err))))))
}

struct Ledger {
    channel: Channel,
    database: Sqlite,
}

impl Ledger {
    async fn start() -> Self {
        let database = Sqlite::new().await;
        let layer = DedupeLayer::new(database.instance().await, "requests", Scope::single_tenant())
            .max_reply(10_000)
            .key_from_body(|_, message| Some(Entry::decode(message).ok()?.request_id));
        let service = service_fn(async |request: http::Request<axum::body::Body>| {
            let mut grpc = tonic::server::Grpc::new(ProstCodec::default());
            Ok::<_, Infallible>(grpc.server_streaming(service_fn(post), request).await)
        });
        let routes = tonic::service::Routes::default()
            .into_axum_router()
            .route_service("/Ledger/Post", service);
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}", incoming.local_addr().unwrap());
        tokio::spawn(
            Server::builder().layer(layer).add_routes(routes.into()).serve_with_incoming(incoming),
        );
        Self { channel: Channel::from_shared(url).unwrap().connect_lazy(), database }
    }

    /// The messages received, and the final status.
    async fn call(&self, path: &str, key: Option<&str>, entry: Entry) -> (Vec<String>, Status) {
        let mut request = Request::new(entry);
        if let Some(key) = key {
            request.metadata_mut().insert("idempotency-key", key.parse().unwrap());
        }
        let mut client = tonic::client::Grpc::new(self.channel.clone());
        client.ready().await.unwrap();
        let mut messages = Vec::new();
        let ended = async {
            let reply =
                client.server_streaming(request, path.parse().unwrap(), ProstCodec::default());
            let mut reply = reply.await?.into_inner();
            while let Some(message) = reply.message().await? {
                messages.push(message);
            }
            Ok(Status::ok(""))
        };
        let status = ended.await.unwrap_or_else(|status| status);
        (messages, status)
    }

    async fn post(&self, key: &str, code: Code, messages: u32) -> (Vec<String>, Status) {
        let entry = Entry { code: code.into(), messages, ..Entry::default() };
        self.call("/Ledger/Post", Some(key), entry).await
    }
}

fn metadata<'a>(status: &'a Status, name: &str) -> &'a str {
    status.metadata().get(name).map_or("", |value| value.to_str().unwrap())
}

#[tokio::test]
async fn a_call_is_replayed_by_its_metadata_or_by_its_message() {
    let ledger = Ledger::start().await;
    let (first, status) = ledger.post("k", Code::Ok, 3).await;
    assert_eq!((first.len(), status.code()), (3, Code::Ok));
    assert_eq!(ledger.post("k", Code::Ok, 3).await.0, first);
    let (_, mismatch) = ledger.post("k", Code::Ok, 2).await;
    assert_eq!(
        (mismatch.code(), metadata(&mismatch, "steady-problem")),
        (Code::FailedPrecondition, "key-mismatch")
    );

    let entry = Entry { request_id: "in-message".into(), messages: 1, ..Entry::default() };
    let call = |entry| ledger.call("/Ledger/Post", None, entry);
    assert_eq!(call(entry.clone()).await.0, call(entry).await.0);
    let (_, unkeyed) = call(Entry::default()).await;
    assert_eq!(
        (unkeyed.code(), metadata(&unkeyed, "steady-problem")),
        (Code::InvalidArgument, "missing-key")
    );
    assert_eq!(ledger.database.rows().await, [0, 0]);
}

#[tokio::test]
async fn a_write_followed_by_an_error_status_commits_nothing() {
    let ledger = Ledger::start().await;
    for (number, messages) in (1..=16).flat_map(|number| [(number, 0), (number, 2), (number, 20)]) {
        let (code, key) = (Code::from(number), format!("{number}-{messages}"));
        let (received, first) = ledger.post(&key, code, messages).await;
        assert_eq!((received.len(), first.code()), (messages as usize, code));
        let (_, again) = ledger.post(&key, code, messages).await;
        let recorded = metadata(&again, "grpc-retry-pushback-ms") == "-1";
        // After the head, `OUT_OF_RANGE` may only mean that the reply was too large to send.
        let refusal = [3, 5, 6, 9, 12].contains(&number) || (number, messages) == (11, 0);
        assert_eq!((again.code(), recorded), (code, refusal), "{key}");
        if code == Code::Unavailable {
            assert_eq!(metadata(&first, "request-outcome"), "unknown");
        }
    }
    assert_eq!(ledger.database.rows().await, [0; 0]);
}

#[tokio::test]
async fn a_stream_too_long_to_keep_commits_only_if_its_status_is_seen() {
    let ledger = Ledger::start().await;
    assert_eq!(ledger.post("long", Code::Ok, 20).await.0.len(), 20);
    let (_, duplicate) = ledger.post("long", Code::Ok, 20).await;
    assert_eq!(metadata(&duplicate, "steady-problem"), "body-not-kept");
    let (received, endless) = ledger.post("endless", Code::Ok, u32::MAX).await;
    assert_eq!((received.len(), metadata(&endless, "steady-problem")), (0, "handler-failed"));
    assert_eq!(ledger.database.rows().await, [0]);
}

#[tokio::test]
async fn a_status_marked_not_applied_leaves_the_key_free() {
    let ledger = Ledger::start().await;
    let entry = Entry { code: Code::Unavailable.into(), skip_write: true, ..Entry::default() };
    let (_, skipped) = ledger.call("/Ledger/Post", Some("k"), entry).await;
    assert_eq!(metadata(&skipped, "request-outcome"), "failed");
    assert_eq!(ledger.post("k", Code::Ok, 1).await.1.code(), Code::Ok);
}
