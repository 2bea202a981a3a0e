//! A gateway that has started: it handles signals, until it is told to stop or is replaced.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Pid, Signal, kill_process};
use socket2::Socket;
use tokio::task::JoinHandle;

use super::signals::{SignalAction, Signals};
use crate::admin::http::Server;
use crate::cli::flags::RunFlags;
use crate::controller::{self, Gateway, UpgradeState};
use crate::dataplane::handover::Successor;
use crate::sys::systemd;

pub struct Running {
    pub flags: RunFlags,
    pub gateway: Arc<Gateway>,
    /// The admin and the challenge listener.
    pub servers: Vec<Server>,
    pub controller: controller::Handle,
    /// What an upgrade starts.
    pub program: Option<PathBuf>,
    pub signals: Signals,
}

/// An upgrade that is under way.
struct Upgrade {
    pid: u32,
    result: JoinHandle<io::Result<()>>,
}

/// Why the process is about to exit.
#[derive(Clone, Copy, PartialEq)]
enum ExitCause {
    Stopped,
    /// A new process has the listeners and every connection.
    Replaced,
}

impl Running {
    pub async fn run(mut self) {
        let cause = self.handle_signals().await;
        self.shut_down(cause).await;
    }

    async fn handle_signals(&mut self) -> ExitCause {
        let mut upgrade: Option<Upgrade> = None;
        let failed = |error: io::Error| {
            self.gateway.stats.upgrades_failed.fetch_add(1, Relaxed);
            self.gateway.set_upgrade(UpgradeState::Failed(error.to_string()));
            tracing::error!(%error, "the upgrade failed; this process serves on");
        };
        loop {
            let ended = async {
                let Upgrade { pid, result } = upgrade.as_mut()?;
                Some((*pid, result.await.unwrap_or_else(|error| Err(error.into()))))
            };
            tokio::select! {
                Some((pid, result)) = ended => {
                    upgrade = None;
                    if result.map_err(failed).is_ok() {
                        tracing::info!(pid, "the new process has taken over");
                        return ExitCause::Replaced;
                    }
                }
                action = self.signals.next() => match action {
                    SignalAction::Stop => {
                        // The signal is for the service, whichever process ends up with the connections.
                        if let Some(pid) = upgrade.and_then(|upgrade| Pid::from_raw(upgrade.pid as i32)) {
                            let _ = kill_process(pid, Signal::TERM);
                        }
                        return ExitCause::Stopped;
                    }
                    SignalAction::Reload => self.gateway.reload(),
                    SignalAction::ReopenLog => self.gateway.dataplane.reopen_access_log(),
                    SignalAction::Upgrade if upgrade.is_some() => tracing::warn!("an upgrade is under way already"),
                    SignalAction::Upgrade => upgrade = self.start_upgrade().map_err(failed).ok(),
                },
            }
        }
    }

    fn start_upgrade(&self) -> io::Result<Upgrade> {
        self.gateway.set_upgrade(UpgradeState::Begun);
        let successor = self.start_successor()?;
        let gateway = self.gateway.clone();
        Ok(Upgrade {
            pid: successor.id(),
            result: tokio::task::spawn_blocking(move || controller::hand_over(&gateway, successor)),
        })
    }

    fn start_successor(&self) -> io::Result<Successor> {
        let program =
            self.program.as_ref().ok_or_else(|| io::Error::other("only `snigate run` can be upgraded"))?;
        tracing::info!(?program, "upgrading");
        // Addresses that came from systemd's sockets are in no argument.
        let listen = self.flags.listen.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let variables = Vec::from_iter((!listen.is_empty()).then_some(("SNIGATE_LISTEN", listen)));
        self.gateway.dataplane.with_listeners(|sockets| {
            let sockets: Vec<&Socket> =
                sockets.into_iter().chain(self.servers.iter().filter_map(Server::socket)).collect();
            Successor::start(program, &sockets, &self.controller.served_files(), &variables)
        })
    }

    async fn shut_down(&mut self, cause: ExitCause) {
        let Self { gateway, flags, servers, signals, .. } = self;
        let replaced = cause == ExitCause::Replaced;
        let handed_over: Vec<Server> = servers.extract_if(.., |_| replaced).collect();
        let domains = gateway.domains.clone();
        let retire = tokio::task::spawn_blocking(move || domains.store().retire());
        let drain = async {
            if replaced {
                return;
            }
            gateway.announce_leaving();
            systemd::notify_stopping();
            tokio::time::sleep(flags.shutdown_delay).await;
            tokio::select! {
                () = gateway.dataplane.drain() => {}
                () = tokio::time::sleep(flags.drain_timeout), if !flags.drain_timeout.is_zero() => {}
            }
        };
        let close_servers = async {
            for closing in handed_over.into_iter().map(Server::close).collect::<Vec<_>>() {
                closing.await;
            }
        };
        let signals = async {
            loop {
                match signals.next().await {
                    SignalAction::Stop => return,
                    SignalAction::ReopenLog => gateway.dataplane.reopen_access_log(),
                    SignalAction::Reload | SignalAction::Upgrade => {}
                }
            }
        };
        tokio::select! {
            _ = async { tokio::join!(drain, close_servers, retire) } => {}
            () = signals => {}
        }
        gateway.dataplane.stop();
    }
}
