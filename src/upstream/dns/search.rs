//! One lookup in DNS: each search domain in turn, and for each of them each nameserver in turn.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::Name;

use super::exchange::{DnsReply, NameserverFault, exchange};
use super::system::ResolvConf;
use crate::model::Family;
use crate::upstream::budget::BudgetTicket;

/// How long the lack of an address holds where no SOA record says.
const NEGATIVE_TTL: Duration = Duration::from_secs(5);
/// While a client waits, each nameserver first gets no more than this, and no more than its share of the wait.
const FIRST_TIMEOUT: Duration = Duration::from_secs(2);

pub struct FoundName {
    /// The name with the search domain that gave the answer.
    pub full_name: String,
    pub addresses: Vec<IpAddr>,
    pub ttl: Duration,
    /// Why nothing is known of the other family.
    pub other_family: Option<LookupError>,
}

/// Whom a lookup is for.
enum Asker<'a, 'b> {
    Declared(&'a mut BudgetTicket<'b>),
    Client { patience: Duration },
}

pub struct LookupFailure {
    pub error: LookupError,
    /// The previous answer is known to be wrong, and not merely unconfirmed.
    pub is_denial: bool,
}

/// Why a lookup gave no address.
#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("no such name (tried {})", .0.join(", "))]
    NoSuchName(Vec<String>),
    #[error("{0} exists, but has no address")]
    NoAddress(String),
    #[error("nameserver {server}, asked for {name}: {fault}")]
    Nameserver { server: SocketAddr, name: String, fault: NameserverFault },
    #[error("no nameserver was asked, because of the resolver option `attempts:0`")]
    NoAttempts,
    #[error("can't find the network interface `{0}`: {1}")]
    Interface(Box<str>, io::Error),
}

impl LookupError {
    /// The error code that a nameserver answered with, if one did.
    fn code(&self) -> Option<ResponseCode> {
        let Self::Nameserver { fault: NameserverFault::Code(code), .. } = self else { return None };
        Some(*code)
    }
}

/// After a failure the search goes on to later domains, as glibc's does. It never goes beyond `previous`, the full name
/// of the answer in use, unless that name is denied: an outage must not move traffic.
pub async fn search(
    name: &str,
    previous: Option<&str>,
    conf: &ResolvConf,
    ticket: &mut BudgetTicket<'_>,
) -> Result<FoundName, LookupFailure> {
    let mut tried = Vec::new();
    let mut failure = None;
    let mut empty = None;
    let mut skips_domains = false;
    let mut is_previous_denied = false;
    for (full_name, is_searched) in candidates(name, conf) {
        let is_previous = previous == Some(full_name.as_str());
        if is_searched && skips_domains {
            if is_previous {
                break;
            }
            continue;
        }
        // A domain may make a name too long to exist.
        let Ok(wire_name) = Name::from_labels(full_name.split('.').map(str::as_bytes)) else { continue };
        match ask(&full_name, &wire_name, conf, Asker::Declared(ticket)).await {
            Ok((DnsReply::Addresses(addresses, ttl), other_family)) => {
                return Ok(FoundName { full_name, addresses, ttl, other_family });
            }
            Ok((DnsReply::NoSuchName(_), _)) => tried.push(full_name),
            Ok((DnsReply::NoAddress(_), _)) => empty = empty.or(Some(full_name)),
            Ok((DnsReply::EmptyAlias(_), _)) => {
                empty = Some(full_name);
                is_previous_denied |= is_previous;
                break;
            }
            Err(error) if is_previous => return Err(LookupFailure { error, is_denial: false }),
            Err(error) => {
                let is_servfail = error.code() == Some(ResponseCode::ServFail);
                skips_domains |= is_searched && !is_servfail;
                failure = failure.or(Some(error));
            }
        }
        is_previous_denied |= is_previous;
    }
    Err(LookupFailure {
        is_denial: failure.is_none() || is_previous_denied,
        error: failure.or(empty.map(LookupError::NoAddress)).unwrap_or(LookupError::NoSuchName(tried)),
    })
}

