//! One run of `wrk`.

use std::{fs, process::Command};

use tower::BoxError;

use crate::{Row, proxy::Proxy};

const REPORT: &str = r#"
function done(summary, latency)
    local e = summary.errors
    local errors = e.connect + e.read + e.write + e.status + e.timeout
    -- Large responses that are still on their way count by their bytes.
    local requests = math.max(summary.requests, size > 65536 and summary.bytes / size or 0)
    print("figures", requests - e.status, latency:percentile(99), errors)
end
"#;

const KEYED_POSTS: &str = r#"
local count = 0
function request()
    count = count + 1
    local headers = { ["Authorization"] = "bench", ["Idempotency-Key"] = run .. "-" .. count }
    return wrk.format("POST", nil, headers, "amount=5")
end
"#;

pub(crate) struct Run {
    pub(crate) per_cpu_second: f64,
    pub(crate) p99_ms: f64,
    pub(crate) errors: u64,
}

pub(crate) fn run(proxy: &Proxy, row: Row, seconds: usize) -> Result<Run, BoxError> {
    let script = proxy.folder.path().join("script.lua");
    let requests = if row.dedupe { KEYED_POSTS } else { "" };
    let (run, size) = (rand::random::<u64>(), row.size);
    fs::write(&script, format!("local run, size = '{run:x}', {size}{requests}{REPORT}"))?;
    let mut wrk = Command::new("wrk");
    wrk.args(["--threads=1", "--timeout=60s", &format!("--connections={}", row.connections)]);
    wrk.arg(format!("--duration={seconds}s")).arg("--script").arg(script).arg(&proxy.url);

    let before = proxy.cpu_time()?;
    let output = wrk.output().map_err(|error| format!("cannot run wrk: {error}"))?;
    let cpu_time = proxy.cpu_time()? - before;
    let report = String::from_utf8([output.stdout, output.stderr].concat())?;
    let figures = report.lines().find_map(|line| line.strip_prefix("figures")).ok_or(&*report)?;
    let figures: Vec<f64> = figures.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    let [requests, p99_micros, errors] = figures[..] else { return Err(report.into()) };
    Ok(Run { per_cpu_second: requests / cpu_time, p99_ms: p99_micros / 1e3, errors: errors as u64 })
}
