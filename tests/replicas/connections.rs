//! Connections that are dead or silent, while a new one would work.

use futures_util::future::join_all;
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::Layer;
use tower_steady::{Outcome, OutcomeExt, Policy, http::Body};

use crate::support::{Loss, NAME, READ, Replica, TRANSPORTS, ms, policy, resolved};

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

#[tokio::test(flavor = "multi_thread")]
async fn a_shared_hyper_clients_lost_connections_use_up_no_read_and_repeat_no_write() {
    for (loss, http2) in [(Loss::Reset, false), (Loss::Silent, true)] {
        let replica = Replica::start(None).await;
        let policy = Policy::new("orders").deadline(ms(8_000)).attempt_timeout(ms(1_000));
        let transport = Client::builder(TokioExecutor::new()).http2_only(http2).build_http();
        let client = policy.build().unwrap().layer(transport);
        let call = async |method| {
            let uri = format!("http://{NAME}:{}/", replica.address.port());
            let request = Request::builder().method(method).uri(uri).body(Body::empty());
            client.send(request.unwrap()).await.report()
        };
        join_all((0..6).map(|_| call("GET"))).await;
        replica.lose_connections(loss).await;

        if loss == Loss::Reset {
            let write = call("POST").await;
            assert_eq!((write.outcome.is_unknown(), write.attempts), (true, 1));
        }
        let read = call("GET").await;
        assert_eq!(read.outcome, Outcome::Succeeded, "{loss:?}: {read}");
    }
}
