//! Looks a client's name up, and judges each of its addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::seq::SliceRandom;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::machine::Machine;
use crate::model::{Address, Backend, Balance, Barred, Host, HostPort, Target};
use crate::sys::task::Task;
use crate::upstream::dns::Resolver;
use crate::upstream::endpoint::Failure;
use crate::upstream::pool::{Member, Members, Pool, Unresolved};
use crate::upstream::registry::EndpointRegistry;

/// An answer is kept for its TTL within these bounds. Its verdicts are as old, and the machine's addresses may change.
const SHORTEST_TTL: Duration = Duration::from_secs(1);
const LONGEST_TTL: Duration = Duration::from_secs(60);
/// Whoever owns a name chooses how many addresses it has, so only this many are kept. A connection has time for no more.
const MAX_ADDRESSES: usize = 8;

pub struct NameLookups {
    /// Clients set the pace of these lookups, so they share no thread with those of declared names, or with checks.
    runtime: Handle,
    _stop: oneshot::Sender<()>,
    resolver: Resolver,
    pub machine: Machine,
    endpoints: Arc<EndpointRegistry>,
}

/// An address that a name has, with the place of that name among the backend's endpoints.
struct Found {
    origin: usize,
    addr: SocketAddr,
}

impl NameLookups {
    /// `nameservers` replace the system's, if there are any. Lookups run on `fallback` if they can get no thread.
    pub fn start(nameservers: Vec<SocketAddr>, fallback: &Handle, endpoints: Arc<EndpointRegistry>) -> Self {
        let (stop, stopped) = oneshot::channel();
        let runtime = run_thread(stopped).unwrap_or_else(|error| {
            tracing::warn!(%error, "can't start a thread for the lookups of backends by name");
            fallback.clone()
        });
        Self {
            resolver: Resolver::start(nameservers, &runtime),
            runtime,
            _stop: stop,
            machine: Machine::default(),
            endpoints,
        }
    }

    /// Fills a pool whose endpoints, as they are written, are what `templates` come to for one name.
    pub fn fill(self: &Arc<Self>, pool: Arc<Pool>, templates: Arc<[HostPort]>) -> Task {
        let lookups = self.clone();
        self.runtime.spawn(async move { pool.fill(lookups.members_of(&pool, &templates).await) }).into()
    }

    async fn members_of(&self, pool: &Pool, templates: &[HostPort]) -> Members {
        let backend = &pool.spec.backend;
        let written = pool.members.load().written.clone();
        let mut members = Members { written: written.clone(), ..Members::default() };
        let mut ttl = LONGEST_TTL;
        let mut permitted = Vec::new();
        for (origin, HostPort { host, port }) in written.iter().enumerate() {
            let target = Target::new(host.clone(), port.unwrap_or(backend.default_port));
            let (answer, its_ttl) = self.addresses_of(host, backend, written.len()).await;
            ttl = ttl.min(its_ttl);
            let judged = answer.and_then(|addresses| {
                self.permitted(pool, &target, addresses, &mut members.barred).map_err(|error| {
                    ttl = SHORTEST_TTL;
                    format!("can't tell this machine's own addresses: {error}")
                })
            });
            match judged {
                Ok(addresses) => permitted.extend(addresses.into_iter().map(|addr| Found { origin, addr })),
                Err(error) => members.unresolved.push(Unresolved {
                    target,
                    failure: Arc::new(Some(Failure::now(error)).into()),
                    doubts: Arc::default(),
                }),
            }
        }
        for Found { origin, addr } in the_few(permitted, |found| found.addr, backend.balance) {
            let endpoint = self.endpoints.get(&pool.state, &Address::Ip(dialled(pool, addr)));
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

    /// Gives how long the outcome holds too. The backend's `hosts` are looked up in turn, with one socket, so each has
    /// only a share of the client's wait.
    async fn addresses_of(
        &self,
        host: &Host,
        backend: &Backend,
        hosts: usize,
    ) -> (Result<Vec<IpAddr>, String>, Duration) {
        if let Host::Ip(ip) = host {
            return (Ok(vec![*ip]), LONGEST_TTL);
        }
        let share = (hosts > 1).then(|| backend.connect_timeout / (hosts as u32 + 1));
        let name = host.to_string();
        let lookup =
            self.resolver.lookup_absolute(&name, &backend.dns, share.unwrap_or(backend.connect_timeout));
        match tokio::time::timeout(share.unwrap_or(Duration::MAX), lookup).await {
            Ok((answer, ttl)) => (answer.map_err(|error| error.to_string()), ttl),
            Err(_) => (Err("its lookup has had no answer in time".to_owned()), SHORTEST_TTL),
        }
    }

    /// Those of the target's addresses that may be dialled. The first few of the others are added to `barred`.
    fn permitted(
        &self,
        pool: &Pool,
        target: &Target,
        addresses: Vec<IpAddr>,
        barred: &mut Vec<(SocketAddr, Barred)>,
    ) -> io::Result<Vec<SocketAddr>> {
        let backend = &pool.spec.backend;
        // The client hasn't chosen an address that the operator has written.
        let reach = backend.by_name.as_ref().map(|it| &it.reach).filter(|_| target.host.is_looked_up());
        let own = self.machine.interfaces()?;
        let mut passes = |addr, verdict: Result<(), Barred>| {
            barred.extend(verdict.err().filter(|_| barred.len() < MAX_ADDRESSES).map(|why| (addr, why)));
            verdict.is_ok()
        };
        let candidates = (addresses.into_iter().filter(|ip| backend.dns.takes(*ip)))
            .map(|ip| SocketAddr::new(ip.to_canonical(), target.port))
            .filter(|&addr| passes(dialled(pool, addr), self.machine.judge(dialled(pool, addr), reach, &own)))
            .collect();
        // An answer may have thousands of addresses, so the kernel is asked only about those that are kept.
        let mut permitted = Vec::new();
        for addr in the_few(candidates, |addr| *addr, backend.balance) {
            if passes(dialled(pool, addr), self.machine.judge_route(dialled(pool, addr), reach)?) {
                permitted.push(addr);
            }
        }
        Ok(permitted)
    }
}

/// Where the pool connects to for an endpoint at `addr`.
fn dialled(pool: &Pool, addr: SocketAddr) -> SocketAddr {
    SocketAddr::new(addr.ip(), pool.spec.http_port.unwrap_or(addr.port()))
}

/// At most [`MAX_ADDRESSES`], of both families in turn. IPv4 comes first, since IPv6 is the more often broken.
fn the_few<T>(mut found: Vec<T>, addr: fn(&T) -> SocketAddr, balance: Balance) -> Vec<T> {
    found.sort_by_key(addr);
    found.dedup_by_key(|found| addr(found));
    // A name's pool may serve only one connection, which would otherwise always go to its lowest address.
    if balance != Balance::SourceHash {
        found.shuffle(&mut rand::rng());
    }
    let mut taken = [0; 2];
    let rank = |found: T| {
        let family = usize::from(addr(&found).is_ipv6());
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
