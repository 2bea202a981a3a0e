//! Closes the ways in that can't be refused with their file.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::side_doors::side_doors;
use super::ways::{Ways, field_of, has_guards, pool_id, servers};
use crate::model::{
    Access, ActionTarget, ClosedWay, Condition, Destination, Endpoints, Reason, Route, Routing,
};
use crate::route::{Choice, RulesByHost};

/// For the ways that can't be refused with their file: those of a cluster, where one object may hold up no other, and
/// those that depend on which Domain has been granted a host.
pub fn close_side_doors(routing: &mut Routing, endpoints: &Endpoints) {
    if has_guards(routing) {
        let ways = Ways::new(routing);
        let doors = side_doors(&ways, endpoints).iter().map(|door| (door.open, door.reason(&ways))).collect();
        close(routing, doors);
    }
}

/// Only a hello meets an endpoint's demand for a certificate, so no other protocol may lead to an enforced host's
/// backend. `served` still knows the backends of a host whose owner has since gone.
pub fn close_ways_to_enforced_hosts(routing: &mut Routing, endpoints: &Endpoints, served: &Routing) {
    note_enforced_backends(routing, served);
    let by_backend: HashMap<_, _> =
        routing.hosts.iter().flat_map(|policy| policy.backends.iter().map(|id| (id, &policy.host))).collect();
    if by_backend.is_empty() {
        return;
    }
    let mut pools = HashSet::default();
    let mut by_server = HashMap::default();
    for to in routing.destinations().filter(|to| to.http_port.is_none() && pools.insert(pool_id(to))) {
        if let Some(host) = by_backend.get(&to.backend.id) {
            by_server.extend(servers(to, endpoints).into_iter().map(|server| (server, *host)));
        }
    }

    let mut ways = Vec::new();
    for (route, written) in routing.routes.iter().enumerate() {
        for (rule, written) in written.rules.iter().enumerate() {
            if matches!(written.condition, Condition::Hello(_)) {
                continue;
            }
            let field = field_of(written);
            let reason = written.action.destinations().iter().find_map(|to| {
                let backend = &to.backend.id;
                let at_tls_port = Destination { http_port: None, ..to.clone() };
                let all = || [to, &at_tls_port].into_iter().flat_map(|to| servers(to, endpoints));
                let at_same_server = || all().find_map(|server| by_server.get(&server));
                let host = by_backend.get(backend).or_else(at_same_server)?;
                Some(Reason::new(
                    format!("`{field}` is closed: it leads to `{backend}`, a backend of {host}, which enforces mTLS"),
                    "remove it, or lead it to a backend that serves no enforced host",
                ))
            });
            ways.extend(reason.map(|reason| (Choice { route, rule }, reason)));
        }
    }
    close(routing, ways);
}

/// `ways` are in the order of the routes.
fn close(routing: &mut Routing, ways: Vec<(Choice, Reason)>) {
    for (way, why) in ways.into_iter().rev() {
        let Route { id, ingress, rules, .. } = Arc::make_mut(&mut routing.routes[way.route]);
        let is_sole = rules.len() == 1;
        let rule = &mut rules[way.rule];
        let condition = rule.condition.clone();
        let closed = ClosedWay { route: id.clone(), ingress: *ingress, rule: rule.number, condition, why };
        routing.closed.push(closed);
        match rule.condition {
            Condition::Request(..) => drop(rules.remove(way.rule)),
            Condition::OtherProtocol(_) if is_sole => {
                routing.ingresses[*ingress].silent_entries.clear();
                routing.routes.remove(way.route);
            }
            // It keeps its clients, which a later rule would lead to another backend.
            _ => rule.action.target = ActionTarget::Refuse,
        }
    }
}

fn note_enforced_backends(routing: &mut Routing, served: &Routing) {
    let Routing { routes, hosts, .. } = routing;
    let is_open = |access: &Access| matches!(access, Access::Open { .. });
    let enforced = hosts.iter().filter(|policy| !is_open(&policy.access));
    let rules = RulesByHost::new(routes, enforced.map(|policy| &policy.host));
    let before: HashMap<_, _> = served.hosts.iter().map(|policy| (&policy.host, &policy.backends)).collect();
    for policy in hosts.iter_mut().filter(|policy| !is_open(&policy.access)) {
        let is_its_own = |route: &Route| match &policy.access {
            Access::Open { owner } | Access::Enforced { owner } => route.id == *owner,
            Access::ClosedOn(closed) => closed.contains(&route.id),
            Access::Closed => route.id.scope().namespace() == policy.domain.namespace(),
        };
        let choices = rules.matching(&policy.host).map(|(_, choice)| choice);
        let own = choices.filter(|choice| is_its_own(&routes[choice.route]));
        let destinations =
            own.flat_map(|choice| routes[choice.route].rules[choice.rule].action.destinations());
        let mut backends: Vec<_> = destinations.map(|destination| destination.backend.id.clone()).collect();
        if policy.access == Access::Closed {
            backends.extend(before.get(&policy.host).into_iter().copied().flatten().cloned());
        }
        backends.sort();
        backends.dedup();
        policy.backends = backends;
    }
}
