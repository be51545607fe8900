use std::time::Duration;

use http::{HeaderValue, Request};

use super::Rules;
use crate::headers;

/// What the layers need to know of a request's head. One pass over its headers costs less than
/// hashing each name that might be among them.
#[derive(Clone, Copy, Default)]
pub(super) struct Facts {
    pub(super) route: Option<usize>,
    pub(super) route_deadline: Option<Duration>,
    pub(super) grpc: bool,
    pub(super) grpc_web: bool,
    /// It has the header that the dependency reads keys from.
    pub(super) has_key: bool,
    /// It has `idempotency-key`, which may be that header.
    pub(super) has_standard_key: bool,
    /// It has its own caller's timeout or attempt number.
    pub(super) has_attempt_headers: bool,
}

impl Facts {
    /// Shows each header to `each` on the way.
    #[inline(always)]
    pub(super) fn read<B>(
        &mut self,
        request: &Request<B>,
        rules: &Rules,
        mut each: impl FnMut(&str, &HeaderValue),
    ) {
        let route = rules.route_index(request);
        let route_deadline = route.and_then(|route| rules.routes[route].deadline);
        *self = Self { route, route_deadline, ..Self::default() };
        let key_header = rules.key_header.as_str();
        for (name, value) in request.headers() {
            let name = name.as_str();
            self.has_key |= name == key_header;
            match name {
                "content-type" => {
                    self.grpc |= headers::is_grpc_type(value);
                    self.grpc_web |= value.as_bytes().starts_with(b"application/grpc-web");
                }
                "idempotency-key" => self.has_standard_key = true,
                "request-timeout-ms"
                | "retry-attempt"
                | "grpc-timeout"
                | "grpc-previous-rpc-attempts" => self.has_attempt_headers = true,
                _ => {}
            }
            each(name, value);
        }
    }

    pub(super) fn of<B>(request: &Request<B>, rules: &Rules) -> Self {
        let mut facts = Self::default();
        facts.read(request, rules, |_, _| ());
        facts
    }
}
