//! A DNS server on loopback, whose answers have a TTL of one second.

use std::collections::HashMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread;

use super::{PATIENCE, wait_until};

pub struct Nameserver {
    pub address: SocketAddr,
    zone: Arc<Zone>,
}

#[derive(Default)]
struct Zone {
    names: Mutex<HashMap<String, Vec<[u8; 4]>>>,
    failing: AtomicBool,
    queries: AtomicUsize,
}

impl Nameserver {
    pub fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let server = Self { address: socket.local_addr().unwrap(), zone: Arc::default() };
        let zone = Arc::downgrade(&server.zone);
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Some(zone) = zone.upgrade() {
                if let Ok((len, client)) = socket.recv_from(&mut query) {
                    let _ = socket.send_to(&zone.reply(&query[..len]), client);
                }
            }
        });
        server
    }

    pub fn answer(&self, name: &str, addresses: &[[u8; 4]]) {
        self.zone.names.lock().unwrap().insert(name.to_owned(), addresses.to_vec());
    }

    /// Answers SERVFAIL from now on, and waits until that has been asked for a few times.
    pub fn fail(&self) {
        self.zone.failing.store(true, Relaxed);
        let before = self.queries();
        wait_until("more queries", || self.queries() > before + 6);
    }

    pub fn queries(&self) -> usize {
        self.zone.queries.load(Relaxed)
    }
}

impl Zone {
    fn reply(&self, query: &[u8]) -> Vec<u8> {
        self.queries.fetch_add(1, Relaxed);
        let (mut labels, mut at) = (Vec::new(), 12);
        while let len @ 1.. = usize::from(query[at]) {
            labels.push(String::from_utf8_lossy(&query[at + 1..][..len]).to_lowercase());
            at += 1 + len;
        }
        let asks_ipv4 = query[at + 2] == 1;
        let (code, addresses) = match self.names.lock().unwrap().get(&labels.join(".")) {
            _ if self.failing.load(Relaxed) => (2, Vec::new()),
            Some(addresses) => (0, if asks_ipv4 { addresses.clone() } else { Vec::new() }),
            None => (3, Vec::new()),
        };
        let header = [0x85, 0x80 | code, 0, 1, 0, addresses.len() as u8, 0, 0, 0, 0];
        let records =
            addresses.iter().flat_map(|ip| [&[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4][..], ip].concat());
        [&query[..2], &header, &query[12..at + 5]].concat().into_iter().chain(records).collect()
    }
}
