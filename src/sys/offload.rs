//! The system calls of offload, beside those that aya makes.

use std::ffi::CStr;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::ptr::{self, NonNull};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use socket2::{Domain, Socket, Type};

use super::flow::SharedFlow;
use super::{set_option, tcp_info};

/// A struct that can lie in memory which the kernel writes.
///
/// # Safety
///
/// The struct must hold nothing but atomic integers.
pub unsafe trait Atomics {}

// SAFETY: it holds only atomic integers.
unsafe impl Atomics for SharedFlow {}

/// A BPF array of flows, mapped into this process.
pub struct FlowTable<T: Atomics>(NonNull<[T]>);

// SAFETY: it owns its mapping, which holds nothing but atomics.
unsafe impl<T: Atomics> Send for FlowTable<T> {}
// SAFETY: as above.
unsafe impl<T: Atomics> Sync for FlowTable<T> {}

impl<T: Atomics> FlowTable<T> {
    /// The kernel refuses a length beyond the array's.
    pub fn map(array: impl AsFd, flows: usize) -> io::Result<Self> {
        let len = flows * size_of::<T>();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, array, 0) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self(NonNull::slice_from_raw_parts(start, flows)))
    }

    pub fn flows(&self) -> &[T] {
        // SAFETY: the mapping is aligned to a page and lasts as long as `self`. Any bits are valid for atomics, which
        // may change under a shared reference.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Atomics> Drop for FlowTable<T> {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), size_of_val(self.flows())) };
    }
}

pub struct Interface {
    pub name: String,
    pub index: i32,
    pub is_ethernet: bool,
}

/// The interfaces of this process's network namespace.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let mut first = ptr::null_mut();
    let mut found = Vec::new();
    // SAFETY: it writes one pointer, to a list that is ours until it is freed below.
    if unsafe { libc::getifaddrs(&raw mut first) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut next = first;
    // SAFETY: each link is null or points into the list. An entry's name is a C string, and its address is null or a
    // struct of the family that it begins with.
    unsafe {
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            // An interface without a hardware address, such as a tunnel, is listed without any.
            if entry.ifa_addr.as_ref().is_none_or(|address| i32::from(address.sa_family) == libc::AF_PACKET) {
                let link = entry.ifa_addr.cast::<libc::sockaddr_ll>().as_ref();
                found.push(Interface {
                    name: CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(),
                    index: link.map_or(0, |link| link.sll_ifindex),
                    is_ethernet: link.is_some_and(|link| link.sll_hatype == libc::ARPHRD_ETHER),
                });
            }
        }
        libc::freeifaddrs(first);
    }
    Ok(found)
}

/// A socket that gets a message whenever an interface comes, goes or changes.
pub fn interface_changes() -> io::Result<OwnedFd> {
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
    Ok(socket)
}

/// Gives a descriptor that keeps `files` open, and that at the process's end closes them after every other file.
///
/// An exit releases files in an order that follows their numbers. Those that wait in a socket's queue are let go only
/// when that socket is released, and so come after all of the first round.
pub fn close_last(files: [BorrowedFd<'_>; 2]) -> io::Result<OwnedFd> {
    let (sender, keeper) = UnixDatagram::pair()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(sender, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(keeper.into())
}

/// The part of `bpf_attr` that `BPF_PROG_TEST_RUN` needs.
#[repr(C)]
#[derive(Default)]
struct ProgramRun {
    program: i32,
    result: i32,
    data_len: u32,
    data_out_len: u32,
    data: u64,
    data_out: u64,
    repeat: u32,
    duration: u32,
    context_len: u32,
    context_out_len: u32,
    context: u64,
}

/// Runs a tc program once on `frame`, as if that were being forwarded to the interface.
///
/// aya has this call only on its whole object, which is locked for as long as an attachment takes.
pub fn run_program(program: impl AsFd, frame: &[u8], ifindex: u32) -> io::Result<()> {
    const BPF_PROG_TEST_RUN: libc::c_long = 10;
    // The start of `__sk_buff`, which ends here with `ingress_ifindex` and `ifindex`.
    let mut context = [0; 11];
    context[9..].fill(ifindex);
    let mut run = ProgramRun {
        program: program.as_fd().as_raw_fd(),
        data_len: frame.len() as u32,
        data: frame.as_ptr() as u64,
        context_len: size_of_val(&context) as u32,
        context: context.as_ptr() as u64,
        ..ProgramRun::default()
    };
    // SAFETY: the kernel reads `frame` and `context` within their lengths, and writes only to `run`, since it is given
    // no other place. All three outlive the call.
    if unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_TEST_RUN, &raw mut run, size_of::<ProgramRun>()) } != 0
    {
        return Err(io::Error::last_os_error());
    }
    if run.result < 0 { Err(io::Error::from_raw_os_error(-run.result)) } else { Ok(()) }
}

/// The largest packet that the route from `local` to `remote` by this interface takes now. Nothing is sent.
pub fn path_mtu(local: SocketAddr, remote: SocketAddr, ifindex: u32) -> io::Result<u32> {
    let socket = Socket::new(Domain::for_address(remote), Type::DGRAM, None)?;
    socket.bind_device_by_index_v4(NonZeroU32::new(ifindex))?;
    // Rules may choose the route by its source. That of a transparent dial isn't this machine's, and is left out.
    let _ = socket.bind(&SocketAddr::new(local.ip(), 0).into());
    socket.connect(&remote.into())?;
    let read = if remote.is_ipv4() { rustix::net::sockopt::ip_mtu } else { rustix::net::sockopt::ipv6_mtu };
    Ok(read(&socket)?)
}

/// What a socket has agreed with its peer.
pub struct TcpTerms {
    /// Without the room that options take.
    pub segment: u32,
    pub has_timestamps: bool,
    pub has_sack: bool,
}

pub fn tcp_terms(socket: &Socket) -> Option<TcpTerms> {
    let info = tcp_info(socket)?;
    Some(TcpTerms {
        segment: info.tcpi_snd_mss,
        has_timestamps: info.tcpi_options & 1 != 0,
        has_sack: info.tcpi_options & 2 != 0,
    })
}

/// Has the socket send one probe, as for keepalive. Leaving repair mode does that, even for a socket that isn't in it.
pub fn send_probe(socket: &Socket) {
    let _ = set_option(socket, libc::IPPROTO_TCP, libc::TCP_REPAIR, 0);
    // Leaving repair mode also clears `SO_REUSEADDR`, without which nobody could listen at the socket's port.
    let _ = socket.set_reuse_address(true);
}
