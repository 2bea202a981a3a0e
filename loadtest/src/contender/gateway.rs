//! Building and starting snigate.

use std::env;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::process::{self, Process};
use super::{Setting, manifests};

/// A snigate binary, and what to add to its `run` command.
#[derive(Clone)]
pub struct Gateway {
    pub program: PathBuf,
    pub flags: Vec<String>,
    /// Whether every rule has all five guards.
    pub is_guarded: bool,
}

impl Gateway {
    pub fn new(program: PathBuf, flags: Vec<String>) -> Self {
        Self { program, flags, is_guarded: false }
    }

    /// Returns the process, the address that it serves, and its admin address if it offloads.
    pub fn start(
        &self,
        setting: &Setting,
        folder: &Path,
        backend: SocketAddr,
    ) -> Result<(Process, SocketAddr, Option<SocketAddr>)> {
        let config = folder.join(manifests::FOLDER);
        manifests::write(&config, setting.routes, backend, self.is_guarded)?;
        let [listen, admin] = process::free_addresses()?;

        let mut command = Process::command_at(listen.ip(), &self.program, setting.core)?;
        command.arg("run").arg("--config").arg(config);
        command.args(["--listen", &listen.to_string()]);
        // snigate refuses a flag given twice, so ours give way.
        for (flag, value) in [("--workers", "1".to_owned()), ("--admin", admin.to_string())] {
            if !self.sets(flag) {
                command.args([flag, &value]);
            }
        }
        command.args(&self.flags);
        remove_variables(&mut command, &["SNIGATE_"]);

        let is_ready = || {
            if self.sets("--admin") {
                TcpStream::connect(listen).is_ok()
            } else {
                get(admin, "/readyz").is_ok_and(|body| body.is_some())
            }
        };
        Ok((
            Process::start(command, folder, is_ready)?,
            listen,
            Some(admin).filter(|_| self.sets("--offload")),
        ))
    }

    fn sets(&self, flag: &str) -> bool {
        self.flags.iter().any(|word| word.split('=').next() == Some(flag))
    }
}

/// Builds the workspace's snigate as the packages have it, and returns the binary's path.
pub fn build(offload: bool) -> Result<PathBuf> {
    eprintln!("building snigate with the profile dist");
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).stderr(Stdio::inherit());
    cargo.args(["build", "--profile=dist", "--package", "snigate", "--bin", "snigate"]);
    cargo.args(offload.then_some("--features=offload"));
    cargo.arg("--message-format=json-render-diagnostics");
    // `cargo run` set these for us. Build scripts watch them, and would rebuild each time.
    remove_variables(&mut cargo, &["CARGO_PKG_", "CARGO_MANIFEST_"]);

    let output = cargo.output().context("can't run cargo; name a binary with --snigate")?;
    ensure!(output.status.success(), "snigate didn't build");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<serde_json::Value>()
        .map_while(Result::ok)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo named no executable")
}

pub fn remove_variables(command: &mut Command, prefixes: &[&str]) {
    for (name, _) in env::vars_os() {
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
}

/// How many connections a gateway has offloaded, and of how many.
pub fn offloaded(admin: SocketAddr) -> Result<(u64, u64)> {
    let metrics = get(admin, "/metrics")?.context("no metrics")?;
    let sum = |prefix: &str| -> u64 {
        let lines = metrics.lines().filter(|line| line.starts_with(prefix));
        lines.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum()
    };
    Ok((sum("snigate_offload_total{result=\"offloaded\"}"), sum("snigate_offload_total{")))
}

/// The body of the admin address's answer, if its status is 200.
pub fn get(admin: SocketAddr, path: &str) -> io::Result<Option<String>> {
    let mut stream = TcpStream::connect(admin)?;
    stream.set_read_timeout(Some(Duration::from_secs(20)))?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: {admin}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let answer = response.split_once("\r\n\r\n").filter(|(head, _)| head.split(' ').nth(1) == Some("200"));
    Ok(answer.map(|(_, body)| body.to_owned()))
}
