//! One impatient caller cannot close a budget that all callers share.

use std::{future::pending, time::Duration};

use axum::Router;
use http::Method;
use tower::ServiceExt;
use tower_steady::{CallOptions, Policy, budget::Health};

use crate::support::{Dependency, inbound, ms, policy, request};

/// A dependency that hangs, `hops` services further on.
fn hanging(first: Policy, hops: usize, latency: Duration) -> Dependency {
    let mut server = Router::new().fallback(pending::<()>).layer(inbound());
    for _ in 0..hops {
        server = Dependency::far(policy("next"), server, latency).relay().layer(inbound());
    }
    Dependency::far(first, server, latency)
}

fn health(dependency: &Dependency) -> Health {
    dependency.stack.budget().snapshot().health
}

#[tokio::test(start_paused = true)]
async fn a_callers_short_deadline_never_counts_against_a_dependency() {
    let policies = [
        policy("slow"),
        policy("slow").deadline(ms(5_000)).attempt_timeout(ms(2_000)),
        Policy::new("external").deadline(ms(5_000)),
    ];
    for (policy, hops, latency) in itertools::iproduct!(policies, [0, 1, 3, 8], [0, 1]) {
        for asked in ["0.5", "1", "2", "3", "4", "5", "8", "13", "20", "50", "300", "1900"] {
            let slow = hanging(policy.clone(), hops, ms(latency));
            let server = slow.clone().relay().layer(inbound());
            for _ in 0..12 {
                let call = request(Method::GET, &[("request-timeout-ms", asked)]);
                assert_eq!(server.clone().oneshot(call).await.unwrap().status(), 504);
            }
            assert_eq!(health(&slow), Health::Healthy, "{asked} ms, {hops} hops of {latency} ms");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_deadline_on_one_call_does_not_count_either() {
    let slow = hanging(policy("slow").deadline(ms(5_000)), 0, ms(1));
    for _ in 0..12 {
        let mut call = request(Method::GET, &[]);
        call.extensions_mut().insert(CallOptions::new().deadline(ms(100)));
        _ = slow.send(call).await;
    }
    assert_eq!(health(&slow), Health::Healthy);
}

#[tokio::test(start_paused = true)]
async fn a_dependencys_own_limits_do_count() {
    for policy in [policy("slow").deadline(ms(100)), policy("slow").attempt_timeout(ms(100))] {
        let slow = hanging(policy, 1, ms(1));
        let server = slow.clone().relay().layer(inbound());
        for _ in 0..12 {
            let call = request(Method::GET, &[("request-timeout-ms", "1000")]);
            server.clone().oneshot(call).await.unwrap();
        }
        assert_ne!(health(&slow), Health::Healthy);
    }
}
