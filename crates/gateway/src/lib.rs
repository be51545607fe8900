//! `steady-gateway`, a streaming reverse proxy that gives services in any language safe retries,
//! deadlines, one effect for each idempotency key, and a truthful outcome.
//!
//! This package is a program. To build a proxy of your own, use `tower_steady::ProxyLayer`.

mod access_log;
mod admin;
mod config;
mod connect;
mod dedupe;
mod exchange;
mod http1;
mod routes;
mod secret;
mod server;
mod tls;
mod transport;
mod upload;

use std::{
    path::PathBuf,
    process::ExitCode,
    sync::{
        Arc, RwLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use clap::Parser;
use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
    time::timeout,
};
use tower_steady::{BoxError, Registry};
use tracing::{Level, Metadata};
use tracing_subscriber::{filter::filter_fn, prelude::*};

use crate::{
    access_log::AccessLog,
    config::Config,
    dedupe::Stores,
    routes::Routes,
    server::{Server, bind},
};

/// How long requests under way may take after SIGTERM.
const DRAIN: Duration = Duration::from_secs(30);

/// Forwards each request to the dependency with the longest matching prefix. SIGHUP reloads FILE.
#[derive(Parser)]
#[command(name = "steady-gateway", version)]
struct Args {
    /// The settings, in TOML
    file: PathBuf,
    /// Check the settings and certificates, print the settings, and exit
    #[arg(long)]
    check: bool,
    /// Forward with no deadlines, retries or dedupe, as a baseline for benchmarks
    #[arg(long)]
    bare: bool,
}

struct Gateway {
    registry: Registry,
    /// Replaced whole on a reload. A request under way keeps the stack that it started with.
    routes: RwLock<Arc<Routes>>,
    log: Arc<AccessLog>,
    stopping: AtomicBool,
}

/// Runs the program with this process's arguments.
pub fn main() -> ExitCode {
    // Nothing here exports spans, so none is made. sqlx's warnings can quote a store's URL.
    let is_logged = |what: &Metadata| {
        what.is_event() && *what.level() <= Level::INFO && !what.target().starts_with("sqlx")
    };
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false);
    log.finish().with(filter_fn(is_logged)).init();
    // A busy worker's tasks overflow into the global queue. By default it is read so seldom that
    // their callers would wait for seconds while the others were served again and again.
    let runtime =
        runtime::Builder::new_multi_thread().global_queue_interval(1).enable_all().build();
    let ran = runtime.map_err(Into::into).and_then(|it| it.block_on(run(Args::parse())));
    let Err(error) = ran else { return ExitCode::SUCCESS };
    eprintln!("steady-gateway: {error}");
    ExitCode::FAILURE
}

async fn run(args: Args) -> Result<(), BoxError> {
    // Redis connections take the process's provider.
    _ = tls::provider().install_default();
    let config = Config::load(&args.file)?;
    if args.check {
        print!("{}", toml::to_string(&config.settings)?);
        return Ok(());
    }
    // The usual soft limit of 1,024 descriptors is less than one dependency's `max_requests`.
    rlimit::increase_nofile_limit(u64::MAX)?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let (top, registry, mut stores) = (&config.settings.app, Registry::new(), Stores::default());
    let (listen, admin, max_connections) = (top.listen, top.admin, top.max_connections());
    let routes = Routes::new(config, None, &registry, &mut stores, args.bare).await?;
    let gateway = Arc::new(Gateway {
        registry,
        routes: RwLock::new(Arc::new(routes)),
        log: AccessLog::start(),
        stopping: AtomicBool::new(false),
    });

    let listener = bind(listen)?;
    let mut bound = format!("listening on {}", listener.local_addr()?);
    if let Some(address) = admin {
        let listener = bind(address)?;
        bound += &format!("\nadmin on {}", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, admin::router(gateway.clone())?).into_future());
    }
    println!("{bound}");
    let server = Server::start(listener, max_connections, gateway.clone());

    loop {
        tokio::select! {
            _ = hangup.recv() => match gateway.reload(&args, &mut stores).await {
                Ok(()) => tracing::info!("reloaded {}", args.file.display()),
                Err(error) => tracing::error!("keeping the old settings: {error}"),
            },
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    gateway.stopping.store(true, Relaxed);
    let drain = async {
        server.stop().await;
        // A keyed request goes on after its caller has left.
        stores.drain().await;
    };
    if timeout(DRAIN, drain).await.is_err() {
        tracing::warn!("ending the requests that are still under way after {DRAIN:?}");
    }
    gateway.log.finish().await;
    Ok(())
}

impl Gateway {
    fn routes(&self) -> Arc<Routes> {
        self.routes.read().unwrap().clone()
    }

    async fn reload(&self, args: &Args, stores: &mut Stores) -> Result<(), BoxError> {
        let (config, old) = (Config::load(&args.file)?, self.routes());
        config.check_reloadable(&old.config)?;
        let routes = Routes::new(config, Some(&old), &self.registry, stores, args.bare).await?;
        *self.routes.write().unwrap() = Arc::new(routes);
        Ok(())
    }
}
