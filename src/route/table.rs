//! The compiled configuration that workers route by.

use std::net::SocketAddr;
use std::sync::Arc;

use super::action::{Action, Actions};
use super::hosts::Hosts;
use super::index::{Choice, Index, Miss};
use crate::admission::Limits;
use crate::model::address::ListenAddr;
use crate::model::hostname::Hostname;
use crate::model::{self, ObjectId, ObjectName, Role, Routing};
use crate::protocol::Hello;
use crate::telemetry::{IngressStats, Stats};
use crate::upstream::{Allowlist, Pools, Workload};

#[derive(Default)]
pub struct Table {
    pub routing: Arc<Routing>,
    /// These three follow the order of `routing`.
    pub ingresses: Vec<Arc<Ingress>>,
    pub indexes: Vec<Index>,
    pub actions: Actions,
    pub(super) hosts: Hosts,
}

/// Where a hello may go.
pub struct Routed {
    pub action: Arc<Action>,
    /// If mTLS is enforced for its host, the only endpoints that may have it.
    pub allowlist: Option<Arc<Allowlist>>,
}

/// What becomes of a plain HTTP request, once its rule's guards have admitted it.
pub enum HttpRoute {
    Pass(Routed),
    Redirect(Routed),
}

/// An ingress apart from its routes, which a connection may hold without holding the table.
pub struct Ingress {
    pub settings: model::Ingress,
    pub stats: Arc<IngressStats>,
    pub limits: Arc<Limits>,
}

impl Table {
    /// What connections have counted and hold carries over from this table.
    pub fn succeeded_by(&self, routing: Arc<Routing>, pools: &Pools, stats: &Stats, workers: usize) -> Self {
        let ingresses = routing.ingresses.iter().map(|settings| self.next_ingress(settings, stats, workers));
        let actions = self.actions.succeeded_by(&self.routing, &routing, pools, stats);
        let pools_of = |Choice { route, rule }| {
            let backends = actions.by_route[route][rule].target.backends().iter();
            backends
                .filter(|weighted| weighted.role != Role::Drained)
                .map(|weighted| weighted.pool.clone())
                .collect()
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
        Ok(self.routed(self.indexes[ingress].lookup(hello)?, hello.name.as_ref()))
    }

    pub fn route_http(&self, ingress: usize, host: Option<&Hostname>) -> Option<HttpRoute> {
        let choice = self.indexes[ingress].lookup_http(&self.routing, host)?;
        let routed = self.routed(choice, host);
        // Plain HTTP for an enforced host goes to no backend, whatever the rule says.
        Some(if routed.action.is_http && routed.allowlist.is_none() {
            HttpRoute::Pass(routed)
        } else {
            HttpRoute::Redirect(routed)
        })
    }

    pub fn route_other_protocol(&self, ingress: usize) -> Option<Routed> {
        Some(self.routed(self.indexes[ingress].other_protocol?, None))
    }

    fn routed(&self, Choice { route, rule }: Choice, host: Option<&Hostname>) -> Routed {
        Routed {
            action: self.actions.by_route[route][rule].clone(),
            allowlist: host.and_then(|host| self.hosts.allowlist(host, &self.routing.routes[route].id)),
        }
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
            |addr| self.find_ingress(|ingress| ingress.tcp_addresses().any(|listen| listen.covers(addr)));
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
        ingresses.any(|(ingress, index)| ingress.settings.guards.allow.is_none() && index.names(host))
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
        Arc::new(Ingress {
            settings: settings.clone(),
            stats: stats.ingress(&settings.label, Some(&settings.id)),
            limits,
        })
    }
}
