//! From the cluster's objects to the model, and to a verdict on each object that says what has become of it. No I/O.
//!
//! All Gateways share the replica's ports: each port becomes one ingress.

mod backends;
mod domains;
mod gateways;
mod ingresses;
mod lowering;
mod policies;
mod routes;
mod tcp_routes;
#[cfg(test)]
mod tests;
mod tls_routes;

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;

use self::backends::{ServiceBackends, ServicePort};
pub use self::backends::{aliases, endpoints};
pub use self::domains::DomainVerdict;
use self::gateways::ClassVerdict;
pub use self::gateways::{GatewayVerdict, ListenerVerdict, PROTOCOL_CONFLICT};
use self::ingresses::IngressVerdict;
pub use self::lowering::PublishedAddresses;
use self::lowering::{Lowering, PORT_UNAVAILABLE};
use self::policies::Attachments;
pub use self::policies::PolicyVerdict;
pub use self::routes::RouteVerdict;
use self::tcp_routes::SUPERSEDED;
use super::cluster::ClusterSnapshot;
use super::objects::{
    BackendPolicy, KubeKind, KubeObject, KubeRoute, ListenerPolicy, ObjectKey, Policy, RoutePolicy,
    StatusFault, TcpRoute, TlsRoute,
};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::{ClosedWay, Condition, Declared, Guards, Kind, NamePattern, ObjectId, Routing, Shown};
use crate::source::{CanListen, ClusterSettings};

/// The reason of a route that would lead round another's guards.
const SIDE_DOOR: &str = "SideDoor";
/// What a TCPRoute has of its port.
static EVERY_NAME: NamePattern = NamePattern::Any;

/// Adds to `model`, which may hold what files say.
pub fn lower(
    cluster: &ClusterSnapshot,
    settings: &ClusterSettings,
    model: &mut Declared,
    can_listen: CanListen<'_>,
) -> Verdicts {
    let backends = ServiceBackends::new(cluster, settings);
    let published = PublishedAddresses::new(cluster, settings);
    let mut pass = Lowering { cluster, settings, model, backends, published, can_listen, ports: [].into() };
    let classes = gateways::classes(cluster, settings);
    let mut gateways = gateways::lower(&mut pass, &classes);
    let listener_policies = gateways::apply(&mut pass, &mut gateways);
    let has_route = |kind: &str, key: &ObjectKey| match kind {
        TcpRoute::KIND => cluster.tcp_routes.contains_key(key),
        _ => cluster.tls_routes.contains_key(key),
    };
    let mut route_policies = Attachments::new(&cluster.route_policies, settings, has_route, |_| Ok(()));
    let routes = tls_routes::lower(&mut pass, &mut gateways, &mut route_policies);
    let tcp_routes = tcp_routes::lower(&mut pass, &mut gateways, &mut route_policies);
    let ingresses = ingresses::lower(&mut pass, &gateways);
    let domains = domains::lower(&mut pass, &gateways);
    pass.model.endpoints.extend(pass.backends.endpoints);
    Verdicts {
        classes,
        gateways,
        routes,
        tcp_routes,
        takes_tcp_routes: cluster.tcp_fault.is_none(),
        ingresses,
        domains,
        unclaimed_routes: domains::unclaimed(cluster, settings),
        listener_policies,
        route_policies: route_policies.finish(),
        backend_policies: pass.backends.policies.finish(),
        services: pass.backends.used,
        published: pass.published,
    }
}

#[derive(Default)]
pub struct Verdicts {
    pub classes: Vec<ClassVerdict>,
    pub gateways: Vec<GatewayVerdict>,
    pub routes: Vec<RouteVerdict<TlsRoute>>,
    pub tcp_routes: Vec<RouteVerdict<TcpRoute>>,
    pub takes_tcp_routes: bool,
    pub ingresses: Vec<IngressVerdict>,
    pub domains: Vec<DomainVerdict>,
    /// The Routes that no Domain names.
    pub unclaimed_routes: Vec<Arc<KubeObject<KubeRoute>>>,
    pub listener_policies: Vec<PolicyVerdict<ListenerPolicy>>,
    pub route_policies: Vec<PolicyVerdict<RoutePolicy>>,
    pub backend_policies: Vec<PolicyVerdict<BackendPolicy>>,
    /// The ports of Services that some route leads to.
    pub services: HashMap<ObjectKey, Vec<ServicePort>>,
    pub published: PublishedAddresses,
}

