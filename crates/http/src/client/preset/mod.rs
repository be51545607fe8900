//! What well-known APIs add to the built-in rules.

mod vendors;

use std::{ops::RangeInclusive, str::FromStr, time::Duration};

use http::{HeaderMap, StatusCode, Uri, header::CONTENT_TYPE};
use serde_json::Value;
use tower_steady_core::{Advice, ConfigError, Verdict};
use tower_steady_wire::headers::{self, parse_decimal};

use super::rules::Reply;

/// What one vendor documents of its HTTP API: which failures pass, which come before any work,
/// whether it honours keys, and how long it may be silent.
///
/// ```
/// # use tower_steady_http::Preset;
/// assert_eq!("github".parse(), Ok(Preset::GitHub));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Preset {
    /// Stripe, which keeps keys for 24 hours.
    Stripe,
    /// GitHub's REST API, whose rate limits may be a 403.
    GitHub,
    /// OpenAI, whose 429 may be a spent quota.
    OpenAi,
    /// Anthropic, whose 529 is an overload.
    Anthropic,
    /// AWS, whose throttling may be a 400.
    Aws,
    /// Google's JSON APIs, whose rate limits may be a 403.
    Google,
    /// Any origin behind Cloudflare.
    Cloudflare,
}

struct Vendor {
    name: &'static str,
    idle_seconds: u64,
    dedupe_window: Option<Duration>,
    /// Where in a JSON error its codes are.
    code_pointers: &'static [&'static str],
    /// The vendor's rules for failures. The first that matches applies.
    failures: &'static [(RangeInclusive<u16>, FailureMatch, Then)],
}

enum FailureMatch {
    Always,
    HasHeader(&'static str),
    HeaderIs(&'static str, &'static str),
    Code(&'static [&'static str]),
    MessageHas(&'static str),
    PathEndsIn(&'static [&'static str]),
}

enum Then {
    /// Changes only whether a retry could go better. The status still says what the attempt did.
    Advise(Advice),
    Judge(Verdict),
}

impl Preset {
    const ALL: [Self; 7] = [
        Self::Stripe,
        Self::GitHub,
        Self::OpenAi,
        Self::Anthropic,
        Self::Aws,
        Self::Google,
        Self::Cloudflare,
    ];

    /// How long the vendor may be silent in a call that has no deadline.
    pub fn idle_limit(self) -> Duration {
        Duration::from_secs(self.vendor().idle_seconds)
    }

    /// How long the vendor remembers an `idempotency-key`, if it honours one.
    pub fn dedupe_window(self) -> Option<Duration> {
        self.vendor().dedupe_window
    }

    /// Whether the body is needed to tell which failure this status stands for.
    pub(super) fn reads_body(self, status: StatusCode) -> bool {
        self.vendor().failures.iter().any(|(statuses, when, _)| {
            statuses.contains(&status.as_u16())
                && matches!(when, FailureMatch::Code(_) | FailureMatch::MessageHas(_))
        })
    }

    /// Whether the body of this successful response may turn out to be an error. S3 sends its 200
    /// as soon as it starts a copy or completes a multipart upload. It pads the body with
    /// whitespace while it works, and then writes the result or an error.
    pub(super) fn may_hide_error(self, status: StatusCode, head: &HeaderMap) -> bool {
        self == Self::Aws
            && status == StatusCode::OK
            && headers::text(head, CONTENT_TYPE).is_none_or(|media| media.contains("xml"))
    }

    /// Whether such a body is an `<Error>`, or `has_ended` before it has said anything.
    pub(super) fn hides_error(self, reply: Reply<'_>, has_ended: bool) -> bool {
        let text = String::from_utf8_lossy(reply.body);
        let root = text.split('<').skip(1).find(|tag| !tag.starts_with(['?', '!']));
        let is_error = |tag: &str| tag.split(['>', ' ']).next() == Some("Error");
        let after_prolog = text.rsplit("?>").next().unwrap_or_default();
        let is_unfinished = has_ended && !text.is_empty() && after_prolog.trim().is_empty();
        self.may_hide_error(reply.status, reply.headers) && root.map_or(is_unfinished, is_error)
    }

    /// The verdict on a failure of a request to `uri`, given the built-in rules' `usual` one.
    pub(super) fn amend(self, mut usual: Verdict, reply: Reply<'_>, uri: &Uri) -> Verdict {
        if usual.advice == Advice::InProgress {
            return usual;
        }
        let vendor = self.vendor();
        let json: Value = serde_json::from_slice(reply.body).unwrap_or_default();
        let in_json = vendor.code_pointers.iter().filter_map(|at| json.pointer(at)?.as_str());
        let codes: Vec<_> = in_json.chain(aws_codes(reply)).map(bare_code).collect();
        let holds = |when: &FailureMatch| match *when {
            FailureMatch::Always => true,
            FailureMatch::HasHeader(name) => reply.headers.contains_key(name),
            FailureMatch::HeaderIs(name, value) => {
                reply.headers.get(name).is_some_and(|it| it == value)
            }
            FailureMatch::Code(listed) => codes.iter().any(|code| listed.contains(code)),
            FailureMatch::MessageHas(words) => {
                json["message"].as_str().is_some_and(|it| it.contains(words))
            }
            FailureMatch::PathEndsIn(ends) => ends.iter().any(|end| uri.path().ends_with(end)),
        };
        let mut failures = vendor.failures.iter();
        let status = reply.status.as_u16();
        match failures.find(|(statuses, when, _)| statuses.contains(&status) && holds(when)) {
            Some((.., Then::Advise(Advice::Transient))) if usual.advice == Advice::Throttled => {}
            Some((.., Then::Advise(advice))) => usual.advice = *advice,
            Some((.., Then::Judge(verdict))) => usual = *verdict,
            None => {}
        }
        usual.hint = usual.hint.max(google_retry_delay(&json));
        usual
    }
}

/// AWS also puts its codes in a header, and in XML.
fn aws_codes(reply: Reply<'_>) -> impl Iterator<Item = &str> {
    let header = reply.headers.get("x-amzn-errortype").and_then(|value| value.to_str().ok());
    let xml = || Some(str::from_utf8(reply.body).ok()?.split_once("<Code>")?.1.split_once('<')?.0);
    header.into_iter().chain(reply.body.trim_ascii_start().starts_with(b"<").then(xml).flatten())
}

/// A code without AWS's `namespace#` before it, or `:address` after it.
fn bare_code(code: &str) -> &str {
    let code = code.split_once(':').map_or(code, |(code, _)| code);
    code.rsplit_once('#').map_or(code, |(_, code)| code).trim()
}

fn google_retry_delay(json: &Value) -> Option<Duration> {
    let mut details = json["error"]["details"].as_array()?.iter();
    let delay = details.find_map(|detail| detail["retryDelay"].as_str())?;
    parse_decimal(delay.strip_suffix('s')?, Duration::from_secs(1))
}

/// Reads the vendor's name, in any case.
impl FromStr for Preset {
    type Err = ConfigError;

    fn from_str(name: &str) -> Result<Self, ConfigError> {
        let is_named = |preset: &Self| preset.vendor().name.eq_ignore_ascii_case(name.trim());
        Self::ALL.into_iter().find(is_named).ok_or_else(|| {
            let known = Self::ALL.map(|preset| preset.vendor().name).join(", ");
            ConfigError::new("preset", format_args!("is {name:?}, and must be one of {known}"))
        })
    }
}
