//! TLSRoutes: which listeners they attach to, and with which names.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::backends::unresolved;
use super::gateways::{GatewayVerdict, ListenerVerdict};
use super::lowering::Lowering;
use super::policies::{Attachments, STRICT, strict_fault};
use crate::model::{ActionSpec, Destination, Guards, Kind, Match, NamePattern, Role, RouteBuilder};
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::objects::{
    GATEWAY_GROUP, KubeObject, ParentRef, RoutePolicy, StatusFault, TlsRoute, object_key, oldest_first,
};

pub struct RouteVerdict {
    pub object: Arc<KubeObject<TlsRoute>>,
    /// The parents that are our Gateways.
    pub parents: Vec<ParentVerdict>,
    /// The parents that another installation with our controller's name serves.
    pub foreign_parents: Vec<ParentRef>,
    pub unresolved: Option<StatusFault>,
}

pub struct ParentVerdict {
    pub reference: ParentRef,
    pub refused: Option<StatusFault>,
    /// The names that it serves there, each with the place of its ingress.
    pub names: Vec<(usize, NamePattern)>,
    /// Says of each name that it doesn't serve why not.
    pub lost: Vec<StatusFault>,
}

/// Two routes can come to one name on a listener. Then the one that wrote the name itself wins, and
/// after it the longest wildcard: this is the length of that, if it was narrowed to the listener's.
type Narrowed = Option<Reverse<usize>>;

pub fn lower(
    pass: &mut Lowering<'_>,
    gateways: &mut [GatewayVerdict],
    policies: &mut Attachments<RoutePolicy>,
) -> Vec<RouteVerdict> {
    let mut verdicts = Vec::new();
    let mut routes = Vec::new();
    for object in oldest_first(&pass.cluster.tls_routes) {
        let mut verdict = RouteVerdict {
            object: object.clone(),
            parents: Vec::new(),
            foreign_parents: Vec::new(),
            unresolved: None,
        };
        let names = attach_all(pass, &mut verdict, gateways);
        if !verdict.parents.is_empty() {
            let (destinations, action) = action(pass, &mut verdict, policies);
            for ((narrowed, ingress, listener), names) in names {
                let section =
                    listener.and_then(|(gateway, at)| gateways[gateway].listeners[at].section.as_ref());
                let route = RouteBuilder::new(object.id(Kind::GatewayRoute), &pass.model.ingresses, ingress);
                let route = route.within(section).tls(Match::of_names(names), destinations.clone(), &action);
                routes.push((narrowed, route.finish()));
            }
        }
        verdicts.push(verdict);
    }
    // The sort is stable, so ties still go to the oldest.
    routes.sort_by_key(|(narrowed, _)| *narrowed);
    pass.model.routes.extend(routes.into_iter().map(|(_, route)| route));
    verdicts
}

/// A route's names by their ingress, and by their Gateway and listener where that has settings of its own.
type Names = BTreeMap<(Narrowed, usize, Option<(usize, usize)>), Vec<NamePattern>>;

fn attach_all(pass: &Lowering<'_>, verdict: &mut RouteVerdict, gateways: &mut [GatewayVerdict]) -> Names {
    let cluster = pass.cluster;
    let KubeObject { namespace, body: TlsRoute { spec }, .. } = &*verdict.object;
    let mut hostnames: Vec<_> =
        spec.hostnames.iter().filter_map(|name| NamePattern::parse(name).ok()).collect();
    // Before version 1 a route could have none, and then took its listeners'.
    hostnames.extend(spec.hostnames.is_empty().then_some(NamePattern::Any));
    let mut names = Names::new();
    let mut attached = BTreeSet::new();
    for reference in spec.parent_refs.iter().filter(|to| to.group == GATEWAY_GROUP && to.kind == "Gateway") {
        let wanted = object_key(reference.namespace.as_ref().unwrap_or(namespace), &reference.name);
        let Some(object) = cluster.gateways.get(&wanted) else { continue };
        let Some(gateway) = gateways.iter().position(|gateway| Arc::ptr_eq(&gateway.object, object)) else {
            let class = cluster.classes.get(&object_key("", &object.body.spec.gateway_class_name));
            if class.is_some_and(|class| class.body.spec.controller_name == pass.settings.controller) {
                verdict.foreign_parents.push(reference.clone());
            }
            continue;
        };
        let listeners = attach(reference, namespace, &hostnames, &gateways[gateway], cluster);
        let refused = listeners.as_ref().err().cloned();
        let mut parent =
            ParentVerdict { reference: reference.clone(), refused, names: Vec::new(), lost: Vec::new() };
        let mut fenced = Vec::new();
        for at in listeners.into_iter().flatten() {
            let listener = &mut gateways[gateway].listeners[at];
            let is_new = attached.insert((gateway, at));
            listener.attached_routes += usize::from(is_new);
            let Some(ingress) = listener.ingress else { continue };
            for (name, narrowed) in hostnames.iter().filter_map(|name| intersect(name, &listener.hostname)) {
                if !listener.owns(&name, pass.model) {
                    fenced.push((ingress, name));
                    continue;
                }
                if is_new {
                    let key = (narrowed, ingress, listener.section.as_ref().map(|_| (gateway, at)));
                    names.entry(key).or_default().push(name.clone());
                }
                parent.names.push((ingress, name));
            }
        }
        if parent.names.is_empty() && fenced.is_empty() {
            let why = "its listeners are not served; see the Gateway's status";
            parent.refused.get_or_insert(("NotAllowedByListeners", why.to_owned()));
        }
        fenced.retain(|name| !parent.names.contains(name));
        for (_, name) in fenced {
            parent.lost.push(("HostnameConflict", format!("{name} belongs to a more specific listener")));
        }
        verdict.parents.push(parent);
    }
    names
}

