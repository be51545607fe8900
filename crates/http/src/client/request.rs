//! Reading a request's head for its limits, and giving it a key.

use http::{Extensions, Request, uri::Authority};
use tower_steady_core::{Context, IdempotencyKey, internal::CallScope};
use tower_steady_deadline::{CallLimits, IdleLimit};
use tower_steady_wire::headers::{self, GRPC_TIMEOUT, IDEMPOTENCY_KEY};

use super::{options::CallOptions, rules::Rules};

/// What the layers need to know of a request's head. One pass over its headers costs less than
/// hashing each name that might be among them.
#[derive(Clone, Copy, Default)]
pub(super) struct HeadInfo {
    pub(super) route: Option<usize>,
    /// Whether the response may stay open past the deadline.
    pub(super) endless: bool,
    pub(super) grpc: bool,
    pub(super) grpc_web: bool,
    /// Whether the request has the header that the dependency reads keys from.
    pub(super) has_key: bool,
    /// Whether the request has `idempotency-key`, which may or may not be that header.
    pub(super) has_standard_key: bool,
    /// Whether the request carries a timeout or an attempt number from its own caller, as a proxied
    /// one may.
    pub(super) has_attempt_headers: bool,
    /// Whether the dependency may have seen the key before the latest attempt.
    pub(super) key_may_be_used: bool,
    pub(super) is_resend: bool,
}

/// Where a write's key comes from if its caller gave none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KeySource {
    /// Only the caller can give a key.
    Caller,
    /// The key is derived from the method and path.
    Path,
    /// The key is derived from the host too, since the dependency stands for many hosts.
    HostAndPath,
}

/// Tells a retry layer that the key layer outside it has just made the request's key at random.
#[derive(Clone, Copy)]
pub(super) struct NewKey;

/// The context that a request carries, in its options or by itself.
#[inline]
pub(super) fn context_in(extensions: &Extensions) -> Option<Context> {
    let in_options = extensions.get::<CallOptions>().and_then(|options| options.context.as_ref());
    in_options.or_else(|| extensions.get()).cloned()
}

impl HeadInfo {
    #[inline]
    pub(super) fn read<B>(request: &Request<B>, rules: &Rules) -> Self {
        let route = if rules.routes.is_empty() { None } else { rules.route_index(request) };
        let options = request.extensions().get::<CallOptions>();
        let is_resend = options.is_some_and(|it| it.resend);
        let endless = options.is_some_and(|it| it.endless)
            || route.is_some_and(|route| rules.routes[route].streaming);
        let mut info = Self { route, endless, is_resend, ..Self::default() };
        let key_header = rules.key_header.as_str();
        for (name, value) in request.headers() {
            let name = name.as_str();
            info.has_key |= name == key_header;
            match name {
                "content-type" => {
                    info.grpc |= headers::is_grpc_type(value);
                    info.grpc_web |= value.as_bytes().starts_with(b"application/grpc-web");
                }
                "idempotency-key" => info.has_standard_key = true,
                "request-timeout-ms"
                | "retry-attempt"
                | "grpc-timeout"
                | "grpc-previous-rpc-attempts" => info.has_attempt_headers = true,
                _ => {}
            }
        }
        info.key_may_be_used = info.has_key || info.has_standard_key || is_resend;
        info
    }

    /// Reads the request's limits and context into `limits`.
    #[inline]
    pub(super) fn set_limits<B>(
        &self,
        request: &Request<B>,
        rules: &Rules,
        limits: &mut CallLimits,
    ) {
        (limits.head_only, limits.is_resend) = (self.endless, self.is_resend);
        limits.idle = rules.idle.unwrap_or(limits.idle);
        if let Some(route) = self.route.map(|route| &rules.routes[route]) {
            limits.dependency = route.deadline.or(limits.dependency);
            limits.idle = route.idle_timeout.map_or(limits.idle, IdleLimit::Always);
        }
        if let Some(options) = request.extensions().get::<CallOptions>() {
            limits.caller = options.deadline;
        }
        if let Some(context) = context_in(request.extensions()) {
            limits.set_context(context);
        }
        if self.grpc
            && self.has_attempt_headers
            && let Some(text) = headers::text(request.headers(), GRPC_TIMEOUT)
            && let Some(timeout) = headers::parse_grpc_timeout(text)
        {
            limits.caller = Some(timeout.min(limits.caller.unwrap_or(timeout)));
        }
    }

    /// Gives the request a key if it needs one, and returns any that the dependency may honour.
    #[inline]
    pub(super) fn add_key<B>(
        &mut self,
        request: &mut Request<B>,
        rules: &Rules,
        source: KeySource,
        scope: &CallScope,
    ) -> Option<IdempotencyKey> {
        let declared =
            self.route.and_then(|route| rules.declared(request, route, |r| r.keyed, false));
        // Every gRPC call is a POST, and a server dedupes only some of its methods.
        let declared = declared.or(self.grpc.then_some(false));
        // A malformed header goes as the caller wrote it, and makes nothing safe to repeat.
        let callers = |name| headers::read_key(request.headers(), name).ok().flatten();
        if self.has_key {
            return callers(&rules.key_header).filter(|_| declared != Some(false));
        }
        let options = request.extensions().get::<CallOptions>();
        let (key, may_be_used) = match options.and_then(|options| options.key.as_ref()) {
            // A proxy's caller need not know what this dependency calls the header.
            _ if self.has_standard_key && source != KeySource::Caller => {
                (callers(&IDEMPOTENCY_KEY)?, true)
            }
            Some(key) => (key.clone(), true),
            None if source != KeySource::Caller
                && declared.unwrap_or(!request.method().is_idempotent()) =>
            {
                let (name, method) = (rules.name.as_bytes(), request.method().as_str().as_bytes());
                let path = request.uri().path().as_bytes();
                match options.and_then(|options| options.step.as_deref()) {
                    Some(step) => scope.next_key(&[name, step.as_bytes()]),
                    None if source == KeySource::HostAndPath => {
                        let host =
                            request.uri().authority().map_or("", Authority::as_str).as_bytes();
                        scope.next_key(&[name, method, host, path])
                    }
                    None => scope.next_key(&[name, method, path]),
                }
            }
            None => return None,
        };
        let value = headers::write_key(&key, rules.quote_keys);
        request.headers_mut().try_insert(&rules.key_header, value).ok()?;
        (self.has_key, self.key_may_be_used) = (true, self.key_may_be_used || may_be_used);
        (declared != Some(false)).then_some(key)
    }
}
