//! TLS from callers and to dependencies.
#![expect(
    deprecated,
    reason = "ring is the only provider, and loopback needs no post-quantum keys"
)]

use std::{convert::Infallible, fs, sync::Arc};

use axum::body::Body;
use futures_util::stream;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{CertificateParams, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tempfile::TempDir;
use tokio::{net::TcpStream, sync::mpsc};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

use crate::{support::*, wire::*};

/// A self-signed certificate and its key, in files.
struct Identity {
    certificate: String,
    key: String,
    _folder: TempDir,
}

impl Identity {
    fn new(name: &str) -> Self {
        Self::until(name, 4_000)
    }

    fn until(name: &str, year: i32) -> Self {
        let (mut params, key) =
            (CertificateParams::new([name.into()]).unwrap(), KeyPair::generate().unwrap());
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let folder = TempDir::new().unwrap();
        let save = |name, text: String| {
            fs::write(folder.path().join(name), text).unwrap();
            folder.path().join(name).display().to_string()
        };
        let certificate = save("certificate.pem", params.self_signed(&key).unwrap().pem());
        Self { certificate, key: save("key.pem", key.serialize_pem()), _folder: folder }
    }

    fn der(&self) -> CertificateDer<'static> {
        CertificateDer::from_pem_file(&self.certificate).unwrap()
    }

    fn fields(&self) -> String {
        format!("tls.certificate = '{}'\ntls.key = '{}'\n", self.certificate, self.key)
    }

    /// Starts a dependency that shows it, and gives that dependency's URL.
    async fn serve(&self, protocols: &[&str]) -> String {
        let key = PrivateKeyDer::from_pem_file(&self.key).unwrap();
        let config = ServerConfig::builder().with_no_client_auth();
        let mut config = config.with_single_cert(vec![self.der()], key).unwrap();
        config.alpn_protocols = protocols.iter().map(|&protocol| protocol.into()).collect();
        format!("https://{}", echo_server(Some(TlsAcceptor::from(Arc::new(config)))).await)
    }

    /// Connects to a gateway that must show it.
    async fn connect(&self, gateway: &Gateway, protocol: &str) -> TlsStream<TcpStream> {
        let mut roots = RootCertStore::empty();
        roots.add(self.der()).unwrap();
        let mut config =
            ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let stream = TcpStream::connect(&gateway.address).await.unwrap();
        let connector = TlsConnector::from(Arc::new(config));
        let stream = connector.connect("shop".try_into().unwrap(), stream).await.unwrap();
        assert_eq!(stream.get_ref().1.alpn_protocol(), Some(protocol.as_bytes()));
        stream
    }
}

async fn over_http2(stream: TlsStream<TcpStream>, request: Request<Body>) -> Response<Incoming> {
    let handshake = conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    sender.send_request(request).await.unwrap()
}

async fn get(stream: TlsStream<TcpStream>) -> String {
    let request = Request::get("https://shop/").body(Body::empty()).unwrap();
    collect(over_http2(stream, request).await).await.into_body()
}

#[tokio::test]
async fn requests_websockets_and_grpc_streams_pass_through_tls_on_both_sides() {
    let (front, back) = (Identity::new("shop"), Identity::new("localhost"));
    let trust = format!("ca_file = '{}'", back.certificate);
    let url = back.serve(&["h2", "http/1.1"]).await.replace("127.0.0.1", "localhost");
    let tables = table("api", "/", url, &trust);
    let gateway = Gateway::start(&(front.fields() + &tables)).await;

    assert_eq!(get(front.connect(&gateway, "h2").await).await, "HTTP/2.0 \"https\" host: false");
    open_websocket(front.connect(&gateway, "http/1.1").await).await;

    let (sender, mut receiver) = mpsc::channel::<Result<_, Infallible>>(1);
    let upload = Body::from_stream(stream::poll_fn(move |cx| receiver.poll_recv(cx)));
    let head =
        Request::post("https://shop/echo.Echo/Chat").header("content-type", "application/grpc");
    let call = over_http2(front.connect(&gateway, "h2").await, head.body(upload).unwrap());
    let mut body = call.await.into_body();
    for message in ["one", "two"] {
        sender.send(Ok(message)).await.unwrap();
        assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), message);
    }
    drop(sender);
    assert_eq!(body.collect().await.unwrap().trailers().unwrap()["grpc-status"], "0");
}

#[tokio::test]
async fn http1_is_used_if_either_side_wants_it() {
    let back = Identity::new("127.0.0.1");
    let both = &["h2", "http/1.1"][..];
    for (protocols, more) in
        [(&both[1..], ""), (&[], ""), (both, "http2 = false"), (both, "keep_host = true")]
    {
        let more = format!("ca_file = '{}'\n{more}", back.certificate);
        let gateway = Gateway::start(&table("api", "/", back.serve(protocols).await, &more)).await;
        assert_eq!(gateway.call("GET", "/").await.body(), "HTTP/1.1 \"http\" host: true");
    }
}

