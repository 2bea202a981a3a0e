//! Settles which Domain has which host, and adds the routes for those that do. No I/O.

use std::collections::HashMap;

use super::Settings;
use crate::model::hostname::{Hostname, NamePattern};
use crate::model::{Domain, Enforcement, Mapping, Match, Model, ObjectName, Owner, Route, Rule, Strategy};

/// Whether a Domain has its host.
#[derive(Clone, Debug, PartialEq)]
pub enum Claim {
    Mapped {
        tls_enabled: bool,
    },
    /// Its Route is gone or disabled. `keeps_host` if nobody else may have the host meanwhile.
    Waiting {
        why: String,
        keeps_host: bool,
    },
    Refused {
        why: String,
        keeps_host: bool,
    },
}

impl Claim {
    fn refused(why: String) -> Self {
        Self::Refused { why, keeps_host: false }
    }

    pub fn has_host(&self) -> bool {
        matches!(
            self,
            Self::Mapped { .. }
                | Self::Waiting { keeps_host: true, .. }
                | Self::Refused { keeps_host: true, .. }
        )
    }
}

/// Gives each Domain with its claim, in the order of their names.
pub fn apply(model: &mut Model, settings: &Settings) -> Vec<(Domain, Claim)> {
    let mut domains = std::mem::take(&mut model.domains);
    if domains.is_empty() {
        return Vec::new();
    }
    domains.sort_by(|a, b| (!a.on_record, a.created, &a.name).cmp(&(!b.on_record, b.created, &b.name)));
    let rivals = Rivals::of(&model.routes);
    let mut holders: HashMap<&Hostname, &ObjectName> = HashMap::new();
    let claims = domains.iter().map(|domain| {
        let claim = match (own_claim(domain, model, &rivals, settings), holders.get(&domain.host)) {
            (claim, Some(holder)) if claim.has_host() => Claim::refused(format!(
                "{} is taken by the older Domain {holder}; remove one of them",
                domain.host
            )),
            (claim, _) => claim,
        };
        holders.extend(claim.has_host().then_some((&domain.host, &domain.name)));
        claim
    });
    let claims: Vec<Claim> = claims.collect();
    let mut settled: Vec<_> = domains.into_iter().zip(claims).collect();
    add_routes(model, &settled);
    settled.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
    settled
}

/// The claim, as far as other Domains don't come into it.
fn own_claim(domain: &Domain, model: &Model, rivals: &Rivals<'_>, settings: &Settings) -> Claim {
    let (ingresses, own_route, tls_enabled) = match &domain.owner {
        Owner::Absent(why) => return Claim::Waiting { why: why.clone(), keeps_host: domain.on_record },
        // In a cluster, another tenant may be waiting for a Service to be gone for a moment.
        Owner::Unusable(why) => return Claim::Refused { why: why.clone(), keeps_host: domain.is_settled() },
        Owner::Route { ingresses, tls_enabled, .. } => (ingresses.clone(), None, *tls_enabled),
        Owner::TlsRoute(at) if serving(model, *at, &domain.host).is_empty() => {
            let route = &model.routes[*at].id;
            return Claim::refused(format!(
                "no rule of its TlsRoute `{route}` matches {}; add the host to one",
                domain.host
            ));
        }
        Owner::TlsRoute(at) => (
            serving(model, *at, &domain.host).into_iter().map(|at| model.routes[at].ingress).collect(),
            Some(&model.routes[*at].id),
            true,
        ),
    };
    if let (Strategy::Platform, Some(parent)) = (domain.strategy, &settings.platform_domain)
        && domain.host.parents().next() != Some(parent.as_str())
    {
        return Claim::refused(format!(
            "{} is not one label under the platform's *.{parent}; change it, or use `tlsStrategy: custom`",
            domain.host
        ));
    }
    for (pattern, at) in
        rivals.matching(&domain.host).filter(|(_, at)| Some(&model.routes[*at].id) != own_route)
    {
        let route = &model.routes[at];
        let is_foreign = route.id.scope().namespace() != domain.name.namespace();
        // In a cluster, routes come from tenants too, and one of them can't take what was granted.
        let is_settled = is_foreign && domain.is_settled();
        // There a grant holds on every port, so it needs the host to be free on every port.
        if (ingresses.contains(&route.ingress) || (is_foreign && domain.created.is_some()))
            && !is_settled
            && (is_foreign || matches!(pattern, NamePattern::Exact(_)))
        {
            return Claim::refused(format!(
                "{} is taken by `{pattern}` of the route `{}`; remove it there",
                domain.host, &route.id
            ));
        }
    }
    Claim::Mapped { tls_enabled }
}

