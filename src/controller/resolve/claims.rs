//! Decides which Domain has which host, and what each Domain means for its host's traffic.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::files::{Gap, Gaps, History};
use crate::domain::store::{ClaimRecord, Recorded};
use crate::model::{
    Access, Claim, Condition, Declared, DeclaredDomain, Domain, HostPolicy, Hostname, Ingress, Match,
    NamePattern, ObjectId, ObjectName, Owner, Reason, Route, Routing, Rule, Shown, Strategy,
};
use crate::route::RulesByHost;

/// Why a Domain isn't mapped.
enum Obstacle {
    OwnerAbsent(Reason),
    OwnerUnusable(Reason),
    /// A route or another Domain has the host.
    Taken(Reason),
}

struct Decision<'a> {
    declared: &'a DeclaredDomain,
    /// Whether it gets a certificate, if it is mapped.
    verdict: Result<bool, Obstacle>,
    has_host: bool,
}

/// Gives the routing, and each Domain with its claim in the order of their names.
///
/// Unless `record_is_whole`, any Domain may be the one on record for its host.
pub fn grant(
    declared: Declared,
    platform: Option<&Hostname>,
    record_is_whole: bool,
) -> (Routing, Vec<(Domain, Claim)>) {
    let Declared { ingresses, mut routes, mut domains, .. } = declared;
    domains.sort_by_cached_key(|found| (!found.on_record, found.created, found.domain.name.clone()));
    let rules = RulesByHost::new(&routes, domains.iter().map(|declared| &declared.domain.host));
    let declared_routes = DeclaredRoutes { routes: &routes, rules };

    let mut holders: HashMap<&Hostname, &DeclaredDomain> = HashMap::new();
    let mut decisions = Vec::with_capacity(domains.len());
    for declared @ DeclaredDomain { domain, on_record, .. } in &domains {
        let mut verdict = declared_routes.judge(declared, platform);
        let mut has_host = match verdict {
            Ok(_) => true,
            // An enforced host must not open because a route has come that wants it too.
            Err(Obstacle::Taken(_)) => *on_record && domain.mtls,
            Err(_) => *on_record,
        };
        if has_host
            && let holder = *holders.entry(&domain.host).or_insert(declared)
            && holder.domain.name != domain.name
        {
            let cause = format!("{} is taken by the older Domain {}", domain.host, holder.domain.name);
            verdict = Err(Obstacle::Taken(Reason::new(cause, "remove one of them")));
            has_host = false;
        }
        decisions.push(Decision { declared, verdict, has_host });
    }
    decisions.sort_by_key(|decision| &decision.declared.domain.name);

    let policy = |decision: &Decision<'_>| {
        let Domain { name, host, .. } = &decision.declared.domain;
        let access = declared_routes.access(decision, holders.get(host).copied(), record_is_whole)?;
        Some(HostPolicy { domain: name.clone(), host: host.clone(), access, backends: Vec::new() })
    };
    let hosts = decisions.iter().filter_map(policy).collect();
    let mapped = decisions.iter().filter(|decision| decision.verdict.is_ok());

    let mut all: Vec<_> =
        mapped.flat_map(|decision| declared_routes.routes_for(decision.declared, &ingresses)).collect();
    let claims = decisions.into_iter().map(Decision::into_claim).collect();
    // The Domains' routes go first, so that they win any tie.
    all.append(&mut routes);
    (Routing { ingresses, routes: all, hosts, ..Routing::default() }, claims)
}

