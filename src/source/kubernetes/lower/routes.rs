//! TLSRoutes: which listeners they attach to, and with which names.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::backends::Backends;
use super::fault::Fault;
use super::gateways::{GatewayVerdict, ListenerVerdict};
use crate::model::hostname::NamePattern;
use crate::model::{Backend, Declared, Destination, Kind, Match, ObjectId, Route, Rule, Scope};
use crate::source::kubernetes::cache::Object;
use crate::source::kubernetes::cluster::Snapshot;
use crate::source::kubernetes::names::GATEWAY_GROUP;
use crate::source::kubernetes::objects::{ParentRef, TlsRoute};

pub struct RouteVerdict {
    pub object: Arc<Object<TlsRoute>>,
    /// Only those that are our Gateways, each with why it isn't accepted.
    pub parents: Vec<(ParentRef, Option<Fault>)>,
    pub unresolved: Option<Fault>,
}

/// Two routes can come to one name on a listener. Then the one that wrote the name itself wins, and
/// after it the longest wildcard: this is the length of that, if it was narrowed to the listener's.
type Narrowed = Option<Reverse<usize>>;

pub fn identity(route: &Object<TlsRoute>) -> ObjectId {
    ObjectId::new(Kind::GatewayRoute, Scope::of_namespace(&route.namespace), &route.name)
}

pub fn lower(
    cluster: &Snapshot,
    gateways: &mut [GatewayVerdict],
    backends: &mut Backends<'_>,
    model: &mut Declared,
) -> Vec<RouteVerdict> {
    let mut objects: Vec<_> = cluster.tls_routes.values().collect();
    objects.sort_by_cached_key(|route| route.seniority());
    let (mut verdicts, mut routes) = (Vec::new(), Vec::new());
    for object in objects {
        let hostnames: Vec<_> =
            object.body.spec.hostnames.iter().filter_map(|name| NamePattern::parse(name).ok()).collect();
        let (mut parents, mut attached) = (Vec::new(), BTreeSet::new());
        for parent in object
            .body
            .spec
            .parent_refs
            .iter()
            .filter(|parent| parent.group == GATEWAY_GROUP && parent.kind == "Gateway")
        {
            let wanted = (parent.namespace.as_ref().unwrap_or(&object.namespace), &parent.name);
            if let Some(at) = gateways
                .iter()
                .position(|gateway| (&gateway.object.namespace, &gateway.object.name) == wanted)
            {
                let listeners = attach(parent, &object.namespace, &hostnames, &gateways[at], cluster);
                attached.extend(listeners.iter().flatten().map(|listener| (at, *listener)));
                parents.push((parent.clone(), listeners.err()));
            }
        }
        let mut names: BTreeMap<(Narrowed, usize), Vec<NamePattern>> = BTreeMap::new();
        for (gateway, listener) in attached {
            let listener = &mut gateways[gateway].listeners[listener];
            listener.attached_routes += 1;
            let Some(ingress) = listener.ingress else { continue };
            for (name, narrowed) in hostnames
                .iter()
                .filter_map(|name| intersect(name, &listener.hostname))
                .filter(|(name, _)| listener.owns(name, model))
            {
                names.entry((narrowed, ingress)).or_default().push(name);
            }
        }
        let (destinations, unresolved) =
            if parents.is_empty() { Default::default() } else { destinations(object, backends) };
        routes.extend(names.into_iter().map(|((narrowed, ingress), names)| {
            let matches = [Match { names, alpn: Vec::new() }].into();
            let rule = Rule {
                number: 0,
                matches,
                destinations: destinations.clone(),
                idle_timeout: model.ingresses[ingress].idle_timeout,
            };
            (narrowed, Route { id: identity(object), ingress, rules: vec![rule] })
        }));
        verdicts.push(RouteVerdict { object: object.clone(), parents, unresolved });
    }
    // The sort is stable, so ties still go to the oldest.
    routes.sort_by_key(|(narrowed, _)| *narrowed);
    model.routes.extend(routes.into_iter().map(|(_, route)| route));
    verdicts
}

/// The listeners that take the route, or the furthest that it got.
fn attach(
    parent: &ParentRef,
    namespace: &str,
    hostnames: &[NamePattern],
    gateway: &GatewayVerdict,
    cluster: &Snapshot,
) -> Result<Vec<usize>, Fault> {
    let mut listeners: Vec<_> = gateway.listeners.iter().enumerate().collect();
    let mut narrow = |keep: &dyn Fn(&ListenerVerdict) -> bool, reason, message: &str| {
        listeners.retain(|(_, listener)| keep(listener));
        if listeners.is_empty() { Err((reason, message.to_owned())) } else { Ok(()) }
    };
    narrow(
        &|listener| {
            parent.section_name.as_ref().is_none_or(|name| *name == listener.spec.name)
                && parent.port.is_none_or(|port| port == listener.spec.port)
        },
        "NoMatchingParent",
        "the Gateway has no listener with this sectionName and port",
    )?;
    narrow(
        &|listener| listener.takes_tls_routes && gateway.admits(&listener.spec, namespace, cluster),
        "NotAllowedByListeners",
        "no listener in TLS Passthrough mode allows TLSRoutes from this namespace",
    )?;
    narrow(
        &|listener| hostnames.iter().any(|name| intersect(name, &listener.hostname).is_some()),
        "NoMatchingListenerHostname",
        "none of the route's hostnames matches a listener's",
    )?;
    Ok(listeners.into_iter().map(|(at, _)| at).collect())
}

/// The names that both cover.
fn intersect(route: &NamePattern, listener: &NamePattern) -> Option<(NamePattern, Narrowed)> {
    let is_within =
        |narrow: &NamePattern, wide: &NamePattern| narrow.with_wider().any(|wider| wider == *wide);
    if is_within(route, listener) {
        return Some((route.clone(), None));
    }
    is_within(listener, route).then(|| (listener.clone(), Some(Reverse(route.to_string().len()))))
}

/// A broken backend becomes one without endpoints, which keeps its share and refuses it.
fn destinations(route: &Object<TlsRoute>, backends: &mut Backends<'_>) -> (Vec<Destination>, Option<Fault>) {
    let (mut destinations, mut first_fault) = (Vec::new(), None);
    for reference in route.body.spec.rules.iter().flat_map(|rule| &rule.backend_refs) {
        let backend = backends.resolve(reference, &route.namespace).unwrap_or_else(|fault| {
            first_fault.get_or_insert(fault);
            Arc::new(Backend::new(ObjectId::new(
                Kind::Service,
                Scope::of_namespace(&route.namespace),
                &format!("{} (unresolved)", reference.name),
            )))
        });
        destinations.push(Destination { backend, port: None, weight: reference.weight.unwrap_or(1) });
    }
    destinations.retain(|destination| destination.weight > 0);
    (destinations, first_fault)
}
