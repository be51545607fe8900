//! The gateway's own fields in the settings file.

use std::{collections::HashMap, net::SocketAddr, path::Path, time::Duration};

use serde::{Deserialize, Serialize};
use tower_steady::{BoxError, ProxyLayer, settings::SettingsError};

pub(crate) type Settings = tower_steady::settings::Settings<Top, Upstream>;

#[derive(Deserialize, Serialize)]
pub(crate) struct Top {
    pub(crate) listen: SocketAddr,
    pub(crate) admin: Option<SocketAddr>,
    #[serde(skip_serializing)]
    pub(crate) admin_token: Option<String>,
    /// The most time that a caller may ask for.
    #[serde(default, with = "humantime_serde")]
    pub(crate) max_timeout: Option<Duration>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Upstream {
    url: String,
    prefix: String,
    /// The most requests waiting on this dependency at once.
    pub(crate) max_requests: Option<std::num::NonZeroUsize>,
}

impl Upstream {
    pub(crate) fn prefix(&self) -> &str {
        self.prefix.trim_end_matches('/')
    }

    pub(crate) fn proxy(&self) -> Result<ProxyLayer, BoxError> {
        let url: http::Uri = self.url.trim().parse()?;
        if url.scheme_str() == Some("https") {
            return Err("this example has no TLS connector, so the scheme must be http".into());
        }
        Ok(ProxyLayer::to(&url)?)
    }
}

pub(crate) fn load(path: &Path) -> Result<Settings, SettingsError> {
    let settings = Settings::load(path)?;
    let check = |holds: bool, field: &[&str], problem: &str| {
        if holds { Ok(()) } else { Err(settings.error(field, problem)) }
    };
    let Top { admin, admin_token, max_timeout, .. } = &settings.app;
    let local = admin.is_none_or(|address| address.ip().to_canonical().is_loopback());
    let problem = "is not a loopback address, so it needs an `admin_token`";
    check(local || admin_token.is_some(), &["admin"], problem)?;
    let usable = |token: &String| !token.is_empty() && token.bytes().all(|b| b.is_ascii_graphic());
    let problem = "must be one or more visible ASCII characters";
    check(admin_token.as_ref().is_none_or(usable), &["admin_token"], problem)?;
    check(*max_timeout != Some(Duration::ZERO), &["max_timeout"], "must be above zero")?;
    check(!settings.extras.is_empty(), &[], "there is no `[dependency.NAME]` table")?;

    let mut owners = HashMap::new();
    for (name, upstream) in &settings.extras {
        let (url, prefix) = (["dependency", name, "url"], ["dependency", name, "prefix"]);
        upstream.proxy().map_err(|error| settings.error(&url, error))?;
        let text = &upstream.prefix;
        let plain = text.starts_with('/') && !text.contains(['*', '{', '?', ' ']);
        check(plain, &prefix, "must be a path such as \"/v1\", with no wildcard or query")?;
        if let Some(owner) = owners.insert(upstream.prefix(), name) {
            return Err(settings.error(&prefix, format!("is also the prefix of `{owner}`")));
        }
    }
    Ok(settings)
}

pub(crate) fn check_addresses_kept(new: &Settings, old: &Settings) -> Result<(), SettingsError> {
    let moved =
        [("listen", new.app.listen != old.app.listen), ("admin", new.app.admin != old.app.admin)];
    match moved.into_iter().find(|&(_, moved)| moved) {
        Some((field, _)) => Err(new.error(&[field], "can only be changed by a restart")),
        None => Ok(()),
    }
}
