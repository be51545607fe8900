//! The three proxies, each on the first core and set to do the same work: keep connections to the
//! dependency, add `X-Forwarded-*` and `Via`, and write no access log.

use std::{
    env, fs,
    net::{SocketAddr, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    thread::sleep,
    time::Duration,
};

use tempfile::TempDir;
use tower::BoxError;

use crate::Row;

#[derive(Clone, Copy)]
pub(crate) enum Program {
    Gateway,
    Nginx,
    Haproxy,
}

pub(crate) struct Proxy {
    pub(crate) url: String,
    pub(crate) folder: TempDir,
    process: Child,
}

struct Setup<'a> {
    row: Row,
    folder: &'a str,
    listen: SocketAddr,
    dependency: SocketAddr,
}

fn only_if(wanted: bool, text: String) -> String {
    if wanted { text } else { String::new() }
}

fn gateway(Setup { row, listen, dependency, .. }: Setup) -> String {
    let tls = only_if(row.tls, "tls = { certificate = 'both.pem', key = 'both.pem' }".into());
    let store = "dedupe = { store = 'sqlite://records.db', tenant_header = 'authorization' }";
    format!(
        "listen = '{listen}'\nadmin = '127.0.0.1:0'\naccess_log = false\n{tls}
        [dependency.api]\nurl = 'http://{dependency}'\nprefix = '/'\nmax_requests = 8192\n{}",
        only_if(row.dedupe, store.into())
    )
}

fn nginx(Setup { row, folder, listen, dependency }: Setup) -> String {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|kind| format!("{kind}_temp_path {folder};")).join(" ");
    let tls = format!(
        "ssl; ssl_protocols TLSv1.3; ssl_certificate {folder}/both.pem; ssl_certificate_key {folder}/both.pem"
    );
    format!(
        r#"daemon off; master_process off; pid {folder}/pid; error_log stderr emerg;
        events {{ worker_connections 16384; }}
        http {{
            access_log off; {temporary} keepalive_requests 1000000000;
            upstream api {{ server {dependency} max_fails=0; keepalive 8192; keepalive_requests 1000000000; }}
            server {{
                listen {listen} backlog=4096 {};
                location / {{
                    proxy_pass http://api; proxy_http_version 1.1; proxy_max_temp_file_size 0;
                    proxy_buffers 8 16k; proxy_set_header Connection "";
                    proxy_set_header X-Forwarded-For $remote_addr;
                    proxy_set_header X-Forwarded-Host $http_host;
                    proxy_set_header X-Forwarded-Proto $scheme;
                    proxy_set_header Via "1.1 nginx";
                }}
            }}
        }}"#,
        only_if(row.tls, tls)
    )
}

fn haproxy(Setup { row, folder, listen, dependency }: Setup) -> String {
    format!(
        "global
            maxconn 8000
            nbthread 1
        listen api
            mode http
            bind {listen} {}
            timeout connect 30s
            timeout client 75s
            timeout server 30s
            http-reuse always
            option forwardfor
            http-request set-header X-Forwarded-Host %[req.hdr(host)]
            http-request set-header X-Forwarded-Proto http
            http-request set-header Via '1.1 haproxy'
            server one {dependency}\n",
        only_if(row.tls, format!("ssl crt {folder}/both.pem"))
    )
}

impl Proxy {
    pub(crate) fn start(
        program: Program,
        row: Row,
        dependency: SocketAddr,
    ) -> Result<Self, BoxError> {
        let folder = TempDir::new()?;
        let path = folder.path().to_str().ok_or("the temporary folder's name is not UTF-8")?;
        if row.tls {
            let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench -keyout -";
            let made = Command::new("openssl").args(arguments.split(' ')).output()?;
            fs::write(folder.path().join("both.pem"), made.stdout)?;
        }
        let listen = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let setup = Setup { row, folder: path, listen, dependency };
        let ours = env::current_exe()?.with_file_name("../steady-gateway").display().to_string();
        let (config, command) = match program {
            Program::Gateway => (gateway(setup), &[&*ours][..]),
            Program::Nginx => (nginx(setup), &["/usr/sbin/nginx", "-e", "stderr", "-c"][..]),
            Program::Haproxy => (haproxy(setup), &["/usr/sbin/haproxy", "-db", "-f"][..]),
        };
        let file = folder.path().join("config");
        fs::write(&file, config)?;
        let mut taskset = Command::new("taskset");
        let process =
            taskset.args(["-c", "0"]).args(command).arg(file).stdout(Stdio::null()).spawn()?;
        let url = format!("{}://{listen}/", if row.tls { "https" } else { "http" });
        let mut proxy = Self { url, folder, process };
        while TcpStream::connect(listen).is_err() {
            if proxy.process.try_wait()?.is_some() {
                return Err(format!("{} did not start", command[0]).into());
            }
            sleep(Duration::from_millis(10));
        }
        Ok(proxy)
    }

    /// The seconds that its threads have run for.
    pub(crate) fn cpu_time(&self) -> Result<f64, BoxError> {
        let mut nanos = 0.0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.process.id()))? {
            let counts = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += counts.split(' ').next().unwrap_or_default().parse::<f64>()?;
        }
        Ok(nanos / 1e9)
    }

    /// The most bytes that it has had in memory.
    pub(crate) fn peak_memory(&self) -> Result<usize, BoxError> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(peak.ok_or("the process has ended")?.trim().parse::<usize>()? << 10)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
