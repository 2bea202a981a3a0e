//! The compiled configuration that workers route by.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::hosts::Hosts;
use super::index::{Choice, Index, Miss};
use crate::admission::Limits;
use crate::model::address::ListenAddr;
use crate::model::hostname::Hostname;
use crate::model::{self, ObjectId, ObjectName, Routing};
use crate::protocol::Hello;
use crate::telemetry::{IngressStats, RouteStats, Stats};
use crate::upstream::{Allowlist, Pools, WeightedBackend, Workload};

#[derive(Default)]
pub struct Table {
    pub routing: Arc<Routing>,
    /// These three follow the order of `routing`.
    pub ingresses: Vec<Arc<Ingress>>,
    pub indexes: Vec<Index>,
    pub actions: Vec<Arc<[Arc<Action>]>>,
    hosts: Hosts,
}

/// Where a hello may go.
pub struct Routed {
    pub action: Arc<Action>,
    /// If mTLS is enforced for its host, the only endpoints that may have it.
    pub allowlist: Option<Arc<Allowlist>>,
}

/// An ingress apart from its routes, which a connection may hold without holding the table.
pub struct Ingress {
    pub settings: model::Ingress,
    pub stats: Arc<IngressStats>,
    pub limits: Arc<Limits>,
}

/// What a rule does with a connection, which may hold this without holding the table.
pub struct Action {
    pub route: Arc<RouteStats>,
    pub rule: usize,
    pub idle_timeout: Duration,
    pub backends: Box<[WeightedBackend]>,
}

impl Table {
    /// What connections have counted and hold carries over from this table.
    pub fn succeeded_by(&self, routing: Arc<Routing>, pools: &Pools, stats: &Stats, workers: usize) -> Self {
        let ingresses = routing.ingresses.iter().map(|settings| self.next_ingress(settings, stats, workers));
        let actions = self.next_actions(&routing, pools, stats);
        let pools_of = |Choice { route, rule }| {
            actions[route][rule].backends.iter().map(|weighted| weighted.pool.clone()).collect()
        };
        Self {
            ingresses: ingresses.collect(),
            indexes: Index::build(&routing),
            hosts: self.hosts.succeeded_by(&routing, pools_of),
            actions,
            routing,
        }
    }

    pub fn route(&self, ingress: usize, hello: &Hello) -> Result<Routed, Miss> {
        let Choice { route, rule } = self.indexes[ingress].lookup(hello)?;
        let allowlist = |host| self.hosts.allowlist(host, &self.routing.routes[route].id);
        Ok(Routed {
            action: self.actions[route][rule].clone(),
            allowlist: hello.name.as_ref().and_then(allowlist),
        })
    }

    /// The ingress that serves a connection from `listener`, with its place in the table.
    ///
    /// A listener that has outlived a move to narrower addresses is served only in part. Only then is
    /// `local_addr` asked what the client connected to.
    pub fn ingress_of(
        &self,
        listener: ListenAddr,
        local_addr: impl FnOnce() -> Option<SocketAddr>,
    ) -> Option<(usize, &Arc<Ingress>)> {
        let covering =
            |addr| self.find_ingress(|ingress| ingress.listen.iter().any(|listen| listen.covers(addr)));
        covering(listener).or_else(|| covering(ListenAddr::One(local_addr()?)))
    }

    pub fn ingress_named(&self, id: &ObjectId) -> Option<(usize, &Arc<Ingress>)> {
        self.find_ingress(|ingress| ingress.id == *id)
    }

    /// What stands behind a mapped Domain's host.
    pub fn workload(&self, domain: &ObjectName) -> Option<Arc<Workload>> {
        self.hosts.workload(domain)
    }

    /// Whether a route that anyone may reach names the host.
    pub fn has_public_host(&self, host: &Hostname) -> bool {
        let mut ingresses = self.ingresses.iter().zip(&self.indexes);
        ingresses.any(|(ingress, index)| ingress.settings.allow.is_none() && index.names(host))
    }

    fn find_ingress(&self, wanted: impl Fn(&model::Ingress) -> bool) -> Option<(usize, &Arc<Ingress>)> {
        self.ingresses.iter().enumerate().find(|(_, ingress)| wanted(&ingress.settings))
    }

    fn next_ingress(&self, settings: &model::Ingress, stats: &Stats, workers: usize) -> Arc<Ingress> {
        let limits = match self.ingress_named(&settings.id) {
            // Connections hold their ingress, and a copy for each reload would pin its pages in memory.
            Some((_, old)) if old.settings == *settings => return old.clone(),
            Some((_, old)) => old.limits.clone(),
            None => Arc::new(Limits::new(workers)),
        };
        Arc::new(Ingress { settings: settings.clone(), stats: stats.ingress(&settings.id), limits })
    }

    fn next_actions<'a>(
        &'a self,
        routing: &'a Routing,
        pools: &Pools,
        stats: &Stats,
    ) -> Vec<Arc<[Arc<Action>]>> {
        let key =
            |routing: &'a Routing, route: &'a model::Route| (&routing.ingresses[route.ingress].id, &route.id);
        let old: HashMap<_, _> =
            self.routing.routes.iter().map(|route| key(&self.routing, route)).zip(&self.actions).collect();
        let compile = |route: &'a model::Route| {
            let old = old.get(&key(routing, route)).copied();
            let is_current = |(action, rule): (&Arc<Action>, &model::Rule)| {
                (action.rule, action.idle_timeout) == (rule.number, rule.idle_timeout)
                    && pools.would_give(&rule.destinations, &action.backends)
            };
            // Most routes are as they were, and keeping their actions is far cheaper than making them.
            if let Some(old) = old
                .filter(|old| old.len() == route.rules.len() && old.iter().zip(&route.rules).all(is_current))
            {
                return old.clone();
            }
            let stats = stats.route(&routing.ingresses[route.ingress].id, &route.id);
            let action = |(at, rule): (usize, &model::Rule)| {
                let backends = pools.backends(&rule.destinations);
                if let Some(old) = old.and_then(|actions| actions.get(at)) {
                    WeightedBackend::carry_over(&old.backends, &backends);
                }
                Arc::new(Action {
                    route: stats.clone(),
                    rule: rule.number,
                    idle_timeout: rule.idle_timeout,
                    backends,
                })
            };
            route.rules.iter().enumerate().map(action).collect()
        };
        routing.routes.iter().map(compile).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Kind;
    use crate::upstream::Upstreams;

    #[tokio::test]
    async fn an_unchanged_ingress_is_shared_and_a_changed_one_keeps_its_limits() {
        let stats = Arc::new(Stats::default());
        let upstreams = Upstreams::new(stats.clone(), Vec::new(), tokio::runtime::Handle::current());
        let after = |table: &Table, postgres| {
            let id = ObjectId::unscoped(Kind::PublicIngress, "a");
            let ingress = model::Ingress { postgres, ..model::Ingress::public(id, Vec::new()) };
            let routing = Arc::new(Routing { ingresses: vec![ingress], ..Routing::default() });
            table.succeeded_by(routing.clone(), &upstreams.pools_for(&routing, Arc::default()), &stats, 1)
        };
        let first = after(&Table::default(), false);
        let [same, changed] = [false, true].map(|postgres| after(&first, postgres).ingresses.remove(0));
        assert!(Arc::ptr_eq(&same, &first.ingresses[0]));
        assert!(changed.settings.postgres && Arc::ptr_eq(&changed.limits, &same.limits));
    }
}
