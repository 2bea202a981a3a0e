//! The endpoints of one backend at one port, and the balancing among them. They change without a new table.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use super::backend::{BackendState, Background};
use super::endpoint::{Endpoint, Failure};
use super::health::{Check, Verdict};
use crate::model::{Address, Balance, Barred, Destination, HostPort, Target};
use crate::sys::task::{locked, notified_until};
use crate::telemetry::label_enum;

pub struct Pool {
    /// The destination's weight and role mean nothing here: rules that differ in those share the pool.
    pub spec: Destination,
    pub members: ArcSwap<Members>,
    pub turn: AtomicUsize,
    pub state: Arc<BackendState>,
    filled: Notify,
}

#[derive(Default)]
pub struct Members {
    /// The backend's endpoints as the configuration has them.
    pub written: Arc<[HostPort]>,
    pub list: Vec<Member>,
    /// Names that have no address at present.
    pub unresolved: Vec<Unresolved>,
    /// A name's first lookup is still under way.
    pub resolving: bool,
    /// A name's lookups fail, so it may have addresses that aren't known.
    pub is_in_doubt: bool,
    /// The addresses of a client's name that may not be dialled.
    pub barred: Vec<(SocketAddr, Barred)>,
    /// Why a client's name is denied.
    pub refusal: Option<&'static str>,
    /// When a client's name has to be looked up again.
    pub expires: Option<Instant>,
}

pub struct Unresolved {
    pub target: Target,
    /// Shared with the name's lookups, so that a failure needs no new [`Members`].
    pub(super) failure: Arc<Mutex<Option<Failure>>>,
    /// Has the name looked up again.
    pub(super) doubts: Arc<Notify>,
}

impl Unresolved {
    /// Why the last lookup failed.
    pub fn failure(&self) -> Option<Failure> {
        locked(&self.failure).clone()
    }
}

pub struct Member {
    pub endpoint: Arc<Endpoint>,
    pub check: Option<Arc<Check>>,
    /// The endpoint's place in [`Members::written`]. The addresses of one name share it.
    pub origin: usize,
    /// The endpoint's own address, unless the pool is for plain HTTP. `sourceHash` goes by it, so that a client has
    /// one machine for both.
    pub tls_addr: Address,
    pub is_draining: bool,
}

label_enum! {
    pub enum EndpointState {
        Healthy = "healthy",
        /// Its active check has no result yet.
        Unchecked = "unchecked",
        /// Its active check fails.
        Unhealthy = "unhealthy",
        /// The last connect to it failed, or it doesn't answer hellos.
        Resting = "resting",
        /// Its latest hellos have had no answer. That may be their fault, so it keeps its share.
        Failing = "failing",
        /// Its backend's `drain` names it.
        Draining = "draining",
    }
}

/// Which endpoints a client is given first. Among equals, a primary's come before a standby's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    Ready,
    Unchecked,
    LastResort,
}

impl Member {
    pub fn new(
        pool: &Pool,
        endpoint: Arc<Endpoint>,
        check: Option<Arc<Check>>,
        origin: usize,
        tls_addr: Address,
    ) -> Self {
        endpoint.join(&pool.state);
        Self { endpoint, check, origin, tls_addr, is_draining: false }
    }

    /// The error behind its state, or that of a check which has yet to fail often enough.
    pub fn failure(&self) -> Option<Failure> {
        let of_check = self.check.as_ref().and_then(|check| check.last_error());
        of_check.into_iter().chain(self.endpoint.failure()).max_by_key(|failure| failure.at)
    }

    /// `None` if it gets no client.
    pub fn readiness(&self) -> Option<Readiness> {
        match self.check.as_ref().map(|check| (check.verdict(), check.config.check.last_resort)) {
            _ if self.is_draining => None,
            Some((Verdict::Unhealthy, is_last_resort)) => is_last_resort.then_some(Readiness::LastResort),
            _ if self.endpoint.is_resting() => Some(Readiness::LastResort),
            Some((Verdict::Unchecked, _)) => Some(Readiness::Unchecked),
            _ => Some(Readiness::Ready),
        }
    }

    pub fn state(&self) -> EndpointState {
        match self.check.as_ref().map(|check| check.verdict()) {
            _ if self.is_draining => EndpointState::Draining,
            Some(Verdict::Unhealthy) => EndpointState::Unhealthy,
            _ if self.endpoint.is_resting() => EndpointState::Resting,
            Some(Verdict::Unchecked) => EndpointState::Unchecked,
            _ if self.endpoint.is_failing() => EndpointState::Failing,
            _ => EndpointState::Healthy,
        }
    }

    /// Whether it counts as healthy only because nothing is known of it.
    pub fn is_untried(&self) -> bool {
        self.check.is_none()
            && !self.endpoint.was_dialled.load(Relaxed)
            && self.state() == EndpointState::Healthy
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.endpoint.leave();
    }
}

impl Pool {
    /// A pool without members. Round robin goes on from `turn`.
    pub fn new(spec: Destination, turn: usize, background: &Arc<Background>) -> Self {
        let state = Arc::new(BackendState::new(spec.backend.clone(), background.clone()));
        Self { spec, members: ArcSwap::default(), turn: turn.into(), state, filled: Notify::new() }
    }

