//! What the public port and the admin port share.

use std::{
    path::Path,
    sync::{
        Arc, PoisonError, RwLock, RwLockReadGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tower_steady::{BoxError, Registry};

use crate::{access_log::AccessLog, config::Config, dedupe::Stores, metrics, routes::Routes};

pub(crate) struct Gateway {
    pub(crate) registry: Registry,
    pub(crate) log: Arc<AccessLog>,
    /// Replaced whole on a reload. A request under way keeps the stack that it started with.
    routes: RwLock<Arc<Routes>>,
    bare: bool,
    stopping: AtomicBool,
}

impl Gateway {
    pub(crate) async fn start(
        config: Config,
        stores: &mut Stores,
        bare: bool,
    ) -> Result<Arc<Self>, BoxError> {
        let registry = Registry::new();
        let routes =
            RwLock::new(Arc::new(Routes::new(config, None, &registry, stores, bare).await?));
        Ok(Arc::new(Self {
            registry,
            log: AccessLog::start(),
            routes,
            bare,
            stopping: false.into(),
        }))
    }

    /// The routes, for a moment: a reload waits for this guard.
    pub(crate) fn read_routes(&self) -> RwLockReadGuard<'_, Arc<Routes>> {
        self.routes.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn routes(&self) -> Arc<Routes> {
        self.read_routes().clone()
    }

    /// Reads `file` again. If anything is wrong with it, the old settings stay.
    pub(crate) async fn reload(&self, file: &Path, stores: &mut Stores) {
        let result = self.replace_routes(file, stores).await;
        metrics::count_reload(result.is_ok());
        match result {
            Ok(()) => tracing::info!("reloaded {}", file.display()),
            Err(error) => tracing::error!("keeping the old settings: {error}"),
        }
    }

    async fn replace_routes(&self, file: &Path, stores: &mut Stores) -> Result<(), BoxError> {
        let (config, old) = (Config::load(file)?, self.routes());
        config.check_reloadable(&old.config)?;
        let routes = Routes::new(config, Some(&old), &self.registry, stores, self.bare).await?;
        *self.routes.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(routes);
        Ok(())
    }

    pub(crate) fn begin_stopping(&self) {
        self.stopping.store(true, Relaxed);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }
}
