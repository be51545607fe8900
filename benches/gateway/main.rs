//! The `gateway` example's throughput under `wrk`, beside the same proxy without the stack.
//!
//! Needs Linux, two cores, `wrk`, and `cargo build --release --example gateway`.

use std::{
    convert::Infallible,
    env, fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use tower::{BoxError, service_fn};

const ROUNDS: usize = 41;

struct Gateway {
    process: Child,
    url: String,
}

impl Gateway {
    /// Starts it on the first core.
    fn start(file: &std::path::Path, flags: &[&str]) -> Result<Self, BoxError> {
        let program = env::current_exe()?.with_file_name("../examples/gateway");
        let mut command = Command::new("taskset");
        command.args(["-c", "0"]).arg(program).arg(file).args(flags).stdout(Stdio::piped());
        let mut gateway = Self { process: command.spawn()?, url: String::new() };
        let output = gateway.process.stdout.as_mut().expect("it is piped");
        let line = BufReader::new(output).lines().next();
        let line = line.ok_or("run `cargo build --release --example gateway` first")??;
        gateway.url = line.replace("listening on ", "http://");
        Ok(gateway)
    }

    /// The seconds that its threads have run for.
    fn cpu_time(&self) -> Result<f64, BoxError> {
        let mut nanos = 0.0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.process.id()))? {
            let counts = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += counts.split(' ').next().unwrap_or_default().parse::<f64>()?;
        }
        Ok(nanos / 1e9)
    }

    /// Requests a second, and a second of its own CPU time, with `wrk` on the second core.
    fn load(&self) -> Result<[f64; 2], BoxError> {
        let before = self.cpu_time()?;
        let wrk = ["-c", "1", "wrk", "--threads=1", "--connections=64", "--duration=1s", &self.url];
        let output = Command::new("taskset").args(wrk).output()?;
        let report = String::from_utf8([output.stdout, output.stderr].concat())?;
        let clean = !report.contains("Non-2xx") && !report.contains("Socket errors");
        let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
        let rate = rate.filter(|_| clean).ok_or(&*report)?.trim().parse()?;
        let count = report.lines().find_map(|line| line.split_once(" requests in"));
        let count: f64 = count.ok_or(&*report)?.0.trim().parse()?;
        Ok([rate, count / (self.cpu_time()? - before)])
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn main() -> Result<(), BoxError> {
    // The dependency shares the second core with `wrk`, which leaves the gateway the first.
    Command::new("taskset").args(["-cp", "1", &std::process::id().to_string()]).output()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let _entered = runtime.enter();
    let dependency = tower_steady_test::serve(service_fn(async |_| {
        Ok::<_, Infallible>(http::Response::new(String::from("ok")))
    }));

    let file = tempfile::NamedTempFile::new()?;
    let sample = include_str!("../../examples/gateway/gateway.toml");
    let settings = sample.replace(":8080", ":0").replace(":9090", ":0");
    fs::write(&file, settings.replace("http://127.0.0.1:7001", &dependency.url("")))?;
    let gateways = [Gateway::start(file.path(), &["--bare"])?, Gateway::start(file.path(), &[])?];

    let mut columns = [const { Vec::new() }; 4];
    for round in 0..ROUNDS {
        let mut rates = [[0.0; 2]; 2];
        // They take turns to go first, so that drift favours neither.
        for which in [round % 2, 1 - round % 2] {
            rates[which] = gateways[which].load()?;
        }
        let [[bare, bare_by_cpu], [ours, ours_by_cpu]] = rates;
        let figures = [bare, ours, 100.0 * ours / bare, 100.0 * ours_by_cpu / bare_by_cpu];
        columns.iter_mut().zip(figures).for_each(|(column, figure)| column.push(figure));
    }
    println!("{:<34}{:>10}{:>10}{:>10}", format!("{ROUNDS} rounds"), "median", "least", "most");
    let labels = [
        "requests/s without the stack",
        "requests/s with it",
        "% kept, round by round",
        "% kept, by its own CPU time",
    ];
    for (label, mut column) in labels.into_iter().zip(columns) {
        column.sort_by(f64::total_cmp);
        let [median, least, most] = [ROUNDS / 2, 0, ROUNDS - 1].map(|rank| column[rank]);
        println!("{label:<34}{median:>10.1}{least:>10.1}{most:>10.1}");
    }
    Ok(())
}
