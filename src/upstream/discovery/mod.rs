//! Keeps each pool's endpoints up to date with the configuration and with DNS.

mod lookups;
mod pools;
mod state;

use std::collections::HashSet;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::{HashMap, HashMapExt};
use tokio::runtime::Handle;

use self::lookups::{inherited_as, refresh};
pub use self::pools::Pools;
use self::pools::key;
pub use self::state::InheritedAnswers;
use self::state::{Discovery, FollowedName, InheritedAnswer, NameKey};
use super::backend::{BackendState, Background};
use super::dns::DnsAnswer;
use super::endpoint::Endpoint;
use super::pool::Pool;
use super::registry::EndpointRegistry;
use crate::model::{Address, Backend, Destination, Endpoints, Kind, ListenAddr, ObjectId, Routing};
use crate::sys::task::locked;
use crate::telemetry::Stats;

pub struct Upstreams {
    state: Arc<Mutex<Discovery>>,
}

impl Upstreams {
    /// Lookups and checks run on `runtime`.
    pub fn new(stats: Arc<Stats>, nameservers: Vec<SocketAddr>, runtime: Handle) -> Self {
        let state = Discovery {
            nameservers,
            background: Arc::new(Background::new(runtime)),
            named_endpoints: EndpointRegistry::new(stats.clone()).into(),
            listeners: Vec::new(),
            written: Arc::default(),
            pools: HashMap::new(),
            endpoints: EndpointRegistry::new(stats),
            checks: HashMap::new(),
            resolver: None,
            names: HashMap::new(),
            by_name: None,
            guarded: Vec::new(),
            servers: Vec::new(),
            inherited: HashMap::new(),
            gathering: HashSet::new(),
            filled: Arc::default(),
            is_note_due: false,
        };
        Self { state: Arc::new(Mutex::new(state)) }
    }

    /// No name that a client chooses may lead to these addresses, as none may to an ingress's.
    pub fn with_own_servers(self, servers: Vec<ListenAddr>) -> Self {
        locked(&self.state).servers = servers;
        self
    }

    /// The pools being served, by backend and port.
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        let mut pools: Vec<_> = locked(&self.state).pools.values().cloned().collect();
        pools.sort_by_cached_key(|pool| (pool.spec.backend.id.clone(), pool.spec.http_port, pool.spec.port));
        pools
    }

    /// The endpoints with open connections, whether or not a pool still has them.
    pub fn endpoints_in_use(&self) -> Vec<Arc<Endpoint>> {
        let is_in_use = |endpoint: &Arc<Endpoint>| endpoint.connections() > 0;
        let state = locked(&self.state);
        state.endpoints.all().into_iter().chain(state.named_endpoints.all()).filter(is_in_use).collect()
    }

    /// Blocks until every name's first lookup has ended, or for `timeout`. Lookups must run on another thread.
    pub fn wait_for_first_lookups(&self, timeout: Duration) {
        let state = locked(&self.state);
        let filled = state.filled.clone();
        let is_resolving = |state: &mut Discovery| {
            state.is_note_due || state.pools.values().any(|pool| pool.members.load().resolving)
        };
        drop(filled.wait_timeout_while(state, timeout, is_resolving));
    }

    pub fn answers(&self) -> InheritedAnswers {
        let answer = |(key, name): (&NameKey, &FollowedName)| {
            let DnsAnswer { addresses, full_name, .. } = name.answer.clone()?;
            Some((inherited_as(key), InheritedAnswer { addresses, full_name }))
        };
        locked(&self.state).names.iter().filter_map(answer).collect()
    }

    /// The first load starts from these answers, so that it can serve while DNS is slow or down.
    pub fn inherit(&self, answers: InheritedAnswers) {
        locked(&self.state).inherited = answers;
    }

    /// The endpoint of a connection that another process has made. `pool` is any of its backend, if that is still served.
    pub(super) fn endpoint_in(&self, pool: Option<&Pool>, backend: &str, addr: &Address) -> Arc<Endpoint> {
        let state = &*locked(&self.state);
        match pool {
            Some(pool) if pool.is_by_name() => state.named_endpoints.get(&pool.state, addr),
            Some(pool) => state.endpoints.get(&pool.state, addr),
            None => {
                let settings = Backend::new(ObjectId::unscoped(Kind::DeploymentConfig, backend));
                state
                    .endpoints
                    .get(&Arc::new(BackendState::new(settings.into(), state.background.clone())), addr)
            }
        }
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
        let old = std::mem::take(&mut state.pools);
        let mut stale = Vec::new();
        state.written = endpoints;
        state.pools.reserve(old.len());
        // Many rules share a backend, and its address tells so without reading it.
        let mut seen = foldhash::HashSet::default();
        let is_new = |to: &&Destination| seen.insert((Arc::as_ptr(&to.backend), to.port, to.http_port));
        for destination in routing.destinations().filter(is_new) {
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
        state.guarded.clone_from(&routing.guarded);
        state.prepare_by_name();
        refresh(&self.state, state, &stale);
        Pools(state.pools.clone(), state.by_name.clone())
    }

    /// Changes endpoints in the pools that the table being served has, and says whether any did change.
    pub fn set_endpoints(&self, endpoints: Arc<Endpoints>) -> bool {
        let state = &mut *locked(&self.state);
        let stale: Vec<_> =
            state.pools.values().filter(|pool| !is_current(pool, &endpoints)).cloned().collect();
        state.written = endpoints;
        refresh(&self.state, state, &stale);
        !stale.is_empty()
    }
}

fn is_current(pool: &Pool, endpoints: &Endpoints) -> bool {
    pool.members.load().written == endpoints.of(&pool.spec.backend.id)
}