/// Something about an object that only a person can fix.
pub struct Notice {
    pub about: ObjectReference,
    pub reason: &'static str,
    pub message: String,
}

impl Notice {
    pub fn new<K: KubeKind>(object: &KubeObject<K>, (reason, message): StatusFault) -> Self {
        let about = ObjectReference {
            api_version: Some(K::resource(object.version).api_version),
            kind: Some(K::KIND.to_owned()),
            namespace: Some(object.namespace.clone()),
            name: Some(object.name.clone()),
            uid: Some(object.uid.clone()),
            ..Default::default()
        };
        Self { about, reason, message }
    }
}

impl Verdicts {
    /// Adds what is known only from the whole routing: which names other routes have won, and which ways are closed.
    pub fn settle(&mut self, routing: &Routing) {
        let losses = Losses::new(routing);
        losses.settle(&mut self.routes, Kind::GatewayRoute);
        losses.settle(&mut self.tcp_routes, Kind::GatewayTcpRoute);
        for IngressVerdict { object, names, faults } in &mut self.ingresses {
            faults.extend(losses.take_from(names, &object.id(Kind::Ingress)));
        }
        for DomainVerdict { route, route_closed, .. } in &mut self.domains {
            let closed = route.as_ref().and_then(|route| losses.closed.get(&route.id(Kind::Route))?.first());
            *route_closed = closed.map(|(.., fault)| fault.clone());
        }
        note_closed_plain_ways(&mut self.route_policies, routing);
        note_closed_plain_ways(&mut self.listener_policies, routing);
    }

    pub fn notices(&self) -> Vec<Notice> {
        let mut notices = Vec::new();
        for GatewayVerdict { object, refused, address_fault, listeners } in &self.gateways {
            let of_listeners = listeners.iter().filter_map(|listener| {
                let without_quic = listener.quic_fault.clone().map(|why| (PORT_UNAVAILABLE, why));
                let (reason, why) =
                    listener.refused.clone().or(listener.unreachable.clone()).or(without_quic)?;
                Some((reason, format!("the listener {}: {why}", listener.spec.name)))
            });
            let faults = refused.iter().chain(address_fault).cloned().chain(of_listeners);
            notices.extend(faults.map(|fault| Notice::new(object, fault)));
        }
        notices.extend(of_routes(&self.routes).chain(of_routes(&self.tcp_routes)));
        for IngressVerdict { object, faults, .. } in &self.ingresses {
            notices.extend(faults.iter().map(|fault| Notice::new(object, fault.clone())));
        }
        for DomainVerdict { route, route_closed, .. } in &self.domains {
            notices.extend(route.iter().zip(route_closed.clone()).map(|(to, fault)| Notice::new(to, fault)));
        }
        notices.extend(of_policies(&self.listener_policies));
        notices.extend(of_policies(&self.route_policies));
        notices.extend(of_policies(&self.backend_policies));
        notices
    }

    pub fn warnings(&self) -> Vec<Diagnostic> {
        let warning = |Notice { about, message, .. }| {
            let [kind, namespace, name] =
                [about.kind, about.namespace, about.name].map(Option::unwrap_or_default);
            // `Shown` cuts a long text, and the ways out come last.
            let clauses: Vec<_> = message.split("; ").map(|clause| Shown(clause).to_string()).collect();
            Diagnostic::warning(
                format!("the {kind} {namespace}/{name}: {}", clauses.join("; ")),
                format!("see `kubectl describe --namespace {namespace} {kind} {name}`"),
            )
        };
        self.notices().into_iter().map(warning).collect()
    }
}

/// What keeps the routes of a routing from serving their names.
struct Losses<'a> {
    /// The route that has each name on each ingress.
    winners: foldhash::HashMap<(usize, &'a NamePattern), &'a ObjectId>,
    /// For each route, the names that it has on an ingress and refuses to every client.
    closed: foldhash::HashMap<&'a ObjectId, Vec<(usize, &'a NamePattern, StatusFault)>>,
}

