//! Backends by name. Each name that a client asks for gets a pool of its own, which one lookup fills once with the
//! addresses that may be dialled. So the address that was judged is the address that is dialled.

mod guarded;
mod lookup;
mod machine;

use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use arc_swap::ArcSwap;
use foldhash::HashSet;
use quick_cache::unsync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, UnitWeighter};
use tokio::runtime::Handle;

pub use self::guarded::GuardedServers;
use self::lookup::NameLookups;
pub use self::machine::own_addresses;
use super::pool::{Members, Pool};
use super::registry::EndpointRegistry;
use crate::model::{Address, AskedName, Barred, HostPort, HttpSettings, ListenAddr, Target};
use crate::sys::task::{Task, locked};

/// The longest name with the most addresses costs about 7 KiB, so a flood of those takes some 35 MiB.
const CACHED_NAMES: usize = 5000;
/// The share of the cache for names that have been asked for again. The rest holds new names until that happens.
const SHARE_IN_USE: f64 = 0.7;

/// Who a dial is for.
pub struct Caller<'a> {
    pub ip: IpAddr,
    pub asked: AskedName<'a>,
    /// Set for plain HTTP.
    pub http: Option<Arc<HttpSettings>>,
}

/// What all backends by name share. It exists only while there is one.
pub struct NamedPools {
    /// A name that is asked for once makes room for others first, so a flood of new names leaves those in use.
    cache: Mutex<Cache<CacheKey, CachedPool>>,
    lookups: Arc<NameLookups>,
    pub(super) guarded: ArcSwap<GuardedServers>,
}

/// The identity of the backend's own pool, and what its endpoints come to for a name.
type CacheKey = (usize, Vec<Target>);

struct CachedPool {
    pool: Arc<Pool>,
    lookup: Weak<Task>,
}

/// The pool for one name.
pub struct NamedPool {
    pub pool: Arc<Pool>,
    /// The lookup runs for as long as somebody holds this. Its socket takes the place of one that a waiting connection
    /// has yet to open, so lookups need no limit of their own, and names that are slow can't hold up others.
    lookup: Option<Arc<Task>>,
}

impl NamedPools {
    pub(super) fn start(
        nameservers: Vec<SocketAddr>,
        runtime: &Handle,
        endpoints: Arc<EndpointRegistry>,
    ) -> Self {
        Self {
            cache: name_cache().into(),
            lookups: NameLookups::start(nameservers, runtime, endpoints).into(),
            guarded: ArcSwap::default(),
        }
    }

    /// Forgets the names of any backend but those `served`. No name may lead to one of the `listeners`, so all names
    /// are forgotten when those change.
    pub(super) fn follow_reload<'a>(
        &self,
        served: impl Iterator<Item = &'a Pool>,
        listeners: Vec<ListenAddr>,
    ) {
        let have_moved = **self.lookups.machine.listeners.load() != listeners;
        self.lookups.machine.listeners.store(listeners.into());
        let kept: HashSet<_> = served.filter(|_| !have_moved).map(identity).collect();
        locked(&self.cache).retain(|(backend, _), _| kept.contains(backend));
    }

    /// What `backend`, which is the pool of a backend by name, comes to for the caller. A lookup is started if none is fresh.
    pub fn get(&self, backend: &Pool, caller: &Caller<'_>, now: Instant) -> NamedPool {
        let templates = &backend.members.load().written;
        let targets = match backend.spec.targets_for(templates, &caller.asked) {
            Ok(targets) => targets,
            Err(error) => return NamedPool::refused(backend, error.reason()),
        };
        let guarded = self.guarded.load();
        let tls_ports = caller.http.iter().flat_map(|http| &http.tls_ports).copied();
        let ports = |target: &Target| tls_ports.clone().chain([target.port]).chain(backend.spec.http_port);
        if targets.iter().any(|to| ports(to).any(|port| guarded.keeps_name_from(&to.host, port, caller))) {
            return NamedPool::refused(backend, Barred::Guarded.reason());
        }

        let key = (identity(backend), targets);
        let mut cache = locked(&self.cache);
        if let Some(CachedPool { pool, lookup }) = cache.get(&key) {
            let lookup = lookup.upgrade();
            if pool.members.load().expires.map_or(lookup.is_some(), |expires| now < expires) {
                return NamedPool { pool: pool.clone(), lookup };
            }
        }
        let written =
            key.1.iter().map(|to| HostPort { host: to.host.clone(), port: Some(to.port) }).collect();
        let pool = backend.for_name(Members { written, resolving: true, ..Members::default() });
        let lookup = Arc::new(self.lookups.fill(pool.clone(), templates.clone()));
        cache.insert(key, CachedPool { pool: pool.clone(), lookup: Arc::downgrade(&lookup) });
        NamedPool { pool, lookup: Some(lookup) }
    }

    /// Whether this is, or may be, the address of a declared endpoint that the client's hellos are kept from.
    pub fn is_guarded(&self, addr: &Address, client: IpAddr) -> bool {
        addr.as_ip().is_some_and(|addr| self.guarded.load().judge_address(addr, client, false).is_err())
    }
}

/// With the crate's defaults, a name that comes into use during a flood is often gone before it is asked for again.
/// So new names get more room, and as many evicted ones are remembered as the cache holds.
fn name_cache<K: Hash + Eq, V>() -> Cache<K, V> {
    let options = OptionsBuilder::new()
        .estimated_items_capacity(CACHED_NAMES)
        .weight_capacity(CACHED_NAMES as u64)
        .hot_allocation(SHARE_IN_USE)
        .ghost_allocation(1.0)
        .build();
    options.map_or_else(
        |_| Cache::new(CACHED_NAMES),
        |options| {
            Cache::with_options(
                options,
                UnitWeighter,
                DefaultHashBuilder::default(),
                DefaultLifecycle::default(),
            )
        },
    )
}

/// Each cached pool holds its backend's state, so no other backend's can come to have that address.
fn identity(backend: &Pool) -> usize {
    Arc::as_ptr(&backend.state).addr()
}

impl NamedPool {
    pub(super) fn is_pending(&self) -> bool {
        self.lookup.is_some()
    }

    pub(super) fn refused(backend: &Pool, reason: &'static str) -> Self {
        let written = backend.members.load().written.clone();
        Self {
            pool: backend.for_name(Members { written, refusal: Some(reason), ..Members::default() }),
            lookup: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_new_names_pushes_out_none_that_is_in_use() {
        let mut cache = name_cache();
        let mut misses = 0;
        for flooded in 0..20 * CACHED_NAMES {
            cache.insert(("flood", flooded), ());
            // These names come into use once the cache is full, and 500 new ones pass between two uses of each.
            let in_use = ("in use", flooded % 500);
            if flooded > 2 * CACHED_NAMES && cache.get(&in_use).is_none() {
                cache.insert(in_use, ());
                misses += usize::from(flooded > 4 * CACHED_NAMES);
            }
        }
        assert_eq!((misses, cache.len()), (0, CACHED_NAMES));
    }
}
