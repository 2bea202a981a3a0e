//! The one place where a host's policy is compiled: which endpoints its hellos may reach, whatever their route.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use super::buckets::Choice;
use super::by_host::RulesByHost;
use crate::model::{Access, HostPolicy, Hostname, ObjectId, ObjectName, Routing};
use crate::upstream::{Allowlist, ClientOffer, Pool, Workload};

static NO_ENDPOINT: LazyLock<Arc<Allowlist>> = LazyLock::new(|| Arc::new(Allowlist::closed()));

#[derive(Default)]
pub struct Hosts {
    /// Only hosts for which some Domain enforces mTLS are here.
    restricted: HashMap<Hostname, Restriction>,
    workloads: HashMap<ObjectName, Arc<Workload>>,
}

#[derive(Default)]
struct Restriction {
    on_every_route: Option<Arc<Allowlist>>,
    closed_routes: Vec<ObjectId>,
}

impl Hosts {
    /// What probes have shown of an enforced host's endpoints carries over from `self`.
    pub fn succeeded_by(&self, routing: &Routing, pools_of: impl Fn(Choice) -> Vec<Arc<Pool>>) -> Self {
        let rules = RulesByHost::new(&routing.routes, routing.hosts.iter().map(|policy| &policy.host));
        let mut hosts = Self::default();
        for HostPolicy { domain, host, access, .. } in &routing.hosts {
            let (owner, allowlist) = match access {
                Access::Open { owner } => (Some(owner), None),
                Access::Enforced { owner } => {
                    (Some(owner), Some(self.probed(domain, host).unwrap_or_default()))
                }
                Access::Closed => (None, Some(NO_ENDPOINT.clone())),
                Access::ClosedOn(routes) => {
                    hosts.restricted.entry(host.clone()).or_default().closed_routes.extend_from_slice(routes);
                    (None, None)
                }
            };
            if allowlist.is_some() {
                hosts.restricted.entry(host.clone()).or_default().on_every_route = allowlist.clone();
            }
            if let Some(owner) = owner {
                let own =
                    rules.matching(host).filter(|(_, choice)| routing.routes[choice.route].id == *owner);
                let pools = own.flat_map(|(_, choice)| {
                    pools_of(choice).into_iter().zip(std::iter::repeat(client_offer(routing, choice, host)))
                });
                let pools = pools.collect();
                hosts
                    .workloads
                    .insert(domain.clone(), Arc::new(Workload::new(host.clone(), pools, allowlist)));
            }
        }
        hosts
    }

    /// `None` if the route may take the host to any of its endpoints.
    pub fn allowlist(&self, host: &Hostname, route: &ObjectId) -> Option<Arc<Allowlist>> {
        let restriction = self.restricted.get(host)?;
        if restriction.closed_routes.contains(route) {
            return Some(NO_ENDPOINT.clone());
        }
        restriction.on_every_route.clone()
    }

    pub fn workload(&self, domain: &ObjectName) -> Option<Arc<Workload>> {
        self.workloads.get(domain).cloned()
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Workload> {
        self.workloads.values().map(Arc::as_ref)
    }

    fn probed(&self, domain: &ObjectName, host: &Hostname) -> Option<Arc<Allowlist>> {
        self.workloads.get(domain)?.allowlist_for(host)
    }
}

fn client_offer(routing: &Routing, Choice { route, rule }: Choice, host: &Hostname) -> ClientOffer {
    let route = &routing.routes[route];
    // To search a sole match's names, which may be thousands, for each of its Domains would take quadratic time.
    let matches = route.rules[rule].hello_matches();
    let holding = matches
        .iter()
        .filter(|each| matches.len() == 1 || each.names.iter().any(|name| name.matches(Some(host))));
    let alpn = holding.map(|each| &each.alpn[..]).min_by_key(|ids| !ids.is_empty()).unwrap_or_default();
    ClientOffer { postgres: routing.ingresses[route.ingress].postgres, alpn: alpn.into() }
}
