//! Each vendor's facts, under the name of their source.

use std::time::Duration;

use tower_steady_core::{Advice, Verdict};

use super::{FailureMatch::*, Preset, Then, Vendor};

const FINAL: Then = Then::Advise(Advice::Final);
const TRANSIENT: Then = Then::Advise(Advice::Transient);
const THROTTLED: Then = Then::Advise(Advice::Throttled);
/// The first wait of OpenAI's, Anthropic's and Stripe's SDKs. It is given as the server's hint,
/// which marks the retry as invited, so a few such answers do not make the budget stop all retries.
const LEAST_WAIT: Duration = Duration::from_millis(500);
/// Refused before any work, so any request may be sent again.
const RATE_LIMITED: Then = Then::Judge(Verdict::not_applied().throttled().retry_after(LEAST_WAIT));
/// Throttled, perhaps after some of the work, so only a request that is safe to repeat goes again.
const THROTTLED_IN_DOUBT: Then =
    Then::Judge(Verdict::unknown().throttled().retry_after(LEAST_WAIT));
/// The request may have applied, and the vendor says to send it again all the same.
const TRY_AGAIN: Then = Then::Judge(Verdict::unknown().transient().repeatable());
const TRY_LATER: Then =
    Then::Judge(Verdict::unknown().throttled().repeatable().retry_after(LEAST_WAIT));

impl Preset {
    pub(super) fn vendor(self) -> &'static Vendor {
        match self {
            Self::Stripe => &STRIPE,
            Self::GitHub => &GITHUB,
            Self::OpenAi => &OPENAI,
            Self::Anthropic => &ANTHROPIC,
            Self::Aws => &AWS,
            Self::Google => &GOOGLE,
            Self::Cloudflare => &CLOUDFLARE,
        }
    }
}

/// Stripe's rules follow its page "Advanced error handling", and stripe-python's retries and
/// timeout.
static STRIPE: Vendor = Vendor {
    name: "stripe",
    idle_seconds: 80,
    dedupe_window: Some(Duration::from_secs(24 * 3600)),
    code_pointers: &["/error/type"],
    failures: &[
        (409..=409, Code(&["idempotency_error"]), FINAL),
        (409..=409, Always, TRANSIENT),
        (500..=599, Always, TRANSIENT),
    ],
};

/// GitHub's rules follow its page "Troubleshooting the REST API", and Octokit's throttling and
/// retry plugins. The idle limit leaves room for the minute's wait.
static GITHUB: Vendor = Vendor {
    name: "github",
    idle_seconds: 120,
    dedupe_window: None,
    code_pointers: &[],
    failures: &[
        (403..=403, HasHeader("retry-after"), RATE_LIMITED),
        (403..=403, HeaderIs("x-ratelimit-remaining", "0"), RATE_LIMITED),
        (403..=403, MessageHas("secondary rate"), FOR_A_MINUTE),
        (429..=429, HasHeader("retry-after"), RATE_LIMITED),
        (429..=429, MessageHas("secondary rate"), FOR_A_MINUTE),
        (429..=429, Always, RATE_LIMITED),
        (500..=599, Always, TRANSIENT),
    ],
};
const FOR_A_MINUTE: Then =
    Then::Judge(Verdict::not_applied().throttled().retry_after(Duration::from_secs(60)));

/// OpenAI's rules follow its page "Error codes", and openai-python, which sends no key and repeats
/// any request after a 5xx. Here only a generation is repeated, since a second batch or fine-tuning
/// job is not harmless.
static OPENAI: Vendor = Vendor {
    name: "openai",
    idle_seconds: 600,
    dedupe_window: None,
    code_pointers: &["/error/type", "/error/code"],
    failures: &[
        (409..=409, Always, TRANSIENT),
        (429..=429, Code(OPENAI_QUOTAS), FINAL),
        (429..=429, Always, RATE_LIMITED),
        (503..=503, PathEndsIn(OPENAI_GENERATIONS), TRY_LATER),
        (500..=599, PathEndsIn(OPENAI_GENERATIONS), TRY_AGAIN),
        (500..=599, Always, TRANSIENT),
    ],
};
const OPENAI_GENERATIONS: &[&str] = &["/completions", "/responses", "/embeddings", "/moderations"];
const OPENAI_QUOTAS: &[&str] = &[
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "project_spend_limit_exceeded",
];

