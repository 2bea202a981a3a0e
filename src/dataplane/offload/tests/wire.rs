//! Packets for the programs, with checksums made from nothing each time.

use std::net::{IpAddr, SocketAddr};

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const RST: u8 = 4;
pub const ACK: u8 = 16;
pub const ETHERNET: usize = 14;
const TCP: u8 = 6;

#[derive(Clone, Debug)]
pub enum TcpOption {
    Nop,
    Timestamps(u32, u32),
    Sack(Vec<u32>),
    /// A kind that the programs don't know, and its length.
    Unknown(u8, u8),
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub class: u8,
    pub hops: u8,
    pub seq: u32,
    pub ack: u32,
    pub flags: u8,
    pub window: u16,
    pub options: Vec<TcpOption>,
    pub data: Vec<u8>,
}

impl TcpOption {
    pub fn bytes(&self) -> Vec<u8> {
        let numbers = |kind, numbers: &[u32]| {
            let head = [kind, 2 + 4 * numbers.len() as u8];
            head.into_iter().chain(numbers.iter().flat_map(|number| number.to_be_bytes())).collect()
        };
        match self {
            Self::Nop => vec![1],
            Self::Timestamps(value, echo) => numbers(8, &[*value, *echo]),
            Self::Sack(edges) => numbers(5, edges),
            Self::Unknown(kind, len) => [*kind, *len].into_iter().chain((2..*len).map(|_| 8)).collect(),
        }
    }
}

impl Segment {
    pub fn frame(&self) -> Vec<u8> {
        let mut options: Vec<u8> = self.options.iter().flat_map(TcpOption::bytes).collect();
        options.resize(options.len().next_multiple_of(4), 0);
        let tcp = [
            &self.from.port().to_be_bytes()[..],
            &self.to.port().to_be_bytes(),
            &self.seq.to_be_bytes(),
            &self.ack.to_be_bytes(),
            &[(5 + options.len() as u8 / 4) << 4, self.flags],
            &self.window.to_be_bytes(),
            &[0; 4],
            &options,
            &self.data,
        ];
        frame(self.from.ip(), self.to.ip(), [self.class, self.hops, TCP], tcp.concat(), 16)
    }
}

/// What a router at `from` says of `quoted`, a frame that was too big.
pub fn too_big(from: IpAddr, to: IpAddr, quoted: &[u8]) -> Vec<u8> {
    let (protocol, head, quote_len) = if to.is_ipv4() { (1, [3, 4], 28) } else { (58, [2, 0], 48) };
    let message = [&head[..], &[0, 0, 0, 0, 5, 0], &quoted[ETHERNET..][..quote_len]].concat();
    frame(from, to, [0, 64, protocol], message, 2)
}

pub fn frame(
    from: IpAddr,
    to: IpAddr,
    [class, hops, protocol]: [u8; 3],
    mut body: Vec<u8>,
    checksum_at: usize,
) -> Vec<u8> {
    let octets = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let addresses = [octets(from), octets(to)].concat();
    let len = body.len() as u16;
    let pseudo = if protocol == 1 {
        Vec::new()
    } else {
        [&addresses[..], &[0, protocol], &len.to_be_bytes()].concat()
    };
    let sum = checksum(&[&pseudo[..], &body].concat());
    body[checksum_at..][..2].copy_from_slice(&sum);
    let (kind, header) = if from.is_ipv4() {
        let mut header = [
            &[0x45, class][..],
            &(len + 20).to_be_bytes(),
            &[0, 7, 0x40, 0, hops, protocol, 0, 0],
            &addresses,
        ]
        .concat();
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum);
        ([8, 0], header)
    } else {
        let start = [0x60 | class >> 4, class << 4, 0, 7];
        ([0x86, 0xdd], [&start[..], &len.to_be_bytes(), &[protocol, hops], &addresses].concat())
    };
    // A test run is on the loopback interface, whose address is zero.
    [&[0; 12][..], &kind, &header, &body].concat()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes.chunks(2).map(|pair| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0)));
    let sum: u64 = words.sum();
    (!(((sum - 1) % 0xffff + 1) as u16)).to_be_bytes()
}
