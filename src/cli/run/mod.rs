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
use crate::admin::http::Server;
use crate::admin::{self, answer_challenge};
use crate::controller::{self, Gateway, Ledger, Sources, StartError};
use crate::dataplane::handover::{self, Inheritance};
use crate::dataplane::{Dataplane, Settings};
use crate::domain::Domains;
use crate::manifest::diagnostic::Diagnostic;
use crate::source::kubernetes::{ConnectError, Kubernetes};
use crate::sys::pid_file::PidFile;
use crate::sys::systemd;
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::{Stats, log};
use crate::upstream::Upstreams;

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
    let admin_socket = open_admin(&flags, &mut inheritance)?;
    let challenge_socket = open_challenge_listener(&flags, &mut inheritance)?;
    if flags.listen.is_empty() && !inheritance.is_upgrade() {
        flags.listen = inheritance.sockets.iter().map(|(addr, _)| *addr).collect();
    }
    let (sources, domains) = open_sources(&flags, &mut inheritance).await?;
    let gateway = start_gateway(&flags, domains, &mut inheritance)?;
    let mut servers = start_servers(admin_socket, challenge_socket, &gateway)
        .map_err(Failure::system("start an HTTP listener"))?;
    // In an upgrade, probes are the old process's to answer until this one is ready.
    if !inheritance.is_upgrade() {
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
    open_all(&mut servers);
    if let Some(pid_file) = &mut pid_file {
        pid_file.publish();
    }
    systemd::notify_ready();
    inheritance.release_predecessor();
    on_ready();

    let mut running = Running { flags, gateway, servers, controller, program, signals };
    let replaced = running.obey().await;
    running.leave(replaced).await;
    Ok(())
}

fn open_admin(flags: &RunFlags, inheritance: &mut Inheritance) -> Result<Option<Socket>, Failure> {
    let Some(addr) = flags.admin.0 else { return Ok(None) };
    let socket = inheritance.take_or_bind(addr).map_err(|error| {
        let help = "this is the admin address, which `--admin ADDR` moves and `--admin off` turns off";
        // One run tells everything that is wrong.
        let mut causes =
            flags.load_offline(false).err().map_or(Vec::new(), |refusal| refusal.into_causes(false));
        causes.push(Diagnostic::error(error.to_string(), help));
        Failure(causes)
    })?;
    tracing::info!(address = %addr, "admin listening");
    Ok(Some(socket))
}

fn open_challenge_listener(
    flags: &RunFlags,
    inheritance: &mut Inheritance,
) -> Result<Option<Socket>, Failure> {
    let Some(addr) = flags.domains.challenge_address() else { return Ok(None) };
    let socket = inheritance.take_or_bind(addr).map_err(|error| {
        let mut failure = Diagnostic::from(error);
        failure.help += "; this is `--acme-listen`";
        failure
    })?;
    tracing::info!(address = %addr, "answering ACME challenges");
    Ok(Some(socket))
}

/// Chooses where the configuration comes from, and with that where Domains keep their state.
async fn open_sources(
    flags: &RunFlags,
    inheritance: &mut Inheritance,
) -> Result<(Sources, Domains), Failure> {
    let (settings, inherited) = (flags.domains.settings()?, std::mem::take(&mut inheritance.files));
    let Some(cluster) = flags.kubernetes.settings() else {
        let folder = Arc::new(flags.domains.state.folder());
        let sources = Sources {
            files: Some(flags.reader()),
            inherited,
            cluster: None,
            ledger: Ledger::new(Some(folder.clone())),
        };
        return Ok((sources, Domains::new(settings, folder)));
    };
    let cluster = Kubernetes::connect(cluster)
        .await
        .map_err(|error| Failure::new(error.to_string(), ConnectError::HELP))?;
    let (files, domains) =
        (flags.config.is_some().then(|| flags.reader()), Domains::new(settings, cluster.store()));
    Ok((Sources { files, inherited, cluster: Some(cluster), ledger: Ledger::new(None) }, domains))
}

fn start_gateway(
    flags: &RunFlags,
    domains: Domains,
    inheritance: &mut Inheritance,
) -> Result<Arc<Gateway>, Failure> {
    let stats = Arc::new(Stats::default());
    let open_log = |path: &PathBuf| {
        AccessLog::open(path, stats.clone())
            .map_err(Failure::system(&format!("open the access log {path:?}")))
    };
    let settings = Settings {
        workers: flags.workers.or(std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN),
        splice: !flags.no_splice,
        access_log: flags.access_log.as_ref().map(open_log).transpose()?,
        inherited: std::mem::take(&mut inheritance.sockets),
    };
    let dataplane =
        Dataplane::start(settings, Handle::current()).map_err(Failure::system("start the workers"))?;
    let upstreams = Upstreams::new(stats.clone(), flags.nameserver.clone(), Handle::current());
    Ok(Arc::new(Gateway::new(dataplane, upstreams, domains, stats)))
}

fn start_servers(
    admin: Option<Socket>,
    challenges: Option<Socket>,
    gateway: &Arc<Gateway>,
) -> std::io::Result<Vec<Server>> {
    let [for_admin, for_challenges] = [gateway.clone(), gateway.clone()];
    let admin = admin.map(|socket| {
        Server::spawn("admin", socket, move |request| admin::answer(for_admin.clone(), request))
    });
    let answer = move |request| std::future::ready(answer_challenge(&for_challenges, &request));
    admin.into_iter().chain(challenges.map(|socket| Server::spawn("challenges", socket, answer))).collect()
}

fn open_all(servers: &mut [Server]) {
    for server in servers {
        server.open();
    }
}
