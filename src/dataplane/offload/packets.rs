//! The packets that the gateway itself sends to one end of a switched flow. It does no I/O.
//!
//! The flow's sockets can't be relied on for these: a stateful firewall sees none of the flow, and so may have forgotten it.

use std::net::{IpAddr, SocketAddr};

use crate::dataplane::handover::saved::SavedSide;

const ICMP: u8 = 1;
const TCP: u8 = 6;
const ICMPV6: u8 = 58;
const RST: u8 = 4;
const ACK: u8 = 16;
const HOPS: u8 = 64;

/// An end takes a reset only at the very number that it expects (RFC 5961). That follows the last byte that was sent
/// to it, or if some were lost, the last that it has acknowledged.
pub fn resets(to: &SavedSide, from: &SavedSide) -> impl Iterator<Item = Vec<u8>> {
    let acked = Some(from.stream.acked).filter(|acked| *acked != from.stream.sent);
    std::iter::once(from.stream.sent).chain(acked).map(|offset| segment(to, from, offset, RST | ACK, &[]))
}

/// A segment that is one number too old, which any live end answers.
pub fn probe(to: &SavedSide, from: &SavedSide) -> Vec<u8> {
    let clock = from.stream.timestamp.wrapping_add(from.terms.clock_shift);
    let timestamps = [[1, 1, 8, 10], clock.to_be_bytes(), to.stream.timestamp.to_be_bytes()];
    let has_timestamps = from.stream.timestamp != 0 || to.stream.timestamp != 0;
    let options = if has_timestamps { timestamps.as_flattened() } else { &[] };
    segment(to, from, from.stream.acked.wrapping_sub(1), ACK, options)
}

/// Says that the first segment of `to` that is still unacknowledged, a packet of `len` bytes, doesn't fit `mtu`.
pub fn too_big(to: &SavedSide, len: u16, mtu: u16) -> Vec<u8> {
    let SavedSide { ends, terms, stream } = to;
    let seq = terms.seq_base.wrapping_add(stream.acked as u32);
    let header_len = if ends.remote.is_ipv4() { 20 } else { 40 };
    let (protocol, kind) = if ends.remote.is_ipv4() { (ICMP, [3, 4]) } else { (ICMPV6, [2, 0]) };
    let message = [
        &kind[..],
        &[0; 4],
        &mtu.to_be_bytes(),
        &ip_header(ends.remote.ip(), ends.local.ip(), TCP, len.saturating_sub(header_len)),
        &tcp_header(ends.remote, ends.local, [seq, 0], ACK, 0, &[]),
    ];
    frame(to, protocol, message.concat())
}

/// A segment without data, at `offset` in the stream of `from`.
fn segment(to: &SavedSide, from: &SavedSide, offset: u64, flags: u8, options: &[u8]) -> Vec<u8> {
    let seq = to.terms.ack_base.wrapping_add(offset as u32);
    let ack = to.terms.seq_base.wrapping_add(to.stream.acked as u32);
    let window = from.stream.window.unbounded_shr(to.terms.gateway_scale).try_into().unwrap_or(u16::MAX);
    frame(to, TCP, tcp_header(to.ends.local, to.ends.remote, [seq, ack], flags, window, options))
}

fn tcp_header(
    from: SocketAddr,
    to: SocketAddr,
    [seq, ack]: [u32; 2],
    flags: u8,
    window: u16,
    options: &[u8],
) -> Vec<u8> {
    let words = 5 + options.len() as u8 / 4;
    [
        &from.port().to_be_bytes()[..],
        &to.port().to_be_bytes(),
        &seq.to_be_bytes(),
        &ack.to_be_bytes(),
        &[words << 4, flags],
        &window.to_be_bytes(),
        &[0; 4],
        options,
    ]
    .concat()
}

/// Fills in the checksum of `body`. The Ethernet addresses are left to the kernel.
fn frame(to: &SavedSide, protocol: u8, mut body: Vec<u8>) -> Vec<u8> {
    let local = to.ends.local.ip();
    let remote = to.ends.remote.ip();
    let len = body.len() as u16;
    let pseudo_header = match protocol {
        ICMP => Vec::new(),
        _ => [&addresses(local, remote)[..], &[0, protocol], &len.to_be_bytes()].concat(),
    };
    let sum = checksum(&[&pseudo_header[..], &body].concat());
    body[if protocol == TCP { 16 } else { 2 }..][..2].copy_from_slice(&sum);
    let ether_type = if remote.is_ipv4() { [0x08, 0x00] } else { [0x86, 0xdd] };
    [&[0; 12][..], &ether_type, &ip_header(local, remote, protocol, len), &body].concat()
}

fn ip_header(from: IpAddr, to: IpAddr, protocol: u8, body_len: u16) -> Vec<u8> {
    let addresses = addresses(from, to);
    if to.is_ipv6() {
        return [&[0x60, 0, 0, 0][..], &body_len.to_be_bytes(), &[protocol, HOPS], &addresses].concat();
    }
    const DONT_FRAGMENT: u8 = 0x40;
    let len = (body_len + 20).to_be_bytes();
    let mut header =
        [&[0x45, 0][..], &len, &[0, 0, DONT_FRAGMENT, 0, HOPS, protocol, 0, 0], &addresses].concat();
    let sum = checksum(&header);
    header[10..12].copy_from_slice(&sum);
    header
}

fn addresses(from: IpAddr, to: IpAddr) -> Vec<u8> {
    let octets = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    [from, to].map(octets).concat()
}

/// The Internet checksum (RFC 1071) of an even number of bytes.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let add = |sum: u16, word: &[u8; 2]| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(*word));
        sum + u16::from(carry)
    };
    (!bytes.as_chunks().0.iter().fold(0, add)).to_be_bytes()
}
