//! All that is known of the declared endpoints, and the filling of a pool from it.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, Weak};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use super::pools::{PoolKey, key};
use crate::model::{
    Address, DnsSettings, Endpoints, GuardedDestination, Host, ListenAddr, Locality, ObjectId, Target,
    unmapped,
};
use crate::sys::task::Task;
use crate::telemetry::log::throttled;
use crate::upstream::backend::{BackendState, Background};
use crate::upstream::by_name::{GuardedServers, NamedPools};
use crate::upstream::dns::{DnsAnswer, Resolver};
use crate::upstream::endpoint::Failure;
use crate::upstream::health::{Check, CheckConfig};
use crate::upstream::pool::{Member, Members, Pool, Unresolved};
use crate::upstream::registry::EndpointRegistry;

/// The DNS answers that pass to the next process in an upgrade, by each name as it is written.
pub type InheritedAnswers = HashMap<String, InheritedAnswer>;

/// A message of hand-over format 1, so its fields can't change.
#[derive(Serialize, Deserialize)]
pub struct InheritedAnswer {
    pub addresses: Vec<SocketAddr>,
    pub full_name: Option<String>,
}

/// A host, and how it is looked up.
pub type NameKey = (Host, DnsSettings);

pub struct Discovery {
    pub nameservers: Vec<SocketAddr>,
    pub background: Arc<Background>,
    pub listeners: Vec<ListenAddr>,
    pub written: Arc<Endpoints>,
    pub pools: HashMap<PoolKey, Arc<Pool>>,
    pub endpoints: EndpointRegistry,
    pub checks: HashMap<(ObjectId, Address), Weak<Check>>,
    /// It runs only while there are names, so that a configuration of plain addresses pays nothing.
    pub resolver: Option<Arc<Resolver>>,
    pub names: HashMap<NameKey, FollowedName>,
    /// It runs only while there is a backend by name, and `guarded` is empty otherwise.
    pub by_name: Option<Arc<NamedPools>>,
    pub guarded: Vec<GuardedDestination>,
    /// Those that clients' names have led to. They outlive `by_name`, as their connections do.
    pub named_endpoints: Arc<EndpointRegistry>,
    /// The addresses of the admin, metrics, challenge and webhook servers.
    pub servers: Vec<ListenAddr>,
    /// The answers that the process before this one had, until the first load has taken them.
    pub inherited: InheritedAnswers,
    /// The pools that are gathering answers, and are about to be filled.
    pub gathering: HashSet<PoolKey>,
    /// Notified whenever a pool has been filled.
    pub filled: Arc<Condvar>,
    /// Some pools have been filled, and [`Self::note_filled`] is about to follow them all at once.
    pub is_note_due: bool,
}

/// A host whose addresses are looked up.
pub struct FollowedName {
    /// `None` until the first lookup ends.
    pub answer: Option<DnsAnswer>,
    pub failure: Arc<Mutex<Option<Failure>>>,
    /// Notified when a connect to one of its addresses fails.
    pub doubts: Arc<Notify>,
    pub users: Vec<Arc<Pool>>,
    /// The backend whose share of the budget the lookups use.
    pub owner: watch::Sender<ObjectId>,
    pub _refresh: Task,
}

impl Discovery {
    /// Starts or stops what backends by name share.
    pub fn prepare_by_name(&mut self) {
        let mut served = self.pools.values().map(Arc::as_ref).filter(|pool| pool.is_by_name()).peekable();
        if served.peek().is_none() {
            self.by_name = None;
            return;
        }
        let names = self.by_name.get_or_insert_with(|| {
            let endpoints = self.named_endpoints.clone();
            NamedPools::start(self.nameservers.clone(), &self.background.runtime, endpoints).into()
        });
        names.follow_reload(served, [&self.listeners[..], &self.servers].concat());
    }

    pub fn note_filled(&mut self) {
        if let Some(names) = &self.by_name {
            let mut servers = GuardedServers::default();
            for guarded in &self.guarded {
                self.pools
                    .get(&key(&guarded.destination))
                    .into_iter()
                    .for_each(|pool| servers.add(guarded, pool, &self.written));
            }
            names.guarded.store(servers.into());
        }
        self.filled.notify_all();
        self.prune();
    }

