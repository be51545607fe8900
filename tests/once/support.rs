use std::time::Duration;

use tower_steady::{
    BoxError,
    dedupe::{Dedupe, MemoryStore, Operation},
    once::{Handled, Reason, RunOnce, Task},
};

use crate::databases::Database;

pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const DAY: Duration = Duration::from_secs(86_400);

pub(crate) fn once<C: Send + 'static>(dedupe: Dedupe<C>) -> RunOnce<C> {
    RunOnce::new(dedupe, "test", 7 * DAY).unwrap()
}

pub(crate) fn leased() -> RunOnce {
    once(Dedupe::leased(MemoryStore::new()))
}

pub(crate) fn task(key: &str) -> Task {
    Task::new("acme", key.parse().unwrap())
}

pub(crate) async fn write<D: Database>(
    operation: Operation<D::Connection>,
    number: i64,
) -> Result<i64, BoxError> {
    let sql = format!("INSERT INTO effects VALUES ({number})");
    D::try_on(&mut *operation.transaction().await?, &sql).await?;
    Ok(number)
}

/// Work that must not be started.
pub(crate) async fn never<C>(_: Operation<C>) -> Result<i64, BoxError> {
    Ok(-1)
}

/// Such as `done 5`, `replayed 5`, `redeliver InProgress` or `aside Mismatch`.
pub(crate) fn summary<T: std::fmt::Debug>(handled: Handled<T>) -> String {
    let name = |reason: Reason| format!("{reason:?}").split('(').next().unwrap().to_owned();
    match handled {
        Handled::Acknowledge { result: Ok(value), replayed: false } => format!("done {value:?}"),
        Handled::Acknowledge { result: Ok(value), .. } => format!("replayed {value:?}"),
        Handled::Acknowledge { result: Err(lost), replayed: false } => format!("done, but {lost}"),
        Handled::Acknowledge { result: Err(lost), .. } => format!("replayed, but {lost}"),
        Handled::Redeliver { reason, .. } => format!("redeliver {}", name(reason)),
        Handled::SetAside(reason) => format!("aside {}", name(reason)),
    }
}
