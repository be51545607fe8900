//! What an operator's log shows of an overload.

use std::iter;

use http::Request;
use tokio::time::sleep;
use tower::{Layer, ServiceExt};
use tower_steady::{Policy, http::Body};
use tower_steady_test::Fault;

use crate::support::{Tracing, ms, scripted};

#[tokio::test(start_paused = true)]
async fn an_overload_of_hundreds_of_calls_is_one_line_and_its_end_another() {
    let tracing = Tracing::start();
    let script = iter::repeat_n(Fault::status(429), 200);
    let client = Policy::new("overloaded").seeded(1).build().unwrap().layer(scripted(script));
    for _ in 0..400 {
        client.clone().oneshot(Request::new(Body::empty())).await.unwrap();
        sleep(ms(10)).await;
    }

    let log = tracing.log();
    let lines = log.lines().filter(|line| line.contains(r#"dependency="overloaded""#));
    let events = lines.filter(|line| !line.ends_with(": new") && !line.contains(": close "));
    let shown: Vec<_> = events.filter(|line| !line.contains("DEBUG")).collect();
    let [closed, reopened] = shown[..] else { panic!("{shown:#?}") };
    assert!(closed.contains("WARN") && closed.contains(r#"health="shedding""#), "{closed}");
    assert!(reopened.contains("INFO") && reopened.contains("retry budget reopened"), "{reopened}");
}
