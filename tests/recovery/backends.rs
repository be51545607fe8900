//! Real stores, and the faults that each can be given.

use std::{collections::HashMap, process::Command, thread::sleep};

use redis::cluster::{ClusterClient, NodeAddress};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, SqliteConnection};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tower_steady_store::{RedisClient, RedisStore};
use tower_steady_tests::services::Private;

use crate::{
    relay::{Relay, port_of},
    support::*,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Postgres,
    /// PostgreSQL behind it. It has no failover, since its own settings name the primary.
    PgBouncer,
    Redis,
    Cluster,
    Sqlite,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// Its processes are stopped. On SQLite, another connection holds the write lock.
    Frozen,
    /// Open connections pass nothing, while new ones work.
    Silent,
    /// The primary is frozen for good, and its replica is promoted.
    Failover,
    ReadOnly,
    /// No file can be written.
    Full,
}

/// Its methods block, so call them outside the runtime that is being measured.
pub(crate) struct Backend {
    kind: Kind,
    fault: Fault,
    server: Option<Private>,
    urls: Vec<String>,
    pub(crate) relays: Vec<Relay>,
    write_lock: Option<SqliteConnection>,
    admin: Runtime,
    _folder: TempDir,
}

pub(crate) fn redis_command(url: &str, words: &str) -> String {
    let mut command = Command::new("redis-cli");
    let output = command.args(["-u", url]).args(words.split(' ')).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

fn wait_for(url: &str, words: &str, expected: &str) {
    let seen = (0..600).any(|_| {
        sleep(ms(50));
        redis_command(url, words).contains(expected)
    });
    assert!(seen, "{words} never said {expected}");
}

fn limit_own_files(size: &str) {
    let arguments = [format!("--fsize={size}:"), format!("--pid={}", std::process::id())];
    assert!(Command::new("prlimit").args(arguments).status().unwrap().success());
}

impl Backend {
    pub(crate) fn start(kind: Kind, fault: Fault) -> Self {
        let service = match (kind, fault == Fault::Failover) {
            (Kind::Postgres, false) => Some("postgres"),
            (Kind::Postgres, true) => Some("postgres-replicated"),
            (Kind::PgBouncer, _) => Some("pgbouncer"),
            (Kind::Redis, false) => Some("redis"),
            (Kind::Redis, true) => Some("redis-replicated"),
            (Kind::Cluster, false) => Some("redis-cluster"),
            (Kind::Cluster, true) => Some("redis-cluster-replicated"),
            (Kind::Sqlite, _) => None,
        };
        let (server, folder) = (service.map(Private::start), TempDir::new().unwrap());
        let mut urls: Vec<_> =
            server.iter().flat_map(|it| it.url.split(',')).map(String::from).collect();
        let relays = urls.iter().map(|url| Relay::to(url)).collect();
        if kind == Kind::Sqlite {
            urls.push(format!("sqlite://{}/test.db?mode=rwc", folder.path().display()));
        }
        let admin = one_thread();
        let backend =
            Self { kind, fault, server, urls, relays, write_lock: None, admin, _folder: folder };
        if fault == Fault::Failover && kind != Kind::Postgres {
            for replica in &backend.urls[backend.urls.len() / 2..] {
                wait_for(replica, "INFO replication", "master_link_status:up");
            }
            backend.on_each_node("CONFIG SET cluster-node-timeout 3000");
        }
        backend
    }

    /// The address that a server is given.
    pub(crate) fn url(&self) -> String {
        self.relays.first().map_or_else(|| self.urls[0].clone(), |relay| relay.url(&self.urls[0]))
    }

    pub(crate) async fn redis(&self) -> RedisStore {
        let client: RedisClient = if self.kind == Kind::Cluster {
            let node = |port| NodeAddress::new("127.0.0.1", port);
            let nodes = self.urls.iter().zip(&self.relays);
            let relayed: HashMap<_, _> =
                nodes.clone().map(|(url, relay)| (node(port_of(url)), node(relay.port))).collect();
            let builder = ClusterClient::builder(nodes.map(|(url, relay)| relay.url(url)));
            builder.node_address_map(relayed).build().unwrap().into()
        } else {
            redis::Client::open(self.url()).unwrap().into()
        };
        RedisStore::new(client).await.unwrap()
    }

    fn control(&self, action: &str) {
        self.server.as_ref().unwrap().control(action);
    }

    fn on_each_node(&self, words: &str) {
        self.urls.iter().for_each(|url| drop(redis_command(url, words)));
    }

    fn sql(&self, node: usize, statements: &[&str]) {
        self.admin.block_on(async {
            let mut connection = PgConnection::connect(&self.urls[node]).await.unwrap();
            for &statement in statements {
                connection.execute(AssertSqlSafe(statement)).await.unwrap();
            }
        });
    }

    fn set_read_only(&self, on: bool) {
        let setting = format!("ALTER SYSTEM SET default_transaction_read_only = {on}");
        match self.kind {
            Kind::Postgres | Kind::PgBouncer => self.sql(0, &[&setting, "SELECT pg_reload_conf()"]),
            _ => self.on_each_node(&format!("CONFIG SET min-replicas-to-write {}", u8::from(on))),
        }
    }

    pub(crate) fn begin_fault(&mut self) {
        match (self.fault, self.kind) {
            (Fault::Frozen, Kind::Sqlite) => self.admin.block_on(async {
                let connection = SqliteConnection::connect(&self.urls[0]).await.unwrap();
                self.write_lock.insert(connection).execute("BEGIN IMMEDIATE").await.unwrap();
            }),
            (Fault::Full, Kind::Sqlite) => limit_own_files("0"),
            (Fault::Frozen | Fault::Failover, _) => self.control("freeze"),
            (Fault::Full, _) => self.control("fill"),
            (Fault::Silent, _) => self.relays.iter().for_each(Relay::silence),
            (Fault::ReadOnly, _) => self.set_read_only(true),
        }
    }

    /// Returns once the store is back.
    pub(crate) fn end_fault(&mut self) {
        match (self.fault, self.kind) {
            (Fault::Frozen, Kind::Sqlite) => self.write_lock = None,
            (Fault::Full, Kind::Sqlite) => limit_own_files("unlimited"),
            (Fault::Frozen | Fault::Full, _) => self.control("heal"),
            (Fault::Silent, _) => {}
            (Fault::ReadOnly, _) => self.set_read_only(false),
            (Fault::Failover, Kind::Cluster) => {
                wait_for(&self.urls[1], "CLUSTER NODES", "master,fail ");
                wait_for(&self.urls[1], "CLUSTER INFO", "cluster_state:ok");
            }
            (Fault::Failover, kind) => {
                if kind == Kind::Postgres {
                    self.sql(1, &["SELECT pg_promote()"]);
                } else {
                    redis_command(&self.urls[1], "REPLICAOF NO ONE");
                }
                self.relays[0].move_to(&self.urls[1]);
            }
        }
    }
}
