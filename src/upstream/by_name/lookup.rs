//! Looks a client's name up, and judges each of its addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use ipnet::IpNet;
use rand::seq::SliceRandom;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::model::{
    Address, Backend, Balance, Barred, Host, HostPort, ListenAddr, ObjectId, OwnAddresses, Reach, Target,
    inner_ipv4, source_for,
};
use crate::sys::task::{Task, locked};
use crate::telemetry::Stats;
use crate::upstream::backend::BackendState;
use crate::upstream::dns::Resolver;
use crate::upstream::endpoint::{Endpoint, Failure};
use crate::upstream::pool::{Member, Members, Pool, Unresolved};

/// An answer is kept for its TTL within these bounds. Its verdicts are as old, and the machine's addresses may change.
const SHORTEST_TTL: Duration = Duration::from_secs(1);
const LONGEST_TTL: Duration = Duration::from_secs(60);
/// Whoever owns a name chooses how many addresses it has, so only this many are kept. A connection has time for no more.
const MAX_ADDRESSES: usize = 8;
/// The interfaces are listed for a lookup, unless that was done this recently.
const INTERFACES_FRESH: Duration = Duration::from_secs(1);

pub struct Setup {
    /// They replace the system's, if there are any.
    pub nameservers: Vec<SocketAddr>,
    /// Lookups run here if they can get no thread of their own.
    pub runtime: Handle,
}

pub struct NameLookups {
    /// Clients set the pace of these lookups, so they share no thread with those of declared names, or with checks.
    runtime: Handle,
    _stop: oneshot::Sender<()>,
    resolver: Resolver,
    stats: Arc<Stats>,
    pub listeners: ArcSwap<Vec<ListenAddr>>,
    own: Mutex<Option<(Instant, Arc<OwnAddresses>)>>,
    /// Names that have the same address share its endpoint, and so its count of connections.
    endpoints: Mutex<HashMap<EndpointKey, Weak<Endpoint>>>,
}

/// A backend's id and label, and an address.
type EndpointKey = (ObjectId, Arc<str>, Address);

/// An address that a name has, with the place of that name among the backend's endpoints.
struct Found {
    origin: usize,
    addr: SocketAddr,
}

impl NameLookups {
    pub fn start(Setup { nameservers, runtime }: Setup, stats: Arc<Stats>) -> Self {
        let (stop, stopped) = oneshot::channel();
        let runtime = run_thread(stopped).unwrap_or_else(|error| {
            tracing::warn!(%error, "can't start a thread for the lookups of backends by name");
            runtime
        });
        Self {
            resolver: Resolver::start(nameservers, &runtime),
            runtime,
            _stop: stop,
            stats,
            listeners: ArcSwap::default(),
            own: Mutex::default(),
            endpoints: Mutex::default(),
        }
    }

    /// Fills a pool whose endpoints, as they are written, are what `templates` come to for one name.
    pub fn fill(self: &Arc<Self>, pool: Arc<Pool>, templates: Arc<[HostPort]>) -> Task {
        let lookups = self.clone();
        self.runtime.spawn(async move { pool.fill(lookups.members_of(&pool, &templates).await) }).into()
    }

