//! Lowers `TlsRoute`s, and the entries of `HostMap`s, to the model's routes.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;

use super::backends::Backends;
use super::by_name;
use super::clashes::{Clashes, guard_count, warn_of_shadowed_rules};
use super::directory::{Directory, Report, duplicate};
use super::ingresses::{Ingresses, QUIC_ALPN};
use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::field::{Placed, suggestion};
use crate::manifest::limits::{Excess, MAX_PATTERN_BYTES, MAX_PATTERNS};
use crate::manifest::metadata::Metadata;
use crate::manifest::tls_route::{RuleSpec, TlsRouteManifest};
use crate::model::{Destination, ListenProtocol, NamePattern, Role, Route, RouteBuilder, Shown};

/// Gives them in the order of their full names, which is the order that breaks ties.
pub fn lower<'a>(
    files: &[&'a ManifestFile],
    ingresses: &Ingresses<'_>,
    backends: &mut Backends<'a>,
    report: &mut Report<'_>,
) -> Vec<Route> {
    Directory::new("HostMap", files.iter().flat_map(|file| &file.host_maps).map(|map| (&**map, ())), report);
    let mut routes: Vec<_> =
        files.iter().flat_map(|&file| file.routes.iter().map(move |route| (route, file))).collect();
    // Of two that clash, the error stands at the one with fewer guards, which `--on-error skip` then leaves out.
    routes.sort_by_cached_key(|(route, _)| {
        (&**route.metadata.id.full_name(), &route.metadata.id, Reverse(guard_count(route)))
    });
    routes.dedup_by(|(second, _), (first, _)| {
        let is_same = first.metadata.id == second.metadata.id;
        if is_same {
            let kind = if second.host_map.is_some() { "entry" } else { "TlsRoute" };
            report.findings.push_with(Severity::Error, || duplicate(kind, &second.metadata, &first.metadata));
        }
        is_same
    });

    if !has_room_for_patterns(routes.iter().map(|(route, _)| *route), report) {
        return Vec::new();
    }

    let allowed_alpn: Vec<_> = (0..ingresses.settings.len()).map(|at| ingresses.allowed_alpn(at)).collect();
    let mut clashes = Clashes::with_capacity(routes.len());
    let mut lowered = Vec::with_capacity(routes.len());
    // What is wrong with a HostMap's parent is said once, and not for each of its names.
    let mut parents_of_maps = HashMap::default();
    for (route, file) in routes {
        let id = &route.metadata.id;
        let mut find_parent = |child: &Metadata| {
            let at = ingresses.parent_of(child, report)?;
            if child.parent.is_none() {
                ingresses.check_implied_parent(child, file, at, report);
            }
            Some(at)
        };
        let parent = match &route.host_map {
            Some(map) => *parents_of_maps.entry(Arc::as_ptr(map)).or_insert_with(|| find_parent(map)),
            None => find_parent(&route.metadata),
        };
        // The references of a route without an ingress are checked all the same.
        let destinations: Vec<_> =
            route.rules.iter().map(|rule| backends.of_action(id.scope(), &rule.action, report)).collect();
        let Some(at) = parent else { continue };

        // The checks below pair each name with each ALPN id, so the ids must be within the ingress's short list.
        if !check_alpn(route, &allowed_alpn[at], report) {
            continue;
        }
        warn_of_shadowed_rules(route, report);
        clashes.add(route, at, report);

        let ingress = &ingresses.settings[at];
        let mut builder = RouteBuilder::new(id.clone(), &ingresses.settings, at);
        for (number, (rule, [destinations, http])) in route.rules.iter().zip(destinations).enumerate() {
            if let Some(written) = rule.action.http.as_ref().filter(|_| !ingress.takes(ListenProtocol::Http))
            {
                let field = if rule.action.spec.http_port.is_some() { "httpPort" } else { "http" };
                let message =
                    format!("`{field}` has no effect, because the route's ingress takes no plain HTTP");
                report.warn(&written.place, message, "add `httpListen: [\":80\"]` to the ingress");
            }
            by_name::check_rule(rule, destinations.iter().chain(&http), ingress, report);
            if ingress.takes(ListenProtocol::Quic) {
                warn_of_partial_quic(route, number, &destinations, report);
            }
            builder = builder.tls_and_http(rule.lowered.clone(), destinations, http, &rule.action.spec);
        }
        lowered.push(Route { description: route.description.clone(), ..builder.finish() });
    }
    clashes.finish(report);
    lowered
}

fn has_room_for_patterns<'a>(
    routes: impl Iterator<Item = &'a TlsRouteManifest>,
    report: &mut Report<'_>,
) -> bool {
    let mut count = 0;
    let mut bytes = 0;
    for Placed { value, place } in routes.flat_map(|route| &route.rules).flat_map(RuleSpec::names) {
        let NamePattern::Regex(regex) = value else { continue };
        count += 1;
        bytes += regex.compiled_size();
        if count > MAX_PATTERNS || bytes > MAX_PATTERN_BYTES {
            let excess = if count > MAX_PATTERNS { Excess::Patterns } else { Excess::PatternBytes };
            report.findings.push(excess.diagnostic().at(place.locate()));
            return false;
        }
    }
    true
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
