//! `/dial`, which turns retries down in an incident.

use http::{Method, StatusCode};
use serde_json::{Value, json};
use tower_steady_budget::{Budget, Dial};

use super::Problem;

/// A dial for each dependency, and one for all of them. Each budget obeys the stricter of its two.
#[derive(Clone, Default)]
pub(super) struct Dials {
    pub(super) all: Dial,
    pub(super) budgets: Vec<(String, Budget)>,
}

impl Dials {
    /// Reads or turns the dial called `name`, or the one for all.
    pub(super) fn serve(
        &self,
        method: &Method,
        name: Option<&str>,
        body: &[u8],
    ) -> Result<Value, Problem> {
        let name = name.map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
        let is_chosen = |(it, _): &&(String, Budget)| name.as_ref().is_none_or(|name| name == it);
        let chosen = || self.budgets.iter().filter(is_chosen);
        let dials: Vec<_> = match name {
            Some(_) => chosen().map(|(_, budget)| budget.dial()).collect(),
            None => vec![&self.all],
        };
        if dials.is_empty() {
            return Err(Problem::not_found("no dial has that name"));
        }
        if method != Method::GET {
            let setting = str::from_utf8(body).unwrap_or_default().trim();
            dials.into_iter().try_for_each(|dial| turn(dial, method, setting))?;
            tracing::warn!(dependency = name.as_deref(), %method, setting, "an operator turned a dial");
        }
        Ok(chosen().map(|(name, budget)| (name, describe(budget))).collect())
    }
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

fn describe(budget: &Budget) -> Value {
    let now = budget.snapshot();
    json!({
        "ratio": now.ratio,
        "switched_off": now.switched_off,
        "health": now.health.as_str(),
        "breaker_open": now.breaker_open,
        "calls": now.calls,
        "retries": now.retries,
        "available": now.available,
        "waiting": now.waiting,
        "in_flight": now.in_flight,
    })
}
