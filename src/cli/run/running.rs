//! A gateway that has started: it obeys signals, until it is told to stop or is replaced.

use std::path::PathBuf;
use std::sync::Arc;

use socket2::Socket;

use super::signals::{Order, Signals};
use crate::admin::http::Server;
use crate::cli::flags::RunFlags;
use crate::controller::{self, Gateway};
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

impl Running {
    /// Ends when it is time to go, and says whether that is because a new process has taken over.
    pub async fn obey(&mut self) -> bool {
        let mut successor: Option<Successor> = None;
        let failed =
            |error: std::io::Error| tracing::error!(%error, "the upgrade failed; this process serves on");
        loop {
            let taken_over = async { Some(successor.as_mut()?.taken_over().await) };
            tokio::select! {
                Some(result) = taken_over => {
                    successor = None;
                    if let Ok(pid) = result.map_err(failed) {
                        tracing::info!(pid, "the new process has taken over");
                        return true;
                    }
                }
                order = self.signals.next() => match order {
                    Order::Stop => return false,
                    Order::Reload => self.controller.reload(),
                    Order::ReopenLog => self.gateway.dataplane.reopen_access_log(),
                    Order::Upgrade if successor.is_some() => tracing::warn!("an upgrade is under way already"),
                    Order::Upgrade => successor = self.start_successor().map_err(failed).ok(),
                },
            }
        }
    }

    fn start_successor(&self) -> std::io::Result<Successor> {
        let program = self
            .program
            .as_ref()
            .ok_or_else(|| std::io::Error::other("only `snigate run` can be upgraded"))?;
        tracing::info!(?program, "upgrading");
        // Addresses that came from systemd's sockets are in no argument.
        let listen = self.flags.listen.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let variables = Vec::from_iter((!listen.is_empty()).then_some(("SNIGATE_LISTEN", listen)));
        self.gateway.dataplane.with_listeners(|sockets| {
            let sockets: Vec<&Socket> =
                sockets.into_iter().chain(self.servers.iter().map(Server::socket)).collect();
            Successor::start(program, &sockets, &self.controller.served_files(), &variables)
        })
    }

    pub async fn leave(mut self, replaced: bool) {
        let (gateway, flags) = (&self.gateway, &self.flags);
        let handed_over: Vec<Server> = self.servers.extract_if(.., |_| replaced).collect();
        let domains = gateway.domains.clone();
        let retire = tokio::task::spawn_blocking(move || domains.store().retire());
        let drain = async {
            if !replaced {
                gateway.announce_leaving();
                systemd::notify_stopping();
                tokio::time::sleep(flags.shutdown_delay).await;
            }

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
                match self.signals.next().await {
                    Order::Stop => return,
                    Order::ReopenLog => gateway.dataplane.reopen_access_log(),
                    Order::Reload | Order::Upgrade => {}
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
