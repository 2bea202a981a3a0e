//! System calls and C interfaces that no crate wraps. All unsafe code is in this module.

#![allow(unsafe_code)]

#[cfg(not(target_os = "linux"))]
compile_error!("snigate runs only on Linux; on another system, use its container image");

pub mod backlog;
pub mod flow;
#[cfg(feature = "offload")]
pub mod offload;
pub mod own_socket;
pub mod pid_file;
pub mod quic_flow;
pub mod route;
pub mod systemd;
pub mod task;
pub mod udp;
pub mod yaml;

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::{RecvFlags, SendFlags};
use rustix::pipe::{PipeFlags, SpliceFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The libc crate lacks these two for some targets. They are the same on all of Linux.
const F_SETSIG: libc::c_int = 10;
const IP_LOCAL_PORT_RANGE: libc::c_int = 51;
/// What `statfs` calls NFS, CIFS and SMB2. These refuse any lease that their server hasn't delegated.
const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

/// Raises the soft limit on open files as far as it goes, and gives it.
pub fn raise_file_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// Waits in the runtime until the poller has an event.
pub async fn has_events(poll: &mio::Poll) -> io::Result<()> {
    // SAFETY: the borrow keeps the poller's descriptor open and the same until the wrapper is
    // dropped, which is at the end of this function or with its future.
    let poller = unsafe { AsyncFd::register_with_interest(poll.registry().as_fd(), Interest::READABLE) }?;
    poller.readable().await.map(drop)
}

/// Takes over a descriptor that this process was started with. Call it once for each, before anything else is opened.
pub fn adopt(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: it only sets a flag, and fails for a descriptor that isn't open.
    if fd < 3 || unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } != 0 {
        return Err(io::Error::from_raw_os_error(libc::EBADF));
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
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    // SAFETY: between fork and exec the closure neither allocates nor locks.
    unsafe { command.pre_exec(keep_open) };
}

/// Whether the error is this process's or this machine's shortage, and nobody else's fault.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

/// Has a write past the limit on a file's size fail, where by default it kills the process.
pub fn survive_file_size_limit() {
    // Unlike an ignored signal, a handler isn't inherited by the programs that we run.
    extern "C" fn do_nothing(_: libc::c_int) {}
    // SAFETY: the handler touches nothing, and lives as long as the program.
    unsafe { libc::signal(libc::SIGXFSZ, do_nothing as extern "C" fn(libc::c_int) as libc::sighandler_t) };
}

pub fn tcp_socket(addr: SocketAddr) -> io::Result<Socket> {
    Socket::new_raw(Domain::for_address(addr), Type::STREAM.nonblocking().cloexec(), None)
}

/// The new socket inherits the listener's options.
pub fn accept(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
}

/// Asking is far cheaper than an `accept` that fails, which builds and destroys a socket.
pub fn accept_queue_len(listener: &Socket) -> Option<usize> {
    // Emulators such as QEMU and gVisor leave the count at zero, so zero is believed only after another count.
    static IS_COUNTED: AtomicBool = AtomicBool::new(false);
    let queued = tcp_info(listener)?.tcpi_unacked as usize;
    if !IS_COUNTED.load(Relaxed) {
        IS_COUNTED.fetch_or(queued > 0, Relaxed);
        return None;
    }
    Some(queued)
}

/// Wakes us when the hello is there and not for the bare handshake. It hides a silent client for
/// as long as it is set, hence one second.
pub fn defer_accept(listener: &Socket, is_on: bool) -> io::Result<()> {
    set_option(listener, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, is_on.into())
}

/// Without a range of the socket's own, `connect` tries every even port before any odd one, and so slows down thirtyfold
/// once half are taken. This range is as wide as can be, which leaves the machine's own in force. It helps from Linux 6.8.
pub fn search_ports_in_order(socket: &Socket) {
    let _ = set_option(socket, libc::IPPROTO_IP, IP_LOCAL_PORT_RANGE, u32::from(u16::MAX) << 16);
}

/// Has the socket dial from an address that need not be this machine's. The port is chosen by `connect`.
pub fn bind_transparently(socket: &Socket, source: IpAddr) -> io::Result<()> {
    match source {
        IpAddr::V4(_) => set_option(socket, libc::IPPROTO_IP, libc::IP_TRANSPARENT, 1)?,
        IpAddr::V6(_) => set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_TRANSPARENT, 1)?,
    }
    set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
    socket.bind(&SocketAddr::new(source, 0).into())
}

/// Whether this process may call [`bind_transparently`].
pub fn check_transparency() -> io::Result<()> {
    set_option(&Socket::new(Domain::IPV4, Type::STREAM, None)?, libc::IPPROTO_IP, libc::IP_TRANSPARENT, 1)
}

/// Has sends block once this much waits to go out. Bytes in flight don't count, so a long path stays full.
pub fn limit_unsent(socket: &Socket, bytes: u32) {
    let _ = set_option(socket, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, bytes);
}

