use std::{borrow::Cow, fmt::Display, time::Duration};

use tower_steady_core::{Context, IdempotencyKey, Safety};
use tower_steady_retry::RateLimitKey;

/// Settings for one call, put in the request's extensions.
///
/// ```
/// # use std::time::Duration;
/// # use tower_steady_core::IdempotencyKey;
/// # use tower_steady_http::CallOptions;
/// let options = CallOptions::new()
///     .idempotency_key(IdempotencyKey::derive("charge", "order-17"))
///     .deadline(Duration::from_secs(2));
/// let request = http::Request::post("/v1/charges").extension(options).body(())?;
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct CallOptions {
    pub(crate) key: Option<IdempotencyKey>,
    pub(crate) step: Option<Cow<'static, str>>,
    pub(crate) deadline: Option<Duration>,
    pub(crate) context: Option<Context>,
    pub(crate) endless: bool,
    pub(crate) harmless: bool,
    pub(crate) resend: bool,
    pub(crate) safety: Option<Safety>,
    pub(crate) rate_limit_key: Option<RateLimitKey>,
}

impl CallOptions {
    /// No settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends this key, unless the request already has the key's header.
    pub fn idempotency_key(self, key: IdempotencyKey) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Names the step that a child key is derived from, in place of the method and path. Calls to
    /// one endpoint whose order can vary between runs need names.
    ///
    /// In a transactional operation, calls with different names are separate writes, and calls of
    /// one name are alternatives, of which at most one may apply. So a write that is made because
    /// another failed, such as a fallback or a refund, must have the name of the one that failed.
    pub fn step(self, name: impl Into<Cow<'static, str>>) -> Self {
        Self { step: Some(name.into()), ..self }
    }

    /// Gives the call at most `limit`. A sooner deadline still wins.
    pub fn deadline(self, limit: Duration) -> Self {
        Self { deadline: Some(limit.min(self.deadline.unwrap_or(limit))), ..self }
    }

    /// Makes the call in `context`, whichever task sends it. Use it where a `Buffer` or a `spawn`
    /// lies between a handler and the stack.
    pub fn context(self, context: Context) -> Self {
        Self { context: Some(context), ..self }
    }

    /// Ends the deadline at the response's head, for a stream that may stay open or silent. An
    /// `idle_timeout` that was set still applies.
    pub fn endless_response(self) -> Self {
        Self { endless: true, ..self }
    }

    /// Marks the call as a resend of one whose outcome was unknown. It starts from `Unknown`, which
    /// only a success or a replayed refusal settles.
    pub fn resend(self) -> Self {
        Self { resend: true, ..self }
    }

    /// Says that the write may stand even if the work that makes it never finishes, as a new
    /// customer with no subscription may. It is not listed, and a refusal after it is certain.
    pub fn harmless(self) -> Self {
        Self { harmless: true, ..self }
    }

    /// Uses the part of the dependency's rate limit that belongs to `key`, such as one tenant's.
    /// This wins over the policy's `rate_limit_header`.
    pub fn rate_limit_key(self, key: impl Display) -> Self {
        Self { rate_limit_key: Some(RateLimitKey::new(key)), ..self }
    }

    /// Says what a repeat would do, whatever the method.
    pub fn safety(self, safety: Safety) -> Self {
        Self { safety: Some(safety), ..self }
    }
}
