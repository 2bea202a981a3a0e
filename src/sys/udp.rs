//! Datagrams in batches, with their ECN bits and the address that they were sent to: `recvmmsg` with GRO, and `sendmsg` with GSO.

use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_UDP, c_int, cmsghdr};
use smallvec::SmallVec;
use socket2::{Domain, MsgHdr, SockAddr, Socket, Type};

use crate::sys::set_option;

/// The most that the kernel takes in one call with GSO, which cuts a run into datagrams as late as it can.
const MAX_RUN: usize = 64;
const MAX_RUN_BYTES: usize = 65_000;
const MESSAGES: usize = 32;
/// No datagram is longer, and neither are those that GRO joins. Only the pages that are written to take memory.
const MESSAGE_BYTES: usize = 64 * 1024;
const UDP_SEGMENT: c_int = 103;
const UDP_GRO: c_int = 104;
const ECN_BITS: u8 = 3;

#[derive(Clone, Copy)]
pub struct Datagram<'a> {
    pub bytes: &'a [u8],
    /// The two bits of explicit congestion notification.
    pub ecn: u8,
}

pub struct OwnedDatagram {
    pub bytes: Box<[u8]>,
    pub ecn: u8,
}

impl From<Datagram<'_>> for OwnedDatagram {
    fn from(Datagram { bytes, ecn }: Datagram<'_>) -> Self {
        Self { bytes: bytes.into(), ecn }
    }
}

impl OwnedDatagram {
    pub fn as_datagram(&self) -> Datagram<'_> {
        Datagram { bytes: &self.bytes, ecn: self.ecn }
    }
}

#[derive(Clone, Copy)]
pub enum Recipient {
    /// The peer that the socket is connected to.
    Connected { is_ipv4: bool },
    /// Datagrams leave from `local`, which a socket with a wildcard address would otherwise choose itself.
    At { remote: SocketAddr, local: IpAddr, is_ipv6_socket: bool },
}

/// Datagrams that came together from one sender.
#[derive(Clone, Copy)]
pub struct Arrived<'a> {
    pub remote: Option<SocketAddr>,
    /// The address that they were sent to, on a socket that has asked for it.
    pub local: Option<IpAddr>,
    bytes: &'a [u8],
    /// The size of each datagram but the last.
    size: usize,
    ecn: u8,
}

impl<'a> Arrived<'a> {
    pub fn datagrams(self) -> impl Iterator<Item = Datagram<'a>> {
        self.bytes.chunks(self.size.max(1)).map(move |bytes| Datagram { bytes, ecn: self.ecn })
    }
}

pub fn open(family: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(family), Type::DGRAM.nonblocking(), None)
}

pub fn tune(socket: &Socket, is_ipv6: bool) -> io::Result<()> {
    // QUIC finds the path's MTU itself, so nothing may be fragmented, and a forged ICMP message is to lower nothing.
    if is_ipv6 {
        set_option(socket, IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE as u32)?;
        set_option(socket, IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1)?;
    }
    // An IPv6 socket may carry IPv4 too.
    set_option(socket, IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE as u32)?;
    set_option(socket, IPPROTO_IP, libc::IP_RECVTOS, 1)?;
    // A kernel without GRO still works, and gives the datagrams one by one.
    let _ = set_option(socket, SOL_UDP, UDP_GRO, 1);
    Ok(())
}

pub fn ask_for_destination(socket: &Socket, is_ipv6: bool) -> io::Result<()> {
    match is_ipv6 {
        true => set_option(socket, IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1),
        false => set_option(socket, IPPROTO_IP, libc::IP_PKTINFO, 1),
    }
}

/// Control messages: room for an address, a marking and a size.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Control {
    bytes: [u8; 128],
    len: usize,
}

impl Control {
    const EMPTY: Self = Self { bytes: [0; _], len: 0 };
    const HEADER: usize = size_of::<cmsghdr>();
    const WORD: usize = size_of::<usize>();

    /// The kernel's header is a word for the length, and then the level and the type.
    fn push(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        for part in
            [&(Self::HEADER + data.len()).to_ne_bytes()[..], &level.to_ne_bytes(), &kind.to_ne_bytes(), data]
        {
            self.bytes[self.len..][..part.len()].copy_from_slice(part);
            self.len += part.len();
        }
        self.len = self.len.next_multiple_of(Self::WORD);
    }

    fn messages(&self) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
        let mut rest = &self.bytes[..self.len];
        std::iter::from_fn(move || {
            let (len, after) = rest.split_first_chunk()?;
            let len = usize::from_ne_bytes(*len);
            let (level, after) = after.split_first_chunk()?;
            let data = rest.get(Self::HEADER..len)?;
            rest = rest.get(len.next_multiple_of(Self::WORD)..).unwrap_or_default();
            Some((c_int::from_ne_bytes(*level), c_int::from_ne_bytes(*after.first_chunk()?), data))
        })
    }
}

