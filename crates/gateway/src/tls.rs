//! Certificates, for callers and for dependencies.

use std::{
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    CertificateError, ClientConfig, RootCertStore, ServerConfig,
    client::verify_server_cert_signed_by_trust_anchor,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, TrustAnchor, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsAcceptor;
use tower_steady::BoxError;

use crate::values::FieldError;

pub(crate) type Roots = Vec<TrustAnchor<'static>>;

#[expect(deprecated, reason = "ring has no post-quantum key exchange, as the manual says")]
pub(crate) fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// What a dependency's connections trust, and the certificate that they show if asked.
#[derive(Clone, PartialEq)]
pub(crate) struct Client {
    pub(crate) roots: Roots,
    pub(crate) identity: Option<Identity>,
}

impl Client {
    pub(crate) fn config(&self, protocols: &[&str]) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(provider().into());
        let builder = builder.with_safe_default_protocol_versions().expect("ring has them");
        let builder = builder.with_root_certificates(RootCertStore { roots: self.roots.clone() });
        let mut config = match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.resolver()),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = protocols.iter().map(|&protocol| protocol.into()).collect();
        config
    }
}

/// A chain of certificates, and the key of the first.
#[derive(Clone)]
pub(crate) struct Identity(Arc<CertifiedKey>);

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.0.cert == other.0.cert
    }
}

impl Identity {
    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        let builder = ServerConfig::builder_with_provider(provider().into());
        let builder = builder.with_safe_default_protocol_versions().expect("ring has them");
        let mut config = builder.with_no_client_auth().with_cert_resolver(self.resolver());
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Arc::new(config).into()
    }

    fn resolver(&self) -> Arc<SingleCertAndKey> {
        Arc::new(CertifiedKey::clone(&self.0).into())
    }
}

/// A `tls` table.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table with `certificate` and `key`")]
pub(crate) struct TlsFiles {
    certificate: PathBuf,
    key: PathBuf,
}

impl TlsFiles {
    pub(crate) fn identity(&self, folder: &Path) -> Result<Identity, FieldError> {
        let (chain_file, key_file) = (folder.join(&self.certificate), folder.join(&self.key));
        let chain = read::<CertificateDer>(&chain_file, "certificate");
        let chain = chain.map_err(|error| ("tls.certificate", error))?;
        check_leaf(&chain[0])
            .map_err(|problem| ("tls.certificate", about(&chain_file, problem)))?;
        let key = read::<PrivateKeyDer>(&key_file, "unencrypted private key");
        let key = key.map_err(|error| ("tls.key", error))?.remove(0);
        match CertifiedKey::from_der(chain, key, &provider()) {
            Ok(certified) => Ok(Identity(certified.into())),
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err(("tls.key", about(&key_file, "is not the key of the first certificate")))
            }
            Err(other) => Err(("tls.key", about(&key_file, other))),
        }
    }
}

fn check_leaf(leaf: &CertificateDer) -> Result<(), String> {
    let leaf = ParsedCertificate::try_from(leaf).map_err(|error| error.to_string())?;
    // With no trusted roots this check always fails, but it looks at the certificate's dates first,
    // and only that error matters here.
    let no_roots = RootCertStore::empty();
    match verify_server_cert_signed_by_trust_anchor(&leaf, &no_roots, &[], UnixTime::now(), &[]) {
        Err(rustls::Error::InvalidCertificate(why @ CertificateError::ExpiredContext { .. })) => {
            Err(why.to_string())
        }
        _ => Ok(()),
    }
}

pub(crate) fn roots_in(file: &Path) -> Result<Roots, BoxError> {
    let mut store = RootCertStore::empty();
    for certificate in read(file, "certificate")? {
        store.add(certificate).map_err(|error| about(file, error))?;
    }
    Ok(store.roots)
}

pub(crate) fn system_roots() -> Result<Roots, BoxError> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if store.is_empty() {
        return Err("the system has no root certificates; install some, or set `ca_file`".into());
    }
    Ok(store.roots)
}

/// Every `T` in a PEM file, of which there is at least one.
fn read<T: PemObject>(file: &Path, what: &str) -> Result<Vec<T>, BoxError> {
    let bytes = fs::read(file).map_err(|error| about(file, error))?;
    // After a byte-order mark, the first section would be skipped in silence.
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    match T::pem_slice_iter(text).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(about(file, format!("has no {what} in PEM form"))),
        Ok(found) => Ok(found),
        // The parser's message can quote a line of a key.
        Err(_) => Err(about(file, "has a PEM section that is cut short or damaged")),
    }
}

fn about(file: &Path, problem: impl Display) -> BoxError {
    format!("{}: {problem}", file.display()).into()
}
