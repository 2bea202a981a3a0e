//! Decides a connection's next dial: try this endpoint, wait, or give up. It does no I/O.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::allowlist::Allowlist;
use super::endpoint::Endpoint;
use super::selection::{Selection, WeightedBackend};
use crate::model::Backend;

/// All of a connection's attempts together get this many times `connectTimeout`.
const TIMEOUTS_IN_ALL: u32 = 3;
/// Endpoints that refuse at once use up no time, so attempts are counted too. Those that failed
/// then rest, and the next connection starts with others.
const MAX_ATTEMPTS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.reason())]
pub enum DialError {
    NoEndpoint,
    Unreachable,
    NotEnforcing,
}

impl DialError {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoEndpoint => "the backend has no endpoint to dial",
            Self::NotEnforcing => {
                "mTLS is enforced, and no endpoint has been seen to demand a client certificate"
            }
            Self::Unreachable => "no endpoint could be reached",
        }
    }
}

/// Where a connection may go. Every call on one [`Failover`] takes the same.
#[derive(Clone, Copy)]
pub struct Candidates<'a> {
    pub backends: &'a [WeightedBackend],
    pub allowlist: Option<&'a Allowlist>,
    pub client: IpAddr,
}

pub enum NextDial<'a> {
    /// Dial this endpoint, with the settings of its backend.
    Try(Arc<Endpoint>, &'a Backend),
    /// A first DNS answer or a first probe is still to come, so ask again soon.
    Wait,
    GiveUp(DialError),
}

pub struct Failover {
    selection: Selection,
    started: Instant,
    give_up_at: Instant,
}

impl Failover {
    /// Draws the first destination.
    pub fn new(backends: &[WeightedBackend], now: Instant) -> Result<Self, DialError> {
        let selection = Selection::new(backends).ok_or(DialError::NoEndpoint)?;
        let pool = &selection.destination(backends).pool;
        if pool.is_broken() {
            return Err(DialError::NoEndpoint);
        }
        Ok(Self {
            selection,
            started: now,
            give_up_at: now + pool.spec.backend.connect_timeout * TIMEOUTS_IN_ALL,
        })
    }

