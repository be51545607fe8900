//! The kinds of value that the gateway's own fields have.

use std::{env, fmt, time::Duration};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, Error, SeqAccess, Visitor},
};
use tower_steady::BoxError;

/// A field's name, and what is wrong with it.
pub(crate) type FieldError = (&'static str, BoxError);

/// A wildcard or a query would be taken literally, and silently match nothing.
pub(crate) fn check_path(path: &str) -> Result<(), BoxError> {
    let is_special = |it: char| it.is_whitespace() || it.is_control() || "*{?".contains(it);
    if path.starts_with('/') && !path.contains(is_special) {
        return Ok(());
    }
    Err("must be a path such as \"/v1\", with no wildcard or query".into())
}

/// A duration that may be zero, written with its unit.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct AnyDuration(#[serde(with = "humantime_serde")] Duration);

impl<'de> Deserialize<'de> for AnyDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // The longest duration. Timers overflow on much more.
        const DECADE: Duration = Duration::from_secs(3_653 * 86_400);
        match humantime_serde::deserialize(deserializer) {
            Ok(wait) => Ok(Self(DECADE.min(wait))),
            Err(_) => Err(D::Error::custom("must be a duration with its unit, such as \"30s\"")),
        }
    }
}

impl From<AnyDuration> for Duration {
    fn from(wait: AnyDuration) -> Self {
        wait.0
    }
}

/// A duration above zero.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct PositiveDuration(AnyDuration);

impl<'de> Deserialize<'de> for PositiveDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match AnyDuration::deserialize(deserializer)? {
            AnyDuration(Duration::ZERO) => Err(D::Error::custom("must be above zero")),
            wait => Ok(Self(wait)),
        }
    }
}

impl From<PositiveDuration> for Duration {
    fn from(span: PositiveDuration) -> Self {
        span.0.into()
    }
}

/// One name, or a list of them.
#[derive(Serialize)]
pub(crate) struct NameList(Vec<String>);

impl NameList {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|name| name.trim())
    }
}

impl<'de> Deserialize<'de> for NameList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NamesVisitor)
    }
}

struct NamesVisitor;

impl<'de> Visitor<'de> for NamesVisitor {
    type Value = NameList;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a name in quotes, or a list of them")
    }

    fn visit_str<E: Error>(self, name: &str) -> Result<NameList, E> {
        Ok(NameList(vec![name.into()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, names: A) -> Result<NameList, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(names)).map(NameList)
    }
}

/// Text that may hold a credential, with each `${NAME}` filled in from the environment. It is
/// neither `Debug` nor `Serialize`, so it is never printed.
pub(crate) struct Secret(pub(crate) String);

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(SecretVisitor)
    }
}

struct SecretVisitor;

impl Visitor<'_> for SecretVisitor {
    type Value = Secret;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text in quotes")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Secret, E> {
        expand(text).map(Secret).map_err(E::custom)
    }

    /// serde's own message would quote the number.
    fn visit_i64<E: Error>(self, _: i64) -> Result<Secret, E> {
        Err(E::custom("must be text in quotes"))
    }
}

/// Only `${NAME}` is special, so a password may hold a `$`.
fn expand(text: &str) -> Result<String, String> {
    let mut pieces = text.split("${");
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let is_name = |name: &str| {
            !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
        };
        let (name, rest) = (piece.split_once('}').filter(|(name, _)| is_name(name)))
            .ok_or("`${` must be followed by a variable's name and `}`")?;
        let value = env::var(name).unwrap_or_default();
        // A value that was read from a file often ends in a line break.
        let value = value.trim_end_matches(['\r', '\n']);
        if value.is_empty() {
            return Err(format!("the environment variable {name} is unset, empty or not UTF-8"));
        }
        expanded.extend([value, rest]);
    }
    Ok(expanded)
}