fn action(
    pass: &mut Lowering<'_>,
    verdict: &mut RouteVerdict,
    policies: &mut Attachments<RoutePolicy>,
) -> (Vec<Destination>, ActionSpec) {
    let route = &*verdict.object;
    let mut destinations = Vec::new();
    for reference in route.body.spec.rules.iter().flat_map(|rule| &rule.backend_refs) {
        let backend = pass.backends.resolve(reference, &route.namespace).unwrap_or_else(|fault| {
            verdict.unresolved.get_or_insert(fault);
            unresolved(&route.namespace, &reference.name)
        });
        let weight = reference.weight.unwrap_or(1);
        // A backend of weight 0 still answers for the route's names, so it stays under the route's guards.
        let role = if weight == 0 { Role::Drained } else { Role::Primary };
        destinations.push(Destination { role, ..Destination::new(backend, None, weight) });
    }

    let section = route.body.spec.rules.first().and_then(|rule| rule.name.as_deref());
    let mut effective = policies.effective(route, section, section.as_slice());
    let mut action = effective.spec.take().unwrap_or_default();
    // `httpPort` is a port of the Pods, which a ReferenceGrant for their Service doesn't cover.
    let is_foreign = |to: &Destination| to.backend.id.scope().namespace() != route.namespace;
    if destinations.iter().any(|to| to.role != Role::Drained && is_foreign(to)) {
        action.http_port = None;
        policies.ignore(&mut effective, "httpPort", "a backend is in another namespace");
    }
    policies.record_plain_route(&effective, "httpPort", route.id(Kind::GatewayRoute));

    let warning = verdict.unresolved.as_ref().filter(|_| pass.settings.strict);
    if let Some(fault) = effective.closed.or(warning.map(|(_, why)| strict_fault(why))) {
        match fault {
            (STRICT, _) => drain_all(&mut destinations),
            _ => action.guards = Guards::closed().shared(),
        }
        for parent in &mut verdict.parents {
            parent.refused.get_or_insert(fault.clone());
        }
    }
    (destinations, action)
}

/// Closes a rule for `--strict`. Closed guards would make a side door of every other route to its Services, and so
/// one object's warning would close the others.
pub fn drain_all(destinations: &mut [Destination]) {
    for destination in destinations {
        destination.role = Role::Drained;
    }
}

/// The listeners that take the route, or the furthest that it got.
fn attach(
    parent: &ParentRef,
    namespace: &str,
    hostnames: &[NamePattern],
    gateway: &GatewayVerdict,
    cluster: &ClusterSnapshot,
) -> Result<Vec<usize>, StatusFault> {
    let mut listeners: Vec<_> = gateway.listeners.iter().enumerate().collect();
    let mut narrow = |keep: &dyn Fn(&ListenerVerdict) -> bool, reason, message: &str| {
        listeners.retain(|(_, listener)| keep(listener));
        if listeners.is_empty() { Err((reason, message.to_owned())) } else { Ok(()) }
    };
    let is_named = |listener: &ListenerVerdict| {
        parent.section_name.as_ref().is_none_or(|name| *name == listener.spec.name)
            && parent.port.is_none_or(|port| port == listener.spec.port)
    };
    narrow(&is_named, "NoMatchingParent", "the Gateway has no listener with this sectionName and port")?;
    let why = "no listener in TLS Passthrough mode allows TLSRoutes from this namespace";
    narrow(&|it| it.takes_tls_routes && it.admits(namespace, cluster), "NotAllowedByListeners", why)?;
    let matches = |it: &ListenerVerdict| hostnames.iter().any(|name| intersect(name, &it.hostname).is_some());
    narrow(&matches, "NoMatchingListenerHostname", "none of the route's hostnames matches a listener's")?;
    Ok(listeners.into_iter().map(|(at, _)| at).collect())
}

/// The names that both cover.
fn intersect(route: &NamePattern, listener: &NamePattern) -> Option<(NamePattern, Narrowed)> {
    if route.with_wider().any(|wider| wider == *listener) {
        return Some((route.clone(), None));
    }
    let is_wider = listener.with_wider().any(|wider| wider == *route);
    is_wider.then(|| (listener.clone(), Some(Reverse(route.to_string().len()))))
}
