//! The routes and endpoints that the gateway has, or has had. A command that names another is refused, as
//! "no connections" would be a dangerous answer to a typing error.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use crate::dataplane::EndpointFilter;
use crate::model::{Address, Host, HostPort, Pairing, Role, Route, Routing, Target, Template};
use crate::upstream::Upstreams;

/// At least this many removed routes, and as many endpoints, are remembered. Pods come and go without end.
const REMEMBERED: usize = 20_000;

#[derive(Default)]
pub struct Inventory {
    /// The latest routing that was remembered.
    routing: Arc<Routing>,
    /// Those that earlier ones had.
    routes: Memory<Arc<str>>,
    endpoints: Memory<Dialled>,
}

/// What a written endpoint, or an address, stands for.
pub struct FoundEndpoint {
    /// Selects its connections, by whatever port and protocol.
    pub filter: EndpointFilter,
    /// The backends that may give it a new connection. It is draining if there is none.
    pub open_in: BTreeSet<Arc<str>>,
    /// It was removed before an upgrade, which doesn't say what other ports were its own.
    pub is_inherited: bool,
}

/// One address at which a backend dials one of its endpoints.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Dialled {
    backend: Arc<str>,
    /// The endpoint as it is written, with the default port if it has none.
    host: Host,
    port: u16,
    /// `None` for a name without an address.
    addr: Option<Address>,
    /// Differs from `port` under a destination's own `port`, and from that of `addr` for plain HTTP.
    tls_port: u16,
    is_in_pool: bool,
}

impl Inventory {
    pub fn remember(&mut self, routing: &Arc<Routing>, upstreams: &Upstreams) {
        let earlier = std::mem::replace(&mut self.routing, routing.clone());
        if !Arc::ptr_eq(&earlier, routing) {
            self.routes.extend(lost_labels(&earlier, routing));
        }
        self.endpoints.extend(present(routing, upstreams).into_iter().map(|(dialled, _)| dialled).collect());
    }

    pub fn remember_route(&mut self, name: &str) {
        self.routes.recent.insert(name.into());
    }

    pub fn has_route(&self, name: &str) -> bool {
        let present = self.routing.routes.iter().map(|route| &route.label);
        present.chain(self.routes.iter()).any(|route| **route == *name)
    }

    /// Without a port, `wanted` is every endpoint on that host.
    pub fn find_endpoint(
        &mut self,
        wanted: &HostPort,
        routing: &Routing,
        upstreams: &Upstreams,
    ) -> Option<FoundEndpoint> {
        let present = present(routing, upstreams);
        self.endpoints.extend(present.iter().map(|(dialled, _)| dialled.clone()).collect());
        // Another backend may write the same server in another way, such as by its address.
        let servers: HashSet<_> = present
            .iter()
            .filter(|(dialled, _)| dialled.is_endpoint(wanted))
            .filter_map(|(dialled, _)| dialled.tls_addr())
            .collect();
        let is_wanted = |dialled: &Dialled| {
            dialled.is_endpoint(wanted)
                || dialled.resolved().is_some_and(|Target { host, port }| names(wanted, &host, port))
                || dialled.tls_addr().is_some_and(|addr| servers.contains(&addr))
        };
        let found: Vec<_> = self.endpoints.iter().filter(|dialled| is_wanted(dialled)).collect();
        let addresses =
            found.iter().filter_map(|dialled| Some((dialled.backend.clone(), dialled.addr.clone()?)));
        let open = present.iter().filter(|(dialled, is_open)| *is_open && is_wanted(dialled));
        let open = open.map(|(dialled, _)| dialled).chain(open_by_name(&found, routing));
        (!found.is_empty()).then(|| FoundEndpoint {
            filter: EndpointFilter(addresses.collect()),
            open_in: open.map(|dialled| dialled.backend.clone()).collect(),
            is_inherited: !found.iter().any(|dialled| dialled.is_in_pool),
        })
    }
}

impl Dialled {
    fn resolved(&self) -> Option<Target> {
        self.addr.as_ref().map(Address::target)
    }

    fn tls_addr(&self) -> Option<Target> {
        self.resolved().map(|resolved| Target::new(resolved.host, self.tls_port))
    }

    /// Whether `wanted` names its endpoint as an entry of `drain` would: as written or as resolved.
    fn is_endpoint(&self, wanted: &HostPort) -> bool {
        let is_at = |host: &Host| names(wanted, host, self.port) || names(wanted, host, self.tls_port);
        is_at(&self.host) || self.resolved().is_some_and(|resolved| is_at(&resolved.host))
    }
}

/// The labels of the routes that have gone, or have got another.
fn lost_labels(earlier: &Routing, later: &Routing) -> Vec<Arc<str>> {
    let Pairing { former_places, removed } = later.paired_with(earlier);
    let is_relabelled = |new: &Arc<Route>, old: &Arc<Route>| !Arc::ptr_eq(new, old) && new.label != old.label;
    let pairs = later.routes.iter().zip(former_places);
    let relabelled = pairs.filter_map(|(new, at)| at.filter(|at| is_relabelled(new, &earlier.routes[*at])));
    relabelled.chain(removed).map(|at| earlier.routes[at].label.clone()).collect()
}

fn names(wanted: &HostPort, host: &Host, port: u16) -> bool {
    wanted.host == *host && wanted.port.is_none_or(|wanted| wanted == port)
}