/// What one read of a socket gives. Its buffers are made by the first read.
#[derive(Default)]
pub struct RecvBatch {
    buffer: Vec<u8>,
    slots: Vec<MessageSlot>,
    /// The headers point into `buffer` and `slots`, which never move. A call fills some, and the next resets them.
    headers: Vec<libc::mmsghdr>,
    len: usize,
}

#[derive(Clone, Copy)]
struct MessageSlot {
    data: libc::iovec,
    /// The sender. An IPv4 address lies in the first bytes.
    name: libc::sockaddr_in6,
    control: Control,
}

impl RecvBatch {
    /// Says whether more may be waiting.
    pub fn receive(&mut self, socket: &Socket) -> io::Result<bool> {
        if self.buffer.is_empty() {
            self.buffer = vec![0; MESSAGES * MESSAGE_BYTES];
            // SAFETY: a slot holds only integers and raw pointers, for which zero is a value.
            self.slots = vec![unsafe { std::mem::zeroed() }; MESSAGES];
            // SAFETY: a header holds only integers and raw pointers too.
            self.headers = vec![unsafe { std::mem::zeroed() }; MESSAGES];
            self.len = MESSAGES;
        }
        for at in 0..std::mem::take(&mut self.len) {
            let slot = &mut self.slots[at];
            let header = &mut self.headers[at].msg_hdr;
            let buffer = self.buffer.as_mut_ptr().wrapping_add(at * MESSAGE_BYTES);
            slot.data = libc::iovec { iov_base: buffer.cast(), iov_len: MESSAGE_BYTES };
            header.msg_iov = &raw mut slot.data;
            header.msg_iovlen = 1;
            header.msg_name = (&raw mut slot.name).cast();
            header.msg_namelen = size_of_val(&slot.name) as _;
            header.msg_control = (&raw mut slot.control.bytes).cast();
            header.msg_controllen = size_of_val(&slot.control.bytes) as _;
        }
        let headers = self.headers.as_mut_ptr();
        // SAFETY: there are `MESSAGES` headers, and each is aimed at buffers of the sizes that it states,
        // which nothing else uses during the call.
        let count =
            unsafe { libc::recvmmsg(socket.as_raw_fd(), headers, MESSAGES as _, 0, std::ptr::null_mut()) };
        self.len = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        for (slot, header) in self.slots.iter_mut().zip(&self.headers[..self.len]) {
            slot.control.len = header.msg_hdr.msg_controllen as _;
        }
        Ok(self.len == MESSAGES)
    }

    /// Gives the buffers' pages back to the system.
    pub fn rest(&mut self) {
        let page = rustix::param::page_size();
        let pages = self.buffer.as_ptr().align_offset(page);
        if let Some(pages) = self.buffer.get_mut(pages..) {
            // SAFETY: these are whole pages within the buffer, and reading them as zeros from now on is valid for it.
            unsafe {
                libc::madvise(pages.as_mut_ptr().cast(), pages.len() / page * page, libc::MADV_DONTNEED)
            };
        }
    }

    pub fn arrived(&self) -> impl Iterator<Item = Arrived<'_>> {
        let all =
            self.headers[..self.len].iter().zip(&self.slots).zip(self.buffer.chunks_exact(MESSAGE_BYTES));
        let whole = all.filter(|((header, _), _)| header.msg_hdr.msg_flags & libc::MSG_TRUNC == 0);
        whole.map(|((header, slot), buffer)| slot.arrived(&buffer[..header.msg_len as usize]))
    }
}

impl MessageSlot {
    fn arrived<'a>(&self, bytes: &'a [u8]) -> Arrived<'a> {
        let mut arrived =
            Arrived { remote: address(&self.name), local: None, bytes, size: bytes.len(), ecn: 0 };
        for (level, kind, data) in self.control.messages() {
            let number = || data.first_chunk().map_or(0, |bytes| c_int::from_ne_bytes(*bytes));
            match (level, kind) {
                (SOL_UDP, UDP_GRO) => arrived.size = number() as usize,
                (IPPROTO_IP, libc::IP_TOS) => arrived.ecn = data.first().map_or(0, |tos| tos & ECN_BITS),
                (IPPROTO_IPV6, libc::IPV6_TCLASS) => arrived.ecn = number() as u8 & ECN_BITS,
                (IPPROTO_IP, libc::IP_PKTINFO) => arrived.local = data.last_chunk::<4>().map(|&ip| ip.into()),
                (IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    arrived.local = data.first_chunk().map(|&ip| Ipv6Addr::from_octets(ip).to_canonical());
                }
                _ => {}
            }
        }
        arrived
    }
}

fn address(name: &libc::sockaddr_in6) -> Option<SocketAddr> {
    let ip = Ipv6Addr::from(name.sin6_addr.s6_addr);
    let port = u16::from_be(name.sin6_port);
    match (c_int::from(name.sin6_family), ip.to_ipv4_mapped()) {
        (libc::AF_INET, _) => Some((Ipv4Addr::from(name.sin6_flowinfo.to_ne_bytes()), port).into()),
        (libc::AF_INET6, Some(ip)) => Some((ip, port).into()),
        (libc::AF_INET6, None) => Some(SocketAddrV6::new(ip, port, 0, name.sin6_scope_id).into()),
        _ => None,
    }
}

