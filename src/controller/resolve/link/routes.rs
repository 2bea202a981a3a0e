//! Lowers `TlsRoute`s to the model's routes.

use super::backends::Backends;
use super::directory::duplicate;
use super::ingresses::Ingresses;
use super::overlap::{Matches, warn_of_shadowed_rules};
use super::report::Report;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::field::{Placed, suggestion};
use crate::manifest::tls_route::TlsRoute;
use crate::model;
use crate::model::text::Shown;

const STANDARD_ALPN: [&str; 2] = ["h2", "http/1.1"];
const QUIC_ALPN: &str = "h3";

/// Gives them in the order of their full names, which is the order that breaks ties.
pub fn lower<'a>(
    mut routes: Vec<&'a TlsRoute>,
    ingresses: &Ingresses<'_>,
    backends: &mut Backends<'a>,
    report: &mut Report<'_>,
) -> Vec<model::Route> {
    routes.sort_by_cached_key(|route| (&**route.metadata.id.label(), &route.metadata.id));
    routes.dedup_by(|second, first| {
        let is_same = first.metadata.id == second.metadata.id;
        if is_same {
            report.push(duplicate("TlsRoute", &second.metadata, &first.metadata));
        }
        is_same
    });
    let mut matches = Matches::with_capacity(routes.len());
    let mut lowered = Vec::with_capacity(routes.len());
    for route in routes {
        let (id, ingress) = (&route.metadata.id, ingresses.parent_of(&route.metadata, report));
        let default_idle = ingress.map(|at| ingresses.settings[at].idle_timeout).unwrap_or_default();
        let rules = route.rules.iter().enumerate().map(|(number, rule)| {
            let destinations: Vec<_> = rule
                .destinations
                .iter()
                .filter_map(|to| backends.destination(id.scope(), to, report))
                .collect();
            let mut http = Vec::new();
            if let Some(port) = &rule.http_port {
                http.extend(destinations.iter().map(|destination| backends.at_http_port(destination, port)));
                if ingress.is_some_and(|at| ingresses.settings[at].http_listen.is_empty()) {
                    let message = "`httpPort` has no effect, because the route's ingress takes no plain HTTP";
                    let help = "add `httpListen: [\":80\"]` to the ingress";
                    report.push_with(Severity::Warning, || {
                        Diagnostic::warning(message, help).at(port.place.locate())
                    });
                }
            }
            if ingress.is_some_and(|at| ingresses.settings[at].quic) {
                warn_of_partial_quic(route, number, &destinations, report);
            }
            model::Rule {
                number,
                matches: rule.lowered.clone(),
                destinations,
                http,
                section: None,
                guards: rule.guards.clone(),
                idle_timeout: rule.idle_timeout.unwrap_or(default_idle),
            }
        });
        let rules = rules.collect();
        let Some(ingress) = ingress else { continue };
        // These take each name with each id, which only the ingress's short list keeps in bounds.
        if check_alpn(route, ingresses.extra_alpn(ingress), ingresses.settings[ingress].quic, report) {
            warn_of_shadowed_rules(route, report);
            matches.add(route, ingress, report);
        }
        let model = model::Route { id: id.clone(), ingress, rules, description: route.description.clone() };
        if route.metadata.parent.is_none() {
            ingresses.check_implied_parent(&route.metadata, model.names(), ingress, report);
        }
        lowered.push(model);
    }
    lowered
}

/// Says whether the ingress allows all of the route's ALPN ids.
fn check_alpn(route: &TlsRoute, extra_alpn: &[String], takes_quic: bool, report: &mut Report<'_>) -> bool {
    let allowed = || {
        STANDARD_ALPN
            .into_iter()
            .chain(takes_quic.then_some(QUIC_ALPN))
            .chain(extra_alpn.iter().map(String::as_str))
    };
    let ids = route.rules.iter().flat_map(|rule| &rule.matches).flat_map(|condition| &condition.alpn);
    let mut all_allowed = true;
    for Placed { value: id, place } in ids.filter(|id| allowed().all(|allowed| allowed != &*id.value)) {
        report.push_with(Severity::Error, || {
            let help = match &**id {
                QUIC_ALPN => "HTTP/3 needs `quic: true` on the ingress".to_owned(),
                _ => format!(
                    "{} (for another id, add it to the ingress's `extraAlpn`)",
                    suggestion(id, allowed())
                ),
            };
            Diagnostic::error(format!("the ALPN id `{}` is not allowed", Shown(id)), help).at(place.locate())
        });
        all_allowed = false;
    }
    all_allowed
}

fn warn_of_partial_quic(
    route: &TlsRoute,
    rule: usize,
    destinations: &[model::Destination],
    report: &mut Report<'_>,
) {
    let drawn = || destinations.iter().filter(|to| to.weight > 0 && to.role != model::Role::Drained);
    let Some(lacking) = drawn().find(|to| !to.backend.quic).filter(|_| drawn().any(|to| to.backend.quic))
    else {
        return;
    };
    report.push_with(Severity::Warning, || {
        let name = Shown(lacking.backend.id.label());
        let message = format!("only some destinations of rule {rule} take QUIC: a client that draws `{name}` is refused, and falls back to TCP");
        Diagnostic::warning(message, format!("add `quic: true` to `{name}` once its endpoints take QUIC"))
            .at(route.metadata.name.place.locate())
    });
}
