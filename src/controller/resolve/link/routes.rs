//! Lowers `TlsRoute`s to the model's routes.

use super::backends::Backends;
use super::directory::duplicate;
use super::ingresses::Ingresses;
use super::overlap::{Matches, warn_of_shadowed_rules};
use super::report::Report;
use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::field::{Placed, suggestion};
use crate::manifest::tls_route::TlsRouteManifest;
use crate::model::text::Shown;
use crate::model::{Destination, ListenProtocol, Role, Route, RouteBuilder};

const STANDARD_ALPN: [&str; 2] = ["h2", "http/1.1"];
const QUIC_ALPN: &str = "h3";

/// Gives them in the order of their full names, which is the order that breaks ties.
pub fn lower<'a>(
    files: &[&'a ManifestFile],
    ingresses: &Ingresses<'_>,
    backends: &mut Backends<'a>,
    report: &mut Report<'_>,
) -> Vec<Route> {
    let mut routes: Vec<_> =
        files.iter().flat_map(|&file| file.routes.iter().map(move |route| (route, file))).collect();
    routes.sort_by_cached_key(|(route, _)| (&**route.metadata.id.full_name(), &route.metadata.id));
    routes.dedup_by(|(second, _), (first, _)| {
        let is_same = first.metadata.id == second.metadata.id;
        if is_same {
            report.push(duplicate("TlsRoute", &second.metadata, &first.metadata));
        }
        is_same
    });

    let mut matches = Matches::with_capacity(routes.len());
    let mut lowered = Vec::with_capacity(routes.len());
    for (route, file) in routes {
        let id = &route.metadata.id;
        let parent = ingresses.parent_of(&route.metadata, report);
        // The references of a route without an ingress are checked all the same.
        let destinations: Vec<_> =
            route.rules.iter().map(|rule| backends.of_rule(id.scope(), rule, report)).collect();
        let Some(at) = parent else { continue };
        if route.metadata.parent.is_none() {
            ingresses.check_implied_parent(&route.metadata, file, at, report);
        }

        let takes_quic = ingresses.settings[at].takes(ListenProtocol::Quic);
        // These take each name with each id, which only the ingress's short list keeps in bounds.
        if !check_alpn(route, ingresses.extra_alpn(at), takes_quic, report) {
            continue;
        }
        warn_of_shadowed_rules(route, report);
        matches.add(route, at, report);

        let mut builder = RouteBuilder::new(id.clone(), &ingresses.settings, at);
        for (number, (rule, destinations)) in route.rules.iter().zip(destinations).enumerate() {
            if let Some(place) =
                rule.http_place.as_ref().filter(|_| !ingresses.settings[at].takes(ListenProtocol::Http))
            {
                let message = "`httpPort` has no effect, because the route's ingress takes no plain HTTP";
                let help = "add `httpListen: [\":80\"]` to the ingress";
                report.push_with(Severity::Warning, || Diagnostic::warning(message, help).at(place.locate()));
            }
            if takes_quic {
                warn_of_partial_quic(route, number, &destinations, report);
            }
            builder = builder.tls(rule.lowered.clone(), destinations, &rule.action);
        }
        lowered.push(Route { description: route.description.clone(), ..builder.finish() });
    }
    lowered
}

/// Says whether the ingress allows all of the route's ALPN ids.
fn check_alpn(
    route: &TlsRouteManifest,
    extra_alpn: &[String],
    takes_quic: bool,
    report: &mut Report<'_>,
) -> bool {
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
    route: &TlsRouteManifest,
    rule: usize,
    destinations: &[Destination],
    report: &mut Report<'_>,
) {
    let drawn = || destinations.iter().filter(|to| to.weight > 0 && to.role != Role::Drained);
    let Some(lacking) = drawn().find(|to| !to.backend.quic).filter(|_| drawn().any(|to| to.backend.quic))
    else {
        return;
    };
    report.push_with(Severity::Warning, || {
        let name = &lacking.backend.id;
        let message = format!("only some destinations of rule {rule} take QUIC: a client that draws `{name}` is refused, and falls back to TCP");
        Diagnostic::warning(message, format!("add `quic: true` to `{name}` once its endpoints take QUIC"))
            .at(route.metadata.name.place.locate())
    });
}
