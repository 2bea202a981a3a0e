//! Where a rule's next connections will go, given the state of its endpoints. `explain` and `/status` both show this.

use super::objects::among_first;
use crate::model::Role;
use crate::upstream::{Allowlist, DialError, EndpointState, Member, Readiness, WeightedBackend};

pub struct Outlook {
    /// The share of each destination, from 0 to 1.
    pub shares: Vec<f64>,
    /// What a connection can expect if no destination has an endpoint that works and may have it.
    pub obstacle: Option<DialError>,
}

impl Outlook {
    /// Where mTLS is enforced for the host, `allowlist` has the only endpoints that may have it.
    pub fn new(backends: &[WeightedBackend], allowlist: Option<&Allowlist>) -> Self {
        let is_admitted =
            |member: &Member| allowlist.is_none_or(|allowlist| allowlist.admits(&member.endpoint.addr));
        let ranks = Vec::from_iter(backends.iter().map(|to| (to.weight, rank(to, is_admitted))));
        let served = 1.0 - refused_share(backends);
        let shares = Vec::from_iter(among_first(&ranks).into_iter().map(|share| share * served));

        let drawn = || backends.iter().zip(&shares).filter(|(_, share)| **share > 0.0).map(|(to, _)| to);
        let works = |member: &Member| member.state() == EndpointState::Healthy && is_admitted(member);
        let obstacle = if drawn().next().is_some() {
            (!has_member(drawn(), works) && !drawn().any(is_by_name)).then_some(DialError::Unreachable)
        } else if served > 0.0 {
            Some(why_nobody(backends))
        } else {
            Some(DialError::NoEndpoint)
        };
        Self { shares, obstacle }
    }

    /// Whether the gateway denies every client, because no endpoint has been seen to demand a certificate.
    pub fn denies_host(&self) -> bool {
        self.obstacle == Some(DialError::NotEnforcing)
    }
}

/// The destinations of the lowest rank get all connections. The second part says whether this one is a standby.
/// `None` if it has no endpoint to dial.
fn rank(to: &WeightedBackend, is_admitted: impl Fn(&Member) -> bool) -> Option<(Readiness, bool)> {
    let members = to.pool.members.load();
    let known = members.list.iter().filter(|member| is_admitted(member)).filter_map(Member::readiness).min();
    let best = known.or(is_by_name(to).then_some(Readiness::Ready))?;
    (to.role != Role::Drained && to.weight > 0).then_some((best, to.role == Role::Standby))
}

/// Whether it is a backend by name that no name has been put to yet, so that nothing is known against it.
fn is_by_name(to: &WeightedBackend) -> bool {
    let members = to.pool.members.load();
    members.refusal.is_none() && members.written.iter().any(|endpoint| endpoint.host.template().is_some())
}

fn why_nobody(backends: &[WeightedBackend]) -> DialError {
    let in_use = || backends.iter().filter(|to| to.role != Role::Drained && to.weight > 0);
    if !backends.is_empty() && backends.iter().all(is_drained) {
        DialError::Drained
    } else if has_member(in_use(), |member| member.readiness().is_some()) {
        DialError::NotEnforcing
    } else if has_member(in_use(), |member| member.state() == EndpointState::Unhealthy) {
        DialError::Unhealthy
    } else {
        DialError::NoEndpoint
    }
}

fn has_member<'a>(
    mut backends: impl Iterator<Item = &'a WeightedBackend>,
    wanted: impl Fn(&Member) -> bool,
) -> bool {
    backends.any(|to| to.pool.members.load().list.iter().any(&wanted))
}

/// A connection's first draw goes by role and weight alone, and a backend without endpoints refuses what it draws.
fn refused_share(backends: &[WeightedBackend]) -> f64 {
    let role = |to: &WeightedBackend| (to.role != Role::Drained).then_some(to.role == Role::Standby);
    let drawn = among_first(&Vec::from_iter(backends.iter().map(|to| (to.weight, role(to)))));
    drawn.into_iter().zip(backends).filter(|(_, to)| to.pool.is_broken()).map(|(share, _)| share).sum()
}

fn is_drained(to: &WeightedBackend) -> bool {
    let members = to.pool.members.load();
    to.role == Role::Drained
        || (!members.list.is_empty() && members.list.iter().all(|member| member.is_draining))
}
