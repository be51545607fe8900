//! A generated tonic client and server, with a bad network between them.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use clap::Parser;
use tonic::{Code, Request, Response, Status, service::Routes, transport::Channel};
use tower_steady::{
    BoxError, InboundLayer, Outcome, OutcomeExt, Policy, Safety, Scope,
    dedupe::{Dedupe, MemoryStore},
    server::DedupeLayer,
};
use tower_steady_test::{Fault, Proxy};

use self::generated::{ledger_client::LedgerClient, ledger_server};

#[expect(unreachable_pub)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/ledger.Ledger.rs"));
}

/// Calls a gRPC ledger through lost replies, a cut reply and a stall, and checks what it recorded.
#[derive(Parser)]
struct Args {}

#[derive(Clone, Default)]
struct Ledger(Arc<Mutex<Vec<u32>>>);

#[tonic::async_trait]
impl ledger_server::Ledger for Ledger {
    async fn post(&self, entry: Request<u32>) -> Result<Response<u32>, Status> {
        self.0.lock().unwrap().push(*entry.get_ref());
        Ok(entry.into_inner().into())
    }

    async fn notify(&self, entry: Request<u32>) -> Result<Response<u32>, Status> {
        self.post(entry).await
    }

    async fn count(&self, _: Request<u32>) -> Result<Response<u32>, Status> {
        Ok((self.0.lock().unwrap().len() as u32).into())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    Args::parse();
    run().await
}

async fn run() -> Result<(), BoxError> {
    // The server obeys its callers' deadlines, and applies each key of `Post` once.
    let ledger = Ledger::default();
    let service = ledger_server::LedgerServer::new(ledger.clone());
    let dedupe =
        DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "ledger", Scope::single_tenant());
    let server = Routes::new(service.clone())
        .into_axum_router()
        .route_service("/ledger.Ledger/Post", tower::Layer::layer(&dedupe, service))
        .layer(InboundLayer::new(Duration::from_secs(30)));
    let network = Proxy::to_service(server, []);

    let stack = Policy::new("ledger")
        .safety("/ledger.Ledger/Count", Safety::Read)
        .keyed("/ledger.Ledger/Post")
        .dedupe_window(Duration::from_secs(24 * 3600))
        .collect_up_to(64 << 10)
        .build()?;
    let channel = Channel::from_shared(network.url(""))?.connect_lazy();
    // Interceptors work as they do on a bare channel.
    let mut client = LedgerClient::with_interceptor(stack.tonic(channel), Ok);

    network.inject([Fault::DropReply, Fault::CutBody]);
    let posted = client.post(1).await;
    println!("Post, its reply lost and then cut: {}", posted.report());

    network.inject([Fault::DropReply]);
    let notified = client.notify(2).await;
    println!("Notify, not safe to repeat, its reply lost: {}", notified.report());

    network.inject([Fault::Stall(Duration::from_secs(60))]);
    let mut hurried = Request::new(0);
    hurried.set_timeout(Duration::from_millis(300));
    let late = client.count(hurried).await.err().ok_or("the stalled call was answered")?;
    println!("Count, stalled: {:?}, {}", late.code(), late.report());

    let entries = ledger.0.lock().unwrap().clone();
    println!("The ledger holds {entries:?}");
    let truthful = posted.outcome() == Outcome::Succeeded
        && notified.outcome().is_unknown()
        && late.code() == Code::DeadlineExceeded;
    if entries != [1, 2] || !truthful {
        return Err("an entry was duplicated, lost or misreported".into());
    }
    Ok(())
}

#[tokio::test]
async fn each_entry_applies_once_and_is_reported_truthfully() {
    run().await.unwrap();
}
