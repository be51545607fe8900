//! A setting that may hold a credential, and may name environment variables as `${NAME}`.

use std::{env, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, Visitor},
};

/// Text with its variables filled in. It is neither `Debug` nor `Serialize`, so it is never printed.
pub(crate) struct Secret(pub(crate) String);

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Text)
    }
}

struct Text;

impl Visitor<'_> for Text {
    type Value = Secret;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text in quotes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Secret, E> {
        expand(text).map(Secret).map_err(E::custom)
    }

    /// serde's own message would quote the number.
    fn visit_i64<E: de::Error>(self, _: i64) -> Result<Secret, E> {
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
