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
            let destinations = rule.destinations.iter();
            model::Rule {
                number,
                matches: rule.lowered.clone(),
                destinations: destinations
                    .filter_map(|to| backends.destination(id.scope(), to, report))
                    .collect(),
                idle_timeout: rule.idle_timeout.unwrap_or(default_idle),
            }
        });
        let rules = rules.collect();
        let Some(ingress) = ingress else { continue };
        // These take each name with each id, which only the ingress's short list keeps in bounds.
        if check_alpn(route, ingresses.extra_alpn(ingress), report) {
            warn_of_shadowed_rules(route, report);
            matches.add(route, ingress, report);
        }
        let model = model::Route { id: id.clone(), ingress, rules };
        if route.metadata.parent.is_none() {
            ingresses.check_implied_parent(&route.metadata, model.names(), ingress, report);
        }
        lowered.push(model);
    }
    lowered
}

/// Says whether the ingress allows all of the route's ALPN ids.
fn check_alpn(route: &TlsRoute, extra_alpn: &[String], report: &mut Report<'_>) -> bool {
    let allowed = || STANDARD_ALPN.into_iter().chain(extra_alpn.iter().map(String::as_str));
    let ids = route.rules.iter().flat_map(|rule| &rule.matches).flat_map(|condition| &condition.alpn);
    let mut all_allowed = true;
    for Placed { value: id, place } in ids.filter(|id| allowed().all(|allowed| allowed != &*id.value)) {
        report.push_with(Severity::Error, || {
            let help = format!(
                "{} (for another id, add it to the ingress's `extraAlpn`)",
                suggestion(id, allowed())
            );
            Diagnostic::error(format!("the ALPN id `{}` is not allowed", Shown(id)), help).at(place.locate())
        });
        all_allowed = false;
    }
    all_allowed
}
