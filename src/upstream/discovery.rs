//! Keeps each pool's endpoints up to date with the configuration and with DNS.

use std::collections::HashSet;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use foldhash::{HashMap, HashMapExt};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use super::backend::{BackendState, Background};
use super::by_name::{self, GuardedServers, NamedPools};
use super::dns::{self, DnsAnswer, NameUpdate, Resolver};
use super::endpoint::{Endpoint, Failure};
use super::health::{Check, CheckConfig};
use super::pool::{Member, Members, Pool, Unresolved};
use super::selection::WeightedBackend;
use super::target::DialTarget;
use crate::model::{
    ActionTarget, Address, Backend, Destination, DnsSettings, Endpoints, Family, GuardedDestination, Host,
    Kind, ListenAddr, ObjectId, Routing, Target, unmapped,
};
use crate::sys::task::{Task, locked};
use crate::telemetry::Stats;
use crate::telemetry::log::throttled;

/// Filling a pool walks all its endpoints. So it gathers answers for this long for each of them first, which keeps
/// the cost of many names linear.
const GATHER_PER_ENDPOINT: Duration = Duration::from_micros(100);

/// The DNS answers that pass to the next process in an upgrade, by each name as it is written.
pub type InheritedAnswers = HashMap<String, InheritedAnswer>;

/// A message of hand-over format 1, so its fields can't change.
#[derive(Serialize, Deserialize)]
pub struct InheritedAnswer {
    addresses: Vec<SocketAddr>,
    full_name: Option<String>,
}

type PoolKey = (ObjectId, Option<u16>, Option<u16>);

/// A host, and how it is looked up.
type NameKey = (Host, DnsSettings);

pub struct Upstreams {
    state: Arc<Mutex<Discovery>>,
}

struct Discovery {
    nameservers: Vec<SocketAddr>,
    background: Arc<Background>,
    stats: Arc<Stats>,
    listeners: Vec<ListenAddr>,
    written: Arc<Endpoints>,
    pools: HashMap<PoolKey, Arc<Pool>>,
    /// An endpoint lives on, with all that is known of it, while a pool or a connection has it.
    endpoints: HashMap<(ObjectId, Arc<str>, Address), Weak<Endpoint>>,
    checks: HashMap<(ObjectId, Address), Weak<Check>>,
    /// It runs only while there are names, so that a configuration of plain addresses pays nothing.
    resolver: Option<Arc<Resolver>>,
    names: HashMap<NameKey, FollowedName>,
    /// It runs only while there is a backend by name, and `guarded` is empty otherwise.
    by_name: Option<Arc<NamedPools>>,
    guarded: Vec<GuardedDestination>,
    /// The addresses of the admin, metrics and challenge servers.
    servers: Vec<ListenAddr>,
    /// The answers that the process before this one had, until the first load has taken them.
    inherited: InheritedAnswers,
    /// The pools that are gathering answers, and are about to be filled.
    gathering: HashSet<PoolKey>,
    /// Notified whenever a pool has been filled.
    filled: Arc<Condvar>,
}

/// A host whose addresses are looked up.
struct FollowedName {
    /// `None` until the first lookup ends.
    answer: Option<DnsAnswer>,
    failure: Arc<Mutex<Option<Failure>>>,
    /// Notified when a connect to one of its addresses fails.
    doubts: Arc<Notify>,
    users: Vec<Arc<Pool>>,
    /// The backend whose share of the budget the lookups use.
    owner: watch::Sender<ObjectId>,
    _refresh: Task,
}

/// The pools of the configuration last given to [`Upstreams::pools_for`].
pub struct Pools(HashMap<PoolKey, Arc<Pool>>, Option<Arc<NamedPools>>);

