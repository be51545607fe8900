//! The library's settings of a dependency that the gateway must act on too.

use std::{collections::BTreeMap, iter, time::Duration};

use serde::Deserialize;
use tower_steady::settings::Dependency;

/// A dependency's table, or one of its routes. The library has checked every field.
#[derive(Deserialize)]
pub(crate) struct DeclaredRules {
    deadline: Option<String>,
    idle_timeout: Option<String>,
    dedupe_window: Option<String>,
    safety: Option<String>,
    keyed: Option<bool>,
    #[serde(default)]
    route: BTreeMap<String, Self>,
}

impl DeclaredRules {
    pub(super) fn of(dependency: &Dependency) -> Self {
        let fields = serde_json::to_value(dependency).and_then(serde_json::from_value);
        fields.expect("these fields are written as they are in the file")
    }

    pub(crate) fn dedupe_window(&self) -> Option<Duration> {
        humantime::parse_duration(self.dedupe_window.as_ref()?).ok()
    }

    pub(super) fn longest_deadline(&self) -> Option<Duration> {
        self.tables().filter_map(|it| humantime::parse_duration(it.deadline.as_ref()?).ok()).max()
    }

    pub(super) fn sets_idle_timeout(&self) -> bool {
        self.tables().any(|table| table.idle_timeout.is_some())
    }

    /// The paths of the routes that decide whether a request may be repeated.
    pub(crate) fn safety_paths(&self) -> impl Iterator<Item = &str> {
        self.paths(|route| route.safety.is_some() || route.keyed.is_some())
    }

    /// The paths of the routes on which the dependency ignores keys.
    pub(crate) fn unkeyed_paths(&self) -> impl Iterator<Item = &str> {
        self.paths(|route| route.keyed == Some(false))
    }

    fn paths(&self, is_wanted: fn(&Self) -> bool) -> impl Iterator<Item = &str> {
        let wanted = self.route.iter().filter(move |(_, route)| is_wanted(route));
        wanted.filter_map(|(pattern, _)| pattern.split_whitespace().next_back())
    }

    fn tables(&self) -> impl Iterator<Item = &Self> {
        iter::once(self).chain(self.route.values())
    }
}