/// A name may lead again to any address that one has led to, unless that is drained.
fn open_by_name<'a>(found: &[&'a Dialled], routing: &Routing) -> Vec<&'a Dialled> {
    let in_use = routing.destinations().filter(|to| to.role != Role::Drained && to.backend.by_name.is_some());
    let backends: HashMap<_, _> = in_use.map(|to| (&to.backend.label, &to.backend)).collect();
    let is_open = |dialled: &&Dialled| {
        let written = HostPort { host: dialled.host.clone(), port: Some(dialled.port) };
        let ip = dialled.addr.as_ref().and_then(Address::as_ip).map(|addr| addr.ip());
        let backend =
            backends.get(&dialled.backend).filter(|_| ip.is_some() && dialled.host.template().is_some());
        backend.is_some_and(|backend| !backend.drains(&written, ip, dialled.tls_port))
    };
    found.iter().copied().filter(is_open).collect()
}

/// All that pools and connections have at present, each with whether it may get a new connection.
fn present(routing: &Routing, upstreams: &Upstreams) -> Vec<(Dialled, bool)> {
    let undrained: foldhash::HashSet<_> = routing
        .destinations()
        .filter(|to| to.role != Role::Drained)
        .map(|to| (&to.backend.id, to.port))
        .collect();
    let in_use = upstreams.endpoints_in_use();
    let mut all = Vec::new();
    for pool in upstreams.pools() {
        let backend = &pool.spec.backend;
        let is_open = undrained.contains(&(&backend.id, pool.spec.port));
        let dialled = |written: &HostPort, addr, tls_port| Dialled {
            backend: backend.label.clone(),
            host: written.host.clone(),
            port: written.port.unwrap_or(backend.default_port),
            addr,
            tls_port,
            is_in_pool: true,
        };
        let members = pool.members.load();
        for member in &members.list {
            let dialled = dialled(
                &members.written[member.origin],
                Some(member.endpoint.addr.clone()),
                member.tls_addr.target().port,
            );
            all.push((dialled, is_open && !member.is_draining));
        }
        for name in &members.unresolved {
            let written = HostPort { host: name.target.host.clone(), port: Some(name.target.port) };
            let is_draining = backend.drains(&written, None, name.target.port);
            all.push((dialled(&written, None, name.target.port), is_open && !is_draining));
        }
        // An endpoint with `$sni` or a group stands for every address that its backend has connections to.
        for written in members.written.iter().filter(|_| pool.is_by_name()) {
            let port = pool.spec.port.or(written.port).unwrap_or(backend.default_port);
            all.push((dialled(written, None, port), is_open && !backend.drains(written, None, port)));
            for entry in backend.drain.iter().filter(|entry| matches!(entry.host, Host::Ip(_))) {
                let port = entry.port.unwrap_or(port);
                all.push((dialled(&HostPort { port: Some(port), ..entry.clone() }, None, port), false));
            }
            for to in in_use.iter().filter(|to| to.is_by_name && to.backend.name == backend.label) {
                let own_port = Some(to.addr.target().port).filter(|own| Some(*own) != pool.spec.http_port);
                let has_group = written.host.template().is_some_and(Template::has_group_as_port);
                let tls_port = own_port.filter(|_| has_group).unwrap_or(port);
                all.push((dialled(written, Some(to.addr.clone()), tls_port), false));
            }
        }
    }
    // A connection may hold an endpoint that was never remembered: one from before an upgrade, or an address that a
    // name was given after the latest load.
    let in_pools: HashSet<_> = all
        .iter()
        .filter(|_| !in_use.is_empty())
        .map(|(dialled, _)| (dialled.backend.clone(), dialled.addr.clone()))
        .collect();
    for endpoint in in_use {
        let addr = Some(endpoint.addr.clone());
        let backend = endpoint.backend.name.clone();
        if !in_pools.contains(&(backend.clone(), addr.clone())) {
            let Target { host, port } = endpoint.addr.target();
            let host = endpoint.name().unwrap_or(host);
            all.push((Dialled { backend, host, port, addr, tls_port: port, is_in_pool: false }, false));
        }
    }
    all
}

/// A set that forgets what hasn't been added for longest, a generation at a time.
struct Memory<T> {
    recent: HashSet<T>,
    older: HashSet<T>,
}

impl<T> Default for Memory<T> {
    fn default() -> Self {
        Self { recent: HashSet::new(), older: HashSet::new() }
    }
}

impl<T: Eq + std::hash::Hash> Memory<T> {
    fn extend(&mut self, present: Vec<T>) {
        if self.recent.len() > present.len() + REMEMBERED {
            self.older = std::mem::take(&mut self.recent);
        }
        // `extend` would make room for them all, although most are there already.
        for value in present {
            self.recent.insert(value);
        }
    }

    fn iter(&self) -> impl Iterator<Item = &T> {
        self.recent.iter().chain(&self.older)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_bounded_and_keeps_what_is_present_or_recent() {
        let mut memory = Memory::default();
        for passing in 1..=5 * REMEMBERED {
            memory.extend(vec![0, passing]);
        }
        let kept: HashSet<_> = memory.iter().copied().collect();
        assert!(kept.contains(&0) && (4 * REMEMBERED..=5 * REMEMBERED).all(|recent| kept.contains(&recent)));
        assert!(kept.len() < 3 * REMEMBERED);
    }
}
