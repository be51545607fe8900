//! gRPC calls in a transactional operation.

use tonic::Code;
use tower_steady::{
    dedupe::Dedupe,
    once::{RunOnce, Task},
    store::SqliteStore,
};

use crate::support::*;

#[tokio::test]
async fn a_rerun_is_given_the_status_that_it_fell_back_from() {
    for decline in [fail(Code::FailedPrecondition), fail_after(0, Code::FailedPrecondition)] {
        let folder = tempfile::tempdir().unwrap();
        let store = SqliteStore::open(folder.path().join("test.db")).await.unwrap();
        let tasks = RunOnce::new(Dedupe::transactional(store), "orders", LONG).unwrap();
        let (script, task) = (Script::new([decline]), Task::new("acme", "k".parse().unwrap()));
        let client = script.client(policy());
        for commits in [false, true] {
            let handled = tasks.run(&task, async |_| {
                let declined = client.unary(POST, "card a".to_owned()).await.unwrap_err();
                assert_eq!(declined.code(), Code::FailedPrecondition);
                assert!(declined.message().contains("as scripted"));
                client.unary(POST, "card b".to_owned()).await?;
                if commits { Ok(()) } else { Err("the database is down".into()) }
            });
            assert_eq!(handled.await.into_result().is_ok(), commits);
        }
        let seen = script.seen();
        assert_eq!(
            Vec::from_iter(seen.iter().map(|it| &it.message)),
            ["card a", "card b", "card b"]
        );
        assert_eq!(seen[1].header("idempotency-key"), seen[2].header("idempotency-key"));
    }
}
