//! Keeps each pool's endpoints up to date with the configuration and with DNS.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::runtime::Handle;

use super::endpoint::Endpoint;
use super::pool::{Members, Pool};
use super::selection::Share;
use crate::address::{Host, ListenAddr};
use crate::model::{Destination, Identity, Model};
use crate::task::{Task, locked};
use crate::telemetry::Stats;
use crate::telemetry::log::throttled;
use crate::text::Shown;

type PoolKey = (Identity, Option<u16>);

pub struct Upstreams {
    state: Arc<Mutex<State>>,
    runtime: Handle,
}

struct State {
    stats: Arc<Stats>,
    listeners: Vec<ListenAddr>,
    pools: HashMap<PoolKey, Arc<Pool>>,
    /// An endpoint lives on, with all that is known of it, while a pool or a connection has it.
    endpoints: HashMap<(Identity, SocketAddr), Weak<Endpoint>>,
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
    pub fn shares(&self, destinations: &[Destination]) -> Box<[Share]> {
        let share = |destination| {
            Some(Share { pool: self.0.get(&key(destination))?.clone(), weight: destination.weight })
        };
        destinations.iter().filter_map(share).collect()
    }
}

impl Upstreams {
    /// Lookups run on `runtime`.
    pub fn new(stats: Arc<Stats>, runtime: Handle) -> Self {
        let state = State {
            stats,
            listeners: Vec::new(),
            pools: HashMap::new(),
            endpoints: HashMap::new(),
            names: HashMap::new(),
        };
        Self { state: Arc::new(Mutex::new(state)), runtime }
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
            let pool = match old.get(&key(destination)) {
                Some(pool) if pool.spec.backend == destination.backend => pool.clone(),
                old => Arc::new(Pool {
                    spec: destination.clone(),
                    members: Default::default(),
                    turn: AtomicUsize::new(old.map_or(0, |pool| pool.turn.load(Relaxed))),
                }),
            };
            for endpoint in &destination.backend.endpoints {
                if let Host::Name(name) = &endpoint.host {
                    state
                        .names
                        .entry(name.clone())
                        .or_insert_with(|| self.follow(name))
                        .users
                        .push(pool.clone());
                }
            }
            state.fill(&pool);
            state.pools.insert(key(destination), pool);
        }
        state.names.retain(|_, name| !name.users.is_empty());
        state.endpoints.retain(|_, endpoint| endpoint.strong_count() > 0);
        Pools(state.pools.clone())
    }

    fn follow(&self, name: &str) -> Name {
        let (name, state) = (Box::<str>::from(name), Arc::downgrade(&self.state));
        let refresh = self.runtime.spawn(async move {
            loop {
                let answer = tokio::net::lookup_host((&*name, 0))
                    .await
                    .map(|found| found.map(|addr| addr.ip()).collect());
                let answer = answer
                    .inspect_err(|error| throttled!(warn, %name, %error, "can't resolve an endpoint"))
                    .ok();
                let pause = Duration::from_secs(if answer.is_some() { 10 } else { 1 });
                let Some(state) = state.upgrade() else { return };
                locked(&state).learn(&name, answer);
                tokio::time::sleep(pause).await;
            }
        });
        Name { addresses: None, users: Vec::new(), _refresh: refresh.into() }
    }
}

impl State {
    /// A failed lookup, `None`, keeps the last answer.
    fn learn(&mut self, name: &str, answer: Option<Vec<IpAddr>>) {
        let Some(known) = self.names.get_mut(name) else { return };
        let mut answer = answer.or(known.addresses.clone()).unwrap_or_default();
        answer.sort();
        if known.addresses.as_ref() != Some(&answer) {
            known.addresses = Some(answer);
            known.users.clone().iter().for_each(|pool| self.fill(pool));
        }
    }

    fn fill(&mut self, pool: &Pool) {
        let backend = &pool.spec.backend.id;
        let mut members = Members::default();
        let mut seen = HashSet::new();
        for target in pool.spec.targets() {
            let ips = match &target.host {
                Host::Ip(ip) => Some(vec![*ip]),
                Host::Name(name) => self.names.get(name).and_then(|name| name.addresses.clone()),
            };
            members.resolving |= ips.is_none();
            for addr in ips.into_iter().flatten().map(|ip| SocketAddr::new(ip.to_canonical(), target.port)) {
                if self.listeners.iter().any(|listener| listener.is_reached_by(addr)) {
                    let deployment_config = Shown(&backend.name);
                    throttled!(warn, %deployment_config, %target, endpoint = %addr, "refusing an endpoint that is the gateway's own listener");
                } else if seen.insert(addr) {
                    members.endpoints.push(self.endpoint(backend, addr));
                }
            }
        }
        pool.members.store(Arc::new(members));
    }

    fn endpoint(&mut self, backend: &Identity, addr: SocketAddr) -> Arc<Endpoint> {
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
