//! The values and small tables inside a dependency's.

use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use tower_steady_budget::BudgetBuilder;
use tower_steady_core::{ConfigError, Safety};
use tower_steady_retry::{Backoff, Hedge, Jitter, RateLimit};

/// A duration, such as `"1m 30s"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Text", into = "String")]
pub(super) struct DurationSetting(pub(super) Duration);

/// A duration, or `"none"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Text", into = "String")]
pub(super) struct OptionalDuration(pub(super) Option<Duration>);

impl OptionalDuration {
    pub(super) fn or_forever(self) -> Duration {
        self.0.unwrap_or(Duration::MAX)
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a duration in quotes and with its unit, such as \"5s\"")]
enum Text {
    Quoted(String),
}

impl TryFrom<Text> for DurationSetting {
    type Error = String;

    fn try_from(Text::Quoted(text): Text) -> Result<Self, String> {
        let parsed = humantime::parse_duration(&text);
        parsed.map(Self).map_err(|error| format!("{text:?} is not a duration: {error}"))
    }
}

impl TryFrom<Text> for OptionalDuration {
    type Error = String;

    fn try_from(text: Text) -> Result<Self, String> {
        let Text::Quoted(word) = &text;
        Ok(Self(if word == "none" { None } else { Some(DurationSetting::try_from(text)?.0) }))
    }
}

impl From<DurationSetting> for String {
    fn from(DurationSetting(duration): DurationSetting) -> Self {
        humantime::format_duration(duration).to_string()
    }
}

impl From<OptionalDuration> for String {
    fn from(OptionalDuration(limit): OptionalDuration) -> Self {
        limit.map_or_else(|| "none".into(), |duration| DurationSetting(duration).into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table such as `{ base = \"100ms\" }`")]
pub(super) struct BackoffTable {
    base: Option<DurationSetting>,
    cap: Option<DurationSetting>,
    multiplier: Option<f64>,
    jitter: Option<JitterName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum JitterName {
    Full,
    Decorrelated,
    Narrow,
}

impl BackoffTable {
    pub(super) fn over(self, inherited: Backoff) -> Backoff {
        Backoff {
            base: self.base.map_or(inherited.base, |base| base.0),
            cap: self.cap.map_or(inherited.cap, |cap| cap.0),
            multiplier: self.multiplier.unwrap_or(inherited.multiplier),
            jitter: self.jitter.map_or(inherited.jitter, |jitter| match jitter {
                JitterName::Full => Jitter::Full,
                JitterName::Decorrelated => Jitter::Decorrelated,
                JitterName::Narrow => Jitter::Narrow,
            }),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table such as `{ after = \"50ms\" }`")]
pub(super) struct HedgeTable {
    after: Option<OptionalDuration>,
    percentile: Option<f64>,
}

impl HedgeTable {
    pub(super) fn hedge(self) -> Result<Option<Hedge>, ConfigError> {
        let one = self.after.is_some() != self.percentile.is_some();
        ConfigError::check(one, "hedge", "takes either `after` or `percentile`")?;
        let after = self.after.and_then(|after| after.0);
        Ok(after.map(Hedge::after).or(self.percentile.map(Hedge::at_percentile)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table such as `{ ratio = 0.2 }`")]
pub(super) struct BudgetTable {
    ratio: Option<f64>,
    reserve: Option<u32>,
    max_in_flight: Option<u32>,
    max_waiting: Option<u32>,
    breaker: Option<bool>,
    adaptive_limit: Option<bool>,
}

impl BudgetTable {
    pub(super) fn over(self, inherited: BudgetBuilder) -> BudgetBuilder {
        let budget = self.ratio.into_iter().fold(inherited, BudgetBuilder::ratio);
        let budget = self.reserve.into_iter().fold(budget, BudgetBuilder::reserve);
        let budget = self.max_in_flight.into_iter().fold(budget, BudgetBuilder::max_in_flight);
        let budget = self.max_waiting.into_iter().fold(budget, BudgetBuilder::max_waiting);
        let budget = self.adaptive_limit.into_iter().fold(budget, BudgetBuilder::adaptive_limit);
        self.breaker.into_iter().fold(budget, BudgetBuilder::breaker)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table such as `{ per_request = \"1 MiB\" }`")]
pub(super) struct ReplayTable {
    pub(super) per_request: Option<ByteSize>,
    pub(super) total: Option<ByteSize>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table such as `{ calls = 50, per = \"1s\" }`")]
pub(super) struct RateLimitTable {
    calls: u32,
    per: DurationSetting,
    burst: Option<u32>,
    pub(super) header: Option<String>,
}

impl RateLimitTable {
    pub(super) fn limit(&self) -> Result<RateLimit, ConfigError> {
        RateLimit::new(self.calls, self.per.0)?.with_burst(self.burst.unwrap_or(1))
    }
}

pub(super) fn bytes(size: ByteSize) -> usize {
    size.0.try_into().unwrap_or(usize::MAX)
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum SafetyName {
    Read,
    Repeatable,
    Write,
}

impl From<SafetyName> for Safety {
    fn from(name: SafetyName) -> Self {
        match name {
            SafetyName::Read => Self::Read,
            SafetyName::Repeatable => Self::Repeatable,
            SafetyName::Write => Self::Write,
        }
    }
}
