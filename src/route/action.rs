//! What each rule does with a connection, compiled. What connections count and hold carries over from table to table.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::admission::{RouteLimits, RuleScope};
use crate::model::{Destination, ObjectId, Route, Routing, Rule};
use crate::telemetry::{RouteStats, Stats};
use crate::upstream::{Pools, WeightedBackend};

/// A connection may hold this without holding the table.
pub struct Action {
    pub route: Arc<RouteStats>,
    pub scope: RuleScope,
    pub idle_timeout: Duration,
    pub backends: Box<[WeightedBackend]>,
    /// The same at the rule's `httpPort`.
    pub http: Option<Arc<Action>>,
}

#[derive(Default)]
pub struct Actions {
    /// In the order of the routing's routes, and of their rules.
    pub by_route: Vec<Arc<[Arc<Action>]>>,
    /// Of routes with open connections, which still count if the route moves, or is removed and comes back.
    in_use: HashMap<ObjectId, Arc<RouteLimits>>,
    sections: HashMap<ObjectId, Arc<RuleScope>>,
}

impl Actions {
    /// `served` is what these were compiled from.
    pub fn succeeded_by<'a>(
        &self,
        served: &'a Routing,
        routing: &'a Routing,
        pools: &Pools,
        stats: &Stats,
    ) -> Self {
        let key = |routing: &'a Routing, route: &'a Route| (&routing.ingresses[route.ingress].id, &route.id);
        let old: HashMap<_, _> =
            served.routes.iter().map(|route| key(served, route)).zip(&self.by_route).collect();
        let mut in_use = self.in_use.clone();
        for (route, actions) in served.routes.iter().zip(&self.by_route) {
            if let Some(action) = actions.first().filter(|action| action.scope.limits.is_in_use()) {
                in_use.insert(route.id.clone(), action.scope.limits.clone());
            }
        }
        let sections = self.next_sections(routing);
        let outer = |rule: &Rule| rule.section.as_ref().map(|section| sections[&section.id].clone());
        let compile = |route: &'a Route| {
            let old = old.get(&key(routing, route)).copied();
            // Most routes are as they were, and keeping their actions is far cheaper than making them.
            if let Some(old) = old.filter(|old| are_current(old, route, pools, outer)) {
                return old.clone();
            }
            let old = old.map_or(&[][..], |old| old);
            let limits = match old.first() {
                Some(action) => action.scope.limits.clone(),
                None => in_use.entry(route.id.clone()).or_default().clone(),
            };
            let (stats, counts_clients) =
                (stats.route(&routing.ingresses[route.ingress].id, &route.id), counts_clients(route));
            let action = |(at, rule): (usize, &Rule)| {
                let scope = RuleScope {
                    rule: rule.number,
                    guards: rule.guards.clone(),
                    limits: limits.clone(),
                    counts_clients,
                    outer: outer(rule),
                };
                let to = |destinations: &[Destination], http| {
                    let backends = pools.backends(destinations);
                    Arc::new(Action {
                        route: stats.clone(),
                        scope: scope.clone(),
                        idle_timeout: rule.idle_timeout,
                        backends,
                        http,
                    })
                };
                let action = to(&rule.destinations, (!rule.http.is_empty()).then(|| to(&rule.http, None)));
                if let Some(old) = old.get(at) {
                    WeightedBackend::carry_over(&old.backends, &action.backends);
                }
                action
            };
            route.rules.iter().enumerate().map(action).collect()
        };
        let by_route = routing.routes.iter().map(compile).collect();
        in_use.retain(|_, limits| limits.is_in_use());
        Self { by_route, in_use, sections }
    }

    /// A listener keeps its counts, and its very scope while its guards stay.
    fn next_sections(&self, routing: &Routing) -> HashMap<ObjectId, Arc<RuleScope>> {
        let mut sections = HashMap::default();
        for section in
            routing.routes.iter().flat_map(|route| &route.rules).filter_map(|rule| rule.section.as_ref())
        {
            sections.entry(section.id.clone()).or_insert_with(|| match self.sections.get(&section.id) {
                Some(old) if old.guards.as_ref() == Some(&section.guards) => old.clone(),
                old => Arc::new(RuleScope {
                    rule: 0,
                    guards: Some(section.guards.clone()),
                    limits: old.map(|old| old.limits.clone()).unwrap_or_default(),
                    counts_clients: section.guards.max_connections_per_client.is_some(),
                    outer: None,
                }),
            });
        }
        sections
    }
}

fn are_current(
    actions: &[Arc<Action>],
    route: &Route,
    pools: &Pools,
    outer: impl Fn(&Rule) -> Option<Arc<RuleScope>>,
) -> bool {
    let is_current = |(action, rule): (&Arc<Action>, &Rule)| {
        (action.scope.rule, action.idle_timeout, &action.scope.guards)
            == (rule.number, rule.idle_timeout, &rule.guards)
            && action.scope.outer.as_ref().map(Arc::as_ptr) == outer(rule).as_ref().map(Arc::as_ptr)
            && pools.would_give(&rule.destinations, &action.backends)
            && pools.would_give(&rule.http, action.http.as_ref().map_or(&[], |http| &http.backends))
    };
    actions.len() == route.rules.len() && actions.iter().zip(&route.rules).all(is_current)
}

fn counts_clients(route: &Route) -> bool {
    route
        .rules
        .iter()
        .filter_map(|rule| rule.guards.as_ref())
        .any(|guards| guards.max_connections_per_client.is_some())
}
