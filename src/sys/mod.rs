//! System calls and C interfaces that no crate wraps. All unsafe code is in this module.

#![allow(unsafe_code)]

#[cfg(not(target_os = "linux"))]
compile_error!("snigate runs only on Linux; on another system, use its container image");

pub mod backlog;
pub mod flow;
mod linux;
#[cfg(feature = "offload")]
pub mod offload;
pub mod own_socket;
pub mod pid_file;
pub mod systemd;
pub mod task;
pub mod udp;
pub mod yaml;

use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;

pub use linux::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Raises the soft limit on open files as far as it goes, and gives it.
pub fn raise_file_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// Waits in the runtime until the poller has an event.
pub async fn has_events(poll: &mio::Poll) -> std::io::Result<()> {
    // SAFETY: the borrow keeps the poller's descriptor open and the same until the wrapper is
    // dropped, which is at the end of this function or with its future.
    let poller = unsafe { AsyncFd::register_with_interest(poll.registry().as_fd(), Interest::READABLE) }?;
    poller.readable().await.map(drop)
}

/// Takes over a descriptor that this process was started with. Call it once for each, before anything else is opened.
pub fn adopt(fd: RawFd) -> std::io::Result<OwnedFd> {
    // SAFETY: it only sets a flag, and fails for a descriptor that isn't open.
    if fd < 3 || unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } != 0 {
        return Err(std::io::Error::from_raw_os_error(libc::EBADF));
    }
    // SAFETY: it is open, and nothing in the process owns it: it isn't a standard stream, and we
    // have opened nothing yet.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Has the command's program, and no other child, start with these descriptors open.
pub fn pass_descriptors(command: &mut std::process::Command, fds: Vec<RawFd>) {
    let keep_open = move || {
        // SAFETY: it only clears a flag, in the child's own table.
        let failed = fds.iter().any(|&fd| unsafe { libc::fcntl(fd, libc::F_SETFD, 0) } != 0);
        if failed { Err(std::io::Error::last_os_error()) } else { Ok(()) }
    };
    // SAFETY: between fork and exec the closure neither allocates nor locks.
    unsafe { command.pre_exec(keep_open) };
}

/// Whether the error is this process's or this machine's shortage, and nobody else's fault.
pub fn is_shortage(error: &std::io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

/// Has a write past the limit on a file's size fail, where by default it kills the process.
pub fn survive_file_size_limit() {
    // Unlike an ignored signal, a handler isn't inherited by the programs that we run.
    extern "C" fn do_nothing(_: libc::c_int) {}
    // SAFETY: the handler touches nothing, and lives as long as the program.
    unsafe { libc::signal(libc::SIGXFSZ, do_nothing as extern "C" fn(libc::c_int) as libc::sighandler_t) };
}