#[tokio::test]
async fn a_dependency_that_cannot_prove_its_name_is_sent_nothing_and_the_log_says_why() {
    let (back, misnamed) = (Identity::new("127.0.0.1"), Identity::new("other"));
    let trust = format!("ca_file = '{}'", misnamed.certificate);
    for (identity, more, cause) in
        [(&back, "", "UnknownIssuer"), (&misnamed, &trust, "not valid for name")]
    {
        let mut gateway = Gateway::start(&table("api", "/", identity.serve(&[]).await, more)).await;
        let response = gateway.call("POST", "/").await;
        assert_eq!((verdict(&response).0, verdict(&response).1), (502, "not-sent"));
        let log = gateway.stop().await;
        assert!(log.contains(cause), "{log}");
    }
}

#[tokio::test]
async fn a_dependency_that_asks_for_a_certificate_is_shown_the_one_in_its_table() {
    let (back, ours, other) =
        (Identity::new("127.0.0.1"), Identity::new("gateway"), Identity::new("gateway"));
    let mut roots = RootCertStore::empty();
    roots.add(ours.der()).unwrap();
    let verifier = WebPkiClientVerifier::builder(roots.into()).build().unwrap();
    let config = ServerConfig::builder().with_client_cert_verifier(verifier);
    let config =
        config.with_single_cert(vec![back.der()], PrivateKeyDer::from_pem_file(&back.key).unwrap());
    let url = format!("https://{}", echo_server(Some(Arc::new(config.unwrap()).into())).await);
    let file = |shown: &str| {
        ADDRESSES.to_owned()
            + &table("api", "/", url.clone(), &format!("ca_file = '{}'\n{shown}", back.certificate))
    };
    let mut gateway = Gateway::from_file(&file("")).await;
    for (shown, status) in [(String::new(), 502), (ours.fields(), 200), (other.fields(), 502)] {
        assert!(gateway.reload(&file(&shown)).await.contains("reloaded"));
        assert_eq!(gateway.call("GET", "/").await.status(), status);
    }
}

#[tokio::test]
async fn a_reload_takes_a_new_certificate_and_keeps_the_old_one_if_it_is_bad() {
    let (old, new) = (Identity::new("shop"), Identity::new("shop"));
    let tables = table("api", "/", format!("http://{}", echo_server(None).await), "");
    let file = format!("{ADDRESSES}{}{tables}", old.fields());
    let mut gateway = Gateway::from_file(&file).await;
    let (opened_before, half_renewed) =
        (old.connect(&gateway, "h2").await, file.replace(&old.key, &new.key));
    assert!(gateway.reload(&half_renewed).await.contains("keeping the old settings"));
    old.connect(&gateway, "h2").await;

    assert!(
        gateway
            .reload(&half_renewed.replace(&old.certificate, &new.certificate))
            .await
            .contains("reloaded")
    );
    for stream in [opened_before, new.connect(&gateway, "h2").await] {
        assert_eq!(get(stream).await, "HTTP/1.1 \"https\" host: true");
    }
}

#[tokio::test]
async fn a_certificate_is_read_however_it_was_saved_or_its_fault_is_named() {
    let (own, other, expired) =
        (Identity::new("shop"), Identity::new("shop"), Identity::until("shop", 2_001));
    let read = |path| fs::read_to_string(path).unwrap();
    let (certificate, key) = (read(&own.certificate), read(&own.key));
    let file = own.fields() + ADDRESSES + &table("a", "/", "http://127.0.0.1:1".into(), "");
    let chain = certificate.clone() + &read(&other.certificate);
    for (certificate, key, fault) in [
        (format!("\u{feff}{}", chain.replace('\n', "\r\n")), format!("\u{feff}{key}"), ""),
        (format!("subject=shop\n{key}{certificate}"), format!("{certificate}{key}"), ""),
        (key.clone(), key.clone(), ":1: tls.certificate: has no certificate in PEM form"),
        (certificate[..99].into(), key.clone(), ":1: tls.certificate: cut short"),
        (
            read(&expired.certificate),
            read(&expired.key),
            ":1: tls.certificate: certificate expired",
        ),
        (
            certificate.clone(),
            read(&other.key),
            ":2: tls.key: is not the key of the first certificate",
        ),
        (
            certificate.clone(),
            key.replace("PRIVATE", "ENCRYPTED PRIVATE"),
            ":2: tls.key: has no unencrypted",
        ),
    ] {
        fs::write(&own.certificate, certificate).unwrap();
        fs::write(&own.key, key).unwrap();
        let said = check(&file).await.err().unwrap_or_default();
        let named = fault.split_inclusive(": ").all(|part| said.contains(part));
        assert!(named && said.is_empty() == fault.is_empty(), "{fault}: {said}");
    }
}
