//! One operation, behind each way that work can arrive.

use std::{
    convert::Infallible,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::SystemTime,
};

use axum::body::Body;
use futures_util::TryStreamExt;
use http::{Request, Response};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;
use tonic_prost::ProstCodec;
use tower::{Layer, service_fn};
use tower_steady::{
    BoxError, Context,
    dedupe::{Dedupe, MemoryStore, Operation, Unresolved},
    once::{Failure, Resolution, RunOnce, Task, WorkflowPass},
};

use crate::support::{head, named, secs, send};

/// Runs each generic test behind each entry point, on SQLite and on PostgreSQL.
macro_rules! behind_each_entry_point {
    ($($test:ident),* $(,)?) => {
        mod everywhere {
            use crate::{databases::{Database, on_each_database}, service::Service};

            on_each_database!($($test),*);
            $(async fn $test<D: Database>(database: D) {
                let services = Service::each(database.instance().await);
                futures_util::future::join_all(services.map(super::$test)).await;
            })*
        }
    };
}
pub(crate) use behind_each_entry_point;

/// When the slot was scheduled, and the workflow began.
static BEGAN: LazyLock<SystemTime> = LazyLock::new(SystemTime::now);

#[derive(Clone, Copy, Debug)]
enum EntryPoint {
    Http,
    Grpc,
    Message,
    Workflow,
    Cron,
}

/// A request's operation and context, and where its handler awaits the work's result.
type Handoff<C> = (Operation<C>, Context, oneshot::Sender<Result<u64, BoxError>>);

pub(crate) struct Service<C> {
    pub(crate) dedupe: Dedupe<C>,
    entry_point: EntryPoint,
    /// The operation that `run` delivers.
    key: AtomicUsize,
}

impl<C: Send + 'static> Service<C> {
    pub(crate) fn each(dedupe: Dedupe<C>) -> [Self; 5] {
        use EntryPoint::*;
        [Http, Grpc, Message, Workflow, Cron].map(|entry_point| Self {
            dedupe: dedupe.clone(),
            entry_point,
            key: AtomicUsize::new(0),
        })
    }

    /// Makes later runs those of a new operation.
    pub(crate) fn next_operation(&self) {
        self.key.fetch_add(1, SeqCst);
    }

    /// Delivers the operation once. Its `work` runs, and then fails unless the run is to `commit`.
    pub(crate) async fn run(
        &self,
        commit: bool,
        work: impl AsyncFnOnce(&Operation<C>) -> Result<u64, BoxError>,
    ) -> Result<u64, String> {
        let work = async |operation| {
            let value = work(&operation).await?;
            if commit { Ok(value) } else { Err("the database is down".into()) }
        };
        let key = format!("sub-{}", self.key.load(SeqCst));
        let message = Task::new("acme", key.parse().unwrap());
        let task = match self.entry_point {
            EntryPoint::Http | EntryPoint::Grpc => return self.request(&key, work).await,
            EntryPoint::Message => message,
            EntryPoint::Cron => Task::slot("renewals", *BEGAN).step(&key),
            EntryPoint::Workflow => {
                let steps = RunOnce::new(Dedupe::leased(MemoryStore::new()), "steps", secs(60));
                WorkflowPass::new(&steps.unwrap(), message, *BEGAN, secs(60)).task("renew").unwrap()
            }
        };
        let tasks = RunOnce::new(self.dedupe.clone(), &self.name(), secs(3600)).unwrap();
        tasks.run(&task, work).await.into_result().map_err(|reason| reason.to_string())
    }

    /// A handler cannot borrow, so it hands its operation and its context to `work`.
    async fn request(
        &self,
        key: &str,
        work: impl AsyncFnOnce(Operation<C>) -> Result<u64, BoxError>,
    ) -> Result<u64, String> {
        let is_grpc = matches!(self.entry_point, EntryPoint::Grpc);
        let (handoff, mut handed) = mpsc::unbounded_channel();
        let handler = service_fn(move |request| handle(request, is_grpc, handoff.clone()));
        let request = match is_grpc {
            true => head(key).header("content-type", "application/grpc").body(vec![0; 5].into()),
            false => head(key).body(Body::empty()),
        };
        let app = named(self.dedupe.clone(), &self.name()).layer(handler);
        let (reply, mut error) = (send(&app, request.unwrap()), String::new());
        let working = async {
            if let Some((operation, context, result)) = handed.recv().await {
                let ended = context.scope(work(operation)).await;
                _ = result.send(ended.inspect_err(|it| error = it.to_string()));
            }
            std::future::pending::<Infallible>().await
        };
        let reply = tokio::select! { reply = reply => reply, never = working => match never {} };
        let text = String::from_utf8_lossy(&reply.body);
        // A gRPC message has 7 bytes before its text.
        let value = text.get(if is_grpc { 7 } else { 0 }..).and_then(|it| it.parse().ok());
        value.ok_or_else(|| format!("{} {:?} {text} {error}", reply.status, reply.headers))
    }

    fn name(&self) -> String {
        format!("{:?}", self.entry_point)
    }

    pub(crate) async fn listed(&self) -> Vec<Unresolved> {
        let is_request = matches!(self.entry_point, EntryPoint::Http | EntryPoint::Grpc);
        let namespace = if is_request { self.name() } else { format!("once/{}", self.name()) };
        self.dedupe.unresolved(&namespace).try_collect().await.unwrap()
    }

    /// Why the one listed operation is listed.
    pub(crate) async fn reason(&self) -> String {
        let [listed] = &self.listed().await[..] else { panic!("one is listed") };
        listed.reason.clone()
    }

    /// Says what became of a call of the one listed operation, and lets that run again.
    pub(crate) async fn resolve_call(&self, number: usize, found: Resolution<Value>) {
        let id = self.listed().await.remove(0).id;
        assert!(self.dedupe.resolve_call(&id, number, found).await.unwrap());
        assert!(self.dedupe.rerun(&id).await.unwrap());
    }
}

async fn handle<C: Send + 'static, B>(
    request: Request<B>,
    is_grpc: bool,
    handoff: mpsc::UnboundedSender<Handoff<C>>,
) -> Result<Response<Body>, Infallible>
where
    B: http_body::Body<Error: Into<BoxError> + Send> + Send + 'static,
{
    let operation = tower_steady::server::Operation::<C>::of(request.extensions()).unwrap();
    let (result, ended) = oneshot::channel();
    _ = handoff.send(((*operation).clone(), Context::current(), result));
    let ended = ended.await.unwrap().map(|value| value.to_string());
    let ended =
        ended.map_err(|error| matches!(Failure::find(&*error), Some(Failure::Permanent(_))));
    let (status, in_grpc) = match ended {
        Ok(ref value) => (200, Ok(value.clone())),
        Err(true) => (402, Err(Status::failed_precondition("refused"))),
        Err(false) => (503, Err(Status::unavailable("failed"))),
    };
    if !is_grpc {
        return Ok(Response::builder()
            .status(status)
            .body(ended.unwrap_or_default().into())
            .unwrap());
    }
    let answer = service_fn(|_: tonic::Request<()>| {
        std::future::ready(in_grpc.clone().map(tonic::Response::new))
    });
    Ok(tonic::server::Grpc::new(ProstCodec::default()).unary(answer, request).await.map(Body::new))
}
