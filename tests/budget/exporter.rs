//! Metrics under an exporter that forgets idle series.

use std::thread;

use metrics_exporter_prometheus::PrometheusBuilder;
use metrics_util::MetricKindMask;
use tokio::time::sleep;
use tower_steady::{Budget, Verdict};

use crate::support::{Client, OK, ms};

#[tokio::test(start_paused = true)]
async fn series_come_back_after_a_quiet_spell() {
    let recorder =
        PrometheusBuilder::new().idle_timeout(MetricKindMask::ALL, Some(ms(1))).build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let client = Client::new(Budget::builder().name("bank"));

    for (answer, outcome) in [(OK, "succeeded"), (Verdict::unknown(), "unknown"), (OK, "succeeded")]
    {
        client.dependency.answer(answer);
        client.call().await;
        let page = recorder.handle().render();
        let series = format!("steady_calls_total{{dependency=\"bank\",outcome=\"{outcome}\"}} 1");
        assert!(page.contains(&series) && page.contains("steady_budget_available{"), "{page}");

        // The exporter keeps real time.
        thread::sleep(ms(20));
        sleep(ms(1_000)).await;
        assert!(!recorder.handle().render().contains("steady_calls_total"));
    }
}
