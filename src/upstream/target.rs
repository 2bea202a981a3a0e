//! Where a rule leads, and why a dial can end without an endpoint.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::by_name::{Caller, NamedPool, NamedPools};
use super::pool::{EndpointState, Member};
use super::selection::WeightedBackend;
use crate::model::{Barred, HttpSettings, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.reason())]
pub enum DialError {
    NoEndpoint,
    Drained,
    Unhealthy,
    Unreachable,
    NotEnforcing,
    Refused,
    /// The client's name may not be dialled, for this reason.
    Denied(&'static str),
}

impl DialError {
    pub const ENFORCED: Self =
        Self::Denied("mTLS is enforced for the host, so it goes to no backend by name");

    pub fn reason(self) -> &'static str {
        match self {
            Self::NoEndpoint => "the backend has no endpoint to dial",
            Self::Drained => "all of the rule's destinations or endpoints are drained",
            Self::Unhealthy => "no endpoint passes its health check",
            Self::NotEnforcing => {
                "mTLS is enforced, and no endpoint has been seen to demand a client certificate"
            }
            Self::Unreachable => "no endpoint could be reached",
            Self::Refused => "the rule refuses every client",
            Self::Denied(reason) => reason,
        }
    }
}

/// Where an action leads. A dial, over TCP or QUIC, knows it only through a [`Failover`](super::Failover).
pub enum DialTarget {
    Pools(Arc<[WeightedBackend]>),
    /// Some of the destinations are backends by name. It is boxed, so that every other rule stays small.
    ByName(Box<(Arc<[WeightedBackend]>, Arc<NamedPools>)>),
    Refuse,
}

impl DialTarget {
    /// The destinations that the configuration declares.
    pub fn backends(&self) -> &[WeightedBackend] {
        match self {
            Self::Pools(backends) => backends,
            Self::ByName(by_name) => &by_name.0,
            Self::Refuse => &[],
        }
    }

    pub fn named_pools(&self) -> Option<&Arc<NamedPools>> {
        if let Self::ByName(by_name) = self { Some(&by_name.1) } else { None }
    }

    /// Whether an endpoint has `$1` or another group.
    pub fn uses_groups(&self) -> bool {
        let has_groups =
            |to: &WeightedBackend| to.pool.spec.backend.by_name.as_ref().is_some_and(|it| it.groups > 0);
        self.named_pools().is_some() && self.backends().iter().any(has_groups)
    }
}

/// A rule's destinations for one client, with the pool for its name in place of each backend by name.
pub struct NamedDestinations {
    pub backends: Arc<[WeightedBackend]>,
    /// The rule's own, which count the connections.
    pub(super) declared: Arc<[WeightedBackend]>,
    names: Arc<NamedPools>,
    client: IpAddr,
    http: Option<Arc<HttpSettings>>,
    /// Those that are under way.
    lookups: Vec<NamedPool>,
}

impl NamedDestinations {
    /// `None` if the rule has no backend by name. `is_enforced` says that the client's host has enforced mTLS.
    pub fn new(target: &DialTarget, caller: &Caller<'_>, is_enforced: bool, now: Instant) -> Option<Self> {
        let DialTarget::ByName(by_name) = target else { return None };
        let (declared, names) = &**by_name;
        let mut lookups = Vec::new();
        let for_caller = |to: &WeightedBackend| {
            let mut pool = to.pool.clone();
            if pool.is_by_name() && to.role != Role::Drained {
                let named = if is_enforced {
                    NamedPool::refused(&pool, DialError::ENFORCED.reason())
                } else {
                    names.get(&pool, caller, now)
                };
                pool = named.pool.clone();
                lookups.extend(named.is_pending().then_some(named));
            }
            WeightedBackend { pool, weight: to.weight, role: to.role, taken: 0.into() }
        };
        Some(Self {
            backends: declared.iter().map(for_caller).collect(),
            declared: declared.clone(),
            names: names.clone(),
            client: caller.ip,
            http: caller.http.clone(),
            lookups,
        })
    }

    /// Ends once the client's name has been looked up for every destination.
    pub async fn looked_up(&self) {
        for named in &self.lookups {
            named.pool.clone().looked_up().await;
        }
    }

    /// Set if a name has led to this member, and it is or may be a declared endpoint that the client is kept from.
    pub fn guard_of(&self, member: &Member) -> Option<Barred> {
        let addr = member.endpoint.addr.as_ip().filter(|_| member.endpoint.is_by_name)?;
        let tls_ports = self.http.iter().flat_map(|http| &http.tls_ports).copied();
        let mut ports = [addr.port(), member.tls_addr.as_ip()?.port()].into_iter().chain(tls_ports);
        let guarded = self.names.guarded.load();
        ports.find_map(|port| {
            guarded.judge_address(SocketAddr::new(addr.ip(), port), self.client, self.http.is_some()).err()
        })
    }

    /// Why the client's name is denied, if it is at any destination.
    pub fn denial(&self) -> Option<DialError> {
        let reason = self.backends.iter().find_map(|to| {
            let members = to.pool.members.load();
            let guards: Option<Vec<_>> = members.list.iter().map(|member| self.guard_of(member)).collect();
            members.refusal.or_else(|| Some(guards?.first()?.reason()))
        });
        reason.map(DialError::Denied)
    }
}

/// Why no destination has an endpoint to try.
pub(super) fn why_none(backends: &[WeightedBackend]) -> DialError {
    let is_drained = |backend: &WeightedBackend| {
        let members = backend.pool.members.load();
        backend.role == Role::Drained
            || (!members.list.is_empty() && members.list.iter().all(|member| member.is_draining))
    };
    let any_member = |wanted: fn(&Member) -> bool| {
        let mut in_use = backends.iter().filter(|backend| backend.role != Role::Drained);
        in_use.any(|backend| backend.pool.members.load().list.iter().any(wanted))
    };
    if !backends.is_empty() && backends.iter().all(is_drained) {
        DialError::Drained
    } else if any_member(|member| member.state() == EndpointState::Unhealthy)
        && !any_member(|member| member.readiness().is_some())
    {
        DialError::Unhealthy
    } else {
        DialError::NoEndpoint
    }
}