/// Not knowing is not "none": a Domain stays in force while a skipped file may be where it is.
///
/// Marks the Domains that are on record, and adds a placeholder for each one that is missing and may only be skipped.
/// Gives the load in which each of those was last seen.
pub fn restore_domains(
    domains: &mut Vec<DeclaredDomain>,
    record: &ClaimRecord,
    gaps: &Gaps,
    served: &History,
) -> HashMap<ObjectName, u64> {
    for declared in domains.iter_mut() {
        declared.on_record |= record.has_granted(&declared.domain);
    }
    pass_claims_to_renamed(domains, record);
    let mut present: HashSet<_> = domains.iter().map(|declared| declared.domain.name.clone()).collect();
    let mut last_seen = HashMap::new();
    // A process without Domains leaves the stored record alone, but it has seen that they are gone.
    let may_be_in_force = served.load == 0 || served.has_domains;
    for (name, host, recorded) in record.iter().filter(|_| may_be_in_force) {
        if present.contains(name) {
            continue;
        }
        let Some((path, _)) = gaps.iter().find(|(_, gap)| may_declare(gap, name, host, recorded)) else {
            continue;
        };
        let domain = Domain::placeholder(name.clone(), host.clone(), recorded.enforced);
        domains.push(skipped_domain(domain, "it is on record, and may be", path, recorded.granted));
        present.insert(name.clone());
        last_seen.insert(name.clone(), recorded.seen_in);
    }
    for (path, file) in gaps.iter().filter_map(|(path, gap)| Some((path, &gap.content.as_ref()?.file))) {
        for new in file.domains.iter().filter(|domain| domain.mtls && present.insert(domain.name.clone())) {
            let domain = Domain::placeholder(new.name.clone(), new.host.clone(), true);
            domains.push(skipped_domain(domain, "it is", path, false));
        }
    }
    last_seen
}

impl Decision<'_> {
    fn into_claim(self) -> (Domain, Claim) {
        let keeps_host = self.has_host;
        let claim = match self.verdict {
            Ok(tls_enabled) => Claim::Mapped { tls_enabled },
            Err(Obstacle::OwnerAbsent(why)) => Claim::Waiting { why, keeps_host },
            Err(Obstacle::OwnerUnusable(why) | Obstacle::Taken(why)) => Claim::Refused { why, keeps_host },
        };
        (self.declared.domain.clone(), claim)
    }
}

struct DeclaredRoutes<'a> {
    routes: &'a [Arc<Route>],
    rules: RulesByHost,
}