/// Looks the name up as it is, for a client that waits. Gives how long the outcome holds, which for a failure is no time.
pub async fn ask_absolute(
    name: &str,
    conf: &ResolvConf,
    patience: Duration,
) -> (Result<Vec<IpAddr>, LookupError>, Duration) {
    let no_such_name = || LookupError::NoSuchName(vec![name.to_owned()]);
    let Ok(wire_name) = Name::from_labels(name.split('.').map(str::as_bytes)) else {
        return (Err(no_such_name()), NEGATIVE_TTL);
    };
    match ask(name, &wire_name, conf, Asker::Client { patience }).await {
        Ok((DnsReply::Addresses(addresses, ttl), None)) => (Ok(addresses), ttl),
        Ok((DnsReply::Addresses(addresses, ttl), Some(_))) => (Ok(addresses), ttl.min(NEGATIVE_TTL)),
        Ok((DnsReply::NoSuchName(ttl), _)) => (Err(no_such_name()), ttl.unwrap_or(NEGATIVE_TTL)),
        Ok((DnsReply::NoAddress(ttl) | DnsReply::EmptyAlias(ttl), _)) => {
            (Err(LookupError::NoAddress(name.to_owned())), ttl.unwrap_or(NEGATIVE_TTL))
        }
        Err(error) => (Err(error), Duration::ZERO),
    }
}

/// The full names to try, each with whether its domain comes from the search list.
fn candidates(name: &str, conf: &ResolvConf) -> Vec<(String, bool)> {
    let as_is = |name: &str| (name.to_owned(), false);
    if let Some(absolute) = name.strip_suffix('.') {
        return vec![as_is(absolute)];
    }
    let within =
        |domain: &String| if domain.is_empty() { name.to_owned() } else { format!("{name}.{domain}") };
    let mut candidates: Vec<_> = conf.search.iter().map(|domain| (within(domain), true)).collect();
    let dots = name.matches('.').count();
    let is_barred = conf.options.no_tld_query && dots == 0 && !candidates.is_empty();
    if dots >= conf.options.ndots as usize {
        candidates.insert(0, as_is(name));
    } else if !is_barred && !conf.search.iter().any(String::is_empty) {
        candidates.push(as_is(name));
    }
    candidates
}

/// The first nameserver that has a verdict is believed. The next is asked only once the one before has failed.
/// Addresses of one family come with the error of the other, if it had one.
async fn ask(
    full_name: &str,
    wire_name: &Name,
    conf: &ResolvConf,
    mut asker: Asker<'_, '_>,
) -> Result<(DnsReply, Option<LookupError>), LookupError> {
    let count = conf.nameservers.len();
    let first = if conf.options.rotate { rand::random_range(0..count) } else { 0 };
    let mut failure = LookupError::NoAttempts;
    let servers = conf.nameservers.iter().enumerate().cycle().skip(first);
    for (turn, (place, &server)) in servers.take(count * conf.options.attempts as usize).enumerate() {
        let mut timeout = conf.timeout(place);
        match &mut asker {
            Asker::Declared(ticket) => ticket.wait().await,
            Asker::Client { patience } if turn < count => {
                timeout = timeout.min(FIRST_TIMEOUT).min(*patience / count as u32)
            }
            Asker::Client { .. } => {}
        }
        let blame = |fault| LookupError::Nameserver { server, name: full_name.to_owned(), fault };
        let fault = match exchange(server, wire_name, conf, timeout).await {
            [Ok(DnsReply::Addresses(v4, v4_ttl)), Ok(DnsReply::Addresses(v6, v6_ttl))] => {
                return Ok((DnsReply::Addresses([v4, v6].concat(), v4_ttl.min(v6_ttl)), None));
            }
            [Ok(found @ DnsReply::Addresses(..)), other] | [other, Ok(found @ DnsReply::Addresses(..))] => {
                return Ok((found, other.err().map(blame)));
            }
            // NXDOMAIN for IPv4 covers both families. Some servers give it wrongly for IPv6 alone.
            [Ok(denial @ DnsReply::NoSuchName(_)), _] => return Ok((denial, None)),
            [Err(fault), _] | [_, Err(fault)] => fault,
            [_, Ok(empty)] if conf.family == Some(Family::Ipv6) => return Ok((empty, None)),
            [Ok(empty), _] => return Ok((empty, None)),
        };
        if let (NameserverFault::Timeout(_), Asker::Declared(ticket)) = (&fault, &mut asker) {
            // A dead nameserver must not keep the descriptor from other lookups for all its timeouts.
            ticket.release();
        }
        // A server that answered has more to tell than one that didn't.
        if matches!(fault, NameserverFault::Code(_)) || failure.code().is_none() {
            failure = blame(fault);
        }
    }
    Err(failure)
}
