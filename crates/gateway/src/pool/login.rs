//! Logins that belong to a connection rather than to a request: NTLM and Negotiate.
//!
//! A server treats every later request on such a connection as that user's, so the connection never
//! returns to the pool. Even the caller's own connection may carry other users, behind a proxy. So
//! it is kept only from the server's challenge to the caller's answer, and closed after that.

use std::sync::{Arc, Mutex};

use http::{HeaderMap, Uri, header::AUTHORIZATION};
use tokio::time::Instant;
use tower_steady_internal::lock;

use super::http1::Connection;

/// Holds one caller's connection to a dependency in the middle of a login, with its address.
#[derive(Clone, Default)]
pub(crate) struct Login(Arc<Mutex<Option<(Uri, Connection)>>>);

impl Login {
    /// Whether a request with these headers logs its connection in.
    pub(crate) fn is_in(request: &HeaderMap) -> bool {
        request.get_all(AUTHORIZATION).iter().any(|line| {
            let scheme = line.as_bytes().split(u8::is_ascii_whitespace).next().unwrap_or_default();
            ["ntlm", "negotiate", "kerberos"]
                .iter()
                .any(|it| scheme.eq_ignore_ascii_case(it.as_bytes()))
        })
    }

    pub(super) fn keep(&self, address: Uri, challenged: Connection) {
        *lock(&self.0) = Some((address, challenged));
    }

    pub(super) fn take(&self, address: &Uri) -> Option<Connection> {
        let (_, mut connection) = lock(&self.0).take_if(|(kept, _)| kept == address)?;
        connection.is_usable(Instant::now()).then_some(connection)
    }
}
