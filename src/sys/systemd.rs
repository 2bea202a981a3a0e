//! Tells the service manager how the process is.

use std::ffi::OsStr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{env, io};

/// Does nothing unless systemd started the process.
pub fn notify_ready() {
    // After an upgrade the main process is a new one.
    notify(&format!("MAINPID={}\nREADY=1\n", std::process::id()));
}

pub fn notify_stopping() {
    notify("STOPPING=1\n");
}

/// The sd-notify crate can't reach an abstract socket, which container managers use.
fn notify(state: &str) {
    let Some(socket) = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return };
    if let Err(error) =
        address(&socket).and_then(|to| UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &to))
    {
        tracing::warn!(?socket, %error, "can't reach the service manager at NOTIFY_SOCKET");
    }
}

fn address(socket: &OsStr) -> io::Result<SocketAddr> {
    match socket.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(socket),
    }
}
