//! A dependency's `dedupe` table.

mod caller;
mod keyed;
mod stores;

use std::{collections::BTreeMap, path::Path, time::Duration};

use bytesize::ByteSize;
use http::{HeaderName, header::HOST, request::Parts};
use serde::{Deserialize, Serialize, Serializer};
use tower_steady::{
    ConfigError,
    dedupe::{Dedupe, MemoryStore},
    http::Route,
    server::{DedupeLayer, KeyRule, Scope},
};

use self::{caller::Tenant, stores::Store};
pub(crate) use self::{keyed::KeyedRoutes, stores::Stores};
use crate::values::{FieldError, NameList, PositiveDuration, Secret, check_path};

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table with `store`")]
pub(crate) struct DedupeTable {
    #[serde(serialize_with = "without_credentials")]
    pub(crate) store: Secret,
    tenant_header: Option<NameList>,
    previous_tenant_header: Option<NameList>,
    ignored_headers: Option<NameList>,
    require_key: Option<bool>,
    retention: Option<PositiveDuration>,
    lease: Option<PositiveDuration>,
    work_limit: Option<PositiveDuration>,
    max_request: Option<ByteSize>,
    max_reply: Option<ByteSize>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    route: BTreeMap<String, KeyHandling>,
}

/// What is done with the keys of one route's writes.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum KeyHandling {
    Required,
    Optional,
    Ignored,
}

/// What the rest of a dependency's table says that its dedupe layer needs.
pub(crate) struct Service<'a> {
    pub(crate) name: &'a str,
    pub(crate) max_requests: usize,
    pub(crate) is_told_host: bool,
    /// How long the service honours keys itself, if it does.
    pub(crate) window: Option<Duration>,
    /// The routes on which the service ignores keys.
    pub(crate) unkeyed: Vec<Route>,
}

fn without_credentials<S: Serializer>(Secret(url): &Secret, to: S) -> Result<S::Ok, S::Error> {
    match url.split_once("://").unwrap_or_default() {
        ("sqlite", _) => to.serialize_str(url),
        (scheme, _) => to.collect_str(&format_args!("{scheme}://…")),
    }
}

impl DedupeTable {
    /// Checks all that can be checked without opening the store.
    pub(crate) fn check(&self, folder: &Path) -> Result<(), FieldError> {
        Store::parse(&self.store.0, folder).map_err(|error| ("store", error))?;
        self.previous_tenant()?;
        if self.tenant()?.is_empty() & self.ignored()?.iter().any(caller::is_credential) {
            let problem = "names a credential, so it needs a `tenant_header` that a proxy in front \
                sets once it has authenticated the caller";
            return Err(("ignored_headers", problem.into()));
        }
        self.paths().try_for_each(check_path).map_err(|problem| ("route", problem))?;
        self.limit(Dedupe::leased(MemoryStore::new())).map(drop)
    }

    /// A warning, if the table has a setting that is safe only for some callers.
    pub(crate) fn risk(&self) -> Option<&'static str> {
        self.tenant().is_ok_and(|names| names.iter().any(caller::is_credential)).then_some(
            "`dedupe.tenant_header` names a credential, so a retry with a refreshed one is applied \
             again; if credentials can change, rename the field to `previous_tenant_header`",
        )
    }

    /// The paths of its routes.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &str> {
        self.route.keys().map(|path| path.trim())
    }

    pub(crate) fn work_limit(&self) -> Duration {
        self.work_limit.map_or(Duration::from_secs(60), Into::into)
    }

    fn tenant(&self) -> Result<Vec<HeaderName>, FieldError> {
        header_names("tenant_header", self.tenant_header.as_ref())
    }

    fn previous_tenant(&self) -> Result<Option<Vec<HeaderName>>, FieldError> {
        let names = |list| header_names("previous_tenant_header", Some(list));
        self.previous_tenant_header.as_ref().map(names).transpose()
    }

    fn ignored(&self) -> Result<Vec<HeaderName>, FieldError> {
        header_names("ignored_headers", self.ignored_headers.as_ref())
    }

    fn limit(&self, mut dedupe: Dedupe) -> Result<Dedupe, FieldError> {
        if let Some(lease) = self.lease {
            dedupe = dedupe.lease(lease.into()).map_err(named("lease"))?;
        }
        dedupe.work_limit(self.work_limit()).map_err(named("work_limit"))
    }

    fn key_rule(&self) -> impl Fn(&Parts) -> KeyRule + use<> {
        let usual = if self.require_key == Some(true) {
            KeyHandling::Required
        } else {
            KeyHandling::Optional
        };
        let routes = Vec::from_iter(self.paths().map(Route::new).zip(self.route.values().copied()));
        move |head| {
            let matching = routes.iter().filter(|(route, _)| route.covers(head.uri.path()));
            let longest = matching.max_by_key(|(route, _)| route.path.len());
            match (longest.map_or(usual, |&(_, keys)| keys), KeyRule::by_method(head)) {
                (KeyHandling::Ignored, _) => KeyRule::Ignored,
                (KeyHandling::Optional, KeyRule::Required) => KeyRule::Optional,
                (_, by_method) => by_method,
            }
        }
    }

    pub(crate) fn keyed(
        &self,
        dedupe: Dedupe,
        service: Service<'_>,
    ) -> Result<KeyedRoutes, FieldError> {
        let dedupe =
            self.limit(dedupe)?.max_running(service.max_requests).map_err(named("max_requests"))?;
        let (names, mut ignored) = (self.tenant()?, self.ignored()?);
        ignored.extend((!service.is_told_host).then_some(HOST));
        let scope = Scope::from_fn(move |head| {
            let previous = head.extensions.get::<Tenant>().copied();
            previous.or_else(|| Tenant::of(head, &names)).map(|tenant| tenant.0)
        });
        let mut layer = DedupeLayer::new(dedupe, service.name, scope)
            .keys(self.key_rule())
            .bind_headers(move |head| caller::identity(head, &ignored))
            .follow_redirects();
        if let Some(retention) = self.retention {
            layer = layer.retention(retention.into()).map_err(named("retention"))?;
        }
        let bytes = |size: ByteSize| usize::try_from(size.0).unwrap_or(usize::MAX);
        layer = self.max_request.map(bytes).into_iter().fold(layer, DedupeLayer::max_request);
        layer = self.max_reply.map(bytes).into_iter().fold(layer, DedupeLayer::max_reply);
        let resending =
            service.window.map(|window| (layer.clone().resend_within(window), service.unkeyed));
        Ok(KeyedRoutes { layer, resending, previous_tenant: self.previous_tenant()? })
    }
}

/// Sorted by name, so that reordering them in the file does not change the ids of records.
fn header_names(
    field: &'static str,
    list: Option<&NameList>,
) -> Result<Vec<HeaderName>, FieldError> {
    // HTTP allows a name to end in a period, but here that is a typing mistake which would match no
    // header.
    let parse = |name: &str| name.parse().ok().filter(|_| !name.ends_with('.'));
    let names: Option<Vec<HeaderName>> =
        list.into_iter().flat_map(NameList::iter).map(parse).collect();
    let mut names =
        names.ok_or_else(|| (field, "must be a header's name, or a list of them".into()))?;
    names.sort_by(|a, b| a.as_str().cmp(b.as_str()));
    names.dedup();
    Ok(names)
}

fn named(field: &'static str) -> impl Fn(ConfigError) -> FieldError {
    move |error| (field, error.into())
}