impl Pools {
    pub fn target(&self, target: &ActionTarget) -> DialTarget {
        let weighted = |destination: &Destination| {
            Some(WeightedBackend {
                pool: self.0.get(&key(destination))?.clone(),
                weight: destination.weight,
                role: destination.role,
                taken: 0.into(),
            })
        };
        let ActionTarget::Destinations(all) = target else { return DialTarget::Refuse };
        let backends = all.iter().filter_map(weighted).collect();
        match self.1.clone().filter(|_| all.iter().any(|to| to.backend.by_name.is_some())) {
            Some(names) => DialTarget::ByName(Box::new((backends, names))),
            None => DialTarget::Pools(backends),
        }
    }

    /// Whether [`Self::target`] would give these very pools and weights.
    pub fn would_give(&self, target: &ActionTarget, compiled: &DialTarget) -> bool {
        let refuses = matches!(compiled, DialTarget::Refuse);
        let ActionTarget::Destinations(destinations) = target else { return refuses };
        let backends = compiled.backends();
        let is_same = |(wanted, had): (&Destination, &WeightedBackend)| {
            (wanted.weight, wanted.role) == (had.weight, had.role)
                && self.0.get(&key(wanted)).is_some_and(|pool| Arc::ptr_eq(pool, &had.pool))
        };
        !refuses && destinations.len() == backends.len() && destinations.iter().zip(backends).all(is_same)
    }
}

