//! A DNS server on loopback, over UDP and TCP. Its answers have a TTL of one second, unless a test sets another.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::{PATIENCE, free_address, wait_until};

const A: u8 = 1;
const CNAME: u8 = 5;
const SOA: u8 = 6;
const AAAA: u8 = 28;
const SERVFAIL: u8 = 2;
const NXDOMAIN: u8 = 3;
const REFUSED: u8 = 5;
const LARGEST_DATAGRAM: usize = 512;

pub struct Nameserver {
    pub address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
}

/// What a [`Nameserver`] does when it is asked for a name.
#[derive(Clone)]
pub enum Entry {
    Addresses(Vec<IpAddr>),
    Alias(&'static str),
    Servfail,
    Refused,
    Silence,
    /// It claims a record that isn't there.
    Malformed,
    /// One entry for questions about IPv4, and one for IPv6.
    ByFamily(Box<[Entry; 2]>),
}

impl Entry {
    /// From addresses with spaces between them.
    pub fn at(addresses: &str) -> Self {
        Self::Addresses(addresses.split_whitespace().map(|ip| ip.parse().unwrap()).collect())
    }
}

#[derive(Default)]
struct Zone {
    /// `*` stands for every other name.
    names: HashMap<String, Entry>,
    ttl: u32,
    soa_minimum: Option<u32>,
    delay: Duration,
    failing: bool,
    asked: Vec<String>,
}

impl Nameserver {
    pub fn start() -> Self {
        Self::at(free_address())
    }

    pub fn at(address: SocketAddr) -> Self {
        let server = Self { address, zone: Arc::new(Mutex::new(Zone { ttl: 1, ..Zone::default() })) };
        let socket = Arc::new(UdpSocket::bind(address).unwrap());
        let zone = Arc::downgrade(&server.zone);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        thread::spawn(move || {
            let mut query = [0; LARGEST_DATAGRAM];
            while let Some(zone) = zone.upgrade() {
                let Ok((len, client)) = socket.recv_from(&mut query) else { continue };
                let mut zone = zone.lock().unwrap();
                let Some(reply) = zone.reply(&query[..len], LARGEST_DATAGRAM) else { continue };
                let socket = socket.clone();
                let delay = zone.delay;
                let send = move || {
                    thread::sleep(delay);
                    let _ = socket.send_to(&reply, client);
                };
                if delay.is_zero() { send() } else { drop(thread::spawn(send)) }
            }
        });
        let listener = TcpListener::bind(address).unwrap();
        let zone = Arc::downgrade(&server.zone);
        thread::spawn(move || {
            while let (Ok((stream, _)), Some(zone)) = (listener.accept(), zone.upgrade()) {
                thread::spawn(move || serve_stream(stream, &zone));
            }
        });
        server
    }

    pub fn answer(&self, name: &str, addresses: &[[u8; 4]]) {
        self.set(name, Entry::Addresses(addresses.iter().map(|&ip| ip.into()).collect()));
    }

    pub fn set(&self, name: &str, entry: Entry) {
        self.zone.lock().unwrap().names.insert(name.to_owned(), entry);
    }

    pub fn set_ttl(&self, seconds: u32) {
        self.zone.lock().unwrap().ttl = seconds;
    }

    /// With a minimum, an answer without records has an SOA.
    pub fn set_soa_minimum(&self, seconds: Option<u32>) {
        self.zone.lock().unwrap().soa_minimum = seconds;
    }

    /// Holds back each answer over UDP.
    pub fn set_delay(&self, delay: Duration) {
        self.zone.lock().unwrap().delay = delay;
    }

    /// Answers SERVFAIL from now on, and waits until that has been asked for a few times.
    pub fn fail(&self) {
        self.zone.lock().unwrap().failing = true;
        let before = self.queries();
        wait_until("more queries", || self.queries() > before + 6);
    }

    pub fn queries(&self) -> usize {
        self.zone.lock().unwrap().asked.len()
    }

    pub fn queries_for(&self, name: &str) -> usize {
        self.zone.lock().unwrap().asked.iter().filter(|asked| *asked == name).count()
    }
}

fn serve_stream(mut stream: TcpStream, zone: &Mutex<Zone>) -> io::Result<()> {
    loop {
        let mut len = [0; 2];
        stream.read_exact(&mut len)?;
        let mut query = vec![0; u16::from_be_bytes(len).into()];
        stream.read_exact(&mut query)?;
        let reply = zone.lock().unwrap().reply(&query, u16::MAX.into());
        if let Some(reply) = reply {
            stream.write_all(&with_length(&reply))?;
        }
    }
}

impl Zone {
    fn reply(&mut self, query: &[u8], limit: usize) -> Option<Vec<u8>> {
        let mut labels = Vec::new();
        let mut at = 12;
        while let len @ 1.. = usize::from(query[at]) {
            labels.push(String::from_utf8_lossy(&query[at + 1..][..len]).to_lowercase());
            at += 1 + len;
        }
        let name = labels.join(".");
        let family = query[at + 2];
        let mut records = Vec::new();
        let entry = if self.failing { Some(&Entry::Servfail) } else { self.entry(&name) };
        let code = self.resolve(entry, &[0xc0, 12], family, &mut records);
        self.asked.push(name);
        let soa = self.soa_minimum.filter(|_| records.is_empty()).map(|minimum| {
            // The root stands for each of its names, and the numbers before the minimum are zero.
            let data = [&[0; 18][..], &minimum.to_be_bytes()].concat();
            [&[0, 0, SOA, 0, 1][..], &self.ttl.to_be_bytes(), &with_length(&data)].concat()
        });
        let header = [0x85, 0x80 | code?, 0, 1, 0, records.len() as u8, 0, soa.is_some().into(), 0, 0];
        records.extend(soa);
        let mut reply = [&query[..2], &header, &query[12..at + 5], &records.concat()].concat();
        if reply.len() > limit {
            reply.truncate(limit);
            reply[2] |= 2;
        }
        Some(reply)
    }

    fn entry(&self, name: &str) -> Option<&Entry> {
        self.names.get(name).or(self.names.get("*"))
    }

    /// Adds the records, and gives the response code unless there is to be no response.
    fn resolve(
        &self,
        entry: Option<&Entry>,
        owner: &[u8],
        family: u8,
        records: &mut Vec<Vec<u8>>,
    ) -> Option<u8> {
        let record = |kind: u8, data: &[u8]| {
            [owner, &[0, kind, 0, 1], &self.ttl.to_be_bytes(), &with_length(data)].concat()
        };
        match entry {
            None => return Some(NXDOMAIN),
            Some(Entry::Servfail) => return Some(SERVFAIL),
            Some(Entry::Refused) => return Some(REFUSED),
            Some(Entry::Silence) => return None,
            Some(Entry::Malformed) => records.push(Vec::new()),
            Some(Entry::ByFamily(entries)) => {
                return self.resolve(Some(&entries[usize::from(family == AAAA)]), owner, family, records);
            }
            Some(Entry::Alias(target)) => {
                let labels = target.split('.').chain([""]);
                let wire: Vec<_> =
                    labels.flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes())).collect();
                records.push(record(CNAME, &wire));
                return self.resolve(self.entry(target), &wire, family, records);
            }
            Some(Entry::Addresses(addresses)) => {
                records.extend(addresses.iter().filter_map(|ip| match (ip, family) {
                    (IpAddr::V4(ip), A) => Some(record(A, &ip.octets())),
                    (IpAddr::V6(ip), AAAA) => Some(record(AAAA, &ip.octets())),
                    _ => None,
                }));
            }
        }
        Some(0)
    }
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}
