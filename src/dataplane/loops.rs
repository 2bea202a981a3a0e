//! Finds a first flight that comes back to the gateway. A name may lead to an address that NAT or a balancer turns into
//! the gateway's own, which no verdict on that address can show.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};

use foldhash::HashMap;

use crate::protocol::Hello;
use crate::sys::task::locked;
use crate::upstream::DialError;

/// A hello's random bytes and its session id lie within this many, as do the connection ids of a QUIC datagram.
const TELLING_BYTES: usize = 128;
/// No hello with a name is shorter than this.
const SHORTEST_HELLO: usize = 56;
/// Plain HTTP has no random bytes, and a client may well send one request many times at once. So a loop shows only as
/// this many copies of a request, all from one address and none of them answered.
const MAX_SAME_REQUESTS: u32 = 100;

const HELLO_LOOP: DialError =
    DialError::Denied("the gateway is already relaying this hello by name, so it has come back in a loop");

/// How many connections are relayed by name with each fingerprint.
static RELAYED: LazyLock<Mutex<HashMap<u64, u32>>> = LazyLock::new(Mutex::default);
/// The length of `RELAYED`, so that a gateway that dials no name never takes its lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Marks a first flight as one that is being relayed by name, for as long as it lives. It is boxed, so that other
/// connections stay small.
pub struct RelayedFlight(Box<[Option<u64>; 2]>);

impl RelayedFlight {
    /// Refuses a hello that is being relayed by name already. It is checked whatever rule takes it now, since it would
    /// have the rights of the gateway's own address there.
    pub fn of_hello(hello: &Hello, bytes: &[u8], dials_by_name: bool) -> Result<Option<Self>, DialError> {
        let key = || fingerprint((&hello.name, telling_part(bytes)));
        if !dials_by_name {
            return if is_marked(key) { Err(HELLO_LOOP) } else { Ok(None) };
        }
        Ok(Some(Self([Some(mark(key(), 1).ok_or(HELLO_LOOP)?), mark(opening_key(bytes), u32::MAX)].into())))
    }

    /// For a request that is relayed by name. Drop the mark once it has been answered.
    pub fn of_request(client: IpAddr, bytes: &[u8]) -> Result<Self, DialError> {
        let reason = "100 copies of this request from this client are unanswered, so its name seems to lead back in a loop";
        let request = request_key(bytes);
        let copies =
            mark(fingerprint((client, request)), MAX_SAME_REQUESTS).ok_or(DialError::Denied(reason))?;
        Ok(Self([Some(copies), mark(request, u32::MAX)].into()))
    }

    /// For a request that goes to a declared backend. It is refused while the same one is unanswered by name.
    pub fn check_request(bytes: &[u8]) -> Result<(), DialError> {
        let reason = "the gateway is already relaying this request by name, so it has come back in a loop";
        if is_marked(|| request_key(bytes)) { Err(DialError::Denied(reason)) } else { Ok(()) }
    }

    /// For the first bytes that `forward` or `nonTls` takes, which nobody has parsed.
    pub fn check_unread(bytes: &[u8]) -> Result<(), DialError> {
        if is_marked(|| opening_key(bytes)) { Err(HELLO_LOOP) } else { Self::check_request(bytes) }
    }
}

impl Drop for RelayedFlight {
    fn drop(&mut self) {
        let mut relayed = locked(&RELAYED);
        for key in self.0.iter().flatten() {
            match relayed.entry(*key) {
                Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
                _ => _ = relayed.remove(key),
            }
        }
        COUNT.store(relayed.len(), Relaxed);
    }
}

/// Counts one more with this key, unless there are `most` already.
fn mark(key: u64, most: u32) -> Option<u64> {
    let mut relayed = locked(&RELAYED);
    let count = Some(relayed.entry(key).or_default()).filter(|count| **count < most)?;
    *count += 1;
    COUNT.store(relayed.len(), Relaxed);
    Some(key)
}

fn is_marked(key: impl FnOnce() -> u64) -> bool {
    COUNT.load(Relaxed) > 0 && {
        let key = key();
        locked(&RELAYED).contains_key(&key)
    }
}

/// What follows a hello may differ each time round, so this ends with its first record, unless that is tiny.
fn telling_part(flight: &[u8]) -> &[u8] {
    let [_, _, _, high, low, ..] = *flight else { return flight };
    let record = 5 + usize::from(u16::from_be_bytes([high, low]));
    &flight[..record.clamp(SHORTEST_HELLO, TELLING_BYTES).min(flight.len())]
}

fn opening_key(flight: &[u8]) -> u64 {
    fingerprint(&flight[..flight.len().min(SHORTEST_HELLO)])
}

/// More of the body may have come each time round, so only the head tells.
fn request_key(request: &[u8]) -> u64 {
    let lines = request.split_inclusive(|byte| *byte == b'\n');
    let len: usize = lines.take_while(|line| !matches!(*line, b"\n" | b"\r\n")).map(<[u8]>::len).sum();
    fingerprint(&request[..len])
}

/// The hash is keyed, so no client can make a flight that is taken for another's.
fn fingerprint(flight: impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(flight)
}
