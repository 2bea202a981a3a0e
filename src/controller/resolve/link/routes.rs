//! Lowers the `TlsRoute`s of one file, and the entries of its `HostMap`s, to the model's routes.

use std::sync::Arc;

use foldhash::HashMap;

use super::backends::{Backends, Reference};
use super::by_name;
use super::clashes::{fingerprints, warn_of_shadowed_rules};
use super::directory::Report;
use super::ingresses::{Ingresses, QUIC_ALPN};
use crate::controller::resolve::fingerprint::Fingerprint;
use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::field::suggestion;
use crate::manifest::metadata::Metadata;
use crate::manifest::tls_route::{RuleSpec, TlsRouteManifest};
use crate::model::{Destination, ListenProtocol, Role, Route, RouteBuilder, Shown};

/// The routes of one file. Beyond that file, they depend only on the ingresses, and on the DeploymentConfigs that have
/// the names of its references. `cache.rs` relies on that.
pub struct LoweredFile {
    pub file: Arc<ManifestFile>,
    /// In the order of the file's. `None` is for one with an error.
    pub routes: Box<[Option<Arc<Route>>]>,
    /// The [`fingerprints`] of all its routes.
    pub names: Box<[Fingerprint]>,
    pub references: Box<[Reference]>,
    /// Lowering found nothing to say of it.
    pub is_clean: bool,
}

pub fn lower<'a>(
    file: &'a Arc<ManifestFile>,
    ingresses: &Ingresses<'_>,
    backends: &mut Backends<'a>,
    report: &mut Report<'_>,
) -> LoweredFile {
    let findings_before = report.findings.count();
    // What is wrong with a HostMap's parent is said once, and not for each of its names.
    let mut parents_of_maps = HashMap::default();
    let routes = file.routes.iter().map(|route| {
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
        lower_route(route, parent, ingresses, backends, report)
    });
    let routes: Box<[_]> = routes.collect();
    LoweredFile {
        file: file.clone(),
        names: routes.iter().flatten().flat_map(|route| fingerprints(route)).collect(),
        routes,
        references: backends.take_references(),
        is_clean: report.findings.count() == findings_before,
    }
}

/// `parent` is the place of its ingress.
fn lower_route<'a>(
    route: &'a TlsRouteManifest,
    parent: Option<usize>,
    ingresses: &Ingresses<'_>,
    backends: &mut Backends<'a>,
    report: &mut Report<'_>,
) -> Option<Arc<Route>> {
    let id = &route.metadata.id;
    // The references of a route without an ingress are checked all the same.
    let destinations: Vec<_> =
        route.rules.iter().map(|rule| backends.of_action(id.scope(), &rule.action, report)).collect();
    let at = parent?;

    // Later checks pair each name with each ALPN id, so the ids must be within the ingress's short list.
    if !check_alpn(route, &ingresses.allowed_alpn(at), report) {
        return None;
    }
    warn_of_shadowed_rules(route, report);

    let ingress = &ingresses.settings[at];
    let mut builder = RouteBuilder::new(id.clone(), &ingresses.settings, at);
    for (number, (rule, [destinations, http])) in route.rules.iter().zip(destinations).enumerate() {
        if let Some(written) = rule.action.http.as_ref().filter(|_| !ingress.takes(ListenProtocol::Http)) {
            let field = if rule.action.spec.http_port.is_some() { "httpPort" } else { "http" };
            let message = format!("`{field}` has no effect, because the route's ingress takes no plain HTTP");
            report.warn(&written.place, message, "add `httpListen: [\":80\"]` to the ingress");
        }
        by_name::check_rule(rule, destinations.iter().chain(&http), ingress, report);
        if ingress.takes(ListenProtocol::Quic) {
            warn_of_partial_quic(route, number, &destinations, report);
        }
        builder = builder.tls_and_http(rule.matches.clone(), destinations, http, &rule.action.spec);
    }
    Some(builder.described(route.description.as_deref().cloned()).finish())
}

/// Says whether the ingress allows all of the route's ALPN ids.
fn check_alpn(route: &TlsRouteManifest, allowed: &[&str], report: &mut Report<'_>) -> bool {
    let ids = route.rules.iter().flat_map(RuleSpec::alpn_ids);
    let mut all_allowed = true;
    for (id, place) in ids.filter(|(id, _)| !allowed.contains(id)) {
        report.findings.push_with(Severity::Error, || {
            let hint = suggestion(id, allowed.iter().copied());
            let help = match id {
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
        report.warn(&route.metadata.place, message, help);
    }
}
