//! How fast each client connects, in a table of fixed size that the whole process shares.

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{LazyLock, Mutex};

use crate::sys::task::locked;

/// The table holds 131,072 clients in 2 MiB. An entry matters for a second at most, and no gateway accepts more in one.
const SETS: usize = 1 << 14;
const WAYS: usize = 8;
const SECOND_NANOS: u64 = 1_000_000_000;

/// The table is made by the first connection that has a rate to keep to.
pub static RATES: LazyLock<Rates> = LazyLock::new(Rates::new);

pub struct Rates {
    sets: Box<[Mutex<[RateEntry; WAYS]>]>,
    /// The hash is keyed, so that nobody can choose addresses that push one client out.
    hasher: RandomState,
}

#[derive(Clone, Copy, Default)]
struct RateEntry {
    key: u64,
    /// When the client will have its whole burst again, in nanoseconds. From then on the entry says nothing.
    refilled_at: u64,
}

impl Rates {
    pub fn new() -> Self {
        Self { sets: (0..SETS).map(|_| Mutex::default()).collect(), hasher: RandomState::new() }
    }

    /// Counts one connection, unless that would pass `rate`. This is the generic cell rate algorithm.
    pub fn try_add(&self, client: impl Hash, rate: u32, now_micros: u64) -> bool {
        self.judge(client, rate, now_micros, true)
    }

    pub fn has_room(&self, client: impl Hash, rate: u32, now_micros: u64) -> bool {
        self.judge(client, rate, now_micros, false)
    }

    fn judge(&self, client: impl Hash, rate: u32, now_micros: u64, counts: bool) -> bool {
        let key = self.hasher.hash_one(client);
        let now = now_micros * 1000;
        let mut set = locked(&self.sets[key as usize % SETS]);
        // A new client replaces the entry that is refilled first, so a client that is held back stays longest.
        let at = (0..WAYS).min_by_key(|&at| (set[at].key != key, set[at].refilled_at)).unwrap_or_default();
        let owed_until = if set[at].key == key { set[at].refilled_at.max(now) } else { now };
        let refilled_at = owed_until + SECOND_NANOS / u64::from(rate.max(1));
        let is_within = refilled_at <= now + SECOND_NANOS;
        if is_within && counts {
            set[at] = RateEntry { key, refilled_at };
        }
        is_within
    }
}
