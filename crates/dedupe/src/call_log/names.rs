//! What the names of two calls say about them.

use std::fmt;

/// The names of the steps around a call, from the outermost, and then its own if it has one.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct NamePath {
    names: Vec<String>,
    has_own_name: bool,
}

impl NamePath {
    /// The path of a call that is made in this step.
    pub(super) fn join(&self, name: Option<&String>) -> Self {
        let names = self.names.iter().chain(name).cloned().collect();
        Self { names, has_own_name: name.is_some() }
    }

    pub(super) fn names(&self) -> &[String] {
        &self.names
    }

    /// Whether the user gave the two calls different names. A call with no name never counts as
    /// differently named.
    pub(super) fn differs_from(&self, other: &Self) -> bool {
        self.names.iter().zip(&other.names).any(|(own, other)| own != other)
    }

    /// Whether `other` has this call's name, or is inside a step that has it.
    pub(super) fn is_alternative_of(&self, other: &Self) -> bool {
        self.has_own_name && other.names.starts_with(&self.names)
    }

    /// The call's name as listings and errors show it. `label` is used if the call has no name.
    pub(super) fn title(&self, label: &str) -> String {
        match (self.has_own_name, self.names.is_empty()) {
            (true, _) => self.to_string(),
            (false, true) => label.into(),
            (false, false) => format!("{self} / {label}"),
        }
    }
}

impl fmt::Display for NamePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.names.join(" / "))
    }
}
