//! What QUIC costs in snigate and in nginx's UDP proxy, in short turns by shuffled order.

pub mod offload;

use std::fs;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use quinn::Connection;
use rand::seq::SliceRandom;
use tempfile::TempDir;
use tokio::task::JoinSet;

use crate::contender::gateway;
use crate::contender::manifests::{manifest, tls_route};
use crate::contender::peer::Peer;
use crate::contender::process::{self, Process};
use crate::host::namespace;
use crate::host::usage::Family;
use crate::stats::Spread;
use crate::wire::quic;

const HOST: &str = "load.test";
const TURN: Duration = Duration::from_millis(500);
/// Longer than a worker waits before it gives back its buffers.
const QUIET: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy)]
pub struct Workload {
    /// What `--only` calls it.
    pub key: &'static str,
    name: &'static str,
    unit: &'static str,
    connections: usize,
    /// The bytes of one exchange, to the backend and back.
    bytes: [u64; 2],
    /// From CPU seconds to the unit.
    scale: f64,
    /// How many exchanges make the GiB or the round trip that the name speaks of.
    exchanges: f64,
}

pub const WORKLOADS: [Workload; 4] = [
    Workload {
        key: "down",
        name: "GiB down",
        unit: "ms",
        connections: 4,
        bytes: [0, 4 << 20],
        scale: 1e3,
        exchanges: 256.0,
    },
    Workload {
        key: "up",
        name: "GiB up",
        unit: "ms",
        connections: 4,
        bytes: [4 << 20, 0],
        scale: 1e3,
        exchanges: 256.0,
    },
    Workload {
        key: "chat",
        name: "round trip, 64 at once",
        unit: "µs",
        connections: 64,
        bytes: [100, 100],
        scale: 1e6,
        exchanges: 1.0,
    },
    Workload {
        key: "ping",
        name: "round trip, alone",
        unit: "µs",
        connections: 1,
        bytes: [100, 100],
        scale: 1e6,
        exchanges: 1.0,
    },
];

struct Proxy {
    process: Process,
    address: SocketAddr,
    /// Only snigate has one.
    admin: Option<SocketAddr>,
    _folder: TempDir,
}

pub async fn compare(
    program: &Path,
    core: usize,
    workloads: &[Workload],
    rounds: usize,
    idle_sessions: usize,
) -> Result<()> {
    let backend = quic::serve((Ipv4Addr::LOCALHOST, 0).into(), 0)?;
    let start = || anyhow::Ok([Proxy::snigate(program, &[], core, backend)?, Proxy::nginx(core, backend)?]);
    let proxies = start()?;
    let out = &mut io::stdout();
    writeln!(out, "{:30} {:>12} {:>12}  ratio [quartiles]", "", "snigate", "nginx")?;
    for workload in workloads {
        let mut costs = [Vec::new(), Vec::new()];
        let mut order = [0, 1];
        for _ in 0..rounds {
            order.shuffle(&mut rand::rng());
            for at in order {
                costs[at].push(
                    proxies[at].turn(workload).await.with_context(|| proxies[at].process.last_words())?,
                );
            }
        }
        let Spread { q1, median, q3 } =
            Spread::of_ratios(&costs[0], &costs[1]).context("no round was run")?;
        let [ours, theirs] = costs.map(|costs| Spread::of(costs).map_or(0.0, |spread| spread.median));
        let Workload { name, unit, .. } = workload;
        writeln!(
            out,
            "CPU per {name:22} {ours:9.1} {unit} {theirs:9.1} {unit}  {median:.2} [{q1:.2}, {q3:.2}]"
        )?;
    }
    let [ours, theirs] = start()?;
    let [ours, theirs] = [ours.idle(idle_sessions).await?, theirs.idle(idle_sessions).await?];
    Ok(writeln!(out, "{:30} {ours:10.0} B {theirs:10.0} B  {:.2}", "memory per idle session", ours / theirs)?)
}

impl Proxy {
    fn snigate(program: &Path, flags: &[&str], core: usize, backend: SocketAddr) -> Result<Self> {
        let (folder, [address, admin]) =
            (TempDir::with_prefix("snigate-loadtest-")?, process::free_addresses()?);
        let config = folder.path().join("routes.yaml");
        let ingress = manifest("PublicIngress", "default", &format!("listen: ['{address}'], quic: true"));
        let backend =
            manifest("DeploymentConfig", "backend", &format!("endpoints: ['{backend}'], quic: true"));
        fs::write(&config, ingress + &backend + &tls_route("site", HOST, "backend"))?;
        let mut command = Process::command_at(address.ip(), program, core)?;
        command
            .args(["run", "--workers=1", "--admin", &admin.to_string(), "--config"])
            .arg(config)
            .args(flags);
        gateway::remove_variables(&mut command, &["SNIGATE_"]);
        let is_ready = || gateway::get(admin, "/readyz").is_ok_and(|body| body.is_some());
        Ok(Self {
            process: Process::start(command, folder.path(), is_ready)?,
            address,
            admin: Some(admin),
            _folder: folder,
        })
    }

    fn nginx(core: usize, backend: SocketAddr) -> Result<Self> {
        let folder = TempDir::with_prefix("snigate-loadtest-")?;
        let (process, address) = Peer::start_udp(core, folder.path(), backend)?;
        Ok(Self { process, address, admin: None, _folder: folder })
    }

    async fn turn(&self, workload: &Workload) -> Result<f64> {
        let connections = connect(self.address, workload.connections).await?;
        let family = Family::of(self.process.id());
        let before = family.cpu()?;
        let amount = workload.play(connections).await?;
        Ok(family.cpu()?.since(&before).as_secs_f64() * workload.scale / amount)
    }

    /// The resident bytes that each further session adds.
    async fn idle(&self, count: usize) -> Result<f64> {
        let resident = async || {
            tokio::time::sleep(QUIET).await;
            anyhow::Ok(Family::of(self.process.id()).footprint()?.resident_bytes as f64)
        };
        let _warm = connect(self.address, 100).await?;
        let before = resident().await?;
        let _held = connect(self.address, count).await?;
        Ok((resident().await? - before) / count as f64)
    }
}

impl Workload {
    /// Keeps the connections busy for one turn, and says how many GiB or round trips they made.
    async fn play(&self, connections: Vec<Connection>) -> Result<f64> {
        let [up, down] = self.bytes;
        let end = Instant::now() + TURN;
        let mut tasks = JoinSet::new();
        for connection in connections {
            tasks.spawn(async move {
                let mut count = 0;
                while Instant::now() < end {
                    quic::exchange(&connection, rand::random::<u32>().into(), up, down).await?;
                    count += 1;
                }
                anyhow::Ok(count)
            });
        }
        let count: u32 = tasks.join_all().await.into_iter().sum::<Result<_>>()?;
        Ok(f64::from(count) / self.exchanges)
    }
}

/// Each has a socket of its own, since nginx tells them apart by nothing else.
async fn connect(address: SocketAddr, count: usize) -> Result<Vec<Connection>> {
    let mut connections = Vec::new();
    for _ in 0..count {
        let connection = quic::client(namespace::load_ip().into())?.connect(address, HOST)?.await?;
        quic::exchange(&connection, 0, 1, 1).await?;
        connections.push(connection);
    }
    Ok(connections)
}
