//! Keeps each pool's endpoints up to date with the configuration and with DNS.

use std::collections::HashSet;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use foldhash::{HashMap, HashMapExt};
use tokio::runtime::Handle;

use super::backend::Background;
use super::dns::Dns;
use super::endpoint::Endpoint;
use super::health::{self, Check};
use super::pool::{Member, Members, Pool};
use super::selection::WeightedBackend;
use crate::model::address::{Host, ListenAddr};
use crate::model::{Backend, Destination, Endpoints, ObjectId, Routing};
use crate::sys::task::{Task, locked};
use crate::telemetry::Stats;
use crate::telemetry::log::throttled;

type PoolKey = (ObjectId, Option<u16>);

pub struct Upstreams {
    state: Arc<Mutex<State>>,
    dns: Arc<Dns>,
}

struct State {
    background: Arc<Background>,
    stats: Arc<Stats>,
    listeners: Vec<ListenAddr>,
    written: Arc<Endpoints>,
    pools: HashMap<PoolKey, Arc<Pool>>,
    /// An endpoint lives on, with all that is known of it, while a pool or a connection has it.
    endpoints: HashMap<(ObjectId, SocketAddr), Weak<Endpoint>>,
    checks: HashMap<(ObjectId, SocketAddr), Weak<Check>>,
    names: HashMap<Box<str>, Name>,
}

struct Name {
    /// `None` until the first lookup ends.
    addresses: Option<Vec<IpAddr>>,
    users: Vec<Arc<Pool>>,
    _refresh: Task,
}

/// The pools of the configuration last given to [`Upstreams::pools_for`].
pub struct Pools(HashMap<PoolKey, Arc<Pool>>);

impl Pools {
    pub fn backends(&self, destinations: &[Destination]) -> Box<[WeightedBackend]> {
        let weighted = |destination: &Destination| {
            Some(WeightedBackend {
                pool: self.0.get(&key(destination))?.clone(),
                weight: destination.weight,
                taken: 0.into(),
            })
        };
        destinations.iter().filter_map(weighted).collect()
    }

    /// Whether [`Self::backends`] would give these very pools and weights.
    pub fn would_give(&self, destinations: &[Destination], backends: &[WeightedBackend]) -> bool {
        let is_same = |(wanted, had): (&Destination, &WeightedBackend)| {
            wanted.weight == had.weight
                && self.0.get(&key(wanted)).is_some_and(|pool| Arc::ptr_eq(pool, &had.pool))
        };
        destinations.len() == backends.len() && destinations.iter().zip(backends).all(is_same)
    }
}

impl Upstreams {
    /// Lookups and checks run on `runtime`.
    pub fn new(stats: Arc<Stats>, nameservers: Vec<SocketAddr>, runtime: Handle) -> Self {
        let state = State {
            background: Arc::new(Background::new(runtime)),
            stats,
            listeners: Vec::new(),
            written: Arc::default(),
            pools: HashMap::new(),
            endpoints: HashMap::new(),
            checks: HashMap::new(),
            names: HashMap::new(),
        };
        Self { state: Arc::new(Mutex::new(state)), dns: Arc::new(Dns::new(nameservers)) }
    }

    /// The pools being served, by backend and port.
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        let mut pools: Vec<_> = locked(&self.state).pools.values().cloned().collect();
        pools.sort_by(|a, b| (&a.spec.backend.id, a.spec.port).cmp(&(&b.spec.backend.id, b.spec.port)));
        pools
    }

    /// The endpoints as the configuration being served has them.
    pub fn endpoints(&self) -> Arc<Endpoints> {
        locked(&self.state).written.clone()
    }

    /// The pools for a new table. A backend that has changed gets a new one, so that the old table never
    /// leads to endpoints that were meant for the new routes.
    pub fn pools_for(&self, routing: &Routing, endpoints: Arc<Endpoints>) -> Pools {
        let state = &mut *locked(&self.state);
        let listeners_moved =
            std::mem::replace(&mut state.listeners, routing.listen_addrs()) != state.listeners;
        let (old, mut stale) = (std::mem::take(&mut state.pools), Vec::new());
        state.written = endpoints;
        state.pools.reserve(old.len());
        for destination in routing.destinations() {
            let Entry::Vacant(slot) = state.pools.entry(key(destination)) else { continue };
            let old = old.get(slot.key());
            let kept = old
                .filter(|pool| pool.spec.backend == destination.backend && is_current(pool, &state.written));
            let pool = kept.cloned().unwrap_or_else(|| {
                let turn = old.map_or(0, |pool| pool.turn.load(Relaxed));
                Arc::new(Pool::new(destination.clone(), turn, &state.background))
            });
            if kept.is_none() || listeners_moved {
                stale.push(pool.clone());
            }
            slot.insert(pool);
        }
        self.refresh(state, &stale);
        Pools(state.pools.clone())
    }

    /// Changes endpoints in the pools that the table being served has, and says whether any did change.
    pub fn set_endpoints(&self, endpoints: Arc<Endpoints>) -> bool {
        let state = &mut *locked(&self.state);
        let stale: Vec<_> =
            state.pools.values().filter(|pool| !is_current(pool, &endpoints)).cloned().collect();
        state.written = endpoints;
        self.refresh(state, &stale);
        !stale.is_empty()
    }

    /// Looks up the names that are now in use and no others, and fills the `stale` pools.
    fn refresh(&self, state: &mut State, stale: &[Arc<Pool>]) {
        for name in state.names.values_mut() {
            name.users.clear();
        }
        for ((backend, _), pool) in &state.pools {
            for endpoint in state.written.of(backend).iter() {
                if let Host::Name(name) = &endpoint.host {
                    let known = state
                        .names
                        .entry(name.clone())
                        .or_insert_with(|| self.follow(name, &state.background.runtime));
                    known.users.push(pool.clone());
                }
            }
        }
        state.names.retain(|_, name| !name.users.is_empty());
        for pool in stale {
            state.fill(pool);
        }
        state.forget_the_gone();
    }

    fn follow(&self, name: &str, runtime: &Handle) -> Name {
        let (name, dns, state) = (Box::<str>::from(name), self.dns.clone(), Arc::downgrade(&self.state));
        let refresh = runtime.spawn(async move {
            let learn = |addresses| {
                if let Some(state) = state.upgrade() {
                    locked(&state).learn(&name, addresses);
                }
            };
            dns.follow(&name, learn).await;
        });
        Name { addresses: None, users: Vec::new(), _refresh: refresh.into() }
    }
}

