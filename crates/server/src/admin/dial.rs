//! `/dial`, which turns retries down in an incident.

use http::{Method, StatusCode};
use serde_json::{Value, json};
use tower_steady_budget::{Budget, Dial};

use super::Problem;

/// Reads or turns the dial called `name`, or all of them.
pub(super) fn serve(
    budgets: &[(String, Budget)],
    method: &Method,
    name: Option<&str>,
    body: &[u8],
) -> Result<Value, Problem> {
    let name = name.map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
    let chosen = || budgets.iter().filter(|(it, _)| name.as_ref().is_none_or(|name| name == it));
    if chosen().next().is_none() && name.is_some() {
        return Err(Problem::not_found("no dial has that name"));
    }
    let setting = str::from_utf8(body).unwrap_or_default().trim();
    for (dependency, budget) in chosen().filter(|_| method != Method::GET) {
        turn(budget.dial(), method, setting)?;
        tracing::warn!(dependency, %method, "an operator turned a dial");
    }
    let states = chosen().map(|(name, budget)| {
        let now = budget.snapshot();
        let health = now.health.as_str();
        (name, json!({ "ratio": now.ratio, "switched_off": now.switched_off, "health": health }))
    });
    Ok(states.collect())
}

fn turn(dial: &Dial, method: &Method, setting: &str) -> Result<(), Problem> {
    match *method {
        Method::DELETE => dial.reset(),
        Method::PUT if setting == "off" => dial.switch_off(),
        Method::PUT if setting.parse().is_ok_and(|ratio| dial.limit_ratio(ratio).is_ok()) => {
            dial.switch_on();
        }
        Method::PUT => {
            let detail = "the body must be `off`, or a ratio from 0 to 1000 such as 0.05";
            return Err(Problem::bad_request(detail));
        }
        _ => return Err(Problem(StatusCode::METHOD_NOT_ALLOWED, "use GET, PUT or DELETE".into())),
    }
    Ok(())
}
