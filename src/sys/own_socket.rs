//! Tells whether a Unix socket leads to the gateway itself.

use std::io;
use std::os::unix::process::parent_id;
use std::sync::OnceLock;

use socket2::Socket;

use super::get_option;

static PREDECESSOR: OnceLock<u32> = OnceLock::new();

/// Notes that the parent is the old process of an upgrade, whose control socket stays open for a while.
pub fn note_predecessor() {
    PREDECESSOR.get_or_init(parent_id);
}

/// Whether this process or its predecessor listens at the other end.
pub fn is_connected_to_gateway(socket: &Socket) -> io::Result<bool> {
    let pid = peer_pid(socket)?;
    // Once the predecessor has ended, another process may get its pid.
    Ok(pid == std::process::id() || (PREDECESSOR.get() == Some(&pid) && parent_id() == pid))
}

/// The process that listens at the other end, or that made the pair. It is 0 for a process of another namespace.
pub fn peer_pid(socket: &Socket) -> io::Result<u32> {
    // SAFETY: `ucred` is plain integers. rustix has this call too, but its type can't hold a pid of 0.
    let peer: libc::ucred = unsafe { get_option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) }?;
    Ok(peer.pid as u32)
}
