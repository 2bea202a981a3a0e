//! A whole configuration, before and after its Domains have been granted their hosts.

use std::sync::Arc;

use foldhash::HashMap;

use super::address::ListenAddr;
use super::backend::{Destination, Endpoints};
use super::client_set::ClientSet;
use super::domain::{DeclaredDomain, ObjectName, Reason};
use super::hostname::Hostname;
use super::id::ObjectId;
use super::ingress::Ingress;
use super::route::{Action, Condition, Route};

/// What the sources say, with references followed and defaults filled in. No Domain has had its effect yet.
#[derive(Debug, Default)]
pub struct Declared {
    pub ingresses: Vec<Ingress>,
    /// In the order that breaks ties: of two equally specific routes, the earlier wins.
    pub routes: Vec<Arc<Route>>,
    pub domains: Vec<DeclaredDomain>,
    pub endpoints: Endpoints,
}

impl Declared {
    /// Moves the ingresses and routes into a routing for judging them, and never for serving. It ends with the routes
    /// of every Domain, as if all were mapped.
    pub fn take_as_written(&mut self) -> Routing {
        let ingresses = std::mem::take(&mut self.ingresses);
        let mut routes = std::mem::take(&mut self.routes);
        routes.extend(self.domains.iter().flat_map(|domain| domain.routes(&ingresses)));
        Routing { ingresses, routes, ..Routing::default() }
    }
}

/// All that a table is compiled from. A reload that leaves it equal keeps the table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routing {
    pub ingresses: Vec<Ingress>,
    /// The Domains' routes first, and then the declared ones. Those that a reload leaves alone are shared with the
    /// routing before it.
    pub routes: Vec<Arc<Route>>,
    pub hosts: Vec<HostPolicy>,
    pub closed: Vec<ClosedWay>,
    /// It is empty unless some rule dials by name.
    pub guarded: Vec<GuardedDestination>,
}

/// A destination whose endpoints a dial by name may lead to only for some clients.
#[derive(Clone, Debug, PartialEq)]
pub struct GuardedDestination {
    pub destination: Destination,
    pub welcome: Arc<ClientSet>,
    /// It serves an enforced host, so any hello may reach it, but no plain HTTP.
    pub takes_any_hello: bool,
}

/// Which routes of two routings have the same id, and an ingress with the same id.
pub struct Pairing {
    /// For each route of the later routing, its place in the earlier one.
    pub former_places: Vec<Option<usize>>,
    /// The places of the earlier routing's routes that no later one is paired with, in order.
    pub removed: Vec<usize>,
}

impl Routing {
    pub fn paired_with<'a>(&'a self, earlier: &'a Self) -> Pairing {
        let mut former_places = vec![None; self.routes.len()];
        let mut is_paired = vec![false; earlier.routes.len()];
        // Most routes are shared, and to pair those by their addresses reads none of them.
        if self.ingresses.iter().map(|it| &it.id).eq(earlier.ingresses.iter().map(|it| &it.id)) {
            let shared: HashMap<_, _> = earlier.routes.iter().map(Arc::as_ptr).zip(0..).collect();
            for (route, former_place) in self.routes.iter().zip(&mut former_places) {
                *former_place = shared.get(&Arc::as_ptr(route)).copied();
                former_place.inspect(|at: &usize| is_paired[*at] = true);
            }
        }
        let key = |routing: &'a Self, at: usize| {
            let route = &routing.routes[at];
            (&routing.ingresses[route.ingress].id, &route.id)
        };
        let others = (0..earlier.routes.len()).filter(|at| !is_paired[*at]);
        let others: HashMap<_, _> = others.map(|at| (key(earlier, at), at)).collect();
        for (at, former_place) in former_places.iter_mut().enumerate().filter(|(_, place)| place.is_none()) {
            *former_place = others.get(&key(self, at)).copied();
            former_place.inspect(|at| is_paired[*at] = true);
        }
        Pairing { former_places, removed: (0..earlier.routes.len()).filter(|at| !is_paired[*at]).collect() }
    }

    pub fn listen_addrs(&self) -> Vec<ListenAddr> {
        self.ingresses.iter().flat_map(Ingress::tcp_addresses).collect()
    }

    /// The policy by which a Domain enforces mTLS for `host` on `route`.
    pub fn enforcement(&self, host: &Hostname, route: &ObjectId) -> Option<&HostPolicy> {
        let binding = self.hosts.iter().filter(|policy| match &policy.access {
            _ if policy.host != *host => false,
            Access::Open { .. } => false,
            Access::Enforced { .. } | Access::Closed => true,
            Access::ClosedOn(routes) => routes.contains(route),
        });
        binding.min_by_key(|policy| matches!(policy.access, Access::Enforced { .. }))
    }

    pub fn rule_actions(&self) -> impl Iterator<Item = &Action> {
        self.routes.iter().flat_map(|route| &route.rules).map(|rule| &rule.action)
    }

    pub fn destinations(&self) -> impl Iterator<Item = &Destination> {
        self.rule_actions().flat_map(Action::destinations)
    }
}

/// A way in that isn't served, because it would lead round a guard. A rule for plain HTTP is left out, and so
/// is the sole entry of a `nonTls`. Any other rule stays, and refuses every client.
#[derive(Clone, Debug, PartialEq)]
pub struct ClosedWay {
    pub route: ObjectId,
    pub ingress: usize,
    pub rule: usize,
    pub condition: Condition,
    pub why: Reason,
}

/// What one Domain means for the hellos that name its host.
#[derive(Clone, Debug, PartialEq)]
pub struct HostPolicy {
    pub domain: ObjectName,
    pub host: Hostname,
    pub access: Access,
    /// With mTLS enforced, the backends that nothing but a hello may reach.
    pub backends: Vec<ObjectId>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Access {
    /// Any endpoint may have them. The owner's endpoints are the Domain's workload.
    Open { owner: ObjectId },
    /// By any route, they reach only endpoints of the owner that were seen to demand a client certificate.
    Enforced { owner: ObjectId },
    /// The Domain has the host and enforces mTLS, but has no workload to check. No route may serve them.
    Closed,
    /// The Domain enforces mTLS without having the host, so it closes these routes of its own and nobody else's.
    ClosedOn(Vec<ObjectId>),
}
