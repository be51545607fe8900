//! Finding a request's dependency, by its host and its path.

mod path;
mod route;
mod upload;

use std::{cmp::Reverse, sync::Arc};

use http::{Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Either::Right;
use tower_steady::{
    Registry, admin::Admin, http::headers::REQUEST_OUTCOME, settings::SettingsError,
};

use self::route::RouteParts;
pub(crate) use self::{
    route::{Reply, Route},
    upload::CallerBody,
};
use crate::{
    config::{self, Config},
    dedupe::{KeyedRoutes, Service, Stores},
    host,
};

/// Everything that one reading of the file decides.
pub(crate) struct Routes {
    pub(crate) config: Config,
    /// The admin service, for unresolved requests and the dials.
    pub(crate) admin: Admin,
    /// Routes that name a host come first, and then those with the longest prefix.
    routes: Vec<Arc<Route>>,
}

/// A request that goes to no dependency, and what its caller is told.
pub(crate) struct Unrouted(StatusCode, &'static str);

const NO_MATCH: Unrouted =
    Unrouted(StatusCode::NOT_FOUND, "No dependency's host and prefix match this request.\n");
const AMBIGUOUS: Unrouted = Unrouted(
    StatusCode::BAD_REQUEST,
    "Servers differ in how they read this path, and that decides which settings apply. Write it \
     in the route's own case, with no `..`, `//`, `;` or needless escape.\n",
);

impl Routes {
    /// On an error, `registry` and `old` are as they were.
    pub(crate) async fn new(
        config: Config,
        old: Option<&Self>,
        registry: &Registry,
        stores: &mut Stores,
        bare: bool,
    ) -> Result<Self, SettingsError> {
        let settings = &config.settings;
        if bare && config.forwarding.values().any(|it| it.transport.url.is_none()) {
            return Err(settings.error(&[], "`--bare` needs each `url` to be one IP address"));
        }
        let mut all_keyed = Vec::new();
        for name in settings.extras.keys() {
            all_keyed.push(open_dedupe(&config, name, stores).await?);
        }
        registry.load(&config.dependencies)?;

        let (mut admin, mut routes) = (Admin::with_dial(registry.dial().clone()), Vec::new());
        for ((name, upstream), keyed) in settings.extras.iter().zip(all_keyed) {
            let stack = registry.stack(name).expect("it was just loaded");
            admin = keyed.iter().map(|keyed| keyed.layer.clone()).fold(admin, Admin::source);
            admin = admin.dial(name, stack.budget());
            // The stack does not follow reloads, so that a route's settings and its address always
            // change together.
            let stack = (!bare).then(|| stack.current());
            let (forwarding, max_timeout) = (&config.forwarding[name], settings.app.max_timeout());
            let blueprint = RouteParts { name, upstream, forwarding, max_timeout, stack, keyed };
            routes.push(Arc::new(Route::new(blueprint, old.and_then(|old| old.named(name)))));
        }
        routes.sort_by_key(|route| {
            (route.hosts.is_empty(), Reverse(settings.extras[&*route.name].prefix().len()))
        });
        Ok(Self { config, admin, routes })
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Route> {
        self.routes.iter().find(|route| *route.name == *name).map(|route| &**route)
    }

    pub(crate) fn find<B>(&self, request: &Request<B>) -> Result<&Arc<Route>, Unrouted> {
        host::check(request).map_err(|problem| Unrouted(StatusCode::BAD_REQUEST, problem))?;
        let (host, path) = (host::name(request.uri(), request.headers()), request.uri().path());
        let candidates = self.routes.iter().filter(|route| {
            route.hosts.is_empty() || route.hosts.iter().any(|it| it.eq_ignore_ascii_case(host))
        });
        let route =
            candidates.clone().find(|route| path.starts_with('/') && route.prefix.covers(path));
        let route = route.ok_or(NO_MATCH)?;
        // A dependency for any host cannot take a request from one that names this host.
        let rivals = candidates.filter(|it| route.hosts.is_empty() || !it.hosts.is_empty());
        let is_ambiguous = path::is_ambiguous(path, rivals.map(|rival| &rival.prefix))
            || path::is_ambiguous(route.own_path(path), route.exceptions.iter());
        if is_ambiguous { Err(AMBIGUOUS) } else { Ok(route) }
    }
}

/// Opens the dependency's store, if it has one.
async fn open_dedupe(
    config: &Config,
    name: &str,
    stores: &mut Stores,
) -> Result<Option<KeyedRoutes>, SettingsError> {
    let (upstream, declared) = (&config.settings.extras[name], &config.forwarding[name].declared);
    let Some(table) = &upstream.dedupe else { return Ok(None) };
    let service = Service {
        name,
        max_requests: upstream.max_requests(),
        is_told_host: upstream.is_told_host(),
        window: declared.dedupe_window(),
        unkeyed: declared.unkeyed_paths().map(tower_steady::http::Route::new).collect(),
    };
    let opened = stores.open(name, &table.store.0, &config.folder).await;
    let keyed = opened.map_err(|error| ("store", error)).and_then(|it| table.keyed(it, service));
    keyed
        .map(Some)
        .map_err(|error| config::locate(&config.settings, &["dependency", name, "dedupe"], error))
}

impl Unrouted {
    pub(crate) fn response(self) -> Response<Reply> {
        let head = Response::builder().status(self.0).header(REQUEST_OUTCOME, "not-sent");
        let head = head.header(CONTENT_TYPE, "text/plain; charset=utf-8");
        head.body(Right(Right(Right(self.1.into())))).expect("the head is valid")
    }
}