impl Upstreams {
    /// Lookups and checks run on `runtime`.
    pub fn new(stats: Arc<Stats>, nameservers: Vec<SocketAddr>, runtime: Handle) -> Self {
        let state = Discovery {
            nameservers,
            background: Arc::new(Background::new(runtime)),
            stats,
            listeners: Vec::new(),
            written: Arc::default(),
            pools: HashMap::new(),
            endpoints: HashMap::new(),
            checks: HashMap::new(),
            resolver: None,
            names: HashMap::new(),
            by_name: None,
            guarded: Vec::new(),
            servers: Vec::new(),
            inherited: HashMap::new(),
            gathering: HashSet::new(),
            filled: Arc::default(),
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
        let by_name = state.by_name.iter().flat_map(|names| names.endpoints());
        state.endpoints.values().filter_map(Weak::upgrade).chain(by_name).filter(is_in_use).collect()
    }

    /// Blocks until every name's first lookup has ended, or for `timeout`. Lookups must run on another thread.
    pub fn wait_for_first_lookups(&self, timeout: Duration) {
        let state = locked(&self.state);
        let filled = state.filled.clone();
        let is_resolving =
            |state: &mut Discovery| state.pools.values().any(|pool| pool.members.load().resolving);
        drop(filled.wait_timeout_while(state, timeout, is_resolving));
    }

    pub fn answers(&self) -> InheritedAnswers {
        let answer = |(key, name): (&NameKey, &FollowedName)| {
            let DnsAnswer { addresses, full_name } = name.answer.clone()?;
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
        let state = &mut *locked(&self.state);
        match (pool, &state.by_name) {
            (Some(pool), Some(names)) if pool.is_by_name() => names.endpoint(pool, addr),
            (Some(pool), _) => state.endpoint(&pool.state, addr),
            (None, _) => {
                let settings = Backend::new(ObjectId::unscoped(Kind::DeploymentConfig, backend));
                state.endpoint(&Arc::new(BackendState::new(settings.into(), state.background.clone())), addr)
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
        state.guarded.clone_from(&routing.guarded);
        state.prepare_by_name();
        self.refresh(state, &stale);
        Pools(state.pools.clone(), state.by_name.clone())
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
    fn refresh(&self, state: &mut Discovery, stale: &[Arc<Pool>]) {
        for name in state.names.values_mut() {
            name.users.clear();
        }
        let mut names_by_tenant = HashMap::<_, usize>::new();
        for ((backend, ..), pool) in &state.pools {
            let written = state.written.of(backend);
            for endpoint in written.iter().filter(|endpoint| endpoint.host.is_looked_up()) {
                let key = (endpoint.host.clone(), pool.spec.backend.dns.clone());
                let known = state.names.entry(key).or_insert_with_key(|key| {
                    let start =
                        || Arc::new(Resolver::start(state.nameservers.clone(), &state.background.runtime));
                    let resolver = state.resolver.get_or_insert_with(start).clone();
                    let inherited = state.inherited.remove(&inherited_as(key));
                    self.follow(key.clone(), inherited, backend, resolver, state.background.clone())
                });
                known.users.push(pool.clone());
                *names_by_tenant.entry(backend.scope().values()).or_default() += 1;
            }
        }
        state.inherited = HashMap::new();
        state.names.retain(|_, name| !name.users.is_empty());
        state.resolver.take_if(|_| state.names.is_empty());
        // A name that several backends share waits in the shortest queue, so that none delays the others.
        for name in state.names.values() {
            let users = name.users.iter().map(|pool| &pool.spec.backend.id);
            let lightest = users.min_by_key(|&backend| {
                let of_tenant = names_by_tenant.get(&backend.scope().values()).copied();
                (of_tenant, state.written.of(backend).len(), backend)
            });
            if let Some(owner) = lightest.filter(|&owner| *owner != *name.owner.borrow()) {
                name.owner.send_replace(owner.clone());
            }
        }
        for pool in stale {
            state.fill(pool);
        }
        state.note_filled();
    }

    fn follow(
        &self,
        key: NameKey,
        inherited: Option<InheritedAnswer>,
        backend: &ObjectId,
        resolver: Arc<Resolver>,
        background: Arc<Background>,
    ) -> FollowedName {
        let answer =
            inherited.map(|InheritedAnswer { addresses, full_name }| DnsAnswer { addresses, full_name });
        let first = answer.clone().unwrap_or_default();
        let state = Arc::downgrade(&self.state);
        let (owner, current_owner) = watch::channel(backend.clone());
        let failure = Arc::new(Mutex::new(None));
        let last_failure = failure.clone();
        let doubts = Arc::new(Notify::new());
        let doubted = doubts.clone();
        let refresh = background.runtime.clone().spawn(async move {
            let report = |update| match update {
                NameUpdate::Answer(answer) => learn(&state, &key, answer),
                NameUpdate::Failed(cause) => *locked(&last_failure) = Some(Failure::now(cause)),
            };
            dns::follow(&resolver, &key, first, &background.lookups, current_owner, &doubted, report).await;
        });
        FollowedName { answer, failure, doubts, users: Vec::new(), owner, _refresh: refresh.into() }
    }
}

fn learn(shared: &Weak<Mutex<Discovery>>, name: &NameKey, answer: DnsAnswer) {
    let Some(state) = shared.upgrade() else { return };
    let state = &mut *locked(&state);
    let Some(name) = state.names.get_mut(name) else { return };
    name.answer = Some(answer);
    for pool in &name.users {
        if state.gathering.insert(key(&pool.spec)) {
            let pause = GATHER_PER_ENDPOINT * pool.members.load().written.len() as u32;
            state.background.runtime.spawn(fill_after(pause, shared.clone(), key(&pool.spec)));
        }
    }
}

/// Fills the pool that is served by then. One that a reload has replaced keeps the endpoints that it had.
async fn fill_after(pause: Duration, state: Weak<Mutex<Discovery>>, key: PoolKey) {
    tokio::time::sleep(pause).await;
    let Some(state) = state.upgrade() else { return };
    let state = &mut *locked(&state);
    state.gathering.remove(&key);
    if let Some(pool) = state.pools.get(&key).cloned() {
        state.fill(&pool);
        state.note_filled();
    }
}

impl Discovery {
    /// Starts or stops what backends by name share.
    fn prepare_by_name(&mut self) {
        if !self.pools.values().any(|pool| pool.is_by_name()) {
            self.by_name = None;
            return;
        }
        let setup = || by_name::Setup {
            nameservers: self.nameservers.clone(),
            runtime: self.background.runtime.clone(),
        };
        let names = self.by_name.get_or_insert_with(|| NamedPools::start(setup(), self.stats.clone()).into());
        names.set_own_listeners([&self.listeners[..], &self.servers].concat());
    }

    fn note_filled(&mut self) {
        if let Some(names) = &self.by_name {
            let mut servers = GuardedServers::default();
            for guarded in &self.guarded {
                self.pools
                    .get(&key(&guarded.destination))
                    .into_iter()
                    .for_each(|pool| servers.add(guarded, pool));
            }
            names.guarded.store(servers.into());
        }
        self.filled.notify_all();
        self.prune();
    }

    /// Drops dead entries only when the map is about to grow, so that many changes don't each walk it.
    fn prune(&mut self) {
        if self.endpoints.len() > self.endpoints.capacity() / 4 * 3 {
            self.endpoints.retain(|_, endpoint| endpoint.strong_count() > 0);
            self.checks.retain(|_, check| check.strong_count() > 0);
            self.endpoints.reserve(self.endpoints.len());
        }
    }

    fn fill(&mut self, pool: &Pool) {
        let backend = &pool.spec.backend;
        let written = self.written.of(&backend.id);
        let mut members = Members { written: written.clone(), ..Members::default() };
        if pool.is_by_name() {
            return pool.fill(members);
        }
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
                if addr.as_ip().is_some_and(|addr| self.listeners.iter().any(|own| own.is_reached_by(addr))) {
                    let deployment_config = &backend.id;
                    throttled!(warn, %deployment_config, %target, endpoint = %addr, "refusing an endpoint that is the gateway's own listener");
                } else if seen.insert(tls_addr.clone()) {
                    let endpoint = self.endpoint(&pool.state, &addr);
                    if let Some(name) = self.names.get(&name_key) {
                        endpoint.set_name(&target.host, &name.doubts);
                    }
                    let check = self.check(&pool.state, tls_addr);
                    members.list.push(Member::new(pool, endpoint, check, origin, tls_addr.clone()));
                }
            }
            if addresses.is_empty() && target.host.is_looked_up() {
                let name = self.names.get(&name_key);
                members.resolving |= name.is_none_or(|name| name.answer.is_none());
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
        let check = backend.health_check.clone()?;
        let proxy = backend.proxy_protocol.filter(|_| check.proxy_protocol);
        let config = CheckConfig { backend: backend.id.clone(), check, proxy };
        let endpoint = self.endpoint(state, addr);
        let slot = self.checks.entry((backend.id.clone(), addr.clone())).or_default();
        let check = match slot.upgrade() {
            Some(check) if check.config == config => check,
            old => Arc::new(Check::start(endpoint, config, old.as_deref(), &self.background)),
        };
        *slot = Arc::downgrade(&check);
        Some(check)
    }

    fn endpoint(&mut self, state: &Arc<BackendState>, addr: &Address) -> Arc<Endpoint> {
        // A backend whose label changes counts under the new one, so it needs new endpoints.
        let Backend { id, label, .. } = &*state.settings;
        let slot = self.endpoints.entry((id.clone(), label.clone(), addr.clone())).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let endpoint =
                Arc::new(Endpoint::new(addr.clone(), self.stats.backend(label, Some(id)), state.clone()));
            *slot = Arc::downgrade(&endpoint);
            endpoint
        })
    }
}

/// A name with settings of its own has a key of its own, since it may have other addresses.
fn inherited_as((host, DnsSettings { family, nameservers }): &NameKey) -> String {
    let family = family.map(|family| if family == Family::Ipv4 { "ipv4" } else { "ipv6" }.to_owned());
    let words =
        [host.to_string()].into_iter().chain(family).chain(nameservers.iter().map(ToString::to_string));
    Vec::from_iter(words).join(" ")
}

fn is_current(pool: &Pool, endpoints: &Endpoints) -> bool {
    pool.members.load().written == endpoints.of(&pool.spec.backend.id)
}

fn key(destination: &Destination) -> PoolKey {
    (destination.backend.id.clone(), destination.port, destination.http_port)
}