    pub fn next<'a>(&mut self, candidates: Candidates<'a>, now: Instant) -> NextDial<'a> {
        let Candidates { backends, allowlist, client } = candidates;
        let give_up = NextDial::GiveUp(match allowlist {
            _ if self.selection.failures() > 0 => DialError::Unreachable,
            Some(_) => DialError::NotEnforcing,
            None => DialError::NoEndpoint,
        });
        if now >= self.give_up_at || self.selection.failures() >= MAX_ATTEMPTS {
            return give_up;
        }
        let pool = &self.selection.destination(backends).pool;
        let members = pool.members.load();
        let unknown_yet =
            (members.resolving && members.list.is_empty()) || allowlist.is_some_and(Allowlist::is_undecided);
        if unknown_yet && now < self.started + pool.spec.backend.connect_timeout {
            return NextDial::Wait;
        }
        match self.selection.next(backends, client, allowlist, now) {
            Some(endpoint) => {
                NextDial::Try(endpoint, &self.selection.destination(backends).pool.spec.backend)
            }
            None => give_up,
        }
    }

    /// No attempt may last beyond this.
    pub fn give_up_at(&self) -> Instant {
        self.give_up_at
    }

    /// The endpoint is not tried again.
    pub fn note_failure(&mut self, endpoint: Arc<Endpoint>) {
        self.selection.exclude(endpoint);
    }

    /// Counts the connection for the destination that took it.
    pub fn note_success(&self, backends: &[WeightedBackend]) {
        self.selection.destination(backends).taken.fetch_add(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::ops::Range;
    use std::time::Duration;

    use super::*;
    use crate::model::address::{Host, HostPort};
    use crate::model::{Destination, Kind, ObjectId};
    use crate::telemetry::Stats;
    use crate::upstream::pool::{Member, Members, Pool};

    const LOCALHOST: [u8; 4] = [127, 0, 0, 1];
    const TIMEOUT: Duration = Duration::from_secs(5);

    /// Its endpoints are told apart by their ports. With none, its name is still being looked up.
    fn destination(ports: Range<u16>) -> WeightedBackend {
        let id = ObjectId::unscoped(Kind::TlsRoute, "a");
        let stats = Stats::default().backend(&id);
        let member = |port| Member {
            endpoint: Arc::new(Endpoint::new((LOCALHOST, port).into(), stats.clone())),
            check: None,
        };
        let members = Members {
            written: [HostPort { host: Host::Name("a.test".into()), port: None }].into(),
            resolving: ports.is_empty(),
            list: ports.map(member).collect(),
            ..Members::default()
        };
        let backend = Arc::new(Backend { connect_timeout: TIMEOUT, ..Backend::new(id) });
        let spec = Destination { backend, port: None, weight: 1 };
        let pool = Pool { spec, members: Arc::new(members).into(), turn: 0.into() };
        WeightedBackend { pool: Arc::new(pool), weight: 1, taken: 0.into() }
    }

    /// The ports that a connection tries, if all but `live` refuse at once, and how it ends.
    fn dial(backends: &[WeightedBackend], live: u16) -> (Vec<u16>, Result<(), DialError>) {
        let now = Instant::now();
        let (mut failover, mut tried) = (Failover::new(backends, now).unwrap(), Vec::new());
        loop {
            match failover.next(Candidates { backends, allowlist: None, client: LOCALHOST.into() }, now) {
                NextDial::Try(endpoint, _) => {
                    tried.push(endpoint.addr.port());
                    if endpoint.addr.port() == live {
                        return (tried, Ok(()));
                    }
                    failover.note_failure(endpoint);
                }
                NextDial::Wait => panic!("there is nothing to wait for"),
                NextDial::GiveUp(error) => return (tried, Err(error)),
            }
        }
    }

    #[test]
    fn each_endpoint_is_tried_once_up_to_a_bound() {
        let many_destinations = (1..3001).map(|port| destination(port..port + 1)).collect();
        for (backends, attempts) in [
            (vec![destination(1..4), destination(4..6)], 5),
            (vec![destination(1..3001)], MAX_ATTEMPTS),
            (many_destinations, MAX_ATTEMPTS),
        ] {
            let (tried, result) = dial(&backends, 0);
            assert_eq!((tried.len(), result), (attempts, Err(DialError::Unreachable)));
            assert_eq!(HashSet::<u16>::from_iter(tried).len(), attempts);
        }
    }

    #[test]
    fn the_one_live_endpoint_is_found() {
        for backends in [
            vec![destination(1..21)],
            (1..21).map(|port| destination(port..port + 1)).collect(),
            vec![destination(100..400), destination(400..700), destination(20..21)],
        ] {
            for _ in 0..20 {
                assert_eq!(dial(&backends, 20).1, Ok(()));
            }
        }
    }

    #[test]
    fn a_resting_endpoint_comes_last() {
        let (backends, now) = ([destination(1..4)], Instant::now());
        backends[0].pool.members.load().list[0].endpoint.note_failure(now, now + TIMEOUT * 100);
        assert_eq!(dial(&backends, 0).0[2], 1);
    }

    #[test]
    fn waits_and_attempts_end_in_time() {
        let (undecided, start) = (Allowlist::default(), Instant::now());
        for (ports, allowlist, after, expected) in [
            (0..0, None, TIMEOUT / 2, "wait".to_owned()),
            (0..0, None, TIMEOUT, DialError::NoEndpoint.to_string()),
            (1..2, Some(&undecided), TIMEOUT / 2, "wait".to_owned()),
            (1..2, Some(&undecided), TIMEOUT, DialError::NotEnforcing.to_string()),
            (1..2, None, TIMEOUT * 2, "try".to_owned()),
            (1..2, None, TIMEOUT * 3, DialError::NoEndpoint.to_string()),
        ] {
            let backends = &[destination(ports)];
            let candidates = Candidates { backends, allowlist, client: LOCALHOST.into() };
            let next = match Failover::new(backends, start).unwrap().next(candidates, start + after) {
                NextDial::Try(..) => "try".to_owned(),
                NextDial::Wait => "wait".to_owned(),
                NextDial::GiveUp(error) => error.to_string(),
            };
            assert_eq!(next, expected, "after {after:?}");
        }
    }
}
