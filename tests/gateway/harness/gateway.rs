//! A running gateway.

use std::net::SocketAddr;

use super::command::{snigate, snigate_under_ulimit};
use super::metrics::Metrics;
use super::{Backend, Folder, Hello, Output, Peer, Process, free_address, http, lab, wait_for, wait_until};

/// How bulk flows are moved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RelayPath {
    Splice,
    Copy,
    /// In the [`lab`].
    #[cfg_attr(not(feature = "offload"), allow(dead_code, reason = "it needs the feature"))]
    Offload,
}

/// `snigate run`, ready to serve.
pub struct Gateway {
    pub process: Process,
    pub folder: Folder,
    /// Its `--listen`.
    pub address: SocketAddr,
    pub admin: SocketAddr,
}

impl Gateway {
    #[track_caller]
    pub fn start(manifests: impl AsRef<[u8]>) -> Self {
        Self::options().start(manifests)
    }

    pub fn options() -> Options {
        Options { args: Vec::new(), workers: 2, command: None }
    }

    /// Kills it, and gives its folder for another to start in.
    pub fn kill(self) -> Folder {
        self.folder
    }

    /// Connects, and sends `bytes`.
    #[track_caller]
    pub fn open(&self, bytes: impl AsRef<[u8]>) -> Peer {
        let client = Peer::connect(self.address);
        client.send(bytes);
        client
    }

    /// The client's and the backend's ends of a new connection, with the hello out of the way. In the lab, it is offloaded.
    #[track_caller]
    pub fn link(&self, host: &str, backend: &Backend) -> (Peer, Peer) {
        let hello = Hello::to(host).bytes();
        let client = self.open(&hello);
        let server = backend.accept();
        server.expect(hello);
        if lab::is_open() {
            self.process.while_stopped(|| server.deliver(lab::greeting(), &client));
        }
        (client, server)
    }

    /// Which [`Backend::named`] serves `host`.
    #[track_caller]
    pub fn who_serves(&self, host: &str) -> String {
        Self::who_answers(self.address, &Hello::to(host))
    }

    /// Which [`Backend::named`] answers `hello` at `address`, or `nobody`.
    #[track_caller]
    pub fn who_answers(address: SocketAddr, hello: &Hello) -> String {
        let client = Peer::connect(address);
        let bytes = hello.bytes();
        client.try_send(&bytes);
        let Some(name) = client.greeting() else {
            return "nobody".to_owned();
        };
        client.expect(bytes);
        name
    }

    #[track_caller]
    pub fn wait_until_served_by(&self, host: &str, backend: &str) {
        wait_for(host, backend.to_owned(), || self.who_serves(host));
    }

    /// The status of a GET on the admin address.
    #[track_caller]
    pub fn status_of(&self, path: &str) -> u16 {
        http(self.admin, "GET", path).expect(path).status
    }

    /// The JSON at `path` of the admin address.
    #[track_caller]
    pub fn json(&self, path: &str) -> serde_json::Value {
        let response = http(self.admin, "GET", path).expect(path);
        serde_json::from_str(&response.body).unwrap_or_else(|_| panic!("not JSON: {}", response.body))
    }

    /// Which [`Backend::named`] serves `host` to a client at `source`, or `nobody`.
    #[track_caller]
    pub fn who_serves_from(&self, source: [u8; 4], host: &str) -> String {
        let client = Peer::connect_from(source, self.address);
        client.try_send(Hello::to(host).bytes());
        client.greeting().unwrap_or_else(|| "nobody".to_owned())
    }

