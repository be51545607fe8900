//! Peers that misbehave below HTTP: in TCP, TLS and HTTP/2's framing.

use std::{
    net::SocketAddr,
    sync::{Arc, LazyLock},
};

use rcgen::{CertifiedKey, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig, crypto::CryptoProvider, pki_types::PrivateKeyDer,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;

use crate::scene::Scene;

pub(crate) static TRUSTED: LazyLock<CertifiedKey<KeyPair>> =
    LazyLock::new(|| certificate("127.0.0.1"));
/// Trusted too, but made out to another name.
pub(crate) static MISNAMED: LazyLock<CertifiedKey<KeyPair>> =
    LazyLock::new(|| certificate("shop.invalid"));

pub(crate) fn certificate(name: &str) -> CertifiedKey<KeyPair> {
    rcgen::generate_simple_self_signed([name.to_owned()]).unwrap()
}

#[expect(deprecated, reason = "loopback tests need no post-quantum keys")]
fn ring() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub(crate) fn client_tls() -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates([&TRUSTED, &MISNAMED].map(|root| root.cert.der().clone()));
    let config = ClientConfig::builder_with_provider(ring());
    config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth()
}

pub(crate) fn acceptor(identity: &CertifiedKey<KeyPair>) -> TlsAcceptor {
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(ring());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    Arc::new(config.with_single_cert(vec![identity.cert.der().clone()], key).unwrap()).into()
}

/// One accepted connection.
pub(crate) struct Accepted {
    pub(crate) stream: TcpStream,
    /// How many came before it.
    pub(crate) earlier: usize,
    /// The scene's hop, to [`tunnel`] to.
    pub(crate) onward: SocketAddr,
}

impl Scene {
    /// Sends the scene's requests to a new port, whose connections go to `handle`.
    pub(crate) async fn behind<F: Future<Output = ()> + Send + 'static>(
        self,
        scheme: &str,
        handle: impl Fn(Accepted) -> F + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("{scheme}://{}", listener.local_addr().unwrap());
        let onward = self.proxy.address();
        tokio::spawn(async move {
            for earlier in 0.. {
                let (stream, _) = listener.accept().await.unwrap();
                stream.set_nodelay(true).unwrap();
                tokio::spawn(handle(Accepted { stream, earlier, onward }));
            }
        });
        let mut scene = self;
        scene.origin = origin;
        scene
    }

    /// Gives the first connection to `handle`, and lets later ones through.
    pub(crate) async fn first_connection<F: Future<Output = ()> + Send + 'static>(
        self,
        handle: impl Fn(TcpStream) -> F + Copy + Send + 'static,
    ) -> Self {
        let route = move |Accepted { stream, earlier, onward }| async move {
            if earlier == 0 { handle(stream).await } else { tunnel(stream, onward).await }
        };
        self.behind("http", route).await
    }
}

pub(crate) async fn tunnel(mut stream: impl AsyncRead + AsyncWrite + Unpin, onward: SocketAddr) {
    let mut onward = TcpStream::connect(onward).await.unwrap();
    onward.set_nodelay(true).unwrap();
    _ = copy_bidirectional(&mut stream, &mut onward).await;
}
