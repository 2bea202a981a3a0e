//! The tuned implementations.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use mio::Interest;
use rustix::net::{RecvFlags, SendFlags};
use rustix::pipe::{PipeFlags, SpliceFlags};
use socket2::{Domain, SockAddr, Socket, Type};

/// `SO_REUSEPORT` spreads connections over its sockets.
pub const REUSEPORT_BALANCES: bool = true;
/// `EPIPE` from a send says that the peer's FIN came before its reset.
pub const EPIPE_FOLLOWS_FIN: bool = true;
/// Urgent bytes are reported, so a short read otherwise means that the socket is empty.
pub const SHORT_READ_DRAINS: bool = true;
pub const READ_INTEREST: Interest = Interest::READABLE.add(Interest::PRIORITY);

/// Not in the libc crate for every target; the same on all of Linux.
const F_SETSIG: libc::c_int = 10;

pub fn tcp_socket(addr: SocketAddr) -> io::Result<Socket> {
    Socket::new_raw(Domain::for_address(addr), Type::STREAM.nonblocking().cloexec(), None)
}

/// The new socket inherits the listener's options.
pub fn accept(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
}

/// Asking is far cheaper than an `accept` that fails, which builds and destroys a socket.
pub fn accept_queue_len(listener: &Socket) -> Option<usize> {
    tcp_info(listener).map(|info| info.tcpi_unacked as usize)
}

/// Wakes us when the hello is there and not for the bare handshake. It hides a silent client for
/// as long as it is set, hence one second.
pub fn defer_accept(listener: &Socket) -> io::Result<()> {
    let seconds: libc::c_int = 1;
    // SAFETY: the pointer and the length describe `seconds`, which outlives the call.
    let result = unsafe {
        libc::setsockopt(
            listener.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_DEFER_ACCEPT,
            (&raw const seconds).cast(),
            size_of_val(&seconds) as _,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Lets the next data carry the acknowledgement, which saves a packet.
pub fn delay_acks(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_quickack(false)
}

pub fn recv(socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(rustix::net::recv(socket, buffer, RecvFlags::empty())?.0)
}

/// `more` holds the last packet back for the data or the FIN that is about to follow.
pub fn send(socket: &Socket, bytes: &[u8], more: bool) -> io::Result<usize> {
    let more = if more { SendFlags::MORE } else { SendFlags::empty() };
    Ok(rustix::net::send(socket, bytes, SendFlags::NOSIGNAL | more)?)
}

/// The read and write ends of a pipe that holds `size` bytes.
pub fn pipe(size: usize) -> io::Result<(OwnedFd, OwnedFd)> {
    let (read, write) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    rustix::pipe::fcntl_setpipe_size(&write, size)?;
    Ok((read, write))
}

pub fn splice(from: impl AsFd, to: impl AsFd, len: usize) -> io::Result<usize> {
    Ok(rustix::pipe::splice(from, None, to, None, len, SpliceFlags::MOVE | SpliceFlags::NONBLOCK)?)
}

/// Bytes in the send queue that the peer hasn't acknowledged.
pub fn unacknowledged(socket: &Socket) -> Option<usize> {
    let mut queued: libc::c_int = 0;
    // SAFETY: this request, which is also SIOCOUTQ, writes one int, and `queued` is one.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    usize::try_from(queued).ok().filter(|_| result == 0)
}

/// How long ago data from the send queue last reached the peer. A retransmission that nobody
/// answers is no progress, and neither is the answer to a probe.
pub fn since_last_send(socket: &Socket) -> Option<Duration> {
    tcp_info(socket)
        .map(|info| Duration::from_millis(info.tcpi_last_data_sent.max(info.tcpi_last_ack_recv).into()))
}

fn tcp_info(socket: &Socket) -> Option<libc::tcp_info> {
    // SAFETY: `tcp_info` is plain integers, for which zero is valid.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `info`.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut len,
        )
    };
    (result == 0).then_some(info)
}

/// Keeps others from opening the file for writing until the result is dropped. It fails with `WouldBlock` if
/// someone has it open for writing now, and with another error where we may not ask.
pub fn hold_off_writers(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    // SAFETY: both calls take a live descriptor and plain integers. A read lease is refused while
    // there is a writer, and ends as `file` closes. A writer that comes in between would raise
    // SIGIO, which kills, so the signal is first changed to one that is ignored.
    let leased = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    };
    if leased { Ok(file) } else { Err(io::Error::last_os_error()) }
}

/// Gives the system back what a reload has freed, which glibc would otherwise keep.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
