//! The servers that are called, and what goes wrong with them.

use std::{
    collections::HashMap,
    future::pending,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::Router;
use http::{StatusCode, Uri};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep, sleep_until, timeout},
};
use tower_steady_internal::lock;

use crate::clients::UNKEYED;

const LATENCY: Duration = Duration::from_millis(10);
const RESTART: Duration = Duration::from_secs(2);

/// A bound port that refuses connections, and that a listener can share.
pub(crate) fn reserve(port: u16) -> TcpSocket {
    let socket = TcpSocket::new_v4().expect("there are sockets to spare");
    socket.set_reuseaddr(true).expect("it is a TCP socket");
    socket.bind(([127, 0, 0, 1], port).into()).expect("the port is free");
    socket
}

/// Serves `app` on a port of its own, until the process ends.
pub(crate) fn serve(app: Router) -> SocketAddr {
    let listener = reserve(0).listen(1_024).expect("it is bound");
    let address = listener.local_addr().expect("it is bound");
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

/// Fixed workers behind an unbounded queue. They also do the work whose caller has gone.
pub(crate) struct Workers {
    pub(crate) address: SocketAddr,
}

impl Workers {
    pub(crate) async fn start(workers: u32, work: Duration) -> Self {
        // When each worker is next free. Sleeping in turn would add the timer's lateness to each job.
        let free_at = Arc::new(Mutex::new(vec![Instant::now(); workers as usize]));
        let app = Router::new().fallback(move || {
            let mut free_at = lock(&free_at);
            let soonest = free_at.iter_mut().min().expect("there are workers");
            *soonest = Instant::now().max(*soonest) + work;
            sleep_until(*soonest)
        });
        Self { address: serve(app) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fault {
    Refuses,
    Unavailable,
    Hangs,
    DropsSyns,
    RollingRestart,
}

impl Fault {
    pub(crate) const ALL: [Self; 5] =
        [Self::Refuses, Self::Unavailable, Self::Hangs, Self::DropsSyns, Self::RollingRestart];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Refuses => "Refuses",
            Self::Unavailable => "Answers 503",
            Self::Hangs => "Hangs",
            Self::DropsSyns => "Drops SYNs",
            Self::RollingRestart => "Each restarts in turn",
        }
    }

    pub(crate) async fn befall(self, replicas: &mut [Replica; 3]) {
        match self {
            Self::Refuses => replicas[0].stop().await,
            Self::Unavailable | Self::Hangs => *lock(&replicas[0].fault) = Some(self),
            Self::DropsSyns => replicas[0].fill_backlog().await,
            Self::RollingRestart => {
                for replica in replicas {
                    replica.stop().await;
                    sleep(RESTART).await;
                    replica.serve();
                    sleep(RESTART).await;
                }
            }
        }
    }
}

pub(crate) struct Replica {
    port: TcpSocket,
    fault: Arc<Mutex<Option<Fault>>>,
    /// How often each unkeyed write has arrived, at any of the three.
    writes: Arc<Mutex<HashMap<Uri, u32>>>,
    server: Option<(oneshot::Sender<()>, JoinHandle<std::io::Result<()>>)>,
    full_backlog: Option<(TcpListener, Vec<std::net::TcpStream>)>,
}

impl Replica {
    pub(crate) fn start_three() -> [Self; 3] {
        let writes = Arc::<Mutex<_>>::default();
        [(); 3].map(|()| {
            let (port, fault, writes) = (reserve(0), Arc::default(), writes.clone());
            let mut replica = Self { port, fault, writes, server: None, full_backlog: None };
            replica.serve();
            replica
        })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.port.local_addr().expect("it is bound")
    }

    pub(crate) fn repeated_writes(&self) -> usize {
        lock(&self.writes).values().filter(|&&count| count > 1).count()
    }

    fn listen(&self, backlog: u32) -> TcpListener {
        reserve(self.address().port()).listen(backlog).expect("nothing else listens there")
    }

    fn serve(&mut self) {
        let (fault, writes) = (self.fault.clone(), self.writes.clone());
        let app = Router::new().fallback(async move |uri: Uri| {
            if uri.path() == UNKEYED {
                *lock(&writes).entry(uri).or_default() += 1;
            }
            let fault = *lock(&fault);
            match fault {
                Some(Fault::Hangs) => pending().await,
                Some(_) => return StatusCode::SERVICE_UNAVAILABLE,
                None => sleep(LATENCY).await,
            }
            StatusCode::OK
        });
        let (stop, stopped) = oneshot::channel();
        let server = axum::serve(self.listen(1_024), app);
        let server = server.with_graceful_shutdown(async { _ = stopped.await });
        self.server = Some((stop, tokio::spawn(server.into_future())));
    }

    /// Finishes the requests under way, and closes its connections.
    async fn stop(&mut self) {
        if let Some((stop, server)) = self.server.take() {
            drop(stop);
            _ = server.await;
        }
    }

    /// The kernel drops SYNs for a listener whose queue is full.
    async fn fill_backlog(&mut self) {
        self.stop().await;
        let listener = self.listen(1);
        // These block, so that no client's connection gets in first.
        let connect = |_| std::net::TcpStream::connect_timeout(&self.address(), LATENCY).ok();
        let queued = (0..2).filter_map(connect).collect();
        let another = timeout(10 * LATENCY, TcpStream::connect(self.address())).await;
        assert!(another.is_err(), "the backlog is not full");
        self.full_backlog = Some((listener, queued));
    }
}
