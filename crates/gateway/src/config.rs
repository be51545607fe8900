//! The gateway's own fields in the settings file.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
    num::{NonZeroU32, NonZeroUsize},
    path::{Path, PathBuf},
    time::Duration,
};

use http::Uri;
use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use tokio_rustls::TlsAcceptor;
use tower_steady::{
    BoxError, ProxyLayer,
    settings::{Dependency, SettingsError},
};

use crate::{dedupe::DedupeTable, secret::Secret, tls, transport::TransportSettings};

pub(crate) type Settings = tower_steady::settings::Settings<Top, Upstream>;

/// The fields at the top of the file.
#[derive(Deserialize, Serialize)]
pub(crate) struct Top {
    pub(crate) listen: SocketAddr,
    pub(crate) admin: Option<SocketAddr>,
    #[serde(skip_serializing)]
    pub(crate) admin_token: Option<Secret>,
    max_timeout: Option<Span>,
    caller_timeout: Option<Span>,
    max_connections: Option<NonZeroU32>,
    trusted_proxies: Option<Vec<String>>,
    pub(crate) access_log: Option<bool>,
    pub(crate) log_paths: Option<bool>,
    tls: Option<tls::Files>,
}

impl Top {
    /// The most time that a caller may ask for.
    pub(crate) fn max_timeout(&self) -> Duration {
        self.max_timeout.map_or(Duration::from_secs(300), Into::into)
    }

    /// How long a caller may keep the gateway waiting. It outlasts the minute for which load
    /// balancers keep an idle connection, so that they close first.
    pub(crate) fn caller_timeout(&self) -> Duration {
        self.caller_timeout.map_or(Duration::from_secs(75), Into::into)
    }

    pub(crate) fn max_connections(&self) -> u32 {
        self.max_connections.map_or(16_384, Into::into)
    }
}

/// The fields in each dependency's table.
#[derive(Deserialize, Serialize)]
pub(crate) struct Upstream {
    url: Option<String>,
    prefix: String,
    max_requests: Option<NonZeroUsize>,
    keep_host: Option<bool>,
    forwarded_headers: Option<bool>,
    tunnel_timeout: Option<Span>,
    ca_file: Option<PathBuf>,
    http2: Option<bool>,
    keep_alive: Option<Span>,
    pub(crate) dedupe: Option<DedupeTable>,
}

impl Upstream {
    pub(crate) fn prefix(&self) -> &str {
        self.prefix.trim_end_matches('/')
    }

    pub(crate) fn max_requests(&self) -> usize {
        self.max_requests.map_or(4_096, Into::into)
    }
}

/// A duration above zero, written with its unit.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Span(#[serde(with = "humantime_serde")] Duration);

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const DECADE: Duration = Duration::from_secs(3_653 * 86_400);
        match humantime_serde::deserialize(deserializer) {
            Ok(Duration::ZERO) => Err(D::Error::custom("must be above zero")),
            // Timers overflow on much more.
            Ok(span) => Ok(Self(DECADE.min(span))),
            Err(_) => Err(D::Error::custom("must be a duration with its unit, such as \"30s\"")),
        }
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        span.0
    }
}

/// The file, checked, with the certificates that it names.
pub(crate) struct Config {
    pub(crate) settings: Settings,
    /// Where relative paths start.
    pub(crate) folder: PathBuf,
    pub(crate) tls: Option<TlsAcceptor>,
    /// As in `settings`, with a `url` that is a name moved into `urls`.
    pub(crate) dependencies: BTreeMap<String, Dependency>,
    pub(crate) forwarding: BTreeMap<String, (ProxyLayer, TransportSettings)>,
}

impl Config {
    pub(crate) fn load(path: &Path) -> Result<Self, SettingsError> {
        let (settings, folder) = (Settings::load(path)?, path.parent().unwrap_or(path).to_owned());
        let dependencies = settings.dependencies.clone();
        let mut config =
            Self { settings, folder, dependencies, tls: None, forwarding: BTreeMap::new() };
        config.check_admin()?;
        config.check_prefixes()?;
        let trusted = config.trusted_proxies()?;
        let Self { settings, folder, dependencies, forwarding, .. } = &mut config;
        let tls = settings.app.tls.as_ref().map(|files| files.acceptor(folder)).transpose();
        let tls = tls.map_err(|(field, problem)| settings.error(&["tls", field], problem))?;
        for ((name, upstream), dependency) in settings.extras.iter().zip(dependencies.values_mut())
        {
            if let Some(dedupe) = &upstream.dedupe {
                dedupe.check(folder).map_err(|(field, problem)| {
                    settings.error(&["dependency", name, "dedupe", field], problem)
                })?;
            }
            let checked = upstream.forwarding(dependency, folder, trusted.clone());
            let located = |(field, problem)| settings.error(&["dependency", name, field], problem);
            forwarding.insert(name.clone(), checked.map_err(located)?);
        }
        Ok(Self { tls, ..config })
    }

