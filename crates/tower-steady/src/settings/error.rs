use std::fmt;

use tower_steady_core::ConfigError;

/// Settings that were refused. It reads `FILE:LINE: FIELD: PROBLEM`, less any part that does not
/// apply, and never quotes the file's line, which may hold a credential.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingsError {
    pub(super) file: Option<String>,
    pub(super) line: Option<usize>,
    pub(super) field: Vec<String>,
    pub(super) problem: String,
}

impl SettingsError {
    pub(super) fn new(field: &[&str], problem: impl fmt::Display) -> Self {
        let field = field.iter().map(|&key| key.into()).collect();
        Self { file: None, line: None, field, problem: problem.to_string() }
    }

    /// Puts the field inside `table`.
    pub(crate) fn under(mut self, table: &[&str]) -> Self {
        self.field.splice(..0, table.iter().map(|&key| key.into()));
        self
    }

    /// The line at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// The field at fault, as TOML would write it: `dependency.payments.budget.ratio`.
    pub fn field(&self) -> String {
        let is_bare = |key: &str| {
            !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
        };
        let written = |key: &String| if is_bare(key) { key.clone() } else { format!("{key:?}") };
        self.field.iter().map(written).collect::<Vec<_>>().join(".")
    }
}

impl From<ConfigError> for SettingsError {
    fn from(error: ConfigError) -> Self {
        Self::new(&error.setting().split('.').collect::<Vec<_>>(), error)
    }
}

impl fmt::Display for SettingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}:{line}: ")?,
            (Some(file), None) => write!(f, "{file}: ")?,
            (None, _) => {}
        }
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field())?;
        }
        f.write_str(&self.problem)
    }
}

impl std::error::Error for SettingsError {}
