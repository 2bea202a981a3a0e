//! Lowers `TlsRoute`s to the model's routes, and finds matches that get in each other's way.

use std::cmp::Reverse;

use foldhash::{HashMap, HashMapExt};

use super::backends::Backends;
use super::directory::{Report, duplicate};
use super::ingresses::{Ingresses, QUIC_ALPN};
use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::field::{Placed, suggestion};
use crate::manifest::tls_route::{RuleSpec, TlsRouteManifest};
use crate::manifest::yaml::Place;
use crate::model::{Destination, ListenProtocol, NamePattern, Role, Route, RouteBuilder, Shown};

/// The route that has each name and ALPN id on each ingress.
type Matches<'a> = HashMap<(usize, &'a NamePattern, Option<&'a str>), (&'a TlsRouteManifest, &'a Place)>;

/// Gives them in the order of their full names, which is the order that breaks ties.
pub fn lower<'a>(
    files: &[&'a ManifestFile],
    ingresses: &Ingresses<'_>,
    backends: &mut Backends<'a>,
    report: &mut Report<'_>,
) -> Vec<Route> {
    let mut routes: Vec<_> =
        files.iter().flat_map(|&file| file.routes.iter().map(move |route| (route, file))).collect();
    // Of two that clash, the error stands at the one with fewer guards, which `--on-error skip` then leaves out.
    routes.sort_by_cached_key(|(route, _)| {
        (&**route.metadata.id.full_name(), &route.metadata.id, Reverse(guard_count(route)))
    });
    routes.dedup_by(|(second, _), (first, _)| {
        let is_same = first.metadata.id == second.metadata.id;
        if is_same {
            report.findings.push(duplicate("TlsRoute", &second.metadata, &first.metadata));
        }
        is_same
    });

    let allowed_alpn: Vec<_> = (0..ingresses.settings.len()).map(|at| ingresses.allowed_alpn(at)).collect();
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

        // The checks below pair each name with each ALPN id, so the ids must be within the ingress's short list.
        if !check_alpn(route, &allowed_alpn[at], report) {
            continue;
        }
        warn_of_shadowed_rules(route, report);
        refuse_clashes(route, at, &mut matches, report);

        let ingress = &ingresses.settings[at];
        let mut builder = RouteBuilder::new(id.clone(), &ingresses.settings, at);
        for (number, (rule, destinations)) in route.rules.iter().zip(destinations).enumerate() {
            if let Some(place) = rule.http_place.as_ref().filter(|_| !ingress.takes(ListenProtocol::Http)) {
                let message = "`httpPort` has no effect, because the route's ingress takes no plain HTTP";
                report.warn(place, message, "add `httpListen: [\":80\"]` to the ingress");
            }
            if ingress.takes(ListenProtocol::Quic) {
                warn_of_partial_quic(route, number, &destinations, report);
            }
            builder = builder.tls(rule.lowered.clone(), destinations, &rule.action);
        }
        lowered.push(Route { description: route.description.clone(), ..builder.finish() });
    }
    lowered
}

/// A parent counts as one, since it may have guards.
fn guard_count(route: &TlsRouteManifest) -> usize {
    route.rules.iter().filter(|rule| rule.action.guards.is_some()).count()
        + usize::from(route.metadata.parent.is_some())
}

/// Says whether the ingress allows all of the route's ALPN ids.
fn check_alpn(route: &TlsRouteManifest, allowed: &[&str], report: &mut Report<'_>) -> bool {
    let ids = route.rules.iter().flat_map(|rule| &rule.matches).flat_map(|condition| &condition.alpn);
    let mut all_allowed = true;
    for Placed { value: id, place } in ids.filter(|id| !allowed.contains(&&*id.value)) {
        report.findings.push_with(Severity::Error, || {
            let hint = suggestion(id, allowed.iter().copied());
            let help = match &**id {
                QUIC_ALPN => "HTTP/3 needs `quic: true` on the ingress".to_owned(),
                _ => format!("{hint} (for another id, add it to the ingress's `extraAlpn`)"),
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
    if let Some(lacking) = drawn().find(|to| !to.backend.quic).filter(|_| drawn().any(|to| to.backend.quic)) {
        let name = &lacking.backend.id;
        let message = format!(
            "only some destinations of rule {rule} take QUIC: a client that draws `{name}` is refused, and falls back to TCP"
        );
        let help = format!("add `quic: true` to `{name}` once its endpoints take QUIC");
        report.warn(&route.metadata.name.place, message, help);
    }
}

fn refuse_clashes<'a>(
    route: &'a TlsRouteManifest,
    at: usize,
    taken: &mut Matches<'a>,
    report: &mut Report<'_>,
) {
    for (name, alpn) in route.rules.iter().flat_map(conditions) {
        let (owner, place) = *taken.entry((at, &name.value, alpn)).or_insert((route, &name.place));
        if !std::ptr::eq(owner, route) {
            let alpn = alpn.map(|id| format!(" with ALPN `{}`", Shown(id))).unwrap_or_default();
            let first = &owner.metadata.id;
            let second = &route.metadata.id;
            let error = Diagnostic::error(
                format!("the routes `{first}` and `{second}` both match `{}`{alpn}", name.value),
                "remove it from one of them; to split its traffic, give one rule several destinations",
            );
            let has_more_guards = guard_count(route) > guard_count(owner);
            let (blamed, other) = if has_more_guards { (place, &name.place) } else { (&name.place, place) };
            report.findings.push(error.at(blamed.locate()).against(other.locate()));
        }
    }
}

fn warn_of_shadowed_rules(route: &TlsRouteManifest, report: &mut Report<'_>) {
    if route.rules.len() < 2 {
        return;
    }
    let mut earlier: HashMap<(NamePattern, Option<&str>), &Place> = HashMap::new();
    for (at, rule) in route.rules.iter().enumerate() {
        let shadows = conditions(rule).map(|(name, alpn)| {
            let mut wider = name.value.with_wider().flat_map(|wider| [(wider.clone(), None), (wider, alpn)]);
            wider.find_map(|condition| earlier.get(&condition).copied())
        });
        if let Some([shadow, ..]) = shadows.collect::<Option<Vec<_>>>().as_deref() {
            let id = &route.metadata.id;
            let warning = Diagnostic::warning(
                format!("rule {at} of `{id}` can never win: earlier rules take all that it matches"),
                "the first rule that holds wins, so move it above the wider one, or remove it",
            );
            report.findings.push(warning.at(rule.place.locate()).against(shadow.locate()));
        }
        for (name, alpn) in conditions(rule) {
            earlier.entry((name.value.clone(), alpn)).or_insert(&name.place);
        }
    }
}

/// Each pair of a name and an ALPN id (or none) that makes the rule hold.
fn conditions(rule: &RuleSpec) -> impl Iterator<Item = (&Placed<NamePattern>, Option<&str>)> {
    rule.matches.iter().flat_map(|condition| {
        let ids =
            condition.alpn.iter().map(|id| Some(&*id.value)).chain(condition.alpn.is_empty().then_some(None));
        ids.flat_map(|id| condition.names.iter().map(move |name| (name, id)))
    })
}