    /// Checks that this differs from `old` in nothing that needs a restart.
    pub(crate) fn check_reloadable(&self, old: &Self) -> Result<(), SettingsError> {
        let (new, old) = (&self.settings.app, &old.settings.app);
        let problem = "can only be changed by a restart";
        self.check(new.listen == old.listen, &["listen"], problem)?;
        self.check(new.admin == old.admin, &["admin"], problem)?;
        self.check(new.max_connections() == old.max_connections(), &["max_connections"], problem)
    }

    fn check(&self, holds: bool, field: &[&str], problem: &str) -> Result<(), SettingsError> {
        if holds { Ok(()) } else { Err(self.settings.error(field, problem)) }
    }

    fn check_admin(&self) -> Result<(), SettingsError> {
        let Top { admin, admin_token, .. } = &self.settings.app;
        let local = admin.is_none_or(|address| address.ip().to_canonical().is_loopback());
        let problem = "is not a loopback address, so it needs an `admin_token`";
        self.check(local || admin_token.is_some(), &["admin"], problem)?;
        let usable =
            |Secret(token): &_| !token.is_empty() && token.bytes().all(|b| b.is_ascii_graphic());
        let problem = "must be one or more visible ASCII characters";
        self.check(admin_token.as_ref().is_none_or(usable), &["admin_token"], problem)
    }

    fn check_prefixes(&self) -> Result<(), SettingsError> {
        let (upstreams, mut owners) = (&self.settings.extras, HashMap::new());
        self.check(!upstreams.is_empty(), &[], "there is no `[dependency.NAME]` table")?;
        for (name, upstream) in upstreams {
            let (text, field) = (&upstream.prefix, ["dependency", name, "prefix"]);
            let plain = text.starts_with('/') && !text.contains(['*', '{', '?', ' ']);
            self.check(plain, &field, "must be a path such as \"/v1\", with no wildcard or query")?;
            if let Some(owner) = owners.insert(upstream.prefix(), name) {
                return Err(self
                    .settings
                    .error(&field, format!("is also the prefix of `{owner}`")));
            }
        }
        Ok(())
    }

    fn trusted_proxies(&self) -> Result<Vec<IpNet>, SettingsError> {
        let parse = |text: &str| {
            text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| {
                let problem = format!("{text:?} is not an address or a range such as 10.0.0.0/8");
                self.settings.error(&["trusted_proxies"], problem)
            })
        };
        self.settings.app.trusted_proxies.iter().flatten().map(|text| parse(text.trim())).collect()
    }
}

/// A field's name, and what is wrong with it.
pub(crate) type FieldError = (&'static str, BoxError);

impl Upstream {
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
                if url.host().unwrap_or("").trim_matches(['[', ']']).parse::<IpAddr>().is_err() {
                    dependency.set_urls(vec![url.to_string()]);
                }
                Ok((proxy, is_tls(&url)))
            }
        }
    }

    fn forwarding(
        &self,
        dependency: &mut Dependency,
        folder: &Path,
        trusted: Vec<IpNet>,
    ) -> Result<(ProxyLayer, TransportSettings), FieldError> {
        let (mut proxy, uses_tls) = self.address(dependency)?;
        proxy = proxy.trust(move |address| trusted.iter().any(|range| range.contains(&address)));
        if let Some(timeout) = self.tunnel_timeout {
            proxy = proxy.tunnel_timeout(timeout.into());
        }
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
        let roots = match (uses_tls, &self.ca_file) {
            (true, Some(file)) => tls::roots_in(&folder.join(file)).map_err(|e| ("ca_file", e))?,
            (true, None) => tls::system_roots().map_err(|error| ("url", error))?,
            (false, Some(_)) => return Err(("ca_file", "needs an https:// `url`".into())),
            (false, None) => Vec::new(),
        };
        let (has_endpoints, keep_alive) =
            (dependency.urls().is_some(), self.keep_alive.map(Into::into));
        let url = self.url.clone().filter(|_| !has_endpoints);
        Ok((proxy, TransportSettings { url, roots, http2, keep_alive }))
    }
}