impl DeclaredRoutes<'_> {
    /// Whether the Domain can be mapped, as far as other Domains don't come into it.
    fn judge(&self, declared: &DeclaredDomain, platform: Option<&Hostname>) -> Result<bool, Obstacle> {
        let Domain { host, strategy, .. } = &declared.domain;
        let (ingresses, tls_enabled): (Vec<_>, _) = match &declared.owner {
            Owner::Absent(why) => return Err(Obstacle::OwnerAbsent(why.clone())),
            Owner::Unusable(why) => return Err(Obstacle::OwnerUnusable(why.clone())),
            Owner::Route { ingresses, tls_enabled, .. } => {
                (ingresses.iter().map(|(at, _)| *at).collect(), *tls_enabled)
            }
            Owner::TlsRoute(id) => {
                (self.parts_of(id, host).map(|part| self.routes[part].ingress).collect(), true)
            }
        };
        if let (Owner::TlsRoute(id), true) = (&declared.owner, ingresses.is_empty()) {
            let cause = format!("no rule of its TlsRoute `{id}` matches {host}");
            return Err(Obstacle::OwnerUnusable(Reason::new(cause, "add the host to one")));
        }
        if let (Strategy::Platform, Some(parent)) = (strategy, platform)
            && host.parents().next() != Some(parent.as_str())
        {
            let cause = format!("{host} is not one label under the platform's *.{parent}");
            let help = "change it, or use `tlsStrategy: custom`";
            return Err(Obstacle::OwnerUnusable(Reason::new(cause, help)));
        }
        let takes_host = |(pattern, route): &(&NamePattern, &Route)| match is_foreign(route, declared) {
            false => ingresses.contains(&route.ingress) && matches!(pattern, NamePattern::Exact(_)),
            true if outranks_foreign_routes(declared) => false,
            // In a cluster a grant holds on every port, so it needs the host to be free on every port.
            true => ingresses.contains(&route.ingress) || declared.created.is_some(),
        };
        let Some((pattern, route)) = self.rivals(declared).find(takes_host) else { return Ok(tls_enabled) };
        let cause = format!("{host} is taken by `{pattern}` of the route `{}`", route.id);
        Err(Obstacle::Taken(Reason::new(cause, "remove it there")))
    }

    /// `holder` is the Domain that has the host. `None` if this one has no bearing on the host's traffic.
    fn access(
        &self,
        decision: &Decision<'_>,
        holder: Option<&DeclaredDomain>,
        record_is_whole: bool,
    ) -> Option<Access> {
        let Decision { declared, verdict, has_host } = decision;
        let Domain { host, mtls, .. } = &declared.domain;
        let owner = owner_id(declared).cloned();
        match verdict {
            Ok(_) if *mtls => Some(Access::Enforced { owner: owner? }),
            Ok(_) => Some(Access::Open { owner: owner? }),
            Err(_) if !mtls => None,
            Err(_) if *has_host => Some(Access::Closed),
            Err(_) if holder.is_some_and(|holder| holder.domain.mtls) => None,
            Err(_) if !record_is_whole => Some(Access::Closed),
            Err(Obstacle::Taken(_)) => Some(Access::ClosedOn(Vec::from_iter(owner))),
            // Its owner may have been renamed to any of these. Other namespaces' routes stay open, so a stranger
            // can't close a host.
            Err(Obstacle::OwnerAbsent(_) | Obstacle::OwnerUnusable(_)) => {
                let own =
                    self.matching(host).map(|(_, route)| route).filter(|route| !is_foreign(route, declared));
                let own = own.map(|route| &route.id).filter(|id| Some(*id) != holder.and_then(owner_id));
                Some(Access::ClosedOn(own.cloned().collect()))
            }
        }
    }

    /// The routes that a mapped Domain adds.
    fn routes_for(&self, declared: &DeclaredDomain, ingresses: &[Ingress]) -> Vec<Arc<Route>> {
        let host = &declared.domain.host;
        match &declared.owner {
            Owner::TlsRoute(id) if self.is_contested(declared) => {
                self.parts_of(id, host).map(|part| self.narrowed_to(host, part).into()).collect()
            }
            _ => declared.routes(ingresses),
        }
    }

    /// Whether something of another namespace could take hellos from an owner that outranks it. In a cluster, that
    /// may also be a listener without any route.
    fn is_contested(&self, declared: &DeclaredDomain) -> bool {
        outranks_foreign_routes(declared)
            && (declared.created.is_some()
                || self.rivals(declared).any(|(_, route)| is_foreign(route, declared)))
    }

    fn matching(&self, host: &Hostname) -> impl Iterator<Item = (&NamePattern, &Route)> {
        self.rules.matching(host).map(|(pattern, choice)| (pattern, &*self.routes[choice.route]))
    }

    /// The other routes that have the host by name, or by a wildcard other than `*`.
    fn rivals(&self, declared: &DeclaredDomain) -> impl Iterator<Item = (&NamePattern, &Route)> {
        self.matching(&declared.domain.host).filter(move |(pattern, route)| {
            **pattern != NamePattern::Any
                && Some(&route.id) != owner_id(declared)
                && route.rules.iter().any(|rule| !rule.action.destinations().is_empty())
        })
    }

    /// The parts of a route that take the host. A Kubernetes route may have several on an ingress, each with the guards
    /// of its listener, and the most specific one counts.
    fn parts_of(&self, id: &ObjectId, host: &Hostname) -> impl Iterator<Item = usize> {
        let mut by_ingress = BTreeMap::new();
        let parts = self.rules.matching(host).map(|(_, choice)| choice.route);
        for part in parts.filter(|at| self.routes[*at].id == *id) {
            by_ingress.entry(self.routes[part].ingress).or_insert(part);
        }
        by_ingress.into_values()
    }

    /// The rules of a route that match the host, for this host alone.
    fn narrowed_to(&self, host: &Hostname, part: usize) -> Route {
        let route = &self.routes[part];
        let choices = self.rules.matching(host).filter(|(_, choice)| choice.route == part);
        let matching: BTreeSet<_> = choices.map(|(_, choice)| choice.rule).collect();
        let holds = |found: &&Match| found.names.iter().any(|name| name.matches(Some(host)));
        let exact =
            |found: &Match| Match { names: [NamePattern::Exact(host.clone())].into(), ..found.clone() };
        let narrow = |matches: &[Match]| matches.iter().filter(holds).map(exact).collect();
        let narrowed = |rule: &Rule| {
            let condition = match &rule.condition {
                Condition::Hello(matches) => Condition::Hello(narrow(matches)),
                Condition::Request(matches, http) => Condition::Request(narrow(matches), http.clone()),
                other => other.clone(),
            };
            Rule { condition, ..rule.clone() }
        };
        let with_http = matching.into_iter().flat_map(|at| [Some(at), route.http_rule(at)]).flatten();
        let rules = with_http.map(|at| narrowed(&route.rules[at])).collect();
        Route { description: route.description.clone(), ..Route::new(route.id.clone(), route.ingress, rules) }
    }
}