    /// The pool for one name of this backend by name.
    pub(super) fn for_name(&self, members: Members) -> Arc<Self> {
        let members = ArcSwap::from_pointee(members);
        Arc::new(Self {
            spec: self.spec.clone(),
            members,
            turn: 0.into(),
            state: self.state.clone(),
            filled: Notify::new(),
        })
    }

    pub fn is_by_name(&self) -> bool {
        self.spec.backend.by_name.is_some()
    }

    pub(super) fn fill(&self, members: Members) {
        self.members.store(Arc::new(members));
        self.filled.notify_waiters();
    }

    /// Whether the pool has no endpoint to dial yet, and a name's first lookup may still give it one.
    pub(super) fn awaits_lookup(&self) -> bool {
        let members = self.members.load();
        members.resolving && members.list.iter().all(|member| member.readiness().is_none())
    }

    /// Ends once [`Self::awaits_lookup`] is false.
    pub(super) async fn looked_up(self: Arc<Self>) {
        notified_until(&self.filled, || !self.awaits_lookup()).await;
    }

    /// A backend without endpoints keeps its share of connections, and refuses them.
    pub fn is_broken(&self) -> bool {
        self.members.load().written.is_empty()
    }

    /// Why one of its names has no address that may be dialled, if one has none.
    pub fn lookup_error(&self) -> Option<String> {
        let members = self.members.load();
        let failure = |name: &Unresolved| Some(format!("{}: {}", name.target.host, name.failure()?.error));
        let barred = |(addr, why): &(SocketAddr, Barred)| format!("{addr}: {}", why.reason());
        let is_late = self.is_by_name() && members.resolving;
        let late =
            || Some(format!("{}: its lookup has had no answer in time", members.written.first()?.host));
        (members.barred.first().filter(|_| members.refusal.is_some()).map(barred))
            .or_else(|| members.unresolved.iter().find_map(failure))
            .or_else(|| late().filter(|_| is_late))
    }

    /// Has the names without an address looked up again, since a client wants one.
    pub(super) fn look_up_unresolved(&self) {
        self.members.load().unresolved.iter().for_each(|name| name.doubts.notify_one());
    }

    /// Whether the member can take this client at all, even as a last resort.
    pub fn may_dial(&self, member: &Member, client: IpAddr) -> bool {
        member.readiness().is_some()
            && (!self.spec.backend.transparent || member.endpoint.addr.can_be_dialled_from(client))
    }

    pub fn pick(
        &self,
        client: IpAddr,
        is_retry: bool,
        eligible: impl Fn(&Member) -> bool,
    ) -> Option<Arc<Endpoint>> {
        let members = self.members.load();
        let candidates =
            || members.list.iter().filter(|member| self.may_dial(member, client) && eligible(member));
        let count = candidates().count();
        // A retry takes no turn, or it would favour the failed endpoint's neighbour.
        let turn =
            || if is_retry { rand::random_range(0..count) } else { self.turn.fetch_add(1, Relaxed) % count };
        // Other workers may change who is eligible between two passes, hence the wrapping round.
        let from = |first| candidates().skip(first).chain(candidates().take(first));
        match self.spec.backend.balance {
            _ if count <= 1 => candidates().next(),
            Balance::RoundRobin => from(turn()).next(),
            Balance::LeastConnections => from(turn()).min_by_key(|member| member.endpoint.connections()),
            Balance::SourceHash => candidates().max_by_key(|member| affinity(client, &member.tls_addr)),
        }
        .map(|member| member.endpoint.clone())
    }
}

/// Rendezvous hashing: losing an endpoint moves only its own clients. The function is fixed, so
/// that replicas and later versions agree.
fn affinity(client: IpAddr, endpoint: &Address) -> u64 {
    let halves = |ip: IpAddr| match ip {
        IpAddr::V4(ip) => [0, ip.to_bits().into()],
        IpAddr::V6(ip) => [(ip.to_bits() >> 64) as u64, ip.to_bits() as u64],
    };
    let mix = |state: u64, word: u64| {
        let product = u128::from((state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15)) * 0xd134_2543_de82_ef95;
        (product >> 64) as u64 ^ product as u64
    };
    let client = halves(client).into_iter().fold(0, mix);
    match endpoint.as_ip() {
        Some(addr) => halves(addr.ip()).into_iter().chain([addr.port().into()]).fold(client, mix),
        None => endpoint.to_string().bytes().map(u64::from).fold(client, mix),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn affinity_spreads_neighbouring_clients_evenly() {
        let mut counts = [0; 4];
        for client in 0..4000u32 {
            let client = IpAddr::V4((0x0a00_0000 + client).into());
            let endpoint = |at: usize| Address::Ip(([127, 0, 0, 1], 9000 + at as u16).into());
            counts[(0..4).max_by_key(|&at| affinity(client, &endpoint(at))).unwrap()] += 1;
        }
        assert!(counts.iter().all(|count| (900..1100).contains(count)), "{counts:?}");
    }
}
