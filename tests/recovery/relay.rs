//! A TCP relay in front of a store: an address that can move, and connections that can go silent.

use std::sync::{
    Arc,
    atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::oneshot,
};

/// It has a thread of its own, so that its tasks and memory are not counted as the server's.
pub(crate) struct Relay {
    pub(crate) port: u16,
    state: Arc<State>,
    _stop: oneshot::Sender<()>,
}

#[derive(Default)]
struct State {
    upstream: AtomicU16,
    accepted: AtomicUsize,
    /// Connections with a lower number than this pass nothing on, not even their end.
    silent_below: AtomicUsize,
    open: AtomicUsize,
    packets: AtomicUsize,
    round_trips: AtomicUsize,
}

pub(crate) fn port_of(url: &str) -> u16 {
    url.parse::<http::Uri>().unwrap().port_u16().unwrap()
}

impl Relay {
    pub(crate) fn to(url: &str) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (stop, stopped) = oneshot::channel();
        let port = listener.local_addr().unwrap().port();
        let relay = Self { port, state: Arc::default(), _stop: stop };
        relay.move_to(url);
        let state = relay.state.clone();
        std::thread::spawn(move || {
            crate::support::one_thread().block_on(async {
                let listener = TcpListener::from_std(listener).unwrap();
                tokio::spawn(async move {
                    while let Ok((client, _)) = listener.accept().await {
                        tokio::spawn(state.clone().serve(client));
                    }
                });
                let _ = stopped.await;
            });
        });
        relay
    }

    /// `url`, by way of the relay.
    pub(crate) fn url(&self, url: &str) -> String {
        url.replacen(&format!(":{}", port_of(url)), &format!(":{}", self.port), 1)
    }

    /// Sends new connections to `url`.
    pub(crate) fn move_to(&self, url: &str) {
        self.state.upstream.store(port_of(url), SeqCst);
    }

    /// Silences the connections that are open now.
    pub(crate) fn silence(&self) {
        self.state.silent_below.store(self.state.accepted.load(SeqCst), SeqCst);
    }

    /// The connections that the client has not closed.
    pub(crate) fn open(&self) -> usize {
        self.state.open.load(SeqCst)
    }

    /// The connections made and the packets sent by the client so far.
    pub(crate) fn calls(&self) -> usize {
        self.state.accepted.load(SeqCst) + self.state.packets.load(SeqCst)
    }

    /// How often a client has spoken after hearing from the server.
    pub(crate) fn round_trips(&self) -> usize {
        self.state.round_trips.load(SeqCst)
    }
}

impl State {
    async fn serve(self: Arc<Self>, mut client: TcpStream) {
        let number = self.accepted.fetch_add(1, SeqCst);
        let silent = || number < self.silent_below.load(SeqCst);
        let upstream = TcpStream::connect(("127.0.0.1", self.upstream.load(SeqCst))).await;
        let Ok(mut server) = upstream else { return };
        let _ = (client.set_nodelay(true), server.set_nodelay(true));
        let (mut up, mut down) = (vec![0; 1 << 14], vec![0; 1 << 14]);
        self.open.fetch_add(1, SeqCst);
        let mut has_heard = true;
        loop {
            tokio::select! {
                biased;
                read = client.read(&mut up) => {
                    let Ok(length @ 1..) = read else { break };
                    self.packets.fetch_add(1, SeqCst);
                    self.round_trips.fetch_add(std::mem::take(&mut has_heard).into(), SeqCst);
                    if !silent() && server.write_all(&up[..length]).await.is_err() {
                        break;
                    }
                }
                read = server.read(&mut down), if !silent() => match read {
                    _ if silent() => {}
                    Ok(length @ 1..) if client.write_all(&down[..length]).await.is_ok() => has_heard = true,
                    _ => break,
                }
            }
        }
        self.open.fetch_sub(1, SeqCst);
        if silent() {
            std::future::pending().await
        }
    }
}
