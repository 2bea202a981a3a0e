//! `snigate run`: the wiring, from the start to the exit.

mod running;
mod signals;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use socket2::Socket;
use tokio::runtime::Handle;

use self::running::Running;
pub use self::signals::Signals;
use super::failure::Failure;
use super::flags::{LogFlags, RunFlags};
use crate::admin::http::{Server, Source};
use crate::admin::{self, ControlSocket};
use crate::controller::{self, Gateway, Ledger, Predecessor, Sources, StartError};
use crate::dataplane::handover::{self, Inheritance};
use crate::dataplane::offload::{Offload, OffloadError};
use crate::dataplane::{Challenges, Dataplane, Settings};
use crate::domain::Domains;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::Networks;
use crate::model::address::ListenAddr;
use crate::model::hostname::Hostname;
use crate::source::ClusterSettings;
use crate::source::kubernetes::Kubernetes;
use crate::sys::backlog::Backlog;
use crate::sys::pid_file::PidFile;
use crate::sys::systemd;
use crate::sys::task::blocking;
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::{Stats, log};
use crate::upstream::Upstreams;

const TAKE_OVER: &str = "take over from the old process";

pub fn run(flags: RunFlags) -> Result<(), Failure> {
    let inheritance = Inheritance::claim().map_err(Failure::system("use the inherited sockets"))?;
    block_on(flags.log, serve(flags, Some(inheritance), || ()))
}

/// Runs a long-lived command on the control runtime, with the log started.
pub fn block_on(flags: LogFlags, command: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let _log = log::start(flags.log_level, flags.log_format).map_err(Failure::system("start the log"))?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Failure::system("start"))?;
    let result = runtime.block_on(command);
    // A lookup or a load may be stuck, and must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Serves until told to stop; `on_ready` runs once connections are accepted. Without an
/// inheritance the process is no service, and can't be upgraded.
pub async fn serve(
    mut flags: RunFlags,
    inheritance: Option<Inheritance>,
    on_ready: impl FnOnce(),
) -> Result<(), Failure> {
    let mut signals = Signals::new().map_err(Failure::system("handle signals"))?;
    let program = inheritance.as_ref().and_then(|_| handover::own_program().ok());
    let mut inheritance = inheritance.unwrap_or_default();

    // All that can fail comes before the first connection is accepted, so that a failed upgrade takes none with it.
    let mut pid_file = flags
        .pid_file
        .as_deref()
        .map(PidFile::prepare)
        .transpose()
        .map_err(Failure::system("write the pid file"))?;
    let help = "this is the admin address, which `--admin ADDR` moves and `--admin off` turns off";
    let admin_socket = open_http("admin", flags.admin.0, help, &flags, &mut inheritance)?;
    let help = "this is the metrics address, which `--metrics ADDR` moves; it must differ from `--admin`";
    let metrics_socket = open_http("metrics", flags.metrics, help, &flags, &mut inheritance)?;
    let prepare = |path: PathBuf| {
        ControlSocket::prepare(&path, inheritance.is_upgrade())
            .map_err(Failure::system(&format!("open the control socket {path:?}")))
    };
    let mut control = flags.control.path().map(prepare).transpose()?;
    if flags.listen.is_empty() && !inheritance.is_upgrade() {
        let acme = flags.domains.challenge_address();
        let handed = inheritance.sockets.iter().map(|(addr, _)| *addr);
        flags.listen = handed.filter(|addr| acme.is_none_or(|acme| !acme.overlaps(*addr))).collect();
    }
    let (sources, domains) = open_sources(&flags, &mut inheritance).await?;
    let domains = Arc::new(domains);
    let (challenges, for_challenge_server) = challenges(&flags, &domains).unzip();
    let gateway = start_gateway(&flags, domains, challenges, &mut inheritance)?;
    let mut servers = start_servers(admin_socket, metrics_socket, for_challenge_server, &gateway, &flags)
        .map_err(Failure::system("start an HTTP listener"))?;
    // In an upgrade, probes are the old process's to answer until this one is ready.
    let greet = |channel| Predecessor::greet(&gateway, channel);
    let predecessor =
        inheritance.predecessor.take().map(greet).transpose().map_err(Failure::system(TAKE_OVER))?;
    if predecessor.is_none() {
        open_all(&mut servers);
    }
    let controller = tokio::select! {
        started = controller::start(gateway.clone(), sources, flags.load_settings()) => started,
        () = signals.stop() => return Ok(()),
    };
    let controller = controller.map_err(|error| match error {
        StartError::Refused(causes) => Failure(causes),
        StartError::Thread(error) => Failure::system("start the controller")(error),
    })?;
    let predecessor = take_over(predecessor, gateway.clone()).await?;
    open_all(&mut servers);
    if let Some(control) = &mut control {
        control.publish(gateway.clone());
    }
    if let Some(pid_file) = &mut pid_file {
        pid_file.publish();
    }
    systemd::notify_ready();
    if let Some(predecessor) = predecessor {
        predecessor.release(gateway.clone());
    }
    on_ready();

    Running { flags, gateway, servers, controller, program, signals }.run().await;
    Ok(())
}

/// A signal waits until this has ended, so that none can come between the commit and its connections.
async fn take_over(
    predecessor: Option<Predecessor>,
    gateway: Arc<Gateway>,
) -> Result<Option<Predecessor>, Failure> {
    let Some(mut predecessor) = predecessor else { return Ok(None) };
    blocking(move || predecessor.take_over(&gateway).map(|()| Some(predecessor)))
        .await
        .map_err(Failure::system(TAKE_OVER))
}

