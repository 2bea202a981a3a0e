//! As much of DNS as a nameserver of the tests' own needs (RFC 1035, section 4.1).

use std::net::Ipv4Addr;

const HEADER: usize = 12;
/// A compressed name that points at the question's.
const SAME_NAME: [u8; 2] = [0xc0, HEADER as u8];

const TYPE_A: u16 = 1;
const TYPE_SOA: u16 = 6;
const CLASS_IN: u16 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum ResponseCode {
    NoError = 0,
    ServerFailure = 2,
    NoSuchName = 3,
}

/// A query's header and its one question.
pub struct Query<'a>(&'a [u8]);

impl<'a> Query<'a> {
    /// `None` if the question is cut short.
    pub fn read(datagram: &'a [u8]) -> Option<Self> {
        let name_length = datagram.get(HEADER..)?.iter().position(|&byte| byte == 0)? + 1;
        datagram.get(..HEADER + name_length + 4).map(Self)
    }

    /// Whether the name that is asked about has the same first label as `name`.
    pub fn begins_like(&self, name: &str) -> bool {
        let label = self.0[HEADER + 1..].get(..self.0[HEADER].into());
        label == name.split('.').next().map(str::as_bytes)
    }

    pub fn wants_ipv4(&self) -> bool {
        self.0[self.0.len() - 4..].starts_with(&TYPE_A.to_be_bytes())
    }

    /// An authoritative reply. If it says that there is no address, an SOA record gives that the same `ttl`.
    pub fn reply(&self, code: ResponseCode, ttl: u32, addresses: &[Ipv4Addr]) -> Vec<u8> {
        let addresses = if code == ResponseCode::NoError && self.wants_ipv4() { addresses } else { &[] };
        let has_soa = addresses.is_empty() && code != ResponseCode::ServerFailure;
        let mut reply = self.0.to_vec();
        let counts = [0, 1, 0, addresses.len() as u8, 0, has_soa.into(), 0, 0];
        reply[2..4].copy_from_slice(&[0x85, 0x80 | code as u8]);
        reply[4..HEADER].copy_from_slice(&counts);
        for address in addresses {
            push_record(&mut reply, TYPE_A, ttl, &address.octets());
        }
        if has_soa {
            // Two names, both the root, and five numbers, of which the last bounds the TTL.
            push_record(&mut reply, TYPE_SOA, ttl, &[&[0, 0][..], &ttl.to_be_bytes().repeat(5)].concat());
        }
        reply
    }
}

fn push_record(reply: &mut Vec<u8>, kind: u16, ttl: u32, data: &[u8]) {
    reply.extend(SAME_NAME);
    reply.extend(kind.to_be_bytes());
    reply.extend(CLASS_IN.to_be_bytes());
    reply.extend(ttl.to_be_bytes());
    reply.extend((data.len() as u16).to_be_bytes());
    reply.extend(data);
}
