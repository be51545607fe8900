//! The histograms of calls and attempts.

use std::time::Duration;

use http::Request;
use tower::{Layer, ServiceExt};
use tower_steady::http::Body;
use tower_steady_test::Fault;

use crate::support::{HANG, keyed_policy, ms, recorder, scripted};

#[tokio::test(start_paused = true)]
async fn a_call_is_timed_with_its_waits_and_each_attempt_without() {
    let recorder = recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let stack = keyed_policy("bank").deadline(ms(5_000)).build().unwrap();
    let busy = Fault::retry_after(503, Duration::from_secs(2));
    for script in [vec![], vec![busy], vec![HANG]] {
        let request = Request::post("/").body(Body::empty()).unwrap();
        _ = stack.layer(scripted(script)).oneshot(request).await;
    }

    let page = recorder.handle().render();
    let read = |series: &str| -> f64 {
        let start = format!("steady_{series}{{dependency=\"bank\"}} ");
        page.lines().find_map(|line| line.strip_prefix(&start)).expect(series).parse().unwrap()
    };
    assert_eq!(read("call_duration_seconds_count"), 3.0);
    assert_eq!(read("attempt_duration_seconds_count"), 4.0);
    assert!((7.0..7.3).contains(&read("call_duration_seconds_sum")), "{page}");
    assert!((5.0..5.1).contains(&read("attempt_duration_seconds_sum")), "{page}");
}

#[tokio::test(start_paused = true)]
async fn every_success_is_a_sample() {
    let recorder = recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let client = keyed_policy("bank").build().unwrap().layer(scripted(vec![]));
    for _ in 0..1_000 {
        client.clone().oneshot(Request::post("/").body(Body::empty()).unwrap()).await.unwrap();
    }

    let page = recorder.handle().render();
    for series in ["call", "attempt"] {
        let line = format!("steady_{series}_duration_seconds_count{{dependency=\"bank\"}} 1000\n");
        assert!(page.contains(&line), "{page}");
    }
}
