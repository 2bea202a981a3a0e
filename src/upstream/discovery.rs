//! Keeps each pool's endpoints up to date with the configuration and with DNS.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use tokio::runtime::Handle;

use super::dns::Dns;
use super::endpoint::Endpoint;
use super::health::{self, Check};
use super::pool::{Member, Members, Pool};
use super::selection::WeightedBackend;
use crate::model::address::{Host, ListenAddr};
use crate::model::{Backend, Destination, Model, ObjectId};
use crate::sys::task::{Task, locked};
use crate::telemetry::Stats;
use crate::telemetry::log::throttled;

type PoolKey = (ObjectId, Option<u16>);

pub struct Upstreams {
    state: Arc<Mutex<State>>,
    dns: Arc<Dns>,
}

struct State {
    runtime: Handle,
    stats: Arc<Stats>,
    listeners: Vec<ListenAddr>,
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

/// The pools of the configuration last given to [`Upstreams::update`].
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
}

impl Upstreams {
    /// Lookups and checks run on `runtime`.
    pub fn new(stats: Arc<Stats>, nameservers: Vec<SocketAddr>, runtime: Handle) -> Self {
        let state = State {
            runtime,
            stats,
            listeners: Vec::new(),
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

    pub fn update(&self, model: &Model) -> Pools {
        let state = &mut *locked(&self.state);
        state.listeners = model.listen_addrs();
        state.names.values_mut().for_each(|name| name.users.clear());
        let old = std::mem::take(&mut state.pools);
        for destination in model.destinations() {
            if state.pools.contains_key(&key(destination)) {
                continue;
            }
            let written = model.endpoints.of(&destination.backend.id);
            let pool = match old.get(&key(destination)) {
                Some(pool)
                    if pool.spec.backend == destination.backend && pool.members.load().written == written =>
                {
                    pool.clone()
                }
                old => Arc::new(Pool {
                    spec: destination.clone(),
                    members: Arc::new(Members { written: written.clone(), ..Members::default() }).into(),
                    turn: AtomicUsize::new(old.map_or(0, |pool| pool.turn.load(Relaxed))),
                }),
            };
            for endpoint in written.iter() {
                if let Host::Name(name) = &endpoint.host {
                    state
                        .names
                        .entry(name.clone())
                        .or_insert_with(|| self.follow(name, &state.runtime))
                        .users
                        .push(pool.clone());
                }
            }
            state.fill(&pool);
            state.pools.insert(key(destination), pool);
        }
        state.names.retain(|_, name| !name.users.is_empty());
        state.forget_the_gone();
        Pools(state.pools.clone())
    }

    fn follow(&self, name: &str, runtime: &Handle) -> Name {
        let (name, dns, state) = (Box::<str>::from(name), self.dns.clone(), Arc::downgrade(&self.state));
        let refresh = runtime.spawn(async move {
            dns.follow(&name, |addresses| {
                state.upgrade().into_iter().for_each(|state| locked(&state).learn(&name, addresses.clone()))
            })
            .await;
        });
        Name { addresses: None, users: Vec::new(), _refresh: refresh.into() }
    }
}

impl State {
    fn learn(&mut self, name: &str, addresses: Vec<IpAddr>) {
        let Some(known) = self.names.get_mut(name) else { return };
        known.addresses = Some(addresses);
        known.users.clone().iter().for_each(|pool| self.fill(pool));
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
        let written = pool.members.load().written.clone();
        let mut members = Members { written: written.clone(), ..Members::default() };
        let mut seen = HashSet::new();
        for target in pool.spec.targets(&written) {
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
                    let endpoint = self.endpoint(backend, addr);
                    members.list.push(Member { check: self.check(&pool.spec.backend, &endpoint), endpoint });
                }
            }
        }
        pool.members.store(Arc::new(members));
    }

    /// A check whose settings change starts from the verdict of the one before.
    fn check(&mut self, backend: &Backend, endpoint: &Arc<Endpoint>) -> Option<Arc<Check>> {
        let spec = health::Spec { check: backend.health_check.clone()?, proxy: backend.proxy_protocol };
        let slot = self.checks.entry((backend.id.clone(), endpoint.addr)).or_default();
        let check = match slot.upgrade() {
            Some(check) if check.spec == spec => check,
            old => Arc::new(Check::start(
                endpoint.clone(),
                spec,
                old.is_none_or(|old| old.is_healthy()),
                &self.runtime,
            )),
        };
        *slot = Arc::downgrade(&check);
        Some(check)
    }

    fn endpoint(&mut self, backend: &ObjectId, addr: SocketAddr) -> Arc<Endpoint> {
        let slot = self.endpoints.entry((backend.clone(), addr)).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let endpoint = Arc::new(Endpoint::new(addr, self.stats.backend(backend)));
            *slot = Arc::downgrade(&endpoint);
            endpoint
        })
    }
}

fn key(destination: &Destination) -> PoolKey {
    (destination.backend.id.clone(), destination.port)
}
