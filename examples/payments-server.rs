//! A payments API that charges once for each idempotency key, across retries and crashes.

use std::{net::SocketAddr, process::ExitCode, time::Duration};

use clap::Parser;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tower_steady::BoxError;
use tower_steady_examples::payments;

/// Serves `POST /v1/charges` and `GET /v1/charges`. Any bearer token names an account.
#[derive(Parser)]
struct Args {
    /// The address to listen on, such as 127.0.0.1:7001
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// sqlite://PATH (created if absent) or postgres://…
    #[arg(long, value_name = "URL")]
    store: String,
    /// How long each charge takes, such as 200ms
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
    work: Duration,
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Err(error) = serve(Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("payments-server: {error}");
    ExitCode::FAILURE
}

async fn serve(args: Args) -> Result<(), BoxError> {
    let app = payments::app(&args.store, args.work).await?;
    let listener = TcpListener::bind(args.listen).await?;
    let mut terminate = signal(SignalKind::terminate())?;
    println!("listening on {}", listener.local_addr()?);

    let stop = async move {
        tokio::select! { _ = terminate.recv() => {}, _ = tokio::signal::ctrl_c() => {} }
    };
    axum::serve(listener, app.router).with_graceful_shutdown(stop).await?;
    Ok(tokio::time::timeout(Duration::from_secs(60), app.drain).await?)
}
