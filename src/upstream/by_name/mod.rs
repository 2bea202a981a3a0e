//! Backends by name. Each name that a client asks for gets a pool of its own, which one lookup fills once with the
//! addresses that may be dialled. So the address that was judged is the address that is dialled.

mod guarded;
mod lookup;

use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use arc_swap::ArcSwap;
use quick_cache::unsync::Cache;

pub use self::guarded::GuardedServers;
use self::lookup::NameLookups;
pub(super) use self::lookup::Setup;
pub use self::lookup::own_addresses;
use super::endpoint::Endpoint;
use super::pool::{Member, Members, Pool};
use crate::model::{Address, AskedName, Barred, HostPort, ListenAddr, Target};
use crate::sys::task::{Task, locked};
use crate::telemetry::Stats;

/// A name with the most addresses takes under 4 KiB.
const CACHED_NAMES: usize = 10_000;

/// Who a dial is for.
pub struct Caller<'a> {
    pub ip: IpAddr,
    pub asked: AskedName<'a>,
    pub is_http: bool,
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
    pub(super) fn start(lookups: Setup, stats: Arc<Stats>) -> Self {
        Self {
            cache: Cache::new(CACHED_NAMES).into(),
            lookups: NameLookups::start(lookups, stats).into(),
            guarded: ArcSwap::default(),
        }
    }

    /// No name may lead to one of these addresses. The verdicts that were reached before they changed are forgotten.
    pub(super) fn set_own_listeners(&self, listeners: Vec<ListenAddr>) {
        if **self.lookups.listeners.load() != listeners {
            self.lookups.listeners.store(listeners.into());
            locked(&self.cache).clear();
        }
    }

    /// What `backend`, which is the pool of a backend by name, comes to for the caller. A lookup is started if none is fresh.
    pub fn get(&self, backend: &Pool, caller: &Caller<'_>, now: Instant) -> NamedPool {
        let templates = &backend.members.load().written;
        let targets = match backend.spec.targets_for(templates, &caller.asked) {
            Ok(targets) => targets,
            Err(error) => return NamedPool::refused(backend, error.reason()),
        };
        let guarded = self.guarded.load();
        let ports = |target: &Target| [target.port, backend.spec.http_port.unwrap_or(target.port)];
        if targets
            .iter()
            .any(|to| ports(to).into_iter().any(|port| guarded.keeps_name_from(&to.host, port, caller)))
        {
            return NamedPool::refused(backend, Barred::Guarded.reason());
        }

        // The cached pool holds the state, so no other pool's can come to have its address.
        let key = (Arc::as_ptr(&backend.state).addr(), targets);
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

    /// Whether the member is a declared endpoint that this client is kept from.
    pub fn is_guarded(&self, member: &Member, client: IpAddr, is_http: bool) -> bool {
        let guarded = self.guarded.load();
        let mut addresses = [&member.endpoint.addr, &member.tls_addr].into_iter().filter_map(Address::as_ip);
        addresses.any(|addr| guarded.keeps_address_from(addr, client, is_http))
    }

    pub(super) fn endpoint(&self, backend: &Pool, addr: &Address) -> Arc<Endpoint> {
        self.lookups.endpoint(&backend.state, addr)
    }

    pub(super) fn endpoints(&self) -> Vec<Arc<Endpoint>> {
        self.lookups.endpoints()
    }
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
