//! Finds a first flight that comes back to the gateway. A name may lead to an address that NAT or a balancer turns into
//! the gateway's own, which no verdict on that address can show.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};

use foldhash::HashMap;

use crate::protocol::Hello;
use crate::sys::task::locked;
use crate::upstream::DialError;

/// A hello's random bytes and its session id lie within this many, as do the connection ids of a QUIC datagram.
const TELLING_BYTES: usize = 128;
/// Plain HTTP has no random bytes, and a client may well send one request many times at once. So a loop shows only as
/// this many copies of a request, all from one address and none of them answered.
const MAX_SAME_REQUESTS: u32 = 100;

/// How many connections are relayed by name with each flight.
static RELAYED: LazyLock<Mutex<HashMap<NonZeroU64, u32>>> = LazyLock::new(Mutex::default);
/// The length of `RELAYED`, so that a gateway that dials no name never takes its lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Marks a first flight as one that is being relayed by name, for as long as it lives.
pub struct RelayedFlight(NonZeroU64);

impl RelayedFlight {
    /// Refuses a hello that is being relayed by name already. It is checked whatever rule takes it now, since it would
    /// have the rights of the gateway's own address there.
    pub fn of_hello(hello: &Hello, bytes: &[u8], dials_by_name: bool) -> Result<Option<Self>, DialError> {
        if !dials_by_name && COUNT.load(Relaxed) == 0 {
            return Ok(None);
        }
        let looped = DialError::Denied(
            "the gateway is already relaying this hello by name, so it has come back in a loop",
        );
        let key = fingerprint((&hello.name, &bytes[..bytes.len().min(TELLING_BYTES)]));
        match dials_by_name {
            true => Self::add(key, 1).map(Some).ok_or(looped),
            false if locked(&RELAYED).contains_key(&key) => Err(looped),
            false => Ok(None),
        }
    }

    /// For a request that is relayed by name. Drop the mark once it has been answered.
    pub fn of_request(client: IpAddr, bytes: &[u8]) -> Result<Self, DialError> {
        let reason = "100 copies of this request from this client are unanswered, so its name seems to lead back in a loop";
        Self::add(fingerprint((client, bytes)), MAX_SAME_REQUESTS).ok_or(DialError::Denied(reason))
    }

    fn add(key: NonZeroU64, most: u32) -> Option<Self> {
        let mut relayed = locked(&RELAYED);
        let count = Some(relayed.entry(key).or_default()).filter(|count| **count < most)?;
        *count += 1;
        COUNT.store(relayed.len(), Relaxed);
        Some(Self(key))
    }
}

impl Drop for RelayedFlight {
    fn drop(&mut self) {
        let mut relayed = locked(&RELAYED);
        match relayed.entry(self.0) {
            Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
            _ => _ = relayed.remove(&self.0),
        }
        COUNT.store(relayed.len(), Relaxed);
    }
}

/// The hash is keyed, so no client can make a flight that is taken for another's.
fn fingerprint(flight: impl Hash) -> NonZeroU64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    NonZeroU64::MIN | HASHER.hash_one(flight)
}
