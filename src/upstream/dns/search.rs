//! One lookup in DNS: each search domain in turn, and for each of them each nameserver in turn.

use std::net::IpAddr;
use std::time::Duration;

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::Name;
use tokio::sync::watch;

use super::error::{Fault, LookupError};
use super::exchange::{Reply, exchange};
use super::resolv_conf::ResolvConf;
use crate::model::ObjectId;
use crate::upstream::budget::{Budget, Slot};

pub struct Found {
    /// The name with the search domain that gave the answer.
    pub full_name: String,
    pub addresses: Vec<IpAddr>,
    pub ttl: Duration,
    /// Why nothing is known of the other family.
    pub other_family: Option<LookupError>,
}

pub struct Miss {
    pub error: LookupError,
    /// The standing answer is known to be wrong, and not merely unconfirmed.
    pub is_denial: bool,
}

/// A lookup's claim on the budget.
pub struct Turn<'a> {
    budget: &'a Budget,
    payer: &'a mut watch::Receiver<ObjectId>,
    slot: Option<Slot>,
}

impl<'a> Turn<'a> {
    pub fn new(budget: &'a Budget, payer: &'a mut watch::Receiver<ObjectId>) -> Self {
        Self { budget, payer, slot: None }
    }

    pub async fn wait(&mut self) {
        while self.slot.is_none() {
            let backend = self.payer.borrow_and_update().clone();
            tokio::select! {
                slot = self.budget.acquire(backend.scope().values(), &backend, 1) => self.slot = Some(slot),
                Ok(()) = self.payer.changed() => {}
            }
        }
    }
}

/// glibc goes on after a failure, and may find the name in a later domain. So does this, but never beyond
/// `standing`, the full name of the answer in use, unless that is denied: an outage must not move traffic.
pub async fn search(
    name: &str,
    standing: Option<&str>,
    conf: &ResolvConf,
    turn: &mut Turn<'_>,
) -> Result<Found, Miss> {
    let (mut tried, mut failure, mut empty) = (Vec::new(), None, None);
    let (mut skips_domains, mut is_standing_denied) = (false, false);
    for Candidate { full_name, is_searched } in candidates(name, conf) {
        let is_standing = standing == Some(full_name.as_str());
        if is_searched && skips_domains {
            if is_standing {
                break;
            }
            continue;
        }
        // A domain may make a name too long to exist.
        let Ok(wire_name) = Name::from_labels(full_name.split('.').map(str::as_bytes)) else { continue };
        match ask(&full_name, &wire_name, conf, turn).await {
            Ok(Verdict::Found(found)) => return Ok(found),
            Ok(Verdict::NoSuchName) => tried.push(full_name),
            Ok(Verdict::NoAddress) => empty = empty.or(Some(full_name)),
            Ok(Verdict::EmptyAlias) => {
                (empty, is_standing_denied) = (Some(full_name), is_standing_denied || is_standing);
                break;
            }
            Err(error) if is_standing => return Err(Miss { error, is_denial: false }),
            Err(error) => {
                let is_servfail = matches!(error.fault(), Some(Fault::Code(ResponseCode::ServFail)));
                skips_domains |= is_searched && !is_servfail;
                failure = failure.or(Some(error));
            }
        }
        is_standing_denied |= is_standing;
    }
    Err(Miss {
        is_denial: failure.is_none() || is_standing_denied,
        error: failure.or(empty.map(LookupError::NoAddress)).unwrap_or(LookupError::NoSuchName(tried)),
    })
}

struct Candidate {
    full_name: String,
    /// It comes from the search list.
    is_searched: bool,
}

fn candidates(name: &str, conf: &ResolvConf) -> Vec<Candidate> {
    let as_is = |name: &str| Candidate { full_name: name.to_owned(), is_searched: false };
    if let Some(absolute) = name.strip_suffix('.') {
        return vec![as_is(absolute)];
    }
    let within = |domain: &String| Candidate {
        full_name: if domain.is_empty() { name.to_owned() } else { format!("{name}.{domain}") },
        is_searched: true,
    };
    let mut candidates: Vec<_> = conf.search.iter().map(within).collect();
    let dots = name.matches('.').count();
    let is_barred = conf.no_tld_query && dots == 0 && !candidates.is_empty();
    if dots >= conf.ndots {
        candidates.insert(0, as_is(name));
    } else if !is_barred && !conf.search.iter().any(String::is_empty) {
        candidates.push(as_is(name));
    }
    candidates
}

enum Verdict {
    Found(Found),
    NoSuchName,
    NoAddress,
    EmptyAlias,
}

/// The first nameserver that has a verdict is believed. The next is asked only once the one before has failed.
async fn ask(
    full_name: &str,
    wire_name: &Name,
    conf: &ResolvConf,
    turn: &mut Turn<'_>,
) -> Result<Verdict, LookupError> {
    let count = conf.nameservers.len();
    let first = if conf.rotate { rand::random_range(0..count) } else { 0 };
    let mut failure = LookupError::NoAttempts;
    let servers = conf.nameservers.iter().enumerate().cycle().skip(first);
    for (place, &server) in servers.take(count * conf.attempts) {
        turn.wait().await;
        let blame = |fault| LookupError::Nameserver { server, name: full_name.to_owned(), fault };
        let found = |addresses, ttl, other_family| {
            Ok(Verdict::Found(Found { full_name: full_name.to_owned(), addresses, ttl, other_family }))
        };
        let fault = match exchange(server, wire_name, conf, conf.timeout(place)).await {
            [Ok(Reply::Addresses(v4, v4_ttl)), Ok(Reply::Addresses(v6, v6_ttl))] => {
                return found([v4, v6].concat(), v4_ttl.min(v6_ttl), None);
            }
            [Ok(Reply::Addresses(addresses, ttl)), other] | [other, Ok(Reply::Addresses(addresses, ttl))] => {
                return found(addresses, ttl, other.err().map(blame));
            }
            // This denial covers both families. For IPv6 alone it is a known fault of some servers.
            [Ok(Reply::NoSuchName), _] => return Ok(Verdict::NoSuchName),
            [Err(fault), _] | [_, Err(fault)] => fault,
            [Ok(Reply::EmptyAlias), _] => return Ok(Verdict::EmptyAlias),
            [Ok(Reply::NoAddress), _] => return Ok(Verdict::NoAddress),
        };
        if matches!(fault, Fault::Timeout(_)) {
            // Others have waited long enough for this slot.
            turn.slot = None;
        }
        // A server that answered has more to tell than one that didn't.
        if matches!(fault, Fault::Code(_)) || !matches!(failure.fault(), Some(Fault::Code(_))) {
            failure = blame(fault);
        }
    }
    Err(failure)
}
