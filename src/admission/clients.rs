//! What is known of each client: its open connections, and how fast it connects.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::{LazyLock, Mutex};
use std::time::Instant;

use crate::model::{Rate, untranslated};
use crate::sys::task::{locked, ticks};

/// There are enough shards that two workers seldom want the same lock.
const SHARDS: usize = 64;

/// The table holds 131,072 clients in 2 MiB. An entry matters for its rate's window at most. That is mostly a second, in
/// which no gateway accepts more.
const SETS: usize = 1 << 14;
const WAYS: usize = 8;

/// What counts as one client.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Client(NonZeroU64);

impl From<IpAddr> for Client {
    fn from(ip: IpAddr) -> Self {
        // An IPv6 client is its /64. IPv4 is stored under the multicast prefix, which no client has.
        // Inverting the bits makes zero a multicast prefix too, so an `Option` of this costs nothing.
        let bits = match untranslated(ip) {
            IpAddr::V4(ip) => 0xff00 << 48 | u64::from(ip.to_bits()),
            IpAddr::V6(ip) => (ip.to_bits() >> 64) as u64,
        };
        Self(NonZeroU64::new(!bits).unwrap_or(NonZeroU64::MIN))
    }
}

/// Counts each client's open connections, and holds only clients that have one.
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

/// The table is made by the first connection that has a rate to keep to.
pub static RATES: LazyLock<Rates> = LazyLock::new(Rates::new);

/// How fast each client connects, in a table of fixed size that the whole process shares.
pub struct Rates {
    sets: Box<[Mutex<[RateEntry; WAYS]>]>,
    /// The hash is keyed, so that nobody can choose addresses that push one client out.
    hasher: RandomState,
}

/// Whether a connection is counted against its client's rate, or only asked about.
#[derive(Clone, Copy, PartialEq)]
pub enum Tally {
    Count,
    Peek,
}

#[derive(Clone, Copy, Default)]
struct RateEntry {
    key: u64,
    /// When the client will have its whole burst again, in nanoseconds. From then on the entry says nothing.
    refilled_at: u64,
}

/// Counts one more of whatever `key` names, if that keeps within `rate` a second.
pub fn is_within_rate(key: impl Hash, rate: u32, now: Instant) -> bool {
    RATES.admits(key, Rate::per_second(rate), ticks(now), Tally::Count)
}

impl Rates {
    pub fn new() -> Self {
        Self { sets: (0..SETS).map(|_| Mutex::default()).collect(), hasher: RandomState::new() }
    }

    /// Whether one more connection keeps within `rate`. This is the generic cell rate algorithm.
    pub fn admits(&self, client: impl Hash, rate: Rate, now_micros: u64, tally: Tally) -> bool {
        // What a client owes under a long window must not hold it back after a reload to a short one.
        let key = self.hasher.hash_one((client, rate.window));
        let now = now_micros * 1000;
        let mut set = locked(&self.sets[key as usize % SETS]);
        // A new client replaces the entry that is refilled first, so a client that is held back stays longest.
        let at = (0..WAYS).min_by_key(|&at| (set[at].key != key, set[at].refilled_at)).unwrap_or_default();
        let owed_until = if set[at].key == key { set[at].refilled_at.max(now) } else { now };
        let count = u64::from(rate.count.max(1));
        let interval = rate.window.as_nanos() as u64 / count;
        let refilled_at = owed_until + interval;
        // The interval is rounded down, so the window itself could hold more than the count.
        let is_within = interval == 0 || refilled_at <= now + interval * count;
        if is_within && tally == Tally::Count {
            set[at] = RateEntry { key, refilled_at };
        }
        is_within
    }
}