/// Anthropic's rules follow its page "Errors", and anthropic-sdk-python, which retries as OpenAI's
/// SDK does.
static ANTHROPIC: Vendor = Vendor {
    name: "anthropic",
    idle_seconds: 600,
    dedupe_window: None,
    code_pointers: &["/error/details/error_code"],
    failures: &[
        (409..=409, Always, TRANSIENT),
        (429..=429, Code(&["enforced_spend_limit_reached"]), FINAL),
        (429..=429, Always, RATE_LIMITED),
        (529..=529, PathEndsIn(ANTHROPIC_GENERATIONS), TRY_LATER),
        (529..=529, Always, THROTTLED),
        (500..=599, PathEndsIn(ANTHROPIC_GENERATIONS), TRY_AGAIN),
        (500..=599, Always, TRANSIENT),
    ],
};
const ANTHROPIC_GENERATIONS: &[&str] = &["/v1/messages", "/v1/messages/count_tokens"];

/// AWS's rules follow botocore's standard retry mode, and its read timeout.
static AWS: Vendor = Vendor {
    name: "aws",
    idle_seconds: 60,
    dedupe_window: None,
    code_pointers: &["/__type", "/code"],
    failures: &[
        (400..=499, Code(AWS_THROTTLES), RATE_LIMITED),
        (400..=509, Code(AWS_LIMITS), THROTTLED_IN_DOUBT),
        (503..=509, Code(AWS_THROTTLES), THROTTLED_IN_DOUBT),
        // The request has a token, under which an earlier one is still running.
        (400..=400, Code(&["TransactionInProgressException"]), TRY_LATER),
        (400..=400, Code(&["RequestTimeout", "RequestTimeoutException"]), TRANSIENT),
        (500..=500, Always, TRANSIENT),
    ],
};
/// Limits that a request can meet part of the way through, or in a service that it calls.
const AWS_LIMITS: &[&str] =
    &["BandwidthLimitExceeded", "EC2ThrottledException", "LimitExceededException"];
/// Limits on the rate of requests, which a 4xx reports before any work. A 5xx promises nothing.
const AWS_THROTTLES: &[&str] = &[
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
];

/// Google's rules follow google-api-python-client's retries and timeout. A rate limit can be
/// reported after the work is done: rclone's users got duplicate files in Drive by retrying one.
static GOOGLE: Vendor = Vendor {
    name: "google",
    idle_seconds: 60,
    dedupe_window: None,
    code_pointers: &["/error/errors/0/reason", "/error/status"],
    failures: &[
        (403..=403, Code(&["rateLimitExceeded", "userRateLimitExceeded"]), THROTTLED_IN_DOUBT),
        (429..=429, Code(&["dailyLimitExceeded"]), FINAL),
        (429..=429, Code(&["rateLimitExceeded", "RESOURCE_EXHAUSTED"]), THROTTLED_IN_DOUBT),
        (500..=599, Always, TRANSIENT),
    ],
};

/// Cloudflare's rules follow its pages "Error responses" and "Connection limits". A 521 or 523 had
/// no connection to the origin, but a 522 can come after the request was sent. The idle limit
/// leaves room for a 524 and the two minutes' wait.
static CLOUDFLARE: Vendor = Vendor {
    name: "cloudflare",
    idle_seconds: 360,
    dedupe_window: None,
    code_pointers: &["/error_name"],
    failures: &[
        (429..=429, Code(&["rate_limited"]), RATE_LIMITED),
        (500..=500, HasHeader("retry-after"), TRANSIENT),
        (521..=521, Always, NO_CONNECTION),
        (523..=523, Always, NO_CONNECTION),
        (520..=524, Always, TRANSIENT),
    ],
};
const NO_CONNECTION: Then = Then::Judge(Verdict::not_applied().transient());
