//! Counts each client's open connections.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Mutex;

use crate::sys::task::locked;

/// There are enough shards that two workers seldom want the same lock.
const SHARDS: usize = 64;

/// What counts as one client.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Client(NonZeroU64);

impl From<IpAddr> for Client {
    fn from(ip: IpAddr) -> Self {
        // An IPv6 client is its /64. IPv4 is stored under the multicast prefix, which no client has.
        // Inverting the bits makes zero a multicast prefix too, so an `Option` of this costs nothing.
        let bits = match ip {
            IpAddr::V4(ip) => 0xff00 << 48 | u64::from(ip.to_bits()),
            IpAddr::V6(ip) => (ip.to_bits() >> 64) as u64,
        };
        Self(NonZeroU64::new(!bits).unwrap_or(NonZeroU64::MIN))
    }
}

/// Holds only clients that have an open connection.
pub struct ClientCounts {
    shards: [Mutex<HashMap<Client, usize>>; SHARDS],
    hasher: RandomState,
}

impl ClientCounts {
    pub fn new() -> Self {
        Self { shards: std::array::from_fn(|_| Mutex::default()), hasher: RandomState::new() }
    }

    /// Counts one more connection, unless the client has `limit` already.
    pub fn try_add(&self, client: Client, limit: usize) -> bool {
        let mut counts = locked(self.shard(client));
        let count = counts.get(&client).copied().unwrap_or(0);
        if count < limit {
            counts.insert(client, count + 1);
        }
        count < limit
    }

    pub fn count(&self, client: Client) -> usize {
        locked(self.shard(client)).get(&client).copied().unwrap_or(0)
    }

    pub fn remove(&self, client: Client) {
        if let Entry::Occupied(mut entry) = locked(self.shard(client)).entry(client) {
            *entry.get_mut() -= 1;
            if *entry.get() == 0 {
                entry.remove();
            }
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.shards.iter().all(|shard| locked(shard).is_empty())
    }

    fn shard(&self, client: Client) -> &Mutex<HashMap<Client, usize>> {
        &self.shards[self.hasher.hash_one(client) as usize % SHARDS]
    }
}