/// The shortest round trip that the kernel has seen on this connection.
pub fn least_round_trip(socket: &Socket) -> Option<Duration> {
    tcp_info(socket)
        .filter(|info| info.tcpi_snd_mss > 0)
        .map(|info| Duration::from_micros(info.tcpi_min_rtt.into()))
}

/// The most that [`fix_window`] can give, or zero if that isn't known.
pub fn largest_window() -> u32 {
    static LIMIT: LazyLock<Option<u32>> = LazyLock::new(|| {
        // The kernel cuts a larger size down without a word, and reports twice what it has taken.
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).ok()?;
        socket.set_recv_buffer_size(1 << 29).ok()?;
        (socket.recv_buffer_size().ok()? / 2).try_into().ok()
    });
    LIMIT.unwrap_or(0)
}

/// Sets the receive buffer's size, or with `None` leaves it to the kernel's tuning again.
pub fn fix_window(socket: &Socket, bytes: Option<u32>) {
    let _ = match bytes {
        // The clamp would otherwise stay where the tuning left it. The buffer, which the kernel doubles, is the real bound.
        Some(bytes) => set_option(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, bytes)
            .and_then(|()| set_option(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, 2 * bytes)),
        None => set_option(socket, libc::SOL_SOCKET, libc::SO_BUF_LOCK, 0),
    };
}

fn set_option(socket: &Socket, level: libc::c_int, name: libc::c_int, value: u32) -> io::Result<()> {
    // SAFETY: the pointer and the length describe `value`, which outlives the call.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size_of_val(&value) as _)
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

/// Bytes in the send queue that the peer hasn't acknowledged. A Unix socket has none: what it sends is at once its
/// peer's, though the kernel counts it here until it has been read.
pub fn unacknowledged(socket: &Socket) -> Option<usize> {
    let mut queued: libc::c_int = 0;
    // SAFETY: this request, which is also SIOCOUTQ, writes one int, and `queued` is one.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    if queued > 0 && socket.domain().is_ok_and(|domain| domain == Domain::UNIX) {
        return Some(0);
    }
    usize::try_from(queued).ok().filter(|_| result == 0)
}

/// How long ago data from the send queue last reached the peer. A retransmission that nobody
/// answers is no progress, and neither is the answer to a probe.
pub fn since_last_send(socket: &Socket) -> Option<Duration> {
    tcp_info(socket)
        // An emulator leaves the times at zero too, which would keep every connection from being idle.
        .filter(|info| info.tcpi_snd_mss > 0)
        .map(|info| Duration::from_millis(info.tcpi_last_data_sent.max(info.tcpi_last_ack_recv).into()))
}

fn tcp_info(socket: &Socket) -> Option<libc::tcp_info> {
    // SAFETY: `tcp_info` is plain integers.
    unsafe { get_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }.ok()
}

/// # Safety
///
/// Any bytes must be a valid `T`.
unsafe fn get_option<T>(socket: &Socket, level: libc::c_int, name: libc::c_int) -> io::Result<T> {
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: zeroes are a valid `T`, as is whatever the kernel writes, which is `len` bytes at most.
    unsafe {
        let mut value: T = std::mem::zeroed();
        let result = libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &raw mut len);
        if result == 0 { Ok(value) } else { Err(io::Error::last_os_error()) }
    }
}

/// The scope id that the zone of an IPv6 address stands for: a number, or an interface's name.
pub fn interface_index(zone: &str) -> io::Result<u32> {
    if let Ok(index) = zone.parse() {
        return Ok(index);
    }
    let name = CString::new(zone)?;
    // SAFETY: it only reads the string, which ends in a NUL and outlives the call.
    match unsafe { libc::if_nametoindex(name.as_ptr()) } {
        0 => Err(io::Error::last_os_error()),
        index => Ok(index),
    }
}

/// Keeps others from opening the file for writing until the result is dropped. It fails with `WouldBlock` if
/// someone has it open for writing now, and with another error where we may not ask or can't believe the answer.
pub fn hold_off_writers(path: &Path) -> io::Result<File> {
    let is_refused = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
    // Nobody writes to a folder, so a system that says so of one says it of everything.
    let refuses_all = || {
        rustix::fs::statfs(path).is_ok_and(|found| NETWORK_FILE_SYSTEMS.contains(&(found.f_type as u32)))
            || path.parent().is_some_and(|folder| lease(folder).is_err_and(|error| is_refused(&error)))
    };
    match lease(path) {
        Err(error) if is_refused(&error) && refuses_all() => Err(io::ErrorKind::Unsupported.into()),
        result => result,
    }
}

fn lease(path: &Path) -> io::Result<File> {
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

/// Has each large block mapped by itself, as at the start. Once one has been freed, glibc takes them from its heap
/// instead, and a table of connections that grows then leaves all its smaller selves resident.
pub fn map_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets one of the allocator's parameters, under the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}
