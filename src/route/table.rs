//! The compiled configuration that workers route by.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use socket2::Socket;

use crate::admission::Limits;
use crate::model::address::{ListenAddr, unmapped};
use crate::model::hostname::Hostname;
use crate::model::{self, Enforcement, Mapping, Model, ObjectId, ObjectName};
use crate::protocol::Hello;
use crate::route::{Index, Miss};
use crate::telemetry::{IngressStats, RouteStats, Stats};
use crate::upstream::{Allowlist, Pools, WeightedBackend, Workload};

#[derive(Default)]
pub struct Table {
    pub model: Model,
    /// These three follow the order of the model.
    pub ingresses: Vec<Arc<Ingress>>,
    pub indexes: Vec<Index>,
    pub actions: Vec<Box<[Arc<Action>]>>,
    pub workloads: HashMap<ObjectName, Arc<Workload>>,
    /// For each host with enforced mTLS.
    guards: HashMap<Hostname, Vec<Guard>>,
}

struct Guard {
    ingress: usize,
    /// If it holds for this route only, and not for whichever takes the host.
    route: Option<usize>,
    allowlist: Arc<Allowlist>,
}

pub struct Routed {
    pub action: Arc<Action>,
    pub allowlist: Option<Arc<Allowlist>>,
}

/// An ingress apart from its routes, which a connection may hold without holding the table.
pub struct Ingress {
    pub settings: model::Ingress,
    pub stats: Arc<IngressStats>,
    pub limits: Arc<Limits>,
}

impl Ingress {
    /// How many connections it has beyond its limit.
    pub fn excess(&self) -> usize {
        self.settings.max_connections.map_or(0, |limit| self.stats.active.load(Relaxed).saturating_sub(limit))
    }
}

/// What a rule does, likewise.
pub struct Action {
    pub route: Arc<RouteStats>,
    pub rule: usize,
    pub idle_timeout: Duration,
    pub backends: Box<[WeightedBackend]>,
}

impl Table {
    /// What connections have counted and hold carries over from this table.
    pub fn succeeded_by(&self, model: Model, pools: &Pools, stats: &Stats, workers: usize) -> Self {
        let ingress = |settings: &model::Ingress| match self.ingress_named(&settings.id) {
            // Connections hold their ingress, and a copy for each reload would pin its pages in memory.
            Some((_, old)) if old.settings == *settings => old.clone(),
            old => {
                let limits =
                    old.map_or_else(|| Arc::new(Limits::new(workers)), |(_, old)| old.limits.clone());
                Arc::new(Ingress { settings: settings.clone(), stats: stats.ingress(&settings.id), limits })
            }
        };
        let used = self
            .model
            .routes
            .iter()
            .zip(&self.actions)
            .filter(|(_, actions)| actions.iter().any(|action| action.route.counts().is_some()));
        let used: HashMap<_, _> = used.map(|(route, actions)| (&route.id, actions)).collect();
        let actions = model.routes.iter().map(|route| {
            let stats = stats.route(&model.ingresses[route.ingress].id, &route.id);
            let action = |(at, rule): (usize, &model::Rule)| {
                let backends = pools.backends(&rule.destinations);
                if let Some(old) = used.get(&route.id).and_then(|actions| actions.get(at)) {
                    WeightedBackend::carry_over(&old.backends, &backends);
                }
                Arc::new(Action { route: stats.clone(), rule: at, idle_timeout: rule.idle_timeout, backends })
            };
            route.rules.iter().enumerate().map(action).collect()
        });
        let (ingresses, actions) = (model.ingresses.iter().map(ingress).collect(), actions.collect());
        let mut table = Self { ingresses, indexes: Index::build(&model), actions, model, ..Self::default() };
        table.add_workloads(self);
        table
    }

