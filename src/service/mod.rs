//! Being a service: inherited sockets, upgrades, the pid file, and telling systemd.

mod inheritance;
mod pid_file;
mod upgrade;

pub use inheritance::Inheritance;
pub use pid_file::PidFile;
use sd_notify::NotifyState;
pub use upgrade::{Successor, own_program};

// What one version passes to the next, so these may never change their meaning.
/// The listening sockets, as descriptor numbers between commas.
const SOCKETS_VARIABLE: &str = "SNIGATE_UPGRADE_SOCKETS";
/// A socket on which the new process writes one byte when it is serving.
const READY_VARIABLE: &str = "SNIGATE_UPGRADE_READY";

/// A file with the manifests being served, where bad ones are skipped: JSON pairs of a path and a
/// content, each byte of both as the character of that number.
const FILES_VARIABLE: &str = "SNIGATE_UPGRADE_FILES";

/// Does nothing unless systemd started the process.
pub fn notify_ready() {
    // After an upgrade the main process is a new one.
    let _ = sd_notify::notify(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready]);
}

pub fn notify_stopping() {
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
}
