//! A streaming reverse proxy with one stack for each dependency.

mod admin;
mod config;
mod routes;

use std::{
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    sync::{Arc, RwLock},
    time::Duration,
};

use axum::{ServiceExt, serve::ListenerExt};
use clap::Parser;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};
use tower::service_fn;
use tower_steady::{BoxError, Registry};
use tracing_subscriber::{filter::filter_fn, prelude::*};

use crate::{config::Settings, routes::Routes};

/// How long requests under way may take after SIGTERM.
const DRAIN: Duration = Duration::from_secs(30);

/// Forwards each request to the dependency with the longest matching prefix. SIGHUP reloads FILE.
#[derive(Parser)]
struct Args {
    /// The settings, in TOML
    file: PathBuf,
    /// Check the settings, print them, and exit
    #[arg(long)]
    check: bool,
    /// Forward with no deadlines or retries, as a baseline for benchmarks
    #[arg(long)]
    bare: bool,
}

struct Gateway {
    registry: Registry,
    /// Replaced whole on a reload. A request under way keeps the stack that it started with.
    current: RwLock<(Settings, Routes)>,
}

#[tokio::main]
async fn main() -> ExitCode {
    // Nothing here exports spans, so none is made.
    let events = filter_fn(|what| what.is_event() && *what.level() <= tracing::Level::INFO);
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false);
    log.finish().with(events).init();
    let Err(error) = run(Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("gateway: {error}");
    ExitCode::FAILURE
}

async fn run(args: Args) -> Result<(), BoxError> {
    let settings = config::load(&args.file)?;
    if args.check {
        print!("{}", toml::to_string(&settings)?);
        return Ok(());
    }
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let (listen, admin, registry) = (settings.app.listen, settings.app.admin, Registry::new());
    let routes = Routes::default().reloaded(&settings, &registry, args.bare)?;
    let gateway = Arc::new(Gateway { registry, current: RwLock::new((settings, routes)) });

    let listener = bind(listen).await?;
    let mut bound = format!("listening on {}", listener.local_addr()?);
    if let Some(address) = admin {
        let listener = bind(address).await?;
        bound += &format!("\nadmin on {}", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, admin::router(gateway.clone())?).into_future());
    }
    println!("{bound}");

    let shared = gateway.clone();
    let forward = service_fn(move |request| shared.current.read().unwrap().1.forward(request));
    let (stop, stopped) = oneshot::channel::<()>();
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    let server = axum::serve(listener, forward.into_make_service());
    let server =
        tokio::spawn(server.with_graceful_shutdown(async { _ = stopped.await }).into_future());

    loop {
        tokio::select! {
            _ = hangup.recv() => match gateway.reload(&args) {
                Ok(()) => tracing::info!("reloaded {}", args.file.display()),
                Err(error) => tracing::error!("keeping the old settings: {error}"),
            },
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    drop(stop);
    if tokio::time::timeout(DRAIN, server).await.is_err() {
        tracing::warn!("closing the connections that are still open after {DRAIN:?}");
    }
    Ok(())
}

async fn bind(address: SocketAddr) -> Result<TcpListener, String> {
    TcpListener::bind(address).await.map_err(|error| format!("cannot listen on {address}: {error}"))
}

impl Gateway {
    fn reload(&self, args: &Args) -> Result<(), BoxError> {
        let settings = config::load(&args.file)?;
        config::check_addresses_kept(&settings, &self.current.read().unwrap().0)?;
        let routes =
            self.current.read().unwrap().1.reloaded(&settings, &self.registry, args.bare)?;
        *self.current.write().unwrap() = (settings, routes);
        Ok(())
    }
}
