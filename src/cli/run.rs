//! `snigate run`: the wiring, and the signals.

use std::num::NonZeroUsize;
use std::sync::Arc;

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::Failure;
use super::flags::RunFlags;
use crate::gateway::{Gateway, Settings};
use crate::source::files::{ReloadHandle, Reloader};
use crate::telemetry::log;
use crate::{admin, listen};

pub fn run(flags: RunFlags) -> Result<(), Failure> {
    block_on(serve(flags, || ()))
}

/// Runs a long-lived command on the control runtime, with the log started.
pub fn block_on(command: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let _log = log::start().map_err(Failure::system("start the log"))?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Failure::system("start"))?;
    let result = runtime.block_on(command);
    // A lookup or a load may be stuck, and must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Serves until told to stop. `on_ready` runs once connections are accepted.
pub async fn serve(flags: RunFlags, on_ready: impl FnOnce()) -> Result<(), Failure> {
    let mut signals = Signals::new().map_err(Failure::system("handle signals"))?;
    let workers = flags.workers.or(std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN);
    let settings = Settings { workers, splice: !flags.no_splice };
    let gateway = Arc::new(
        Gateway::start(settings, tokio::runtime::Handle::current())
            .map_err(Failure::system("start the workers"))?,
    );
    start_admin(&flags, &gateway)?;
    let reload = tokio::select! {
        reload = follow_files(&flags, &gateway) => reload?,
        () = signals.stop() => return Ok(()),
    };
    on_ready();

    loop {
        tokio::select! {
            _ = signals.hangup.recv() => reload.reload(),
            _ = signals.terminate.recv() => break,
            _ = signals.interrupt.recv() => break,
        }
    }
    gateway.announce_leaving();
    tokio::select! {
        () = gateway.drain() => {}
        () = tokio::time::sleep(flags.drain_timeout), if !flags.drain_timeout.is_zero() => {}
        () = signals.stop() => {}
    }
    gateway.stop();
    Ok(())
}

fn start_admin(flags: &RunFlags, gateway: &Arc<Gateway>) -> Result<(), Failure> {
    let Some(addr) = flags.admin.0 else { return Ok(()) };
    let socket = listen::bind(addr, false, |_| Ok(())).map_err(|error| {
        let mut failure = *listen::failure(addr, &error);
        failure.help += "; this is the admin address, which `--admin ADDR` moves and `--admin off` turns off";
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
    admin::spawn(socket, gateway.clone()).map_err(Failure::system("start the admin listener"))
}

/// Returns once the first configuration is served, and goes on reloading on a thread of its own.
async fn follow_files(flags: &RunFlags, gateway: &Arc<Gateway>) -> Result<ReloadHandle, Failure> {
    let (mut reloader, handle) = Reloader::new(flags.loader());
    let (started, start) = tokio::sync::oneshot::channel();
    let sink = gateway.clone();
    let follow = move || {
        if reloader.start(&*sink) && started.send(()).is_ok() {
            reloader.run(&*sink);
        }
    };
    std::thread::Builder::new()
        .name("reload".to_owned())
        .spawn(follow)
        .map_err(Failure::system("start the reloader"))?;
    start.await.map(|()| handle).map_err(|_| Failure(gateway.config_errors()))
}

struct Signals {
    hangup: Signal,
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self {
            hangup: signal(SignalKind::hangup())?,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn stop(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
