//! One dependency's layers.

use std::{mem, sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response, Uri, header::LOCATION, uri::PathAndQuery};
use http_body_util::Either::{self, Left, Right};
use tower::{Layer, ServiceExt, util::MapResponse};
use tower_steady::{
    InboundBody, InboundLayer, ProxyBody, ProxyService, ResponseBody, Stack, Steady, http::Body,
    server::DedupeLayer,
};

use super::{path::Pattern, upload::CallerBody};
use crate::{
    config::{Forwarding, Upstream},
    dedupe::{DedupeTable, KeyedRoutes},
    metrics::RouteMetrics,
    streams::{self, DependencyBody},
    transport::{TransportSettings, Transports},
};

/// A dependency's body, or an event stream that went round the stack.
type Attached<B> = Either<B, DependencyBody>;
type Proxy<S, B> = ProxyService<MapResponse<S, fn(Response<B>) -> Response<Attached<B>>>>;

/// The body of any response. Only a dedupe layer boxes one.
pub(crate) type Reply = Either<
    InboundBody<ProxyBody<Attached<ResponseBody<DependencyBody>>>>,
    Either<InboundBody<Body>, Either<ProxyBody<Attached<DependencyBody>>, Body>>,
>;

pub(crate) struct Route {
    pub(crate) name: Arc<str>,
    pub(crate) metrics: RouteMetrics,
    /// The hosts that the route takes requests for. With none, it takes any.
    pub(super) hosts: Vec<String>,
    pub(super) prefix: Pattern,
    /// The paths whose requests are repeated or deduped by other rules than the rest.
    pub(super) exceptions: Vec<Pattern>,
    /// What is taken from the start of each path, which may be nothing.
    stripped: String,
    layers: Layers,
    /// This layer counts the requests under way, so a reload keeps it unless its limits change.
    inbound: (InboundLayer, (Duration, usize)),
    /// Connections outlive a reload that keeps their settings.
    transport: (Transports, TransportSettings),
}

enum Layers {
    Steady(Proxy<Steady<Transports>, ResponseBody<DependencyBody>>, Option<KeyedRoutes>),
    Bare(Proxy<Transports, DependencyBody>),
}

/// What a [`Route`] is made from.
pub(super) struct RouteParts<'a> {
    pub(super) name: &'a str,
    pub(super) upstream: &'a Upstream,
    pub(super) forwarding: &'a Forwarding,
    pub(super) max_timeout: Duration,
    /// `None` to forward with no deadlines, retries or dedupe.
    pub(super) stack: Option<Stack>,
    pub(super) keyed: Option<KeyedRoutes>,
}

impl Route {
    pub(super) fn new(blueprint: RouteParts<'_>, old: Option<&Self>) -> Self {
        let RouteParts { name, upstream, forwarding, max_timeout, stack, keyed } = blueprint;
        let Forwarding { proxy, transport: wanted, declared } = forwarding;
        let limits = (max_timeout, upstream.max_requests());
        let inbound = match old {
            Some(old) if old.inbound.1 == limits => old.inbound.0.clone(),
            _ => InboundLayer::new(limits.0).only_when_asked().shed_above(limits.1),
        };
        let transport = match old {
            Some(old) if old.transport.1 == *wanted => old.transport.0.clone(),
            _ => wanted.transports(name),
        };
        let metrics = RouteMetrics::new(name, keyed.is_some());
        let layers = match stack {
            Some(stack) => {
                let steady = stack.layer(transport.clone());
                Layers::Steady(proxy.layer(MapResponse::new(steady, streams::reattach as _)), keyed)
            }
            None => Layers::Bare(
                proxy.layer(MapResponse::new(transport.clone(), streams::reattach as _)),
            ),
        };
        let exceptions =
            declared.safety_paths().chain(upstream.dedupe.iter().flat_map(DedupeTable::paths));
        Self {
            name: name.into(),
            metrics,
            hosts: upstream.hosts(),
            prefix: Pattern::prefix(upstream.prefix()),
            exceptions: exceptions.map(Pattern::route).collect(),
            stripped: if upstream.strips_prefix() { upstream.prefix() } else { "" }.into(),
            layers,
            inbound: (inbound, limits),
            transport: (transport, wanted.clone()),
        }
    }

    pub(crate) fn dedupe_layer(&self) -> Option<&DedupeLayer> {
        let Layers::Steady(_, keyed) = &self.layers else { return None };
        keyed.as_ref().map(|keyed| &keyed.layer)
    }

    /// What the dependency gets of a path that the prefix covers.
    pub(super) fn own_path<'a>(&self, path: &'a str) -> &'a str {
        Some(&path[self.stripped.len()..]).filter(|rest| !rest.is_empty()).unwrap_or("/")
    }

    pub(crate) async fn forward(&self, mut request: Request<CallerBody>) -> Response<Reply> {
        if !self.stripped.is_empty() {
            self.strip_prefix(request.uri_mut());
        }
        let mut response = match &self.layers {
            Layers::Steady(proxy, None) => {
                let Ok(response) = self.inbound.0.layer(proxy.clone()).oneshot(request).await;
                response.map(Left)
            }
            Layers::Steady(proxy, Some(keyed)) => {
                let (dedupe, request) = match keyed.prepare(request).await {
                    Ok(prepared) => prepared,
                    Err(refusal) => return refusal.map(|body| Right(Right(Right(body)))),
                };
                let Ok(response) =
                    self.inbound.0.layer(dedupe.layer(proxy.clone())).oneshot(request).await;
                response.map(|body| Right(Left(body)))
            }
            Layers::Bare(proxy) => {
                let Ok(response) = proxy.clone().oneshot(request.map(Body::new)).await;
                response.map(|body| Right(Right(Left(body))))
            }
        };
        if !self.stripped.is_empty()
            && let Some(location) = response.headers_mut().get_mut(LOCATION)
        {
            self.restore_prefix(location);
        }
        response
    }

    fn strip_prefix(&self, target: &mut Uri) {
        let query = target.query().map(|query| format!("?{query}")).unwrap_or_default();
        let rest = PathAndQuery::try_from(self.own_path(target.path()).to_owned() + &query);
        let mut parts = mem::take(target).into_parts();
        parts.path_and_query = Some(rest.expect("the end of a path is a path"));
        *target = Uri::from_parts(parts).expect("only the path has changed");
    }

    fn restore_prefix(&self, location: &mut HeaderValue) {
        let text = location.as_bytes();
        if text.starts_with(b"/") && !text.starts_with(b"//") {
            let whole = [self.stripped.as_bytes(), text].concat();
            *location = whole.try_into().expect("a prefix has no control characters");
        }
    }
}
