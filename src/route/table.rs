//! The compiled configuration that workers route by. What connections count and hold carries over from table to table.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;

use super::actions::{Actions, CompiledAction};
use super::buckets::{Choice, Miss};
use super::hosts::Hosts;
use super::index::Index;
use crate::admission::Limits;
use crate::model::{
    self, AskedName, Hostname, HttpSettings, ListenAddr, ObjectId, ObjectName, Role, Route, Routing,
};
use crate::protocol::http::Request;
use crate::protocol::{AlpnList, Hello};
use crate::telemetry::{IngressStats, Stats};
use crate::upstream::{Allowlist, Pools, Workload};

#[derive(Default)]
pub struct Table {
    pub routing: Arc<Routing>,
    /// These three follow the order of `routing`.
    pub ingresses: Vec<Arc<CompiledIngress>>,
    pub indexes: Vec<Index>,
    pub actions: Actions,
    pub(super) hosts: Hosts,
}

/// Where a hello may go.
pub struct Routed {
    pub action: Arc<CompiledAction>,
    /// If mTLS is enforced for its host, the only endpoints that may have it.
    pub allowlist: Option<Arc<Allowlist>>,
    /// Where the groups of its match lie in the name. They are found only if an endpoint has some.
    groups: Vec<Range<usize>>,
}

impl Routed {
    /// `name` is the one that was routed.
    pub fn asked<'a>(&self, name: Option<&'a Hostname>) -> AskedName<'a> {
        AskedName { name: name.map(Hostname::as_str), groups: self.groups.clone() }
    }
}

/// What becomes of a plain HTTP request, once its rule's guards have admitted it.
pub enum HttpRoute {
    Pass(Routed),
    Redirect(Routed),
}

/// An ingress apart from its routes, which a connection may hold without holding the table.
pub struct CompiledIngress {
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
            let undrained = backends.filter(|weighted| weighted.role != Role::Drained);
            undrained.map(|weighted| weighted.pool.clone()).collect()
        };
        Self {
            ingresses: ingresses.collect(),
            indexes: Index::build(&routing),
            hosts: self.hosts.succeeded_by(&routing, pools_of),
            actions,
            routing,
        }
    }

    /// Without a `client`, it answers for those that no `client` condition takes.
    pub fn route(&self, ingress: usize, hello: &Hello, client: Option<IpAddr>) -> Result<Routed, Miss> {
        let choice = self.indexes[ingress].lookup(hello, client)?;
        Ok(self.routed_by_name(choice, hello.name.as_ref(), Some(&hello.alpn), client))
    }

    pub fn route_http(&self, ingress: usize, request: &Request, client: IpAddr) -> Option<HttpRoute> {
        let host = request.name.as_ref();
        let choice = self.indexes[ingress].lookup_http(&self.routing, host, Some(client))?;
        let routed = self.routed_by_name(choice, host, None, Some(client));
        let takes_path = |http: &Arc<HttpSettings>| http.paths.is_empty() || request.is_below(&http.paths);
        // Plain HTTP for an enforced host goes to no backend, whatever the rule says.
        Some(if routed.action.http.as_ref().is_some_and(takes_path) && routed.allowlist.is_none() {
            HttpRoute::Pass(routed)
        } else {
            HttpRoute::Redirect(routed)
        })
    }

    /// For a rule that takes connections without a name.
    pub fn routed(&self, Choice { route, rule }: Choice) -> Routed {
        Routed { action: self.actions.by_route[route][rule].clone(), allowlist: None, groups: Vec::new() }
    }

    fn routed_by_name(
        &self,
        choice: Choice,
        name: Option<&Hostname>,
        alpn: Option<&AlpnList>,
        client: Option<IpAddr>,
    ) -> Routed {
        let mut routed = self.routed(choice);
        let Some(name) = name else { return routed };
        let route = &self.routing.routes[choice.route];
        routed.allowlist = self.allowlist(name, route);
        if routed.action.target.uses_groups() {
            let for_hellos =
                Choice { rule: choice.rule - usize::from(routed.action.http.is_some()), ..choice };
            routed.groups =
                self.indexes[route.ingress].groups(&self.routing, for_hellos, name, alpn, client).groups;
        }
        routed
    }

    /// If mTLS is enforced for the host, the only endpoints that the route may take it to.
    pub fn allowlist(&self, host: &Hostname, route: &Route) -> Option<Arc<Allowlist>> {
        self.hosts.allowlist(host, &route.id)
    }

    /// The ingress that serves a connection from `listener`, with its place in the table.
    ///
    /// A listener that has outlived a move to narrower addresses is served only in part. Only then is
    /// `local_addr` asked what the client connected to.
    pub fn ingress_of(
        &self,
        listener: ListenAddr,
        local_addr: impl FnOnce() -> Option<SocketAddr>,
    ) -> Option<(usize, &Arc<CompiledIngress>)> {
        let covering =
            |addr| self.find_ingress(|ingress| ingress.tcp_addresses().any(|listen| listen.covers(addr)));
        covering(listener).or_else(|| covering(ListenAddr::One(local_addr()?)))
    }

    pub fn ingress_named(&self, id: &ObjectId) -> Option<(usize, &Arc<CompiledIngress>)> {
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

    fn find_ingress(
        &self,
        wanted: impl Fn(&model::Ingress) -> bool,
    ) -> Option<(usize, &Arc<CompiledIngress>)> {
        self.ingresses.iter().enumerate().find(|(_, ingress)| wanted(&ingress.settings))
    }

    fn next_ingress(&self, settings: &model::Ingress, stats: &Stats, workers: usize) -> Arc<CompiledIngress> {
        let limits = match self.ingress_named(&settings.id) {
            // Connections hold their ingress, and a copy for each reload would pin its pages in memory.
            Some((_, old)) if old.settings == *settings => return old.clone(),
            Some((_, old)) => old.limits.clone(),
            None => Arc::new(Limits::new(workers)),
        };
        Arc::new(CompiledIngress {
            settings: settings.clone(),
            stats: stats.ingress(&settings.label, Some(&settings.id)),
            limits,
        })
    }
}
