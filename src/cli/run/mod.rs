//! `snigate run`: the wiring, from the start to the exit.

mod running;
mod signals;
mod sources;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use socket2::Socket;

use self::running::Running;
pub use self::signals::Signals;
pub use self::sources::KubernetesFlags;
use self::sources::Sources;
use super::Failure;
use super::flags::{LogFlags, RunFlags};
use crate::admin::answer_challenge;
use crate::admin::http::Server;
use crate::admin::{self, Subject};
use crate::dataplane::handover::{self, Inheritance};
use crate::dataplane::listen;
use crate::dataplane::{Gateway, Settings};
use crate::sys::pid_file::PidFile;
use crate::sys::systemd;
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::{Stats, log};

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
    let (domain_settings, sources) = (flags.domains.settings()?, Sources::choose(&flags.kubernetes).await?);
    if flags.listen.is_empty() && !inheritance.is_upgrade() {
        flags.listen = inheritance.sockets.iter().map(|(addr, _)| *addr).collect();
    }
    let gateway = start_gateway(&flags, &mut inheritance)?;
    let domains = Arc::new(sources.domains(&flags, domain_settings, gateway.clone()));
    let subject = Subject { gateway: gateway.clone(), domains: domains.clone() };
    let mut servers = start_servers(admin_socket, challenge_socket, &subject)
        .map_err(Failure::system("start an HTTP listener"))?;
    // In an upgrade, probes are the old process's to answer until this one is ready.
    servers.iter_mut().filter(|_| !inheritance.is_upgrade()).for_each(Server::open);
    let reload = tokio::select! {
        reload = sources.start(&flags, std::mem::take(&mut inheritance.files), &subject) => reload?,
        () = signals.stop() => return Ok(()),
    };
    servers.iter_mut().for_each(Server::open);
    pid_file.iter_mut().for_each(PidFile::publish);
    systemd::notify_ready();
    inheritance.release_predecessor();
    on_ready();

    let mut running = Running { flags, gateway, domains, servers, reload, program, signals };
    let replaced = running.obey().await;
    running.leave(replaced).await;
    Ok(())
}

fn open_admin(flags: &RunFlags, inheritance: &mut Inheritance) -> Result<Option<Socket>, Failure> {
    let Some(addr) = flags.admin.0 else { return Ok(None) };
    let socket = inheritance.take_or_bind(addr).map_err(|error| {
        let mut failure = *listen::failure(addr, &error);
        failure.help =
            "this is the admin address, which `--admin ADDR` moves and `--admin off` turns off".to_owned();
        // One run tells everything that is wrong.
        Failure(
            flags
                .loader()
                .load()
                .diagnostics
                .into_iter()
                .filter(|found| found.is_error())
                .chain([failure])
                .collect(),
        )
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
        let mut failure = listen::failure(addr, &error);
        failure.help += "; this is `--acme-listen`";
        failure
    })?;
    tracing::info!(address = %addr, "answering ACME challenges");
    Ok(Some(socket))
}

fn start_servers(
    admin: Option<Socket>,
    challenges: Option<Socket>,
    subject: &Subject,
) -> std::io::Result<Vec<Server>> {
    let (subject, domains) = (subject.clone(), subject.domains.clone());
    let admin = admin
        .map(|socket| Server::spawn("admin", socket, move |request| admin::answer(subject.clone(), request)));
    let answer = move |request| std::future::ready(answer_challenge(&domains, &request));
    admin.into_iter().chain(challenges.map(|socket| Server::spawn("challenges", socket, answer))).collect()
}

fn start_gateway(flags: &RunFlags, inheritance: &mut Inheritance) -> Result<Arc<Gateway>, Failure> {
    let stats = Arc::new(Stats::default());
    let open_log = |path: &PathBuf| {
        AccessLog::open(path, stats.clone())
            .map_err(Failure::system(&format!("open the access log {path:?}")))
    };
    let settings = Settings {
        workers: flags.workers.or(std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN),
        splice: !flags.no_splice,
        nameservers: flags.nameserver.clone(),
        access_log: flags.access_log.as_ref().map(open_log).transpose()?,
        inherited: std::mem::take(&mut inheritance.sockets),
    };
    Gateway::start(settings, stats, tokio::runtime::Handle::current())
        .map(Arc::new)
        .map_err(Failure::system("start the workers"))
}