    fn add_workloads(&mut self, previous: &Self) {
        for Mapping { domain, host, routes, enforcement } in &self.model.mappings {
            let known = previous
                .workloads
                .get(domain)
                .filter(|known| known.host == *host)
                .and_then(|known| known.allowlist.clone());
            let allowlist = match enforcement {
                Enforcement::None => None,
                Enforcement::Enforced => Some(known.unwrap_or_default()),
                Enforcement::Closed => Some(Arc::new(Allowlist::closed())),
            };
            for (&route, allowlist) in routes.iter().zip(allowlist.iter().cycle()) {
                let (ingress, route) = (
                    self.model.routes[route].ingress,
                    (*enforcement == Enforcement::Closed).then_some(route),
                );
                self.guards.entry(host.clone()).or_default().push(Guard {
                    ingress,
                    route,
                    allowlist: allowlist.clone(),
                });
            }
            if *enforcement != Enforcement::Closed {
                let rules = routes
                    .iter()
                    .flat_map(|&route| self.model.routes[route].rules.iter().zip(&self.actions[route]));
                let pools = rules
                    .filter(|(rule, _)| rule.names(host))
                    .flat_map(|(_, action)| &action.backends)
                    .map(|weighted| weighted.pool.clone());
                self.workloads.insert(
                    domain.clone(),
                    Arc::new(Workload { host: host.clone(), pools: pools.collect(), allowlist }),
                );
            }
        }
    }

    /// The ingress that serves a socket accepted on `listener`, with its place in the model.
    pub fn ingress_of(&self, socket: &Socket, listener: ListenAddr) -> Option<(usize, &Arc<Ingress>)> {
        let covering =
            |addr| self.find_ingress(|ingress| ingress.listen.iter().any(|listen| listen.covers(addr)));
        // A listener that has outlived a move to narrower addresses is served only in part.
        covering(listener)
            .or_else(|| covering(ListenAddr::One(unmapped(socket.local_addr().ok()?.as_socket()?))))
    }

    pub fn ingress_named(&self, id: &ObjectId) -> Option<(usize, &Arc<Ingress>)> {
        self.find_ingress(|ingress| ingress.id == *id)
    }

    fn find_ingress(&self, wanted: impl Fn(&model::Ingress) -> bool) -> Option<(usize, &Arc<Ingress>)> {
        self.ingresses.iter().enumerate().find(|(_, ingress)| wanted(&ingress.settings))
    }

    pub fn route(&self, ingress: usize, hello: &Hello) -> Result<Routed, Miss> {
        let choice = self.indexes[ingress].lookup(hello)?;
        let mut guards = hello.name.as_ref().and_then(|name| self.guards.get(name)).into_iter().flatten();
        let guard = guards
            .find(|guard| guard.ingress == ingress && guard.route.is_none_or(|route| route == choice.route));
        Ok(Routed {
            action: self.actions[choice.route][choice.rule].clone(),
            allowlist: guard.map(|guard| guard.allowlist.clone()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::Upstreams;

    #[tokio::test]
    async fn an_unchanged_ingress_is_shared_and_a_changed_one_keeps_its_door() {
        let stats = Arc::new(Stats::default());
        let upstreams = Upstreams::new(stats.clone(), Vec::new(), tokio::runtime::Handle::current());
        let after = |table: &Table, postgres| {
            let ingress = model::Ingress {
                postgres,
                ..model::Ingress::public(ObjectId::unscoped(crate::model::Kind::TlsRoute, "a"), Vec::new())
            };
            let model = Model { ingresses: vec![ingress], ..Model::default() };
            table.succeeded_by(model.clone(), &upstreams.update(&model), &stats, 1)
        };
        let first = after(&Table::default(), false);
        let [same, changed] = [false, true].map(|postgres| after(&first, postgres).ingresses.remove(0));
        assert!(Arc::ptr_eq(&same, &first.ingresses[0]));
        assert!(changed.settings.postgres && Arc::ptr_eq(&changed.limits, &same.limits));
    }
}
