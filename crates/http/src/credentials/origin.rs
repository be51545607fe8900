//! Which requests a client's credentials may go with.

use std::sync::OnceLock;

use http::{Uri, uri::Scheme};
use tower_steady_core::ConfigError;
use tower_steady_endpoints::Endpoint;

/// The origins that were declared, or else that of the client's first request.
#[derive(Clone, Debug, Default)]
pub(super) struct Origins {
    allowed: OnceLock<Vec<Uri>>,
    warned: OnceLock<()>,
}

impl Origins {
    pub(super) fn declared(
        texts: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let parse = |(position, text): (usize, _)| {
            let uri = AsRef::<str>::as_ref(&text).trim().parse::<Uri>().ok();
            uri.filter(|uri| uri.scheme().is_some() && uri.path() == "/").ok_or_else(|| {
                let problem = format_args!("entry {position} is not a URL like https://host:port");
                ConfigError::new("origins", problem)
            })
        };
        let allowed = (1..).zip(texts).map(parse).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { allowed: allowed.into(), ..Self::default() })
    }

    /// Whether a request to `uri` may be signed. `endpoint` is the replica that a stack chose for it.
    pub(super) fn allow(&self, uri: &Uri, endpoint: Option<&Endpoint>) -> bool {
        let is_allowed = match endpoint {
            Some(endpoint) => is_at(uri, endpoint),
            None => {
                let allowed = self.allowed.get_or_init(|| vec![origin_of(uri)]);
                // With no host, the request goes where the transport is connected, as tonic's do.
                uri.host().is_none() || allowed.iter().any(|origin| is_same_origin(origin, uri))
            }
        };
        if !is_allowed && self.warned.set(()).is_ok() {
            tracing::warn!(
                host = uri.host(),
                "a request to another origin goes without credentials; if it should have them, \
                 list its origin in `Credentials::origins`"
            );
        }
        is_allowed
    }
}

/// `uri` without its path and query, which may hold secrets.
fn origin_of(uri: &Uri) -> Uri {
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = parts.path_and_query.and_then(|_| "/".parse().ok());
    Uri::from_parts(parts).unwrap_or_default()
}

fn is_same_origin(a: &Uri, b: &Uri) -> bool {
    a.scheme() == b.scheme() && is_same_server(a, b, b.scheme())
}

/// Whether `uri` is still the one that the stack pointed at `endpoint`, by its name or its address.
fn is_at(uri: &Uri, endpoint: &Endpoint) -> bool {
    let is_named = is_same_server(uri, endpoint.uri(), uri.scheme());
    endpoint.uri().scheme().is_none_or(|scheme| uri.scheme() == Some(scheme))
        && (is_named || is_same_server(uri, &endpoint.address_uri(), uri.scheme()))
}

fn is_same_server(a: &Uri, b: &Uri, scheme: Option<&Scheme>) -> bool {
    let port =
        |uri: &Uri| uri.port_u16().unwrap_or(if scheme == Some(&Scheme::HTTPS) { 443 } else { 80 });
    a.host().zip(b.host()).is_some_and(|(a, b)| a.eq_ignore_ascii_case(b)) && port(a) == port(b)
}
