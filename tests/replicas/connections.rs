//! Connections that are dead or silent, while a new one would work.

use futures_util::future::join_all;
use tower_steady::Outcome;

use crate::support::{Loss, READ, Replica, TRANSPORTS, ms, policy, resolved};

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_does_not_go_back_to_an_endpoints_lost_connections() {
    for transport in TRANSPORTS {
        for loss in [Loss::Silent, Loss::Reset] {
            let replica = Replica::start(None).await;
            let policy = policy(&resolved("http", vec![replica.address]).await);
            let client = transport.client(policy.attempt_timeout(ms(1_000)));
            join_all((0..6).map(|_| client(READ))).await;
            replica.lose_connections(loss).await;

            let report = client(READ).await;
            assert_eq!(report.outcome, Outcome::Succeeded, "{transport:?} {loss:?}: {report}");
        }
    }
}
