//! Dependencies described in a file.
//!
//! [`Settings`] reads `[dependency.NAME]` tables from TOML, and a [`Registry`](crate::Registry)
//! makes their stacks. A [`Dependency`] can also be read from any other serde format.
//!
//! For JSON or YAML, deserialize a `BTreeMap<String, Dependency>` and give it to the registry. Its
//! checks then name the field but no line. A TOML file may have a byte-order mark or CRLF.
//!
//! These contradictions are refused: a deadline longer than the dedupe window, `keyed` with no
//! window, an attempt timeout longer than the deadline in the same table, a hedge with one attempt,
//! and a backoff cap below its base. `hedge.percentile` is from 50 to below 100.
//!
//! # A gRPC service config
//!
//! A relative `service_config` path starts from the TOML file's folder, or for any other format from
//! the working directory. That file may have 4 MiB, and is read again at each reload.
//!
//! For a method that it lists for retry or hedging, its policy replaces the dependency's attempts and
//! backoff. A route that sets `attempt_timeout`, `max_attempts`, `backoff` or `hedge` replaces that
//! policy in turn. `budget.ratio` and `budget.reserve` each come before `retryThrottling`.

mod dependency;
mod error;
mod fields;
mod source;
mod values;

use std::{collections::BTreeMap, fmt, path::Path};

use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned};
use toml::de::DeValue;

pub use self::{dependency::Dependency, error::SettingsError};
use self::{
    fields::{read, split},
    source::Source,
};

/// A TOML file of dependencies, read and checked.
///
/// An application can keep fields of its own in the same file: `App` at the top, and `Extra` in
/// each dependency's table. A field that belongs to nobody is an error.
///
/// ```
/// use tower_steady::settings::{NoFields, Settings};
///
/// #[derive(serde::Deserialize)]
/// struct Address {
///     url: String,
/// }
///
/// let text = r#"[dependency.payments]
/// url = "http://127.0.0.1:7001"
/// deadline = "5s"
/// dedupe_window = "24h"
/// "#;
/// let settings = Settings::<NoFields, Address>::parse("app.toml", text)?;
/// assert_eq!(settings.extras["payments"].url, "http://127.0.0.1:7001");
///
/// let refused = Settings::<NoFields, Address>::parse("app.toml", &text.replace("24h", "1s"));
/// assert_eq!(
///     refused.unwrap_err().to_string(),
///     "app.toml:3: dependency.payments.deadline: `deadline` (5s) is longer than `dedupe_window` (1s)",
/// );
/// # Ok::<_, tower_steady::settings::SettingsError>(())
/// ```
pub struct Settings<App = NoFields, Extra = NoFields> {
    /// The application's fields at the top of the file.
    pub app: App,
    /// The dependencies, by name.
    pub dependencies: BTreeMap<String, Dependency>,
    /// The application's fields in each dependency's table, by name.
    pub extras: BTreeMap<String, Extra>,
    source: Source,
}

/// For an application with no fields of its own in the [`Settings`].
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct NoFields {}

impl<App: DeserializeOwned, Extra: DeserializeOwned> Settings<App, Extra> {
    /// Reads the file at `path`, which is UTF-8 and at most 4 MiB.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, or as [`parse`](Self::parse).
    pub fn load(path: impl AsRef<Path>) -> Result<Self, SettingsError> {
        Self::from_source(Source::load(path.as_ref())?, path.as_ref())
    }

    /// Reads `text` as if it were in `file`, which errors name and relative paths start from.
    ///
    /// # Errors
    ///
    /// Names the line and field of the first unknown field, bad value or contradiction.
    pub fn parse(file: &str, text: &str) -> Result<Self, SettingsError> {
        let source = Source { file: file.into(), text: text.into() };
        Self::from_source(source.within_limit()?, file.as_ref())
    }

    fn from_source(source: Source, path: &Path) -> Result<Self, SettingsError> {
        let (mut dependencies, mut extras) = (BTreeMap::new(), BTreeMap::new());
        let root = source.parse()?;
        let root = toml::Spanned::new(root.span(), DeValue::Table(root.into_inner()));
        let (ours, app) = split::<App>(&source, root, &["dependency"])?;
        for (_, tables) in source.table(ours)? {
            for (name, table) in source.table(tables)? {
                let name = name.into_inner().into_owned();
                let (ours, extra) = split::<Extra>(&source, table, fields::dependency())?;
                let dependency = read::<Dependency>(&source, ours)?.written_in(path);
                _ = dependency.check(&name).map_err(|error| source.locate(error))?;
                extras.insert(name.clone(), extra);
                dependencies.insert(name, dependency);
            }
        }
        Ok(Self { app, dependencies, extras, source })
    }
}

impl<App, Extra> Settings<App, Extra> {
    /// An error for the application's own checks, with the line of `field`, such as
    /// `["dependency", "payments", "url"]`. A field that is not set takes its table's line.
    pub fn error(&self, field: &[&str], problem: impl fmt::Display) -> SettingsError {
        self.source.locate(SettingsError::new(field, problem))
    }
}

/// Writes what was read, in the shape of the file.
impl<App: Serialize, Extra: Serialize> Serialize for Settings<App, Extra> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Table<Theirs, Ours> {
            #[serde(flatten)]
            theirs: Theirs,
            #[serde(flatten)]
            ours: Ours,
        }
        let tables = self.dependencies.iter();
        let tables =
            tables.map(|(name, ours)| (name, Table { theirs: self.extras.get(name), ours }));
        let ours = BTreeMap::from([("dependency", BTreeMap::from_iter(tables))]);
        Table { theirs: &self.app, ours }.serialize(serializer)
    }
}

/// Leaves out the application's fields, which may hold credentials.
impl<App, Extra> fmt::Debug for Settings<App, Extra> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").field("dependencies", &self.dependencies).finish_non_exhaustive()
    }
}
