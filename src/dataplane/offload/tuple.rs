//! The two ends of one of the gateway's TCP connections, and the key that the programs know it by.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::sys::flow::Tuple;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ends {
    pub remote: SocketAddr,
    pub local: SocketAddr,
}

impl From<Ends> for Tuple {
    fn from(Ends { remote, local }: Ends) -> Self {
        let mut bytes = [0; size_of::<Self>()];
        for (at, end) in [remote, local].into_iter().enumerate() {
            let ip = match end.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            bytes[16 * at..][..16].copy_from_slice(&ip.octets());
            bytes[32 + 2 * at..][..2].copy_from_slice(&end.port().to_be_bytes());
        }
        std::array::from_fn(|word| u32::from_ne_bytes(bytes.as_chunks().0[word]))
    }
}

impl From<Tuple> for Ends {
    fn from(tuple: Tuple) -> Self {
        let words = tuple.map(u32::to_ne_bytes);
        let bytes = words.as_flattened();
        let [remote, local] = [0, 1].map(|at| {
            let ip = Ipv6Addr::from(bytes.as_chunks::<16>().0[at]);
            SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(bytes.as_chunks().0[16 + at]))
        });
        Self { remote, local }
    }
}
