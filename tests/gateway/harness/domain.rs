//! Domains: their manifests, their status, and workloads to serve their certificates.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::{Value, json};

use super::{
    Backend, Gateway, Manifest, Options, PATIENCE, Process, Signal, free_address, is_listening, snigate, tls,
    wait_for, wait_until,
};

/// A `custom` Domain in `dev`, whose Route and DeploymentConfig have its name.
#[derive(Clone)]
pub struct Domain {
    name: String,
    contract: Value,
}

impl Domain {
    pub fn new(name: &str, host: &str) -> Self {
        let contract = json!({"host": host, "routeRef": {"name": name}, "tlsStrategy": "custom"});
        Self { name: name.to_owned(), contract }
    }

    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.contract[field] = value.into();
        self
    }

    pub fn enforced(self) -> Self {
        self.with("mtls", json!({"enforced": true}))
    }

    pub fn alone(&self) -> Manifest {
        Manifest::contract("Domain", &self.name, self.contract.clone()).meta("namespace", "dev")
    }

    /// The Domain, its Route and its DeploymentConfig.
    pub fn at(&self, endpoint: SocketAddr) -> String {
        self.with_route(json!({}), endpoint)
    }

    /// The same, with `fields` in the Route's contract.
    pub fn with_route(&self, fields: Value, endpoint: SocketAddr) -> String {
        let mut route = json!({"host": self.contract["host"], "serviceUnitRef": {"name": self.name}});
        route.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let route = Manifest::contract("Route", &self.name, route).meta("namespace", "dev");
        let deployment = Manifest::deployment(&self.name, [endpoint]).meta("namespace", "dev");
        format!("{}{route}{deployment}", self.alone())
    }
}

impl Options {
    /// Keeps the state in `state/` of the gateway's folder.
    pub fn stateful(self) -> Self {
        self.args(&["--state-dir", "state"])
    }

    pub fn builtin_ca(self) -> Self {
        self.stateful().args(&["--builtin-ca"])
    }
}

impl Gateway {
    /// The status of the Domain called `name`, or null.
    #[track_caller]
    pub fn domain(&self, name: &str) -> Value {
        let status = self.json("/status");
        let mut domains = status["domains"].as_array().into_iter().flatten();
        domains
            .find(|domain| domain["metadata"]["name"] == name)
            .map_or(Value::Null, |domain| domain["status"].clone())
    }

    /// Waits until the Domain is in `phase` with `text` in its message, and gives that status.
    #[track_caller]
    pub fn wait_for_domain(&self, name: &str, phase: &str, text: &str) -> Value {
        let mut status = Value::Null;
        wait_for(&format!("{name} to be {phase} and say {text:?}"), Ok(()), || {
            status = self.domain(name);
            let message = status["message"].as_str().unwrap_or_default();
            let holds = status["phase"] == phase && message.contains(text);
            holds.then_some(()).ok_or_else(|| format!("{}: {message}", status["phase"]))
        });
        status
    }

    /// The folder of a `custom` Domain's pair.
    pub fn pair_folder(&self, name: &str) -> PathBuf {
        self.folder.path("state/certificates/dev").join(name)
    }

    /// The stored certificate of a `custom` Domain; empty if there is none.
    pub fn certificate(&self, name: &str) -> String {
        fs::read_to_string(self.pair_folder(name).join("tls.crt")).unwrap_or_default()
    }

    pub fn builtin_root(&self) -> PathBuf {
        self.folder.path("state/ca/ca.crt")
    }
}

/// `snigate sidecar`, listening.
pub struct Sidecar {
    pub process: Process,
    pub address: SocketAddr,
}

impl Sidecar {
    #[track_caller]
    pub fn start(pair: &Path, workload: &Backend, args: &[&str]) -> Self {
        Self::start_at(free_address(), pair, workload, args)
    }

    #[track_caller]
    pub fn start_at(address: SocketAddr, pair: &Path, workload: &Backend, args: &[&str]) -> Self {
        let mut process = Process::spawn(
            snigate()
                .args(["sidecar", "--listen", &address.to_string()])
                .args(["--forward", &workload.address.to_string()])
                .arg("--cert-dir")
                .arg(pair)
                .args(args),
        );
        wait_until("the sidecar to listen", || {
            assert!(process.is_running(), "the sidecar exited as it started");
            is_listening(address)
        });
        Self { process, address }
    }
}

/// A plain HTTP server that answers `hello`.
pub fn plain_workload() -> Backend {
    plain_workload_at(([127, 0, 0, 1], 0).into())
}

pub fn plain_workload_at(address: SocketAddr) -> Backend {
    Backend::scripted_at(address, |peer| {
        if BufReader::new(&peer.stream).lines().map_while(Result::ok).any(|line| line.is_empty()) {
            peer.try_send("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello");
        }
    })
}

#[track_caller]
pub fn assert_pair_matches(folder: &Path) {
    let (chain, key) = tls::pair_in(folder);
    rustls::sign::CertifiedKey::from_der(chain, key, &tls::provider()).expect("a matching pair");
}

/// Kills `writer` as soon as it has begun a new version in `folder`, and that has `files` files.
#[track_caller]
pub fn kill_in_mid_write(writer: &mut Process, folder: &Path, files: usize) {
    let entries = |folder: &Path| -> Vec<PathBuf> {
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    };
    let before = entries(folder);
    let started = Instant::now();
    let is_begun = |path: &PathBuf| path.is_dir() && !before.contains(path) && entries(path).len() >= files;
    // A write takes about a millisecond, which `wait_until` would sleep through.
    while writer.is_running() {
        if entries(folder).iter().any(is_begun) {
            writer.signal(Signal::KILL);
            break;
        }
        assert!(started.elapsed() < PATIENCE, "nothing was written");
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    writer.wait();
}
