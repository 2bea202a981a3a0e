//! What the workers share of one ingress to enforce its limits. It carries over reloads.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use crate::sys::task::locked;

/// Enough that two workers seldom want the same one.
const SHARDS: usize = 64;
const NOBODY: u64 = u64::MAX;

pub struct Limits {
    /// Connections still waiting for their hello.
    pub waiting: AtomicUsize,
    /// For each worker, when the oldest of its waiting connections came.
    oldest: Box<[AtomicU64]>,
    /// Only clients with an open connection are here, and only where there is a limit for them.
    clients: [Mutex<HashMap<IpAddr, usize>>; SHARDS],
    hasher: RandomState,
}

impl Limits {
    pub fn new(workers: usize) -> Self {
        Self {
            waiting: 0.into(),
            oldest: (0..workers).map(|_| NOBODY.into()).collect(),
            clients: std::array::from_fn(|_| Mutex::default()),
            hasher: RandomState::new(),
        }
    }

    pub fn publish_oldest(&self, worker: usize, since: Option<u64>) {
        self.oldest[worker].store(since.unwrap_or(NOBODY), Relaxed);
    }

    /// When the oldest waiting connection came, and which worker has it.
    pub fn oldest(&self) -> Option<(u64, usize)> {
        self.oldest
            .iter()
            .map(|since| since.load(Relaxed))
            .zip(0..)
            .min()
            .filter(|(since, _)| *since != NOBODY)
    }

    /// `None` if the client has `limit` connections already.
    pub fn enter(self: &Arc<Self>, client: IpAddr, limit: usize) -> Option<Permit> {
        // An IPv6 host is given a whole /64, and can use any address in it.
        let client = match client {
            IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() >> 64 << 64).into()),
            ip => ip,
        };
        let mut clients = locked(self.shard(client));
        let count = clients.entry(client).or_default();
        (*count < limit).then(|| {
            *count += 1;
            Permit { limits: self.clone(), client }
        })
    }

    fn shard(&self, client: IpAddr) -> &Mutex<HashMap<IpAddr, usize>> {
        &self.clients[self.hasher.hash_one(client) as usize % SHARDS]
    }
}

/// Counts as one of a client's connections for as long as it lives.
pub struct Permit {
    limits: Arc<Limits>,
    client: IpAddr,
}

impl Drop for Permit {
    fn drop(&mut self) {
        match locked(self.limits.shard(self.client)).entry(self.client) {
            Entry::Occupied(entry) if *entry.get() == 1 => drop(entry.remove()),
            entry => drop(entry.and_modify(|count| *count -= 1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_its_address_or_its_64_and_leaves_nothing_behind() {
        let limits = Arc::new(Limits::new(1));
        let enter = |ip: &str| limits.enter(ip.parse().unwrap(), 1);
        let passes = ["2001:db8::1", "2001:db8:0:1::1", "192.0.2.1", "192.0.2.2"].map(enter);
        assert!(passes.iter().all(Option::is_some));
        assert!(enter("2001:db8::ffff").is_none() && enter("192.0.2.1").is_none());
        drop(passes);
        assert!(limits.clients.iter().all(|shard| locked(shard).is_empty()));
    }
}