fn owner_id(declared: &DeclaredDomain) -> Option<&ObjectId> {
    match &declared.owner {
        Owner::Route { id, .. } | Owner::TlsRoute(id) => Some(id),
        Owner::Absent(_) | Owner::Unusable(_) => None,
    }
}

fn is_foreign(route: &Route, declared: &DeclaredDomain) -> bool {
    route.id.scope().namespace() != declared.domain.name.namespace()
}

/// Once granted, a host stays against other namespaces' routes if it is enforced, or in a cluster.
fn outranks_foreign_routes(declared: &DeclaredDomain) -> bool {
    declared.on_record && (declared.domain.mtls || declared.created.is_some())
}

fn skipped_domain(domain: Domain, subject: &str, path: &Path, on_record: bool) -> DeclaredDomain {
    let cause = format!("{subject} in {}, which is skipped", Shown(&path.to_string_lossy()));
    let owner = Owner::Absent(Reason::new(cause, "fix or remove that file"));
    DeclaredDomain { domain, owner, created: None, on_record }
}

/// An enforced Domain that takes the place of one in its namespace has that one's claim, so a new name opens no host.
fn pass_claims_to_renamed(domains: &mut [DeclaredDomain], record: &ClaimRecord) {
    let declared: HashSet<_> =
        domains.iter().map(|declared| (&declared.domain.name, &declared.domain.host)).collect();
    let enforced = record.iter().filter(|(.., was)| was.granted && was.enforced);
    let left = enforced.filter(|(name, host, _)| !declared.contains(&(*name, *host)));
    let left: HashMap<_, _> = left.map(|(name, host, _)| (host, name.namespace())).collect();
    for DeclaredDomain { domain, on_record, .. } in domains {
        *on_record |= domain.mtls && left.get(&domain.host) == Some(&domain.name.namespace());
    }
}

/// A file that was broken in the same way while the Domain was elsewhere, and doesn't mention its host, is not where it
/// has gone. So one tenant's lasting mistake doesn't keep others from removing their Domains.
fn may_declare(gap: &Gap, name: &ObjectName, host: &Hostname, recorded: &Recorded) -> bool {
    let Some(file) = gap.content.as_ref().map(|version| &version.file) else { return true };
    let is_damaged = file.has_errors() || file.is_partly_unread();
    file.domains.iter().any(|domain| domain.name == *name || domain.host == *host)
        || (is_damaged && gap.since > recorded.seen_in)
        || file.unread.iter().any(|document| document.text().to_ascii_lowercase().contains(host.as_str()))
}
