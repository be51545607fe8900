//! A gRPC status code, as service configs and settings write one.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tower_steady_wire::grpc::{CODE_NAMES, code_name};

/// Read from its number, or its name in any language's style: `NOT_FOUND`, `NotFound`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "&str")]
pub(crate) struct Code(pub(crate) u8);

impl TryFrom<Value> for Code {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let text = value.as_str().unwrap_or_default().trim();
        let (name, number) = (text.replace('_', ""), value.as_f64().or_else(|| text.parse().ok()));
        let found = (0..).zip(CODE_NAMES).find(|&(code, known): &(u8, _)| {
            known.replace('_', "").eq_ignore_ascii_case(&name) || number == Some(code.into())
        });
        let unknown = || format!("{value} is not the name or number of a gRPC status code");
        found.map(|(code, _)| Self(code)).ok_or_else(unknown)
    }
}

impl From<Code> for &str {
    fn from(Code(code): Code) -> Self {
        code_name(code)
    }
}
