//! The dashboard and the alert rules, on a real Prometheus.

use std::{fs, net::TcpListener, process::Stdio, time::Duration};

use futures_util::future::join_all;
use http::Request;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    process::Command,
    time::{sleep, timeout},
};
use tower_steady_examples::payments;
use tower_steady_test::{Fault, Proxy};

use crate::support::*;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operations");

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn the_alert_rules_pass_their_tests() {
    let mut promtool = Command::new("promtool");
    let output = promtool.args(["test", "rules", "alerts.test.yml"]).current_dir(FOLDER).output();
    let output = output.await.unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// The greatest value that `query` gives, once it gives any.
async fn greatest(prometheus: &str, query: &str) -> Option<f64> {
    let escaped = percent_encoding::utf8_percent_encode(query, percent_encoding::NON_ALPHANUMERIC);
    let request = Request::get(format!("http://{prometheus}/api/v1/query?query={escaped}"));
    let response = client(false).request(request.body(().into()).unwrap()).await.ok()?;
    let response = collect(response).await;
    assert_ne!(response.status(), 400, "{query}: {}", response.body());
    let answer: Value = serde_json::from_str(response.body()).ok()?;
    let series = answer["data"]["result"].as_array()?.iter();
    series.map(|series| series["value"][1].as_str().unwrap().parse().unwrap()).reduce(f64::max)
}

async fn wait_for(prometheus: &str, query: &str) {
    let positive = async {
        while !greatest(prometheus, query).await.is_some_and(|value| value > 0.0) {
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(PATIENCE, positive).await.unwrap_or_else(|_| panic!("no data for {query}"));
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn every_dashboard_query_has_data_after_an_outage() {
    let folder = TempDir::new().unwrap();
    let store = format!("sqlite://{}/payments.db", folder.path().display());
    let mut hop =
        Proxy::to_service(payments::app(&store, Duration::ZERO).await.unwrap().router, []);
    let gateway = fronting(&hop, "dedupe_window = \"24h\"\ndeadline = \"2s\"").await;
    let charge = || {
        let head = gateway.request("POST", "/v1/charges").header("authorization", "Bearer alice");
        gateway.send(
            head.header("content-type", "application/json"),
            r#"{"amount":5,"currency":"eur"}"#,
        )
    };

    let config = json!({
        "global": { "scrape_interval": "200ms", "evaluation_interval": "200ms" },
        "rule_files": [format!("{FOLDER}/alerts.yml")],
        "scrape_configs": [{ "job_name": "gateway", "static_configs": [{ "targets": [gateway.admin] }] }],
    });
    fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut command = Command::new("prometheus");
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address",
    ]);
    command.arg(&address).current_dir(&folder).stderr(Stdio::null()).kill_on_drop(true);
    let _prometheus = command.spawn().unwrap();
    charge().await;
    wait_for(&address, "steady_calls_total").await;

    hop.inject([Fault::DropReply]);
    assert_eq!(charge().await.status(), 201);
    hop.inject([const { Fault::DropReply }; 3]);
    assert_eq!(verdict(&charge().await).1, "unknown");
    hop.go_down().await;
    assert!(
        join_all((0..30).map(|_| charge())).await.iter().all(|response| response.status() == 502)
    );
    hop.come_up();
    assert_eq!(charge().await.status(), 201);
    wait_for(&address, r#"steady_calls_total{outcome="succeeded"} == 3"#).await;

    let dashboard = fs::read_to_string(format!("{FOLDER}/dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        for (index, target) in panel["targets"].as_array().unwrap().iter().enumerate() {
            let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "2m");
            let query = query.replace("$job", ".+").replace("$dependency", ".+");
            // Each panel's first line must have moved, and not merely exist.
            let over_time = format!("max_over_time(({query})[2m:200ms])");
            assert!(greatest(&address, &query).await.is_some_and(f64::is_finite), "{query}");
            assert!(index > 0 || greatest(&address, &over_time).await > Some(0.0), "{query}");
        }
    }
    wait_for(&address, r#"ALERTS{alertname="UnknownOutcomes",alertstate="firing"}"#).await;
}
