//! `steady-gateway`, a streaming reverse proxy that gives services in any language safe retries,
//! deadlines, one effect for each idempotency key, and a truthful outcome.
//!
//! This package is a program. To build a proxy of your own, use `tower_steady::ProxyLayer`.

mod access_log;
mod admin;
mod buffers;
mod callers;
mod config;
mod dedupe;
mod gateway;
mod host;
mod metrics;
mod pool;
mod routes;
mod streams;
mod tls;
mod transport;
mod values;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tower_steady::BoxError;
use tracing::{Level, Metadata};
use tracing_subscriber::{filter::filter_fn, prelude::*};

use crate::{
    callers::{Server, bind},
    config::Config,
    dedupe::Stores,
    gateway::Gateway,
    metrics::Exporter,
};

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

/// Runs the program with this process's arguments.
pub fn main() -> ExitCode {
    // Nothing here exports spans, so none is made. sqlx's warnings can quote a store's URL.
    let is_logged = |what: &Metadata| {
        what.is_event() && *what.level() <= Level::INFO && !what.target().starts_with("sqlx")
    };
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false);
    log.finish().with(filter_fn(is_logged)).init();
    // A busy worker's tasks overflow into tokio's global queue. By default tokio reads that queue
    // so seldom that some callers would wait for seconds while the others were served again and
    // again.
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

    let (top, mut stores) = (&config.settings.app, Stores::default());
    let (listen, max_connections) = (top.listen, top.max_connections());
    // Series are made with the routes, so the exporter comes first.
    let admin = top.admin.map(|address| Exporter::install().map(|it| (address, it))).transpose()?;
    let gateway = Gateway::start(config, &mut stores, args.bare).await?;

    let listener = bind(listen)?;
    let mut bound = format!("listening on {}", listener.local_addr()?);
    if let Some((address, exporter)) = admin {
        let listener = bind(address)?;
        bound += &format!("\nadmin on {}", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, admin::router(gateway.clone(), exporter)).into_future());
    }
    println!("{bound}");
    let server = Server::start(listener, max_connections, gateway.clone());

    let is_interrupted = loop {
        tokio::select! {
            _ = hangup.recv() => gateway.reload(&args.file, &mut stores).await,
            _ = terminate.recv() => break false,
            _ = interrupt.recv() => break true,
        }
    };
    gateway.begin_stopping();
    let routes = gateway.routes();
    if !is_interrupted {
        // Load balancers go on sending requests until they have seen `/health` fail.
        tokio::select! {
            () = sleep(routes.config.settings.app.drain_delay()) => {}
            _ = interrupt.recv() => {}
        }
    }
    let drain = async {
        server.stop().await;
        // A keyed request goes on after its caller has left.
        stores.drain().await;
    };
    let limit = routes.config.drain_timeout();
    if timeout(limit, drain).await.is_err() {
        tracing::warn!("ending the requests that are still under way after {limit:?}");
    }
    gateway.log.finish().await;
    Ok(())
}
