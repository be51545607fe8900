//! A process of the shop's, behind a bad network.

use std::{net::SocketAddr, process::Stdio};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};
use tower_steady::BoxError;
use tower_steady_test::Proxy;

use super::dependencies::faults;
use crate::server::{CONFIG, Config};

/// In a test build, the way back into this program is through one of its tests.
const ARGS: &[&str] = if cfg!(test) { &["on_sqlite", "--nocapture"] } else { &[] };

pub(super) struct Replica {
    process: Child,
    pub(super) address: SocketAddr,
    pub(super) front: Proxy,
}

impl Replica {
    pub(super) async fn start(config: &Config, seed: u32) -> Result<Self, BoxError> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(ARGS).env(CONFIG, serde_json::to_string(config)?);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(process.stdout.as_mut().expect("it is piped")).lines();
        let address = loop {
            let line = lines.next_line().await?.ok_or("a replica did not start")?;
            if let Some((_, address)) = line.split_once("listening on ") {
                break address.parse()?;
            }
        };
        Ok(Self { process, address, front: Proxy::to_address(address, faults(seed.into())) })
    }

    /// `kill -9`. Its network goes too, since another program may be given the port.
    pub(super) async fn kill(&mut self) -> Result<(), BoxError> {
        self.process.start_kill()?;
        self.front.go_down().await;
        Ok(self.process.wait().await.map(drop)?)
    }

    /// Closes its input, and waits while it finishes its work.
    pub(super) async fn stop(mut self) -> Result<(), BoxError> {
        self.front.go_down().await;
        let status = self.process.wait().await?;
        status
            .success()
            .then_some(())
            .ok_or_else(|| format!("a replica ended with {status}").into())
    }
}
