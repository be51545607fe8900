//! The limits of the gateway, as a real process.

use std::{iter, time::Duration};

use axum::body::Body;
use tokio::{task::JoinSet, time::timeout};
use tower_steady_test::Fault;

use tower_steady_tests::client::DAY;

use crate::support::{Gateway, answering, client, fronting, header};

const MIB: usize = 1 << 20;
/// Each case takes a few seconds at most, so only a hang or quadratic work comes near this.
const TIME_CAP: Duration = Duration::from_secs(120);

fn check_memory(gateway: &Gateway, cap: usize) {
    if cfg!(target_os = "linux") {
        println!("a peak of {} MiB", gateway.peak_memory() / MIB);
        assert!(gateway.peak_memory() < cap);
    }
}

#[tokio::test]
async fn a_dependency_holds_4096_requests_and_the_rest_are_shed() {
    let stalled = answering("", iter::repeat(Fault::Stall(DAY)));
    let gateway = fronting(&stalled, "deadline = '1h'").await;
    // gRPC is HTTP/2 on both sides, so this needs few sockets. A connection takes 200 calls.
    let clients: Vec<_> = iter::repeat_with(|| client(true)).take(64).collect();
    let (mut clients, mut calls) = (clients.iter().cycle(), JoinSet::new());
    let floods = async {
        // One more than fits, and then twice as many again.
        for offered in [4_097].into_iter().chain([512; 16]) {
            for client in clients.by_ref().take(offered) {
                let head =
                    gateway.request("POST", "/a.B/C").header("content-type", "application/grpc");
                calls.spawn(client.request(head.body(Body::empty()).unwrap()));
            }
            while calls.len() > 4_096 {
                let shed = calls.join_next().await.unwrap().unwrap().unwrap();
                assert_eq!(header(&shed, "steady-problem"), "overloaded");
            }
        }
    };
    timeout(TIME_CAP, floods).await.unwrap();
    assert!(timeout(Duration::from_millis(200), calls.join_next()).await.is_err(), "too few held");
    check_memory(&gateway, 128 * MIB);
}

#[tokio::test]
async fn a_caller_may_ask_for_five_minutes() {
    let dependency = answering("", []);
    let gateway = fronting(&dependency, "internal = true").await;
    for (asked, granted) in [("290000".into(), 290_000), ("9".repeat(10_000), 300_000)] {
        let head = gateway.request("GET", "/").header("request-timeout-ms", asked);
        assert_eq!(timeout(TIME_CAP, gateway.send(head, ())).await.unwrap().status(), 200);
        let seen = dependency.seen().pop().unwrap();
        let told: u64 = seen.header("request-timeout-ms").unwrap().parse().unwrap();
        assert!((granted - 9_000..granted).contains(&told), "{told}");
    }
    check_memory(&gateway, 32 * MIB);
}
