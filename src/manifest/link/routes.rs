//! Lowers `TlsRoute`s to the model's routes.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use super::Report;
use super::directory::Directory;
use super::ingresses::Ingresses;
use super::overlap::{Claims, warn_of_shadowed_rules};
use crate::manifest::deployment::DeploymentConfig;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::field::{Placed, suggestion};
use crate::manifest::tls_route::{Destination, Match, TlsRoute};
use crate::model::address::{Host, ListenAddr};
use crate::model::text::Shown;
use crate::model::{self, ObjectId};

const STANDARD_ALPN: [&str; 2] = ["h2", "http/1.1"];
const PORTS_SHOWN: usize = 20;

pub fn lower(
    routes: &[&TlsRoute],
    ingresses: &Ingresses<'_>,
    deployments: &Directory<'_, &DeploymentConfig>,
    report: &mut Report<'_>,
) -> Vec<model::Route> {
    let listeners = ingresses.settings.iter().flat_map(|ingress| ingress.listen.iter().copied()).collect();
    let mut backends = Backends { listeners, checked: HashSet::new() };
    let mut claims = Claims::default();
    let mut lowered = Vec::with_capacity(routes.len());
    for route in routes {
        let mut destinations = Vec::new();
        for rule in &route.rules {
            let lower = |destination: &Destination| {
                let deployment =
                    deployments.resolve(route.metadata.id.scope(), &destination.deployment, report)?;
                Some(backends.lower(destination, deployment, report))
            };
            destinations.push(rule.destinations.iter().filter_map(lower).collect());
        }
        let Some(ingress) = ingresses.parent_of(&route.metadata, report) else { continue };
        // These take each name with each id, which only the ingress's short list keeps in bounds.
        if check_alpn(route, ingresses.extra_alpn(ingress), report) {
            warn_of_shadowed_rules(route, report);
            claims.add(route, ingress, report);
        }
        let rules = route.rules.iter().zip(destinations).map(|(rule, destinations)| model::Rule {
            matches: rule.matches.iter().map(lower_match).collect(),
            destinations,
            idle_timeout: rule.idle_timeout.unwrap_or(ingresses.settings[ingress].idle_timeout),
        });
        lowered.push(model::Route { id: route.metadata.id.clone(), ingress, rules: rules.collect() });
    }
    lowered
}

/// Says whether the ingress allows all of the route's ALPN ids.
fn check_alpn(route: &TlsRoute, extra_alpn: &[String], report: &mut Report<'_>) -> bool {
    let allowed = || STANDARD_ALPN.into_iter().chain(extra_alpn.iter().map(String::as_str));
    let ids = route.rules.iter().flat_map(|rule| &rule.matches).flat_map(|condition| &condition.alpn);
    let mut all_allowed = true;
    for Placed { value: id, place } in ids.filter(|id| allowed().all(|allowed| allowed != &*id.value)) {
        report.findings.push_with(Severity::Error, || {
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

fn lower_match(written: &Match) -> model::Match {
    model::Match {
        names: written.names.iter().map(|name| name.value.clone()).collect(),
        alpn: written.alpn.iter().map(|id| Arc::clone(&id.value)).collect(),
    }
}

struct Backends {
    listeners: Vec<ListenAddr>,
    /// Many routes may share a backend, whose faults are reported once.
    checked: HashSet<(ObjectId, Option<u16>)>,
}

impl Backends {
    fn lower(
        &mut self,
        written: &Destination,
        deployment: &DeploymentConfig,
        report: &mut Report<'_>,
    ) -> model::Destination {
        let name = &deployment.metadata.id;
        if let Some(Placed { value: port, place }) = &written.port
            && !deployment.ports.is_empty()
            && !deployment.ports.contains(port)
        {
            report.findings.push_with(Severity::Error, || {
                let ports: Vec<_> = deployment.ports.iter().take(PORTS_SHOWN).map(u16::to_string).collect();
                let help = format!("use one of {}, or add it there", ports.join(", "));
                let error =
                    Diagnostic::error(format!("port {port} is not among the `ports` of `{name}`"), help);
                error.at(place.locate()).against(deployment.metadata.name.place.locate())
            });
        }
        let port = written.port.as_ref().map(|port| port.value);
        let destination =
            model::Destination { backend: deployment.backend.clone(), port, weight: written.weight };
        if self.checked.insert((deployment.metadata.id.clone(), port)) {
            self.check_endpoints(&destination, deployment, report);
        }
        destination
    }

    fn check_endpoints(
        &self,
        destination: &model::Destination,
        deployment: &DeploymentConfig,
        report: &mut Report<'_>,
    ) {
        if deployment.lacks_address {
            let message =
                format!("`{}` has no `endpoints`, and its name is not a DNS name", &deployment.metadata.id);
            report.push(
                Diagnostic::error(message, "add `spec.endpoints`").at(deployment
                    .metadata
                    .name
                    .place
                    .locate()),
            );
        }
        for (target, place) in destination.targets(&deployment.endpoints).zip(&deployment.endpoint_places) {
            let ip = match &target.host {
                Host::Ip(ip) => *ip,
                Host::Name(name) if &**name == "localhost" => Ipv4Addr::LOCALHOST.into(),
                Host::Name(_) => continue,
            };
            if let Some(listener) = self
                .listeners
                .iter()
                .find(|listener| listener.is_reached_by(SocketAddr::new(ip, target.port)))
            {
                let message = format!(
                    "the endpoint `{target}` is the gateway's own listener `{listener}`, so connections would loop"
                );
                report.push(
                    Diagnostic::error(message, "give the backend's address, or listen elsewhere")
                        .at(place.locate()),
                );
            }
        }
    }
}
