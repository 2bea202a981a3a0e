//! `snigate run`: the wiring and the signals, from the start to the exit.

use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{self, Pid};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{JoinHandle, spawn_blocking};

use super::flags::{LogFlags, RunFlags};
use super::output::{CommandError, CommandResult, OrCant};
use super::presence::Presence;
use crate::admin;
use crate::admin::http::{Server, Source};
use crate::controller::{self, Gateway, Ledger, Predecessor, Sources, StartError, UpgradeState};
use crate::dataplane::handover::{self, Channel, Inheritance, Successor};
use crate::dataplane::offload::{Offload, OffloadError, OffloadSettings};
use crate::dataplane::{Challenges, Dataplane, DataplaneSettings};
use crate::domain::Domains;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::{Hostname, ListenAddr, Networks};
use crate::source::ClusterSettings;
use crate::source::kubernetes::Kubernetes;
use crate::sys::systemd::{self, StandIn};
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::{Stats, log};
use crate::upstream::Upstreams;

const TAKE_OVER: &str = "take over from the old process";

pub struct Signals {
    pub stop: StopSignals,
    reload: Signal,
    reopen_log: Signal,
    upgrade: Signal,
}

impl Signals {
    pub fn new() -> CommandResult<Self> {
        let handle = |kind| signal(kind).or_cant("handle signals");
        Ok(Self {
            stop: StopSignals(handle(SignalKind::terminate())?, handle(SignalKind::interrupt())?),
            reload: handle(SignalKind::hangup())?,
            reopen_log: handle(SignalKind::user_defined1())?,
            upgrade: handle(SignalKind::user_defined2())?,
        })
    }
}

pub struct StopSignals(Signal, Signal);

