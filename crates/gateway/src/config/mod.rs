//! The settings file, read and checked.

mod declared;
mod top;
mod upstream;

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::Duration,
};

use ipnet::IpNet;
use tokio_rustls::TlsAcceptor;
use tower_steady::settings::{Dependency, SettingsError};

pub(crate) use self::{
    top::Top,
    upstream::{Forwarding, Upstream},
};
use crate::values::FieldError;

pub(crate) type Settings = tower_steady::settings::Settings<Top, Upstream>;

/// The least time that requests under way get after SIGTERM, unless `drain_timeout` is set.
const LEAST_DRAIN: Duration = Duration::from_secs(30);
/// What a keyed request may spend on its store, before and after its work.
const STORE_TIME: Duration = Duration::from_secs(10);

/// The file, checked, with the certificates that it names.
pub(crate) struct Config {
    pub(crate) settings: Settings,
    /// Where relative paths start.
    pub(crate) folder: PathBuf,
    pub(crate) tls: Option<TlsAcceptor>,
    pub(crate) trusted_proxies: Vec<IpNet>,
    /// As in `settings`, with a `url` that is a name moved into `urls`.
    pub(crate) dependencies: BTreeMap<String, Dependency>,
    pub(crate) forwarding: BTreeMap<String, Forwarding>,
}

impl Config {
    pub(crate) fn load(path: &Path) -> Result<Self, SettingsError> {
        let (settings, folder) = (Settings::load(path)?, path.parent().unwrap_or(path).to_owned());
        let (top, at_top) = (&settings.app, |error| locate(&settings, &[], error));
        top.check_admin().map_err(at_top)?;
        check_matches(&settings)?;
        let trusted_proxies = top.trusted_proxies().map_err(at_top)?;
        let identity = top.tls.as_ref().map(|files| files.identity(&folder));
        let tls = identity.transpose().map_err(at_top)?.map(|identity| identity.acceptor());

        let (mut dependencies, mut forwarding) = (settings.dependencies.clone(), BTreeMap::new());
        for ((name, upstream), dependency) in settings.extras.iter().zip(dependencies.values_mut())
        {
            if let Some(dedupe) = &upstream.dedupe {
                let at_dedupe = |error| locate(&settings, &["dependency", name, "dedupe"], error);
                dedupe.check(&folder).map_err(at_dedupe)?;
                dedupe.risk().inspect(|risk| tracing::warn!(dependency = name, "{risk}"));
            }
            let checked = upstream.forwarding(dependency, &folder, trusted_proxies.clone());
            let checked =
                checked.map_err(|error| locate(&settings, &["dependency", name], error))?;
            forwarding.insert(name.clone(), checked);
        }
        Ok(Self { settings, folder, tls, trusted_proxies, dependencies, forwarding })
    }

    /// Checks that this differs from `old` in nothing that needs a restart.
    pub(crate) fn check_reloadable(&self, old: &Self) -> Result<(), SettingsError> {
        let (new, old) = (&self.settings.app, &old.settings.app);
        let fixed = [
            ("listen", new.listen == old.listen),
            ("admin", new.admin == old.admin),
            ("max_connections", new.max_connections() == old.max_connections()),
        ];
        match fixed.into_iter().find(|(_, is_same)| !is_same) {
            Some((field, _)) => {
                Err(self.settings.error(&[field], "can only be changed by a restart"))
            }
            None => Ok(()),
        }
    }

    /// How long requests under way may take once the listener has closed. Unless it is set, it
    /// outlasts every limit in the file, since a keyed request that is cut short blocks its key.
    pub(crate) fn drain_timeout(&self) -> Duration {
        let deadlines = self.forwarding.values().filter_map(|it| it.declared.longest_deadline());
        let tables = self.settings.extras.values().filter_map(|it| it.dedupe.as_ref());
        let limits = deadlines.chain(tables.map(|table| table.work_limit() + STORE_TIME));
        self.settings.app.drain_timeout.map_or(limits.fold(LEAST_DRAIN, Duration::max), Into::into)
    }
}

/// Gives the error of a field in `table` its line. The field's name may have dots.
pub(crate) fn locate(settings: &Settings, table: &[&str], error: FieldError) -> SettingsError {
    let (field, problem) = error;
    settings.error(&Vec::from_iter(table.iter().copied().chain(field.split('.'))), problem)
}

/// Checks that no two dependencies take the same requests.
fn check_matches(settings: &Settings) -> Result<(), SettingsError> {
    if settings.extras.is_empty() {
        return Err(settings.error(&[], "there is no `[dependency.NAME]` table"));
    }
    let mut owners = HashMap::new();
    for (name, upstream) in &settings.extras {
        let located = |error| locate(settings, &["dependency", name], error);
        upstream.check_match().map_err(located)?;
        let mut hosts = upstream.hosts();
        hosts.resize(hosts.len().max(1), String::new());
        for host in hosts {
            if let Some(owner) =
                owners.insert((host, upstream.prefix()), name).filter(|&it| it != name)
            {
                let problem =
                    format!("is also the prefix of `{owner}`; give each its own prefix or `host`");
                return Err(located(("prefix", problem.into())));
            }
        }
    }
    Ok(())
}
