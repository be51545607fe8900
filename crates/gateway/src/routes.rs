//! Each dependency's layers, found by the request's path.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use http::{Request, Response, StatusCode};
use http_body_util::Either::{self, Left, Right};
use hyper::body::Incoming;
use tower::{Layer, ServiceExt};
use tower_steady::{
    InboundBody, InboundLayer, InboundService, ProxyBody, ProxyService, Registry, ResponseBody,
    Steady,
    admin::Admin,
    http::{Body, headers::REQUEST_OUTCOME},
    server::{DedupeLayer, DedupeService},
    settings::SettingsError,
};

use crate::{config::Config, dedupe::Stores, transport::Transports, upload::Upload};

type Proxy = ProxyService<Steady<Transports>>;

/// The body of any response. Only a dedupe layer boxes one.
pub(crate) type Reply = Either<
    InboundBody<ProxyBody<ResponseBody<Incoming>>>,
    Either<InboundBody<Body>, Either<ProxyBody<Incoming>, Body>>,
>;

/// Everything that one reading of the file decides.
pub(crate) struct Routes {
    pub(crate) config: Config,
    /// Serves the requests in doubt, and the dials.
    pub(crate) admin: Admin,
    /// Longest prefix first.
    routes: Vec<Arc<Route>>,
}

pub(crate) struct Route {
    pub(crate) name: String,
    prefix: String,
    layers: Layers,
    /// It counts the requests under way, so it outlives a reload that keeps its two limits.
    inbound: (InboundLayer, (Duration, usize)),
    transport: Transports,
}

enum Layers {
    Plain(InboundService<Proxy>),
    Deduped(InboundService<DedupeService<Proxy>>),
    Bare(ProxyService<Transports>),
}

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
        if bare && config.forwarding.values().any(|(_, transport)| transport.has_endpoints()) {
            return Err(settings.error(&[], "`--bare` needs each `url` to be one IP address"));
        }
        let dedupe_layers = dedupe_layers(&config, stores).await?;
        registry.load(&config.dependencies)?;

        let mut admin = Admin::with_dial(registry.dial().clone());
        admin = dedupe_layers.iter().flatten().cloned().fold(admin, Admin::source);
        for name in registry.names() {
            admin = registry
                .stack(&name)
                .iter()
                .fold(admin, |it, stack| it.dial(&name, stack.budget()));
        }
        let mut routes = Vec::new();
        for ((name, upstream), dedupe) in settings.extras.iter().zip(dedupe_layers) {
            let (proxy, wanted) = &config.forwarding[name];
            let had = old.and_then(|old| old.config.forwarding.get(name)).map(|(_, had)| had);
            let old = old.and_then(|old| old.named(name));
            let limits = (settings.app.max_timeout(), upstream.max_requests());
            let inbound = match old {
                Some(old) if old.inbound.1 == limits => old.inbound.0.clone(),
                _ => InboundLayer::new(limits.0).only_when_asked().shed_above(limits.1),
            };
            let transport = match old {
                Some(old) if had == Some(wanted) => old.transport.clone(),
                _ => wanted.transports(name),
            };
            // Fixed, so that its settings and its address change together.
            let stack = registry.stack(name).expect("it was just loaded").current();
            let steady = proxy.layer(stack.layer(transport.clone()));
            let layers = match &dedupe {
                _ if bare => Layers::Bare(proxy.layer(transport.clone())),
                Some(dedupe) => Layers::Deduped(inbound.layer(dedupe.layer(steady))),
                None => Layers::Plain(inbound.layer(steady)),
            };
            let (name, prefix) = (name.clone(), upstream.prefix().to_owned());
            let inbound = (inbound, limits);
            routes.push(Arc::new(Route { name, prefix, layers, inbound, transport }));
        }
        routes.sort_by_key(|route| Reverse(route.prefix.len()));
        Ok(Self { config, admin, routes })
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Arc<Route>> {
        self.routes.iter().find(|route| route.name == name)
    }

    pub(crate) fn find(&self, path: &str) -> Option<&Arc<Route>> {
        self.routes.iter().find(|route| {
            let below = path.strip_prefix(&route.prefix).filter(|_| path.starts_with('/'));
            below.is_some_and(|below| below.is_empty() || below.starts_with('/'))
        })
    }
}

/// Opens each dependency's store, if it has one.
async fn dedupe_layers(
    Config { settings, folder, .. }: &Config,
    stores: &mut Stores,
) -> Result<Vec<Option<DedupeLayer>>, SettingsError> {
    let mut layers = Vec::new();
    for (name, upstream) in &settings.extras {
        let Some(table) = &upstream.dedupe else {
            layers.push(None);
            continue;
        };
        let at = |(field, problem)| settings.error(&["dependency", name, "dedupe", field], problem);
        let dedupe = stores.open(name, table, folder).await.map_err(|e| at(("store", e)))?;
        layers.push(Some(table.layer(dedupe, name, upstream.max_requests()).map_err(at)?));
    }
    Ok(layers)
}

impl Route {
    pub(crate) async fn forward(&self, request: Request<Upload>) -> Response<Reply> {
        match &self.layers {
            Layers::Plain(service) => {
                let Ok(response) = service.clone().oneshot(request).await;
                response.map(Left)
            }
            Layers::Deduped(service) => {
                let Ok(response) = service.clone().oneshot(request).await;
                response.map(|body| Right(Left(body)))
            }
            Layers::Bare(service) => {
                let Ok(response) = service.clone().oneshot(request.map(Body::new)).await;
                response.map(|body| Right(Right(Left(body))))
            }
        }
    }
}

pub(crate) fn not_found() -> Response<Reply> {
    let body = Right(Right(Right("No dependency's prefix matches this path.\n".into())));
    let head = Response::builder().status(StatusCode::NOT_FOUND);
    let head = head.header("content-type", "text/plain; charset=utf-8");
    head.header(REQUEST_OUTCOME, "not-sent").body(body).expect("the head is valid")
}
