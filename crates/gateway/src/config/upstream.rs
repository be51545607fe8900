//! The gateway's own fields in each dependency's table.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::Duration,
};

use http::{Uri, uri::Authority};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tower_steady::{ProxyLayer, settings::Dependency};

use super::declared::DeclaredRules;
use crate::{
    dedupe::DedupeTable,
    host,
    pool::PoolSettings,
    tls,
    transport::TransportSettings,
    values::{FieldError, NameList, PositiveDuration, check_path},
};

#[derive(Deserialize, Serialize)]
pub(crate) struct Upstream {
    url: Option<String>,
    host: Option<NameList>,
    prefix: String,
    strip_prefix: Option<bool>,
    max_requests: Option<NonZeroUsize>,
    keep_host: Option<bool>,
    forwarded_headers: Option<bool>,
    tunnel_timeout: Option<PositiveDuration>,
    ca_file: Option<PathBuf>,
    http2: Option<bool>,
    keep_alive: Option<PositiveDuration>,
    pool_idle_timeout: Option<PositiveDuration>,
    tls: Option<tls::TlsFiles>,
    pub(crate) dedupe: Option<DedupeTable>,
}

/// How a dependency's requests are sent.
pub(crate) struct Forwarding {
    pub(crate) proxy: ProxyLayer,
    pub(crate) transport: TransportSettings,
    pub(crate) declared: DeclaredRules,
}

impl Upstream {
    /// The hosts that the dependency takes requests for, in lower case. With none, it takes any.
    pub(crate) fn hosts(&self) -> Vec<String> {
        let hosts = self.host.iter().flat_map(NameList::iter);
        hosts.map(|host| host.trim_end_matches('.').to_ascii_lowercase()).collect()
    }

    pub(crate) fn prefix(&self) -> &str {
        self.prefix.trim().trim_end_matches('/')
    }

    pub(crate) fn strips_prefix(&self) -> bool {
        self.strip_prefix == Some(true)
    }

    pub(crate) fn max_requests(&self) -> usize {
        self.max_requests.map_or(4_096, Into::into)
    }

    /// Whether the dependency learns which host its caller asked for.
    pub(crate) fn is_told_host(&self) -> bool {
        self.keep_host == Some(true) || self.forwarded_headers != Some(false)
    }

    pub(super) fn check_match(&self) -> Result<(), FieldError> {
        check_path(self.prefix.trim()).map_err(|problem| ("prefix", problem))?;
        let is_host = |text: &String| {
            text.parse::<Authority>().is_ok_and(|it| it.host() == text)
                && !text.contains(['*', ',', ';'])
        };
        if !self.hosts().iter().all(is_host) {
            let problem =
                "must be a name such as \"api.example.com\", with no scheme, port or wildcard";
            return Err(("host", problem.into()));
        }
        Ok(())
    }

    /// The layer that addresses its requests, and whether any goes over TLS.
    fn address(&self, dependency: &mut Dependency) -> Result<(ProxyLayer, bool), FieldError> {
        let parse = |url: &String| url.trim().parse::<Uri>();
        let is_tls = |url: &Uri| url.scheme_str() == Some("https");
        match (&self.url, dependency.urls()) {
            (Some(_), Some(_)) => Err(("url", "cannot be set beside `urls`".into())),
            (Some(_), None) if !dependency.backup_urls().is_empty() => {
                Err(("backup_urls", "needs `urls` in place of `url`".into()))
            }
            (None, None | Some([])) => Err(("url", "is missing, and there are no `urls`".into())),
            (None, Some(urls)) => Ok((
                ProxyLayer::to_endpoints(),
                urls.iter().chain(dependency.backup_urls()).flat_map(parse).any(|url| is_tls(&url)),
            )),
            (Some(text), None) => {
                let url = parse(text).map_err(|error| ("url", error.into()))?;
                let proxy = ProxyLayer::to(&url).map_err(|error| ("url", error.into()))?;
                // A name stands for all its addresses.
                if !host::is_address(url.host().unwrap_or_default()) {
                    dependency.set_urls(vec![url.to_string()]);
                }
                Ok((proxy, is_tls(&url)))
            }
        }
    }

    fn tls(&self, uses_tls: bool, folder: &Path) -> Result<tls::Client, FieldError> {
        let roots = match (uses_tls, &self.ca_file) {
            (true, Some(file)) => tls::roots_in(&folder.join(file)).map_err(|e| ("ca_file", e))?,
            (true, None) => tls::system_roots().map_err(|error| ("url", error))?,
            (false, Some(_)) => return Err(("ca_file", "needs an https:// `url`".into())),
            (false, None) if self.tls.is_some() => {
                return Err(("tls", "needs an https:// `url`".into()));
            }
            (false, None) => Vec::new(),
        };
        let identity = self.tls.as_ref().map(|files| files.identity(folder)).transpose()?;
        Ok(tls::Client { roots, identity })
    }

    pub(super) fn forwarding(
        &self,
        dependency: &mut Dependency,
        folder: &Path,
        trusted: Vec<IpNet>,
    ) -> Result<Forwarding, FieldError> {
        let (mut proxy, uses_tls) = self.address(dependency)?;
        let tunnel_timeout = self.tunnel_timeout.map_or(Duration::from_secs(3_600), Into::into);
        proxy = proxy.trust(move |address| trusted.iter().any(|range| range.contains(&address)));
        proxy = proxy.tunnel_timeout(tunnel_timeout);
        if self.forwarded_headers == Some(false) {
            proxy = proxy.without_forwarded_headers();
        }
        let mut http2 = self.http2;
        if self.keep_host == Some(true) {
            if http2.replace(false) == Some(true) {
                return Err(("keep_host", "works only over HTTP/1.1, but `http2` is true".into()));
            }
            proxy = proxy.keep_host();
        }
        let declared = DeclaredRules::of(dependency);
        let url = self.url.as_ref().filter(|_| dependency.urls().is_none());
        let transport = TransportSettings {
            url: url.and_then(|url| url.trim().parse().ok()),
            pool: PoolSettings {
                tls: self.tls(uses_tls, folder)?,
                http2,
                keep_alive: self.keep_alive.map(Into::into),
                idle_timeout: self.pool_idle_timeout.map(Into::into),
            },
            tunnel_timeout,
            grpc_may_rest: !declared.sets_idle_timeout(),
        };
        Ok(Forwarding { proxy, transport, declared })
    }
}