impl State {
    fn learn(&mut self, name: &str, addresses: Vec<IpAddr>) {
        let Some(known) = self.names.get_mut(name) else { return };
        known.addresses = Some(addresses);
        for pool in known.users.clone() {
            self.fill(&pool);
        }
        self.forget_the_gone();
    }

    /// Only when a map is about to grow, so that many changes don't each walk it.
    fn forget_the_gone(&mut self) {
        if self.endpoints.len() > self.endpoints.capacity() / 4 * 3 {
            self.endpoints.retain(|_, endpoint| endpoint.strong_count() > 0);
            self.checks.retain(|_, check| check.strong_count() > 0);
            self.endpoints.reserve(self.endpoints.len());
        }
    }

    fn fill(&mut self, pool: &Pool) {
        let backend = &pool.spec.backend.id;
        let written = self.written.of(backend);
        let mut members = Members { written: written.clone(), ..Members::default() };
        let mut seen = HashSet::new();
        for (origin, target) in pool.spec.targets(&written).enumerate() {
            let ips = match &target.host {
                Host::Ip(ip) => Some(vec![*ip]),
                Host::Name(name) => self.names.get(name).and_then(|name| name.addresses.clone()),
            };
            members.resolving |= ips.is_none();
            members.unresolved.extend(ips.as_ref().is_none_or(Vec::is_empty).then(|| target.clone()));
            for addr in ips.into_iter().flatten().map(|ip| SocketAddr::new(ip.to_canonical(), target.port)) {
                if self.listeners.iter().any(|listener| listener.is_reached_by(addr)) {
                    let deployment_config = backend;
                    throttled!(warn, %deployment_config, %target, endpoint = %addr, "refusing an endpoint that is the gateway's own listener");
                } else if seen.insert(addr) {
                    let endpoint = self.endpoint(pool, addr);
                    let check = self.check(&pool.spec.backend, &endpoint);
                    members.list.push(Member::new(pool, endpoint, check, origin));
                }
            }
        }
        pool.members.store(Arc::new(members));
    }

    /// A check whose settings change starts from the verdict of the one before.
    fn check(&mut self, backend: &Backend, endpoint: &Arc<Endpoint>) -> Option<Arc<Check>> {
        let spec = health::Spec {
            backend: backend.id.clone(),
            check: backend.health_check.clone()?,
            proxy: backend.proxy_protocol,
        };
        let slot = self.checks.entry((backend.id.clone(), endpoint.addr)).or_default();
        let check = match slot.upgrade() {
            Some(check) if check.spec == spec => check,
            old => Arc::new(Check::start(
                endpoint.clone(),
                spec,
                old.is_none_or(|old| old.is_healthy()),
                &self.background,
            )),
        };
        *slot = Arc::downgrade(&check);
        Some(check)
    }

    fn endpoint(&mut self, pool: &Pool, addr: SocketAddr) -> Arc<Endpoint> {
        let backend = &pool.spec.backend.id;
        let slot = self.endpoints.entry((backend.clone(), addr)).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let endpoint = Arc::new(Endpoint::new(addr, self.stats.backend(backend), pool.state.clone()));
            *slot = Arc::downgrade(&endpoint);
            endpoint
        })
    }
}

fn is_current(pool: &Pool, endpoints: &Endpoints) -> bool {
    pool.members.load().written == endpoints.of(&pool.spec.backend.id)
}

fn key(destination: &Destination) -> PoolKey {
    (destination.backend.id.clone(), destination.port)
}
