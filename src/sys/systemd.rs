//! Tells the service manager how the process is.

use sd_notify::NotifyState;

/// Does nothing unless systemd started the process.
pub fn notify_ready() {
    // After an upgrade the main process is a new one.
    let _ = sd_notify::notify(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready]);
}

pub fn notify_stopping() {
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
}