    pub fn endpoint(&self, state: &Arc<BackendState>, addr: &Address) -> Arc<Endpoint> {
        let Backend { id, label, .. } = &*state.settings;
        let mut endpoints = locked(&self.endpoints);
        // Dead entries are dropped only when the map is about to grow, so that many lookups don't each walk it.
        if endpoints.len() == endpoints.capacity() {
            endpoints.retain(|_, endpoint| endpoint.strong_count() > 0);
            let live = endpoints.len();
            endpoints.reserve(live / 4);
        }
        let slot = endpoints.entry((id.clone(), label.clone(), addr.clone())).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let endpoint =
                Arc::new(Endpoint::new(addr.clone(), self.stats.backend(label, Some(id)), state.clone()));
            *slot = Arc::downgrade(&endpoint);
            endpoint
        })
    }

    pub fn endpoints(&self) -> Vec<Arc<Endpoint>> {
        locked(&self.endpoints).values().filter_map(Weak::upgrade).collect()
    }

    async fn members_of(&self, pool: &Pool, templates: &[HostPort]) -> Members {
        let backend = &pool.spec.backend;
        let written = pool.members.load().written.clone();
        let mut members = Members { written: written.clone(), ..Members::default() };
        let mut ttl = LONGEST_TTL;
        let mut permitted = Vec::new();
        for (origin, HostPort { host, port }) in written.iter().enumerate() {
            let port = port.unwrap_or(backend.default_port);
            let (addresses, its_ttl) = match host {
                Host::Ip(ip) => (Ok(vec![*ip]), LONGEST_TTL),
                name => self.resolver.lookup_absolute(&name.to_string(), &backend.dns).await,
            };
            let own =
                self.own_addresses().map_err(|error| format!("can't list this machine's addresses: {error}"));
            ttl = ttl.min(if own.is_ok() { its_ttl } else { SHORTEST_TTL });
            match addresses.map_err(|error| error.to_string()).and_then(|addresses| Ok((addresses, own?))) {
                Ok((addresses, own)) => {
                    for addr in addresses.into_iter().map(|ip| SocketAddr::new(ip.to_canonical(), port)) {
                        let dialled = SocketAddr::new(addr.ip(), pool.spec.http_port.unwrap_or(port));
                        // The client hasn't chosen an address that the operator has written.
                        let reach =
                            backend.by_name.as_ref().map(|it| &it.reach).filter(|_| host.is_looked_up());
                        match self.judge(dialled, reach, &own) {
                            _ if !backend.dns.takes(addr.ip()) => {}
                            Ok(()) => permitted.push(Found { origin, addr }),
                            Err(why) if members.barred.len() < MAX_ADDRESSES => {
                                members.barred.push((dialled, why))
                            }
                            Err(_) => {}
                        }
                    }
                }
                Err(error) => members.unresolved.push(Unresolved {
                    target: Target::new(host.clone(), port),
                    failure: Arc::new(Some(Failure::now(error)).into()),
                    doubts: Arc::default(),
                }),
            }
        }
        for Found { origin, addr } in the_few(permitted, backend.balance) {
            let dialled = SocketAddr::new(addr.ip(), pool.spec.http_port.unwrap_or(addr.port()));
            let endpoint = self.endpoint(&pool.state, &Address::Ip(dialled));
            // No recheck goes to an address that a client has chosen, so each lookup gives it a new chance.
            endpoint.note_connected();
            let mut member = Member::new(pool, endpoint, None, origin, Address::Ip(addr));
            member.is_draining = [&written[origin], &templates[origin]]
                .iter()
                .any(|it| backend.drains(it, Some(addr.ip()), addr.port()));
            members.list.push(member);
        }
        members.refusal =
            members.barred.first().filter(|_| members.list.is_empty()).map(|(_, why)| why.reason());
        members.expires = Some(Instant::now() + ttl.max(SHORTEST_TTL));
        members
    }

    fn judge(&self, addr: SocketAddr, reach: Option<&Reach>, own: &OwnAddresses) -> Result<(), Barred> {
        let ip = addr.ip();
        let verdict = |own: &OwnAddresses| {
            let inner = inner_ipv4(ip);
            let is_own = inner.is_loopback() || inner.is_unspecified() || own.has(inner) || own.has(ip);
            let arrives_at = |listener: &ListenAddr| {
                let mut forms = [ip, inner].into_iter().map(|ip| ListenAddr::One((ip, addr.port()).into()));
                listener.port() == addr.port()
                    && (inner.is_unspecified() || forms.any(|form| listener.covers(form)))
            };
            if is_own && self.listeners.load().iter().any(arrives_at) {
                return Err(Barred::OwnListener);
            }
            reach.map_or(Ok(()), |reach| reach.judge(ip, own))
        };
        verdict(own)?;
        // A local route gives the machine addresses that no interface has.
        match source_for(addr) {
            Ok(source) if source == ip => verdict(&OwnAddresses(vec![ip.into()])),
            _ => Ok(()),
        }
    }

    fn own_addresses(&self) -> io::Result<Arc<OwnAddresses>> {
        let mut known = locked(&self.own);
        if let Some((_, own)) = known.as_ref().filter(|(at, _)| at.elapsed() < INTERFACES_FRESH) {
            return Ok(own.clone());
        }
        Ok(known.insert((Instant::now(), own_addresses()?.into())).1.clone())
    }
}

pub fn own_addresses() -> io::Result<OwnAddresses> {
    let network = |interface: if_addrs::Interface| match interface.addr {
        if_addrs::IfAddr::V4(addr) => IpNet::new(addr.ip.into(), addr.prefixlen).ok(),
        if_addrs::IfAddr::V6(addr) => IpNet::new(addr.ip.into(), addr.prefixlen).ok(),
    };
    Ok(OwnAddresses(if_addrs::get_if_addrs()?.into_iter().filter_map(network).collect()))
}

/// At most [`MAX_ADDRESSES`], of both families in turn. IPv4 comes first, since IPv6 is the more often broken.
fn the_few(mut found: Vec<Found>, balance: Balance) -> Vec<Found> {
    found.sort_by_key(|found| found.addr);
    found.dedup_by_key(|found| found.addr);
    // A name's pool may serve only one connection, which would otherwise always go to its lowest address.
    if balance != Balance::SourceHash {
        found.shuffle(&mut rand::rng());
    }
    let mut taken = [0; 2];
    let rank = |found: Found| {
        let family = usize::from(matches!(found.addr.ip(), IpAddr::V6(_)));
        taken[family] += 1;
        ((taken[family], family), found)
    };
    let mut ranked: Vec<_> = found.into_iter().map(rank).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, found)| found).take(MAX_ADDRESSES).collect()
}

/// Runs a runtime on a thread of its own, until the sender of `stopped` is dropped.
fn run_thread(stopped: oneshot::Receiver<()>) -> io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name("names".to_owned()).spawn(move || runtime.block_on(stopped))?;
    Ok(handle)
}