/// The parts of the route at `at` that match the host: a Kubernetes route has one for each ingress.
fn serving(model: &Model, at: usize, host: &Hostname) -> Vec<usize> {
    let parts = model.routes.iter().enumerate().filter(|(_, route)| route.id == model.routes[at].id);
    parts.filter(|(_, route)| route.rules.iter().any(|rule| rule.names(host))).map(|(at, _)| at).collect()
}

/// The Domains' routes go first, so that they win any tie.
fn add_routes(model: &mut Model, settled: &[(Domain, Claim)]) {
    let is_mapped = |claim: &Claim| matches!(claim, Claim::Mapped { .. });
    let exactly =
        |host: &Hostname| vec![Match { names: vec![NamePattern::Exact(host.clone())], alpn: Vec::new() }];
    let mut added = Vec::new();
    let mut own_routes = Vec::new();
    for (domain, claim) in settled {
        let first = added.len();
        if let (Owner::Route { id, ingresses, destination, .. }, true) = (&domain.owner, is_mapped(claim)) {
            added.extend(ingresses.iter().map(|&ingress| {
                let matches = exactly(&domain.host);
                let rule = Rule {
                    matches,
                    destinations: vec![destination.clone()],
                    idle_timeout: model.ingresses[ingress].idle_timeout,
                };
                Route { id: id.clone(), ingress, rules: vec![rule] }
            }));
        }
        if let (Owner::TlsRoute(at), true) = (&domain.owner, is_mapped(claim) && domain.is_settled()) {
            // A TLSRoute has one rule, which is put first for the granted host alone.
            for part in serving(model, *at, &domain.host) {
                let mut route = model.routes[part].clone();
                route.rules.iter_mut().for_each(|rule| rule.matches = exactly(&domain.host));
                added.push(route);
            }
        }
        own_routes.push(first..added.len());
    }
    model.mappings.iter_mut().flat_map(|mapping| &mut mapping.routes).for_each(|route| *route += added.len());
    for ((domain, claim), own) in settled.iter().zip(own_routes) {
        let enforcement = match (is_mapped(claim), domain.mtls) {
            (true, true) => Enforcement::Enforced,
            (true, false) => Enforcement::None,
            (false, true) => Enforcement::Closed,
            (false, false) => continue,
        };
        let routes = if let Owner::TlsRoute(at) = domain.owner {
            serving(model, at, &domain.host).into_iter().map(|at| added.len() + at).collect()
        } else {
            own.collect()
        };
        model.mappings.push(Mapping {
            domain: domain.name.clone(),
            host: domain.host.clone(),
            routes,
            enforcement,
        });
    }
    model.routes.splice(..0, added);
}

/// The routes that name each exact name or wildcard.
struct Rivals<'a>(HashMap<&'a NamePattern, Vec<usize>>);

impl<'a> Rivals<'a> {
    fn of(routes: &'a [Route]) -> Self {
        let mut by_pattern: HashMap<_, Vec<usize>> = HashMap::new();
        for (at, route) in routes.iter().enumerate() {
            let matches = route
                .rules
                .iter()
                .filter(|rule| !rule.destinations.is_empty())
                .flat_map(|rule| &rule.matches);
            matches
                .flat_map(|condition| &condition.names)
                .for_each(|pattern| by_pattern.entry(pattern).or_default().push(at));
        }
        Self(by_pattern)
    }

    fn matching(&self, host: &Hostname) -> impl Iterator<Item = (&'a NamePattern, usize)> {
        let patterns: Vec<_> = NamePattern::Exact(host.clone())
            .with_wider()
            .filter(|pattern| *pattern != NamePattern::Any)
            .collect();
        let found = patterns.into_iter().filter_map(|pattern| self.0.get_key_value(&pattern));
        found.flat_map(|(pattern, routes)| routes.iter().map(|at| (*pattern, *at)))
    }
}
