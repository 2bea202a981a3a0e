//! The gateway can't see a second HTTP request, or a hello that comes after a silence. So `httpPort` and `nonTls`
//! could get round what guards a backend on its other routes. This closes them, or warns.

use foldhash::{HashMap, HashMapExt, HashSet};

use crate::manifest::diagnostic::{Diagnostic, Findings, Location, Severity};
use crate::manifest::limits::MAX_FINDINGS;
use crate::manifest::yaml::Place;
use crate::model::{Access, Destination, Kind, ObjectId, Route, Routing, Rule};
use crate::route::RulesByHost;
use crate::source::files::Versions;

/// `served` still knows the backends of a host whose owner has since gone.
pub fn confine(routing: &mut Routing, served: &Routing, files: &Versions) -> Vec<Diagnostic> {
    note_enforced_backends(routing, served);
    if !rules(routing).any(|(route, rule)| !plain_destinations(route, rule).is_empty()) {
        return Vec::new();
    }
    let mut findings = Findings::up_to(MAX_FINDINGS);
    let places = Places::new(files);
    close_enforced(routing, &places, &mut findings);
    warn_of_guarded(routing, &places, &mut findings);
    findings.finish(None)
}

fn note_enforced_backends(routing: &mut Routing, served: &Routing) {
    let Routing { routes, hosts, .. } = routing;
    let is_open = |access: &Access| matches!(access, Access::Open { .. });
    let rules = RulesByHost::new(
        routes,
        hosts.iter().filter(|policy| !is_open(&policy.access)).map(|policy| &policy.host),
    );
    let before: HashMap<_, _> = served.hosts.iter().map(|policy| (&policy.host, &policy.backends)).collect();
    for policy in hosts.iter_mut().filter(|policy| !is_open(&policy.access)) {
        let is_its_own = |route: &Route| match &policy.access {
            Access::Open { owner } | Access::Enforced { owner } => route.id == *owner,
            Access::ClosedOn(closed) => closed.contains(&route.id),
            Access::Closed => route.id.scope().namespace() == policy.domain.namespace(),
        };
        let own = rules
            .matching(&policy.host)
            .map(|(_, choice)| choice)
            .filter(|choice| is_its_own(&routes[choice.route]));
        let destinations = own.flat_map(|choice| &routes[choice.route].rules[choice.rule].destinations);
        let mut backends: Vec<_> = destinations.map(|destination| destination.backend.id.clone()).collect();
        if policy.access == Access::Closed {
            backends.extend(before.get(&policy.host).into_iter().copied().flatten().cloned());
        }
        backends.sort();
        backends.dedup();
        policy.backends = backends;
    }
}

fn close_enforced(routing: &mut Routing, places: &Places<'_>, findings: &mut Findings) {
    let Routing { routes, hosts, ingresses } = routing;
    let enforced: HashMap<_, _> =
        hosts.iter().flat_map(|policy| policy.backends.iter().map(|id| (id, &policy.host))).collect();
    routes.retain_mut(|route| {
        for at in 0..route.rules.len() {
            let rule = &route.rules[at];
            let mut backends =
                plain_destinations(route, rule).iter().map(|destination| &destination.backend.id);
            let Some((backend, host)) = backends.find_map(|id| enforced.get_key_value(id)) else { continue };
            findings.push_with(Severity::Warning, || {
                let message = format!(
                    "`{}` is ignored: it leads to `{backend}`, a backend of {host}, which enforces mTLS",
                    field(route)
                );
                let help = "remove it, or lead it to a backend that serves no enforced host";
                Diagnostic { location: places.of(route, rule), ..Diagnostic::warning(message, help) }
            });
            if route.id.kind() == Kind::NonTls {
                ingresses[route.ingress].after_silence = None;
                return false;
            }
            route.rules[at].http.clear();
        }
        true
    });
}

fn warn_of_guarded(routing: &Routing, places: &Places<'_>, findings: &mut Findings) {
    let is_restricted = |route: &Route| routing.ingresses[route.ingress].guards.is_restricted();
    let mut guarded: HashMap<&ObjectId, Vec<(&Route, &Rule)>> = HashMap::new();
    for (route, rule) in rules(routing).filter(|(route, rule)| rule.guards.is_some() || is_restricted(route))
    {
        for destination in &rule.destinations {
            let known = guarded.entry(&destination.backend.id).or_default();
            // Of two with different guards, one differs from any third. So a few are as good as all.
            if known.len() < 4
                && known
                    .iter()
                    .all(|(other, its)| (other.ingress, &its.guards) != (route.ingress, &rule.guards))
            {
                known.push((route, rule));
            }
        }
    }
    let mut warned = HashSet::default();
    for (route, rule) in rules(routing) {
        let is_bypassed = |(other, its): &&(&Route, &Rule)| {
            (its.guards.is_some() && its.guards != rule.guards)
                || (is_restricted(other) && other.ingress != route.ingress)
        };
        for backend in plain_destinations(route, rule).iter().map(|destination| &destination.backend.id) {
            let Some((other, its)) = guarded.get(backend).into_iter().flatten().find(is_bypassed) else {
                continue;
            };
            // A Domain may have repeated the rule.
            if !warned.insert((&route.id, rule.number, backend)) {
                continue;
            }
            findings.push_with(Severity::Warning, || {
                let message = format!(
                    "`{}` leads to `{backend}`, so a client can reach it without passing the guards of rule {} of `{}`",
                    field(route), its.number, other.id
                );
                let help = "only a connection's first bytes are judged; use the same guards, or a backend that serves nothing guarded";
                Diagnostic { location: places.of(route, rule), ..Diagnostic::warning(message, help) }
            });
        }
    }
}

fn rules(routing: &Routing) -> impl Iterator<Item = (&Route, &Rule)> {
    routing.routes.iter().flat_map(|route| route.rules.iter().map(move |rule| (route, rule)))
}

fn plain_destinations<'a>(route: &Route, rule: &'a Rule) -> &'a [Destination] {
    if route.id.kind() == Kind::NonTls { &rule.destinations } else { &rule.http }
}

fn field(route: &Route) -> &'static str {
    if route.id.kind() == Kind::NonTls { "nonTls" } else { "httpPort" }
}

/// Where each `httpPort` and `nonTls` is written, by its route and rule.
struct Places<'a>(HashMap<(ObjectId, usize), &'a Place>);

impl<'a> Places<'a> {
    fn new(files: &'a Versions) -> Self {
        let mut places = HashMap::new();
        for file in files.values().map(|version| &version.file) {
            for route in &file.routes {
                let ports = route
                    .rules
                    .iter()
                    .enumerate()
                    .filter_map(|(at, rule)| Some((at, rule.http_port.as_ref()?)));
                places.extend(ports.map(|(at, port)| ((route.metadata.id.clone(), at), &port.place)));
            }
            let non_tls = file.ingresses.iter().filter_map(|ingress| ingress.non_tls.as_ref());
            places.extend(
                non_tls.map(|non_tls| ((non_tls.id.clone(), 0), &non_tls.destination.deployment.place)),
            );
        }
        Self(places)
    }

    fn of(&self, route: &Route, rule: &Rule) -> Option<Location> {
        self.0.get(&(route.id.clone(), rule.number)).map(|place| place.locate())
    }
}