#[derive(Default)]
pub struct SendReport {
    pub bytes: usize,
    pub dropped: usize,
    /// Whether the peer has said that nothing listens at its port.
    pub was_refused: bool,
    pub error: Option<io::Error>,
}

/// Sends what the socket takes at once, and drops the rest.
pub fn send(socket: &Socket, peer: Recipient, mut datagrams: &[Datagram<'_>]) -> SendReport {
    let mut sent = SendReport::default();
    while let Some(run) = datagrams.split_off(..run_len(datagrams)).filter(|run| !run.is_empty()) {
        let Err(error) = send_run(socket, peer, run, &mut sent) else { continue };
        // A route may refuse a run yet take its datagrams one by one, and that can change at any time.
        if run.len() > 1 && error.kind() != io::ErrorKind::WouldBlock {
            sent.dropped +=
                run.chunks(1).filter(|one| send_run(socket, peer, one, &mut sent).is_err()).count();
        } else {
            sent.dropped += run.len();
        }
        sent.error = Some(error);
    }
    sent
}

fn send_run(socket: &Socket, peer: Recipient, run: &[Datagram<'_>], sent: &mut SendReport) -> io::Result<()> {
    let result = send_message(socket, peer, run);
    sent.was_refused |= result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused);
    result.map(|bytes| sent.bytes += bytes)
}

/// How many of the first datagrams can go together: those of one size and marking, and a shorter one after them.
fn run_len(datagrams: &[Datagram<'_>]) -> usize {
    let Some((first, rest)) = datagrams.split_first() else { return 0 };
    let size = first.bytes.len();
    let mut len = 1;
    for next in rest.iter().take((MAX_RUN_BYTES / size.max(1)).clamp(1, MAX_RUN) - 1) {
        len += usize::from(next.ecn == first.ecn && (1..=size).contains(&next.bytes.len()));
        if next.ecn != first.ecn || next.bytes.len() != size || size == 0 {
            break;
        }
    }
    len
}

/// `run` is datagrams of one size and marking, of which the last may be shorter.
fn send_message(socket: &Socket, peer: Recipient, run: &[Datagram<'_>]) -> io::Result<usize> {
    let first = run.first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut control = Control::EMPTY;
    let mapped = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let (name, is_ipv4) = match peer {
        Recipient::Connected { is_ipv4 } => (None, is_ipv4),
        Recipient::At { remote, local: IpAddr::V4(local), is_ipv6_socket: false } => {
            // An interface, the source, and a field that sending ignores.
            control.push(IPPROTO_IP, libc::IP_PKTINFO, [[0; 4], local.octets(), [0; 4]].as_flattened());
            (Some(SockAddr::from(remote)), true)
        }
        Recipient::At { remote, local, .. } => {
            let mut source_and_interface = [0; size_of::<libc::in6_pktinfo>()];
            source_and_interface[..16].copy_from_slice(&mapped(local).octets());
            control.push(IPPROTO_IPV6, libc::IPV6_PKTINFO, &source_and_interface);
            let name = if remote.is_ipv4() { (mapped(remote.ip()), remote.port()).into() } else { remote };
            (Some(SockAddr::from(name)), remote.is_ipv4())
        }
    };
    if first.ecn != 0 {
        let (level, kind) =
            if is_ipv4 { (IPPROTO_IP, libc::IP_TOS) } else { (IPPROTO_IPV6, libc::IPV6_TCLASS) };
        control.push(level, kind, &c_int::from(first.ecn).to_ne_bytes());
    }
    if run.len() > 1 {
        control.push(SOL_UDP, UDP_SEGMENT, &(first.bytes.len() as u16).to_ne_bytes());
    }
    let slices: SmallVec<[IoSlice<'_>; 64]> =
        run.iter().map(|datagram| IoSlice::new(datagram.bytes)).collect();
    let message = MsgHdr::new().with_buffers(&slices).with_control(&control.bytes[..control.len]);
    socket.sendmsg(&if let Some(name) = &name { message.with_addr(name) } else { message }, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_at_another_size_or_marking_and_at_the_limits() {
        let zeros = [0; 1500];
        let len = |datagrams: &[(usize, u8)]| {
            let datagram = |&(len, ecn): &(usize, u8)| Datagram { bytes: &zeros[..len], ecn };
            run_len(&Vec::from_iter(datagrams.iter().map(datagram)))
        };
        assert_eq!(len(&[(100, 0), (100, 0), (50, 0), (50, 0)]), 3);
        assert_eq!(len(&[(100, 0), (101, 0)]), 1);
        assert_eq!(len(&[(100, 2), (100, 2), (100, 3), (100, 2)]), 2);
        assert_eq!((len(&[(100, 0), (0, 0)]), len(&[(0, 0), (0, 0), (0, 0)])), (1, 1));
        assert_eq!((len(&[(100, 0); 70]), len(&[(1500, 0); 70])), (64, 43));
    }
}
