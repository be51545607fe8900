//! The fields at the top of the file.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    time::Duration,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    tls,
    values::{AnyDuration, FieldError, PositiveDuration, Secret},
};

#[derive(Deserialize, Serialize)]
pub(crate) struct Top {
    pub(crate) listen: SocketAddr,
    pub(crate) admin: Option<SocketAddr>,
    #[serde(skip_serializing)]
    pub(crate) admin_token: Option<Secret>,
    #[serde(skip_serializing)]
    pub(crate) metrics_token: Option<Secret>,
    max_timeout: Option<PositiveDuration>,
    caller_timeout: Option<PositiveDuration>,
    max_connections: Option<NonZeroU32>,
    trusted_proxies: Option<Vec<String>>,
    pub(crate) access_log: Option<bool>,
    pub(crate) log_paths: Option<bool>,
    drain_delay: Option<AnyDuration>,
    pub(super) drain_timeout: Option<PositiveDuration>,
    pub(super) tls: Option<tls::TlsFiles>,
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

    /// How long `/health` fails before the listener closes. With no admin port, nobody would see it.
    pub(crate) fn drain_delay(&self) -> Duration {
        let default = Duration::from_secs(if self.admin.is_some() { 5 } else { 0 });
        self.drain_delay.map_or(default, Into::into)
    }

    pub(super) fn check_admin(&self) -> Result<(), FieldError> {
        let is_local = self.admin.is_none_or(|address| address.ip().to_canonical().is_loopback());
        if !is_local && self.admin_token.is_none() {
            return Err((
                "admin",
                "is not a loopback address, so it needs an `admin_token`".into(),
            ));
        }
        let is_usable =
            |Secret(token): &_| !token.is_empty() && token.bytes().all(|b| b.is_ascii_graphic());
        for (field, token) in
            [("admin_token", &self.admin_token), ("metrics_token", &self.metrics_token)]
        {
            if !token.as_ref().is_none_or(is_usable) {
                return Err((field, "must be one or more visible ASCII characters".into()));
            }
        }
        let is_weaker = |Secret(token): &Secret| {
            self.admin_token.as_ref().is_some_and(|admin| admin.0 != *token)
        };
        if !self.metrics_token.as_ref().is_none_or(is_weaker) {
            return Err(("metrics_token", "needs an `admin_token` that differs from it".into()));
        }
        Ok(())
    }

    pub(super) fn trusted_proxies(&self) -> Result<Vec<IpNet>, FieldError> {
        let parse = |text: &str| {
            text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| {
                let problem = format!("{text:?} is not an address or a range such as 10.0.0.0/8");
                ("trusted_proxies", problem.into())
            })
        };
        self.trusted_proxies.iter().flatten().map(|text| parse(text.trim())).collect()
    }
}