    /// Drops dead entries only when the map is about to grow, so that many changes don't each walk it.
    fn prune(&mut self) {
        if self.checks.len() > self.checks.capacity() / 4 * 3 {
            self.checks.retain(|_, check| check.strong_count() > 0);
            self.checks.reserve(self.checks.len());
        }
    }

    pub fn fill(&mut self, pool: &Pool, locality: &mut Locality) {
        let backend = &pool.spec.backend;
        let written = self.written.of(&backend.id);
        let mut members = Members { written: written.clone(), ..Members::default() };
        if pool.is_by_name() {
            return pool.fill(members);
        }
        members.list.reserve_exact(written.len());
        let mut seen = HashSet::new();
        let mut drained = HashSet::new();
        for (origin, target) in pool.spec.targets(&written).enumerate() {
            let name_key = (target.host.clone(), backend.dns.clone());
            let mut addresses = self.addresses_of(&target, &name_key);
            addresses.retain(|addr| addr.as_ip().is_none_or(|addr| backend.dns.takes(addr.ip())));
            for tls_addr in &addresses {
                if backend.drains(&written[origin], tls_addr.as_ip().map(|addr| addr.ip()), target.port) {
                    drained.insert(tls_addr.clone());
                }
                let Some(addr) = tls_addr.at_port(pool.spec.http_port) else { continue };
                if addr
                    .as_ip()
                    .is_some_and(|addr| self.listeners.iter().any(|own| own.is_reached_by(addr, locality)))
                {
                    let deployment_config = &backend.id;
                    throttled!(warn, %deployment_config, %target, endpoint = %addr, "refusing an endpoint that is the gateway's own listener");
                } else if seen.insert(tls_addr.clone()) {
                    let endpoint = self.endpoints.get(&pool.state, &addr);
                    if let Some(name) = self.names.get(&name_key) {
                        endpoint.set_name(&target.host, &name.doubts);
                    }
                    let check = self.check(&pool.state, tls_addr);
                    members.list.push(Member::new(pool, endpoint, check, origin, tls_addr.clone()));
                }
            }
            if addresses.is_empty() && target.host.is_looked_up() {
                let name = self.names.get(&name_key);
                let answer = name.and_then(|name| name.answer.as_ref());
                members.resolving |= answer.is_none();
                members.is_in_doubt |= answer.is_some_and(|answer| answer.is_in_doubt);
                let failure = name.map(|name| name.failure.clone()).unwrap_or_default();
                let doubts = name.map(|name| name.doubts.clone()).unwrap_or_default();
                members.unresolved.push(Unresolved { target, failure, doubts });
            }
        }
        // Several endpoints may lead to one address, and to drain any of them drains it.
        for member in &mut members.list {
            member.is_draining = drained.contains(&member.tls_addr);
        }
        pool.fill(members);
    }

    /// Empty for a name that has no address at present.
    fn addresses_of(&self, target: &Target, name: &NameKey) -> Vec<Address> {
        if let Some(address) = target.address() {
            return vec![address];
        }
        let answer = self.names.get(name).and_then(|name| name.answer.as_ref());
        let found = answer.iter().flat_map(|answer| &answer.addresses);
        found.filter_map(|&addr| Address::Ip(unmapped(addr)).at_port(Some(target.port))).collect()
    }

    fn check(&mut self, state: &Arc<BackendState>, addr: &Address) -> Option<Arc<Check>> {
        let backend = &state.settings;
        let check = backend.health_check.as_deref()?.clone();
        let proxy = backend.proxy_protocol.filter(|_| check.proxy_protocol);
        let config = CheckConfig { backend: backend.id.clone(), check, proxy };
        let endpoint = self.endpoints.get(state, addr);
        let slot = self.checks.entry((backend.id.clone(), addr.clone())).or_default();
        let check = match slot.upgrade() {
            Some(check) if check.config == config => check,
            old => Arc::new(Check::start(endpoint, config, old.as_deref(), &self.background)),
        };
        *slot = Arc::downgrade(&check);
        Some(check)
    }
}