impl StopSignals {
    pub async fn recv(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

/// Why the process is about to exit.
enum ExitCause {
    Stopped,
    /// A new process has the listeners and every connection.
    Replaced,
}

pub fn run(flags: RunFlags) -> CommandResult {
    let inheritance = Inheritance::claim().or_cant("use the inherited sockets")?;
    block_on(flags.log, serve(flags, Some(inheritance), || ()))
}

/// Runs a long-lived command on the control runtime, with the log started.
pub fn block_on(flags: LogFlags, command: impl Future<Output = CommandResult>) -> CommandResult {
    let _log = log::start(flags.log_level, flags.log_format).or_cant("start the log")?;
    let runtime = Builder::new_current_thread().enable_all().build().or_cant("start")?;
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
) -> CommandResult {
    let mut signals = Signals::new()?;
    let told_to_stop = Signals::new()?.stop;
    let program = inheritance.as_ref().and_then(|_| handover::own_program().ok());
    let mut inheritance = inheritance.unwrap_or_default();

    // All that can fail comes before the first connection is accepted, so that a failed upgrade takes none with it.
    let help = "this is the admin address, which `--admin ADDR` moves and `--admin off` turns off";
    let admin_socket = open_http("admin", flags.admin.0, help, &flags, &mut inheritance)?;
    let help = "this is the metrics address, which `--metrics ADDR` moves; it must differ from `--admin`";
    let metrics_socket = open_http("metrics", flags.metrics, help, &flags, &mut inheritance)?;
    let mut presence = Presence::prepare(&flags, inheritance.is_upgrade())?;
    if flags.listen.is_empty() && !inheritance.is_upgrade() {
        let acme = flags.domains.challenge_address();
        let handed = inheritance.sockets.iter().map(|(addr, _)| *addr);
        flags.listen = handed.filter(|addr| acme.is_none_or(|acme| !acme.overlaps(*addr))).collect();
    }
    let (sources, domains) = open_sources(&flags, &mut inheritance).await?;
    let challenges = challenges(&flags, domains.clone());
    let from_workers = challenges.as_ref().map(|challenges| Source::Workers(challenges.server.clone()));
    let gateway = start_gateway(&flags, domains, challenges, &mut inheritance)?;
    let servers = start_servers([admin_socket, metrics_socket, from_workers], &gateway, &flags)
        .or_cant("start an HTTP listener")?;
    let (predecessor, stand_in) = match inheritance.predecessor.take() {
        Some(channel) => greet(&gateway, channel, told_to_stop).await.or_cant(TAKE_OVER)?,
        None => {
            // In an upgrade, probes are the old process's to answer until this one is ready.
            servers.iter().for_each(Server::open);
            (None, None)
        }
    };
    let controller = tokio::select! {
        started = controller::start(gateway.clone(), sources, flags.load_settings()) => started,
        () = signals.stop.recv() => return Ok(()),
    };
    let controller = match controller {
        Ok(controller) => controller,
        Err(StartError::Refused(causes)) => return Err(CommandError(causes)),
        Err(StartError::Thread(error)) => return Err(error).or_cant("start the controller"),
    };
    let mut announce = || {
        presence.publish(&gateway);
        gateway.announce_presence();
        servers.iter().for_each(Server::open);
        systemd::notify_ready();
    };
    match predecessor {
        // Signals wait until the take-over has ended, so that none can come between the commit and its connections.
        Some(old) => old.take_over(&gateway, announce).await.or_cant(TAKE_OVER)?,
        None => announce(),
    }
    on_ready();

    let start = || start_successor(program.as_deref(), &flags, &gateway, &servers, &controller);
    match handle_signals(&gateway, &mut signals, &mut presence, stand_in, start).await {
        ExitCause::Stopped => shut_down(&gateway, &mut signals, drain(&gateway, &flags)).await,
        ExitCause::Replaced => shut_down(&gateway, &mut signals, Server::close_all(servers)).await,
    }
    Ok(())
}

/// Meets the old process of an upgrade.
async fn greet(
    gateway: &Arc<Gateway>,
    channel: Channel,
    mut stop: StopSignals,
) -> io::Result<(Option<Predecessor>, Option<StandIn>)> {
    let stop = tokio::spawn(async move {
        stop.recv().await;
        tracing::debug!("noted a signal to stop");
    });
    let predecessor = Predecessor::greet(gateway, channel, move || stop.is_finished()).await?;
    let stand_in = StandIn::spawn(predecessor.pid())?;
    Ok((Some(predecessor), stand_in))
}

/// The socket of `--admin` or of `--metrics`. `help` goes with the error if it can't be had.
fn open_http(
    name: &str,
    addr: Option<ListenAddr>,
    help: &str,
    flags: &RunFlags,
    inheritance: &mut Inheritance,
) -> CommandResult<Option<Source>> {
    let Some(addr) = addr else { return Ok(None) };
    let socket = inheritance.take_or_bind(addr).map_err(|error| {
        // The configuration's errors are given too, so that one run tells all that is wrong.
        let refusal = flags.kubernetes.settings().map_or_else(|| flags.load_offline(false).err(), |_| None);
        let mut causes = refusal.map_or(Vec::new(), |refusal| refusal.into_causes(false));
        causes.push(Diagnostic::error(error.to_string(), help));
        CommandError(causes)
    })?;
    tracing::info!(address = %addr, "{name} listening");
    Ok(Some(Source::Listener(socket)))
}

/// Chooses where the configuration comes from, and with that where Domains keep their state.
async fn open_sources(flags: &RunFlags, from: &mut Inheritance) -> CommandResult<(Sources, Arc<Domains>)> {
    let settings = flags.domains.settings()?;
    let (cluster, ledger, domains) = match flags.kubernetes.settings() {
        Some(cluster) => {
            let challenges = flags.domains.challenge_address();
            let strict = flags.strict;
            let cluster = Kubernetes::connect(ClusterSettings { challenges, strict, ..cluster }).await;
            let cluster = cluster.map_err(|error| CommandError::new(error.to_string(), error.help()))?;
            let domains = Domains::new(settings, cluster.store());
            (Some(cluster), Ledger::new(None), domains)
        }
        None => {
            let folder = Arc::new(flags.domains.state.folder());
            (None, Ledger::new(Some(folder.clone())), Domains::new(settings, folder))
        }
    };
    let inherited = std::mem::take(&mut from.files);
    Ok((Sources { files: flags.reader(), inherited, cluster, ledger }, domains.into()))
}

fn start_gateway(
    flags: &RunFlags,
    domains: Arc<Domains>,
    challenges: Option<Challenges>,
    inheritance: &mut Inheritance,
) -> CommandResult<Arc<Gateway>> {
    let stats = Arc::new(Stats::default());
    let open_log = |path: &PathBuf| {
        AccessLog::open(path, stats.clone()).or_cant(&format!("open the access log {path:?}"))
    };
    let start_offload = || {
        let settings = OffloadSettings { interfaces: flags.offload.clone(), flows: flags.offload_flows };
        Offload::start(&settings, stats.clone(), &Handle::current())
            .map_err(|OffloadError { cause, help }| CommandError::new(cause, help))
    };
    let settings = DataplaneSettings {
        workers: flags.workers.or(std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN),
        splice: !flags.no_splice,
        access_log: flags.access_log.as_ref().map(open_log).transpose()?,
        challenges,
        offload: (!flags.offload.is_empty()).then(start_offload).transpose()?,
        inherited: std::mem::take(&mut inheritance.sockets),
        inherited_ports: std::mem::take(&mut inheritance.ports),
        quic_stats: stats.quic.clone(),
        is_held: inheritance.is_upgrade(),
    };
    let dataplane = Dataplane::start(settings, Handle::current()).or_cant("start the workers")?;
    let upstreams = Upstreams::new(stats.clone(), flags.nameserver.clone(), Handle::current());
    let servers =
        [flags.admin.0, flags.metrics, flags.domains.challenge_address(), flags.kubernetes.webhook_listen];
    let upstreams = upstreams.with_own_servers(servers.into_iter().flatten().collect());
    Ok(Arc::new(Gateway::new(dataplane, upstreams, domains, stats, flags.load_flags())))
}

fn start_servers(
    [admin, metrics, challenges]: [Option<Source>; 3],
    gateway: &Arc<Gateway>,
    flags: &RunFlags,
) -> io::Result<Vec<Server>> {
    let proxies = || Networks::new(flags.admin_proxy_protocol.clone());
    let names: Arc<[Hostname]> = flags.admin_host.clone().into();
    let [for_admin, for_metrics, for_challenges] = std::array::repeat(gateway.clone());
    let answer = move |request| admin::answer(for_admin.clone(), names.clone(), request);
    let admin = admin.map(|source| Server::spawn("admin", source, proxies(), answer));
    let answer = move |request| admin::answer_monitor(for_metrics.clone(), request);
    let metrics = metrics.map(|source| Server::spawn("metrics", source, proxies(), answer));
    let answer = move |request| admin::answer_challenge(for_challenges.clone(), request);
    let challenges = challenges.map(|source| Server::spawn("challenges", source, proxies(), answer));
    [admin, metrics, challenges].into_iter().flatten().collect()
}

/// What workers need to answer ACME challenges.
fn challenges(flags: &RunFlags, domains: Arc<Domains>) -> Option<Challenges> {
    let addr = flags.domains.challenge_address()?;
    tracing::info!(address = %addr, "answering ACME challenges");
    let answer = Box::new(move |token: &str| domains.store().challenge(token));
    Some(Challenges { addr, answer, server: Arc::default() })
}

/// Runs until the process is told to stop, or is replaced by a successor from `start`.
async fn handle_signals(
    gateway: &Arc<Gateway>,
    signals: &mut Signals,
    presence: &mut Presence,
    mut stand_in: Option<StandIn>,
    start: impl Fn() -> io::Result<Successor>,
) -> ExitCause {
    let start_upgrade = || {
        gateway.set_upgrade(UpgradeState::Starting);
        let successor = start()?;
        let gateway = gateway.clone();
        Ok((successor.id(), spawn_blocking(move || controller::hand_over(&gateway, successor))))
    };
    let mut failed = |error: io::Error| {
        // The new process may have got as far as to name itself.
        presence.publish(gateway);
        spawn_blocking(systemd::notify_ready);
        gateway.stats.upgrades_failed.fetch_add(1, Relaxed);
        gateway.set_upgrade(UpgradeState::Failed(error.to_string()));
        tracing::error!(%error, "the upgrade failed; this process serves on");
    };
    // The successor's pid and the hand-over, while an upgrade is under way.
    let mut upgrade: Option<(u32, JoinHandle<io::Result<()>>)> = None;
    loop {
        let is_upgrading = upgrade.is_some();
        let old_process_gone = async {
            stand_in.as_ref()?.old_process_gone().await;
            Some(())
        };
        let ended = async {
            let (pid, result) = upgrade.as_mut()?;
            Some((*pid, result.await.unwrap_or_else(|error| Err(error.into()))))
        };
        tokio::select! {
            Some((pid, result)) = ended => {
                upgrade = None;
                if result.map_err(&mut failed).is_ok() {
                    tracing::info!(pid, "the new process has taken over");
                    return ExitCause::Replaced;
                }
            }
            Some(()) = old_process_gone, if !is_upgrading => stand_in.take().map_or((), StandIn::finish),
            () = signals.stop.recv() => {
                // The signal is for the service, whichever process ends up with the connections.
                if let Some(pid) = upgrade.and_then(|(pid, _)| Pid::from_raw(pid as i32)) {
                    let _ = process::kill_process(pid, process::Signal::TERM);
                }
                return ExitCause::Stopped;
            }
            _ = signals.reload.recv() => gateway.reload(),
            _ = signals.reopen_log.recv() => gateway.dataplane.reopen_access_log(),
            _ = signals.upgrade.recv() => match upgrade {
                Some(_) => tracing::warn!("an upgrade is under way already"),
                None => upgrade = start_upgrade().map_err(&mut failed).ok(),
            },
        }
    }
}

fn start_successor(
    program: Option<&Path>,
    flags: &RunFlags,
    gateway: &Gateway,
    servers: &[Server],
    controller: &controller::Handle,
) -> io::Result<Successor> {
    let program = program.ok_or_else(|| io::Error::other("only `snigate run` can be upgraded"))?;
    tracing::info!(?program, "upgrading");
    // Addresses that came from systemd's sockets are in no argument.
    let listen = flags.listen.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    let variables = Vec::from_iter((!listen.is_empty()).then_some(("SNIGATE_LISTEN", listen)));
    gateway.dataplane.with_listeners(|sockets| {
        let of_servers = servers.iter().filter_map(|server| server.socket.as_ref());
        let sockets: Vec<_> = sockets.into_iter().chain(of_servers).collect();
        Successor::start(program, &sockets, &controller.served_files(), &variables)
    })
}

async fn drain(gateway: &Gateway, flags: &RunFlags) {
    gateway.announce_leaving();
    systemd::notify_stopping();
    tokio::time::sleep(flags.shutdown_delay).await;
    tokio::select! {
        () = gateway.dataplane.drain() => {}
        () = tokio::time::sleep(flags.drain_timeout), if !flags.drain_timeout.is_zero() => {}
    }
}

/// Stops the workers once `leave` has ended, or at another signal to stop.
async fn shut_down(gateway: &Gateway, signals: &mut Signals, leave: impl Future) {
    let domains = gateway.domains.clone();
    let retire = spawn_blocking(move || domains.store().retire());
    let reopen_log = async {
        while signals.reopen_log.recv().await.is_some() {
            gateway.dataplane.reopen_access_log();
        }
    };
    tokio::select! {
        _ = async { tokio::join!(leave, retire) } => {}
        () = signals.stop.recv() => {}
        () = reopen_log => {}
    }
    gateway.dataplane.stop();
}
