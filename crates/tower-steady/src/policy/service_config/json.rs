//! The JSON of gRPC's service config. As in any protobuf JSON, a field may have its snake-case
//! name, a number may be quoted, and `null` is absence.
//!
//! Fields for other parts of a client, such as load balancing, are ignored. Inside a name or a
//! policy an unknown field is refused: a misspelt `method` would stand for the whole service.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use crate::grpc_code::Code;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a service config object")]
pub(super) struct Document {
    #[serde(alias = "method_config")]
    pub(super) method_config: Option<Vec<Entry>>,
    #[serde(alias = "retry_throttling")]
    pub(super) retry_throttling: Option<Throttling>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a `methodConfig` object")]
pub(super) struct Entry {
    pub(super) name: Option<Vec<Name>>,
    pub(super) timeout: Option<Seconds>,
    #[serde(alias = "retry_policy")]
    pub(super) retry_policy: Option<Retry>,
    #[serde(alias = "hedging_policy")]
    pub(super) hedging_policy: Option<Hedging>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a `service` and a `method`")]
pub(super) struct Name {
    pub(super) service: Option<String>,
    pub(super) method: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a `retryPolicy` object")]
pub(super) struct Retry {
    #[serde(alias = "max_attempts")]
    pub(super) max_attempts: Option<Attempts>,
    #[serde(alias = "initial_backoff")]
    pub(super) initial_backoff: Option<Seconds>,
    #[serde(alias = "max_backoff")]
    pub(super) max_backoff: Option<Seconds>,
    #[serde(alias = "backoff_multiplier")]
    pub(super) backoff_multiplier: Option<Positive>,
    #[serde(alias = "retryable_status_codes")]
    pub(super) retryable_status_codes: Option<Vec<Code>>,
    #[serde(alias = "per_attempt_recv_timeout")]
    pub(super) per_attempt_recv_timeout: Option<Seconds>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a `hedgingPolicy` object")]
pub(super) struct Hedging {
    #[serde(alias = "max_attempts")]
    pub(super) max_attempts: Option<Attempts>,
    #[serde(alias = "hedging_delay")]
    pub(super) hedging_delay: Option<Seconds>,
    #[serde(alias = "non_fatal_status_codes")]
    pub(super) non_fatal_status_codes: Option<Vec<Code>>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a `retryThrottling` object")]
pub(super) struct Throttling {
    #[serde(alias = "max_tokens")]
    pub(super) max_tokens: Positive,
    #[serde(alias = "token_ratio")]
    pub(super) token_ratio: Positive,
}

/// Declares a type that is read from any JSON value, and what is said of one that does not fit.
macro_rules! scalar {
    ($name:ident($type:ty), $expected:literal, $read:expr) => {
        #[derive(Clone, Copy, Debug, Deserialize)]
        #[serde(try_from = "Value")]
        pub(super) struct $name(pub(super) $type);

        impl TryFrom<Value> for $name {
            type Error = String;

            fn try_from(value: Value) -> Result<Self, String> {
                let read: fn(&Value) -> Option<$type> = $read;
                read(&value).map(Self).ok_or_else(|| format!("{value} is not {}", $expected))
            }
        }
    };
}

scalar!(Seconds(Duration), "a duration in seconds, such as \"0.5s\"", |value| {
    let seconds = value.as_str()?.trim().strip_suffix('s')?.trim().parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok()
});

scalar!(Positive(f64), "a number above 0 and up to 1000", |value| {
    number(value).filter(|&number| number > 0.0 && number <= 1000.0)
});

scalar!(Attempts(u32), "a whole number of attempts, from 1", |value| {
    number(value).filter(|&number| number >= 1.0 && number.fract() == 0.0).map(|whole| whole as u32)
});

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}