    /// The sum of the series of `name` that have all of `labels`.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        let response = http(self.admin, "GET", "/metrics").expect("scraping");
        assert_eq!(response.status, 200);
        Metrics::parse(&response.body).sum(name, labels)
    }

    #[track_caller]
    pub fn wait_for_metric(&self, name: &str, labels: &[(&str, &str)], value: u64) {
        let what = format!("{name} {labels:?}");
        wait_for(&what, value, || self.metric(name, labels));
    }

    /// Waits until `count` connections have ended with `outcome`.
    #[track_caller]
    pub fn wait_for_outcome(&self, outcome: &str, count: u64) {
        self.wait_for_metric("snigate_connections_total", &[("outcome", outcome)], count);
    }

    /// Runs `snigate ARGS` against it.
    #[track_caller]
    pub fn ask(&self, args: &[&str]) -> Output {
        self.folder.snigate(&[args, &["--admin", &self.admin.to_string()]].concat())
    }

    /// The lines of an access log in its folder, once there are `count`.
    #[track_caller]
    pub fn logged(&self, name: &str, count: usize) -> Vec<serde_json::Value> {
        let read = || std::fs::read_to_string(self.folder.path(name)).unwrap_or_default();
        wait_for("lines in the log", count, || read().matches('\n').count());
        read().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        let what = format!("{text:?} in the log");
        wait_until(&what, || self.process.stderr().contains(text));
    }

    /// How many reloads have had `result`, which is `ok` or `error`.
    #[track_caller]
    pub fn reloads(&self, result: &str) -> u64 {
        self.metric("snigate_config_reloads_total", &[("result", result)])
    }

    /// Runs `change`, and waits for the reload with `result` that it causes.
    #[track_caller]
    pub fn expect_reload(&self, result: &str, change: impl FnOnce(&Folder)) {
        let before = self.reloads(result);
        change(&self.folder);
        let what = format!("a reload with the result {result}");
        wait_until(&what, || self.reloads(result) > before);
    }

    /// Replaces the main file, and waits until it is live.
    #[track_caller]
    pub fn reload(&self, manifests: impl AsRef<[u8]>) {
        self.expect_reload("ok", |folder| folder.replace(Folder::MAIN, manifests));
    }

    /// Replaces the main file, and waits until it is refused.
    #[track_caller]
    pub fn reload_refused(&self, manifests: impl AsRef<[u8]>) {
        self.expect_reload("error", |folder| folder.replace(Folder::MAIN, manifests));
    }
}

pub struct Options {
    args: Vec<String>,
    workers: usize,
    /// What starts the binary, if not the test itself.
    command: Option<std::process::Command>,
}

impl Options {
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.to_owned()));
        self
    }

    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    pub fn relay(self, path: RelayPath) -> Self {
        match path {
            RelayPath::Splice => self,
            RelayPath::Copy => self.args(&["--no-splice"]),
            RelayPath::Offload => self.args(&["--offload", "all"]),
        }
    }

    /// Starts under the shell's `ulimit LIMITS`.
    pub fn ulimit(self, limits: &str) -> Self {
        self.command(snigate_under_ulimit(limits))
    }

    /// Starts with a command that takes the binary's arguments.
    pub fn command(self, command: std::process::Command) -> Self {
        Self { command: Some(command), ..self }
    }

    #[track_caller]
    pub fn start(self, manifests: impl AsRef<[u8]>) -> Gateway {
        self.start_in(Folder::with(manifests))
    }

    #[track_caller]
    pub fn start_in(self, folder: Folder) -> Gateway {
        let mut address = free_address();
        let admin = free_address();
        if lab::is_open() {
            address.set_ip(lab::GATEWAY.into());
        }
        let mut process = Process::spawn(
            self.command
                .unwrap_or_else(snigate)
                .current_dir(folder.path(""))
                .args(["run", "--workers", &self.workers.to_string()])
                .args(["--listen", &address.to_string()])
                .args(["--admin", &admin.to_string()])
                .args(self.args),
        );
        wait_until("the gateway to be ready", || {
            assert!(process.is_running(), "the gateway exited as it started");
            http(admin, "GET", "/readyz").is_ok_and(|response| response.status == 200)
        });
        Gateway { process, folder, address, admin }
    }
}
