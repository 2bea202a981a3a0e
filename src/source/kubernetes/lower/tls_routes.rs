//! TLSRoutes: with which names they attach to listeners, and where their plain HTTP goes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::gateways::{GatewayVerdict, ListenerVerdict};
use super::lowering::Lowering;
use super::policies::{Attachments, EffectivePolicy};
use super::routes::RouteVerdict;
use crate::manifest::action::WrittenAction;
use crate::model::{Destination, Kind, Match, NamePattern, Role, RouteBuilder};
use crate::source::kubernetes::objects::{KubeObject, RoutePolicy, TlsRoute, oldest_first};

/// Two routes can come to one name on a listener. Then the one that wrote the name itself wins, and
/// after it the longest wildcard: this is the length of that, if it was narrowed to the listener's.
type Narrowed = Option<Reverse<usize>>;

/// A route's names by their ingress, and by their Gateway and listener where that has settings of its own.
type Names = BTreeMap<(Narrowed, usize, Option<(usize, usize)>), Vec<NamePattern>>;

pub fn lower(
    pass: &mut Lowering<'_>,
    gateways: &mut [GatewayVerdict],
    policies: &mut Attachments<RoutePolicy>,
) -> Vec<RouteVerdict<TlsRoute>> {
    let mut verdicts = Vec::new();
    let mut routes = Vec::new();
    for object in oldest_first(&pass.cluster.tls_routes) {
        let mut verdict = RouteVerdict::new(object);
        let names = attach_all(pass, &mut verdict, gateways);
        if !verdict.parents.is_empty() {
            let mut tls = verdict.destinations(pass);
            let mut effective = verdict.policy(policies);
            let mut action = effective.spec.take().unwrap_or_default();
            let mut http = plain_http(pass, object, &tls, &mut action, &mut effective, policies);
            let all = tls.iter_mut().chain(&mut http);
            verdict.close_if_refused(
                effective.closed,
                pass.settings.strict,
                Arc::make_mut(&mut action.spec),
                all,
            );
            for ((narrowed, ingress, listener), names) in names {
                let section =
                    listener.and_then(|(gateway, at)| gateways[gateway].listeners[at].section.as_ref());
                let route = RouteBuilder::new(object.id(Kind::GatewayRoute), &pass.model.ingresses, ingress)
                    .within(section)
                    .tls_and_http(Match::of_names(names), tls.clone(), http.clone(), &action.spec);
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

fn attach_all(
    pass: &Lowering<'_>,
    verdict: &mut RouteVerdict<TlsRoute>,
    gateways: &mut [GatewayVerdict],
) -> Names {
    let written = &verdict.object.body.spec.hostnames;
    let mut hostnames: Vec<_> = written.iter().filter_map(|name| NamePattern::parse(name).ok()).collect();
    // Before version 1 a route could have none, and then took its listeners'.
    hostnames.extend(written.is_empty().then_some(NamePattern::Any));
    let fits = |it: &ListenerVerdict| hostnames.iter().any(|name| intersect(name, &it.hostname).is_some());
    let mut names = Names::new();
    let mut attached = BTreeSet::new();
    for (gateway, mut parent) in verdict.find_parents(pass, gateways) {
        let mut fenced = Vec::new();
        for at in parent.attach(&verdict.object, &gateways[gateway], pass.cluster, fits) {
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
        fenced.retain(|name| !parent.names.contains(name));
        for (_, name) in fenced {
            parent.lost.push(("HostnameConflict", format!("{name} belongs to a more specific listener")));
        }
        verdict.parents.push(parent);
    }
    names
}

/// The destinations that the policy's `http` names. It takes an `httpPort` that can't be honoured out of `action`.
fn plain_http(
    pass: &mut Lowering<'_>,
    route: &KubeObject<TlsRoute>,
    tls: &[Destination],
    action: &mut WrittenAction,
    effective: &mut EffectivePolicy<RoutePolicy>,
    policies: &mut Attachments<RoutePolicy>,
) -> Vec<Destination> {
    let Some(http) = &action.http else { return Vec::new() };
    let field = if action.spec.http_port.is_some() { "httpPort" } else { "http" };
    policies.record_plain_route(effective, field, route.id(Kind::GatewayRoute));
    // `httpPort` is a port of the Pods, which a ReferenceGrant for their Service doesn't cover.
    let is_foreign = |to: &Destination| to.backend.id.scope().namespace() != route.namespace;
    if tls.iter().any(|to| to.role != Role::Drained && is_foreign(to))
        && Arc::make_mut(&mut action.spec).http_port.take().is_some()
    {
        policies.ignore(effective, field, "a backend is in another namespace");
    }
    let mut faults = Vec::new();
    let destinations = pass.backends.destinations(&http.destinations, &route.namespace, &mut faults);
    for why in faults {
        policies.warn(effective, field, format!("a destination of `http` refuses its clients: {why}"));
    }
    destinations
}

/// The names that both cover.
fn intersect(route: &NamePattern, listener: &NamePattern) -> Option<(NamePattern, Narrowed)> {
    if route.with_wider().any(|wider| wider == *listener) {
        return Some((route.clone(), None));
    }
    let is_wider = listener.with_wider().any(|wider| wider == *route);
    is_wider.then(|| (listener.clone(), Some(Reverse(route.to_string().len()))))
}