impl<'a> Losses<'a> {
    fn new(routing: &'a Routing) -> Self {
        let mut losses = Self { winners: Default::default(), closed: Default::default() };
        for ClosedWay { route, ingress, condition, why, .. } in &routing.closed {
            let names: Vec<_> = match condition {
                Condition::Hello(matches) => matches.iter().flat_map(|each| &each.names).collect(),
                Condition::Always => vec![&EVERY_NAME],
                _ => continue,
            };
            let names = names.into_iter();
            let closed = names.map(|name| (*ingress, name, (SIDE_DOOR, format!("it is closed: {why}"))));
            losses.closed.entry(route).or_default().extend(closed);
        }
        for route in routing.routes.iter().rev() {
            losses.winners.extend(route.names().map(|name| ((route.ingress, name), &route.id)));
            let section = route.rules.first().and_then(|rule| rule.action.section.as_ref());
            if let Some(listener) = section.filter(|section| *section.guards == Guards::closed()) {
                let why = format!("the listener {} is closed; see its Gateway's status", listener.id);
                let names =
                    route.names().chain(routing.ingresses[route.ingress].forwards.then_some(&EVERY_NAME));
                let closed = names.map(|name| (route.ingress, name, ("ListenerClosed", why.clone())));
                losses.closed.entry(&route.id).or_default().extend(closed);
            }
        }
        losses
    }

    /// A parent is refused for a side door, or if it is left with none of its names.
    fn settle<K: KubeKind>(&self, routes: &mut [RouteVerdict<K>], kind: Kind) {
        for RouteVerdict { object, parents, .. } in routes {
            for parent in parents {
                parent.lost.extend(self.take_from(&mut parent.names, &object.id(kind)));
                let side_door = parent.lost.iter().find(|(reason, _)| *reason == SIDE_DOOR);
                // Gateway API has a TCPRoute accepted even if an older one gets all its connections.
                let loss = parent.lost.iter().find(|(reason, _)| *reason != SUPERSEDED);
                if let Some(&(reason, _)) = side_door.or(loss.filter(|_| parent.names.is_empty())) {
                    let causes: Vec<_> = parent.lost.drain(..).map(|(_, why)| why).collect();
                    parent.refused.get_or_insert((reason, causes.join("; ")));
                }
            }
        }
    }

    /// Takes out the names that `route` doesn't serve, and says why.
    fn take_from(&self, names: &mut Vec<(usize, NamePattern)>, route: &ObjectId) -> Vec<StatusFault> {
        let mut faults = Vec::new();
        names.retain(|(ingress, name)| {
            let winner = self.winners.get(&(*ingress, name)).filter(|winner| **winner != route);
            let conflict =
                winner.map(|id| ("HostnameConflict", format!("{name} goes to the {} {id}", id.kind())));
            let mut closed = self.closed.get(route).into_iter().flatten();
            let closed = closed.find(|(at, closed, _)| at == ingress && *closed == name);
            let Some(fault) = conflict.or(closed.map(|(.., fault)| fault.clone())) else { return true };
            if !faults.contains(&fault) {
                faults.push(fault);
            }
            false
        });
        faults
    }
}

/// Tells the policies whose `httpPort`, `http` or `nonTls` was left out.
fn note_closed_plain_ways<K>(policies: &mut [PolicyVerdict<K>], routing: &Routing) {
    let plain: Vec<_> =
        routing.closed.iter().filter(|way| !matches!(way.condition, Condition::Hello(_))).collect();
    for PolicyVerdict { plain_routes, notes, .. } in policies {
        let closed = plain.iter().filter(|way| plain_routes.contains(&way.route));
        notes.extend(closed.map(|way| format!("a way in is closed: {}", way.why)));
        notes.dedup();
    }
}

fn of_routes<K: KubeKind>(routes: &[RouteVerdict<K>]) -> impl Iterator<Item = Notice> {
    routes.iter().flat_map(|RouteVerdict { object, parents, unresolved, .. }| {
        let faults = parents.iter().flat_map(|parent| parent.refused.iter().chain(&parent.lost));
        faults.chain(unresolved).map(|fault| Notice::new(object, fault.clone()))
    })
}

fn of_policies<K: Policy>(policies: &[PolicyVerdict<K>]) -> impl Iterator<Item = Notice> {
    let ours = policies.iter().filter(|policy| policy.targets.iter().any(Option::is_some));
    ours.flat_map(|PolicyVerdict { object, targets, notes, .. }| {
        let faults = targets.iter().flatten().filter_map(|verdict| verdict.clone().err());
        let ignored = notes.iter().map(|note| ("Ignored", note.clone()));
        faults.chain(ignored).map(|fault| Notice::new(object, fault))
    })
}
