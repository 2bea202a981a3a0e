//! What each rule does with a connection, compiled. What connections count and hold carries over from table to table.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::admission::{RouteLimits, RuleScope};
use crate::model::{Condition, ObjectId, Route, Routing, Rule};
use crate::telemetry::{RouteStats, Stats};
use crate::upstream::{DialTarget, Pools, WeightedBackend};

/// A connection may hold this without holding the table.
pub struct Action {
    pub route: Arc<RouteStats>,
    pub scope: RuleScope,
    pub idle_timeout: Duration,
    pub target: DialTarget,
    /// Whether its rule passes plain HTTP on. Such a rule has the number of the one before it.
    pub is_http: bool,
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
        // A route on several ingresses has one count, whichever of them it had first.
        let mut limits = self.in_use.clone();
        let firsts = served
            .routes
            .iter()
            .zip(&self.by_route)
            .filter_map(|(route, actions)| Some((route, actions.first()?)));
        limits.extend(firsts.map(|(route, action)| (route.id.clone(), action.scope.limits.clone())));
        let sections = self.next_sections(routing);
        let outer = |rule: &Rule| rule.action.section.as_ref().map(|section| sections[&section.id].clone());

        let compile = |route: &'a Route| {
            let ingress = &routing.ingresses[route.ingress];
            let old = old.get(&key(routing, route)).copied();
            // Most routes are as they were, and keeping their actions is far cheaper than making them.
            if let Some(old) = old.filter(|old| are_current(old, route, &ingress.label, pools, outer)) {
                return old.clone();
            }
            let limits = limits.entry(route.id.clone()).or_default().clone();
            let stats = stats.route([&ingress.label, &route.label], Some([&ingress.id, &route.id]));
            let counts_clients = counts_clients(route);
            let action = |(at, rule): (usize, &Rule)| {
                let scope = RuleScope {
                    rule: rule.number,
                    guards: rule.action.effective_guards(),
                    limits: limits.clone(),
                    counts_clients,
                    outer: outer(rule),
                };
                let target = pools.target(&rule.action.target);
                if let Some(old) = old.and_then(|old| old.get(at)) {
                    WeightedBackend::carry_over(old.target.backends(), target.backends());
                }
                let idle_timeout = rule.action.idle_timeout;
                Arc::new(Action { route: stats.clone(), scope, idle_timeout, target, is_http: is_http(rule) })
            };
            route.rules.iter().enumerate().map(action).collect()
        };
        let by_route = routing.routes.iter().map(compile).collect();
        let in_use = limits.into_iter().filter(|(_, limits)| limits.is_in_use()).collect();
        Self { by_route, in_use, sections }
    }

    /// A listener keeps its counts, and its very scope while its guards stay.
    fn next_sections(&self, routing: &Routing) -> HashMap<ObjectId, Arc<RuleScope>> {
        let mut sections = HashMap::default();
        for section in routing
            .routes
            .iter()
            .flat_map(|route| &route.rules)
            .filter_map(|rule| rule.action.section.as_ref())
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
    ingress: &str,
    pools: &Pools,
    outer: impl Fn(&Rule) -> Option<Arc<RuleScope>>,
) -> bool {
    let is_current = |(action, rule): (&Arc<Action>, &Rule)| {
        action.scope.rule == rule.number
            && action.is_http == is_http(rule)
            && action.idle_timeout == rule.action.idle_timeout
            && action.scope.guards == rule.action.effective_guards()
            && action.route.route == route.label
            && *action.route.ingress == *ingress
            && action.scope.outer.as_ref().map(Arc::as_ptr) == outer(rule).as_ref().map(Arc::as_ptr)
            && pools.would_give(&rule.action.target, &action.target)
    };
    actions.len() == route.rules.len() && actions.iter().zip(&route.rules).all(is_current)
}

fn counts_clients(route: &Route) -> bool {
    route
        .rules
        .iter()
        .filter_map(|rule| rule.action.guards.as_ref())
        .any(|guards| guards.max_connections_per_client.is_some())
}

fn is_http(rule: &Rule) -> bool {
    matches!(rule.condition, Condition::Request(_))
}