/// The socket of `--admin` or of `--metrics`. `help` goes with the error if it can't be had.
fn open_http(
    name: &str,
    addr: Option<ListenAddr>,
    help: &str,
    flags: &RunFlags,
    inheritance: &mut Inheritance,
) -> Result<Option<Socket>, Failure> {
    let Some(addr) = addr else { return Ok(None) };
    let socket = inheritance.take_or_bind(addr).map_err(|error| {
        // The configuration's errors are given too, so that one run tells all that is wrong.
        let mut causes = flags
            .kubernetes
            .settings()
            .map_or_else(|| flags.load_offline(false).err(), |_| None)
            .map_or(Vec::new(), |refusal| refusal.into_causes(false));
        causes.push(Diagnostic::error(error.to_string(), help));
        Failure(causes)
    })?;
    tracing::info!(address = %addr, "{name} listening");
    Ok(Some(socket))
}

/// Chooses where the configuration comes from, and with that where Domains keep their state.
async fn open_sources(
    flags: &RunFlags,
    inheritance: &mut Inheritance,
) -> Result<(Sources, Domains), Failure> {
    let settings = flags.domains.settings()?;
    let inherited = std::mem::take(&mut inheritance.files);
    let Some(cluster) = flags.kubernetes.settings() else {
        let folder = Arc::new(flags.domains.state.folder());
        let sources = Sources {
            files: flags.reader(),
            inherited,
            cluster: None,
            ledger: Ledger::new(Some(folder.clone())),
        };
        return Ok((sources, Domains::new(settings, folder)));
    };
    let cluster =
        Kubernetes::connect(ClusterSettings { challenges: flags.domains.challenge_address(), ..cluster })
            .await
            .map_err(|error| Failure::new(error.to_string(), error.help()))?;
    let files = flags.reader().filter(|_| flags.config.is_some());
    let domains = Domains::new(settings, cluster.store());
    Ok((Sources { files, inherited, cluster: Some(cluster), ledger: Ledger::new(None) }, domains))
}

fn start_gateway(
    flags: &RunFlags,
    domains: Arc<Domains>,
    challenges: Option<Challenges>,
    inheritance: &mut Inheritance,
) -> Result<Arc<Gateway>, Failure> {
    let stats = Arc::new(Stats::default());
    let open_log = |path: &PathBuf| {
        AccessLog::open(path, stats.clone())
            .map_err(Failure::system(&format!("open the access log {path:?}")))
    };
    let start_offload = |settings| {
        Offload::start(&settings, stats.clone(), &Handle::current())
            .map_err(|OffloadError { cause, help }| Failure::new(cause, help))
    };
    let settings = Settings {
        workers: flags.workers.or(std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN),
        splice: !flags.no_splice,
        access_log: flags.access_log.as_ref().map(open_log).transpose()?,
        challenges,
        offload: flags.offload_settings().map(start_offload).transpose()?,
        inherited: std::mem::take(&mut inheritance.sockets),
        inherited_ports: std::mem::take(&mut inheritance.ports),
        quic_stats: stats.quic.clone(),
        is_held: inheritance.is_upgrade(),
    };
    let dataplane =
        Dataplane::start(settings, Handle::current()).map_err(Failure::system("start the workers"))?;
    let upstreams = Upstreams::new(stats.clone(), flags.nameserver.clone(), Handle::current());
    Ok(Arc::new(Gateway::new(dataplane, upstreams, domains, stats, flags.load_flags())))
}

fn start_servers(
    admin: Option<Socket>,
    metrics: Option<Socket>,
    challenges: Option<Arc<Backlog>>,
    gateway: &Arc<Gateway>,
    flags: &RunFlags,
) -> std::io::Result<Vec<Server>> {
    let proxies = || Networks::new(flags.admin_proxy_protocol.clone());
    let mut servers = Vec::new();
    if let Some(socket) = admin {
        let gateway = gateway.clone();
        let names: Arc<[Hostname]> = flags.admin_host.clone().into();
        let answer = move |request| admin::answer(gateway.clone(), names.clone(), request);
        servers.push(Server::spawn("admin", Source::Listener(socket), proxies(), answer)?);
    }
    if let Some(socket) = metrics {
        let gateway = gateway.clone();
        let answer = move |request| admin::answer_monitor(gateway.clone(), request);
        servers.push(Server::spawn("metrics", Source::Listener(socket), proxies(), answer)?);
    }
    if let Some(accepted) = challenges {
        let gateway = gateway.clone();
        let answer = move |request| std::future::ready(admin::answer_challenge(&gateway, &request));
        servers.push(Server::spawn("challenges", Source::Workers(accepted), proxies(), answer)?);
    }
    Ok(servers)
}

/// What workers need to answer ACME challenges, and the connections that they leave to the challenge server.
fn challenges(flags: &RunFlags, domains: &Arc<Domains>) -> Option<(Challenges, Arc<Backlog>)> {
    let addr = flags.domains.challenge_address()?;
    let domains = domains.clone();
    let server = Arc::<Backlog>::default();
    let accepted = server.clone();
    tracing::info!(address = %addr, "answering ACME challenges");
    Some((
        Challenges { addr, answer: Box::new(move |token| domains.store().challenge(token)), server },
        accepted,
    ))
}

fn open_all(servers: &mut [Server]) {
    for server in servers {
        server.open();
    }
}
