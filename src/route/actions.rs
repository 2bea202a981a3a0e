//! Compiles what rules do. A route that a reload leaves alone keeps its very actions.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use crate::admission::{RouteLimits, RuleScope};
use crate::model::{Condition, HttpSettings, ObjectId, Route, Routing, Rule};
use crate::telemetry::{RouteStats, Stats};
use crate::upstream::{DialTarget, Pools, WeightedBackend};

/// What a rule does with a connection. A connection may hold this without holding the table.
pub struct CompiledAction {
    pub route: Arc<RouteStats>,
    pub scope: RuleScope,
    pub idle_timeout: Duration,
    pub target: DialTarget,
    /// Set if its rule passes plain HTTP on. Such a rule has the number of the one before it.
    pub http: Option<Arc<HttpSettings>>,
}

/// One for each rule. Most routes have one.
type RouteActions = SmallVec<[Arc<CompiledAction>; 1]>;

#[derive(Default)]
pub struct Actions {
    /// In the order of the routing's routes, and of their rules.
    pub by_route: Vec<RouteActions>,
    /// Of changed and removed routes with open connections, which still count if the route comes back.
    in_use: HashMap<ObjectId, Arc<RouteLimits>>,
    sections: HashMap<ObjectId, Arc<RuleScope>>,
}

impl Actions {
    /// `served` is what these were compiled from.
    pub fn succeeded_by(&self, served: &Routing, routing: &Routing, pools: &Pools, stats: &Stats) -> Self {
        let sections = self.next_sections(routing);
        let outer = |rule: &Rule| rule.action.section.as_ref().map(|section| sections[&section.id].clone());
        let pairing = routing.paired_with(served);
        let old_actions = |at: usize| pairing.former_places[at].map(|at| &self.by_route[at]);

        // Most routes are as they were, and keeping their actions is far cheaper than making them.
        let mut by_route = Vec::with_capacity(routing.routes.len());
        let mut changed = Vec::new();
        for (at, route) in routing.routes.iter().enumerate() {
            let ingress = &routing.ingresses[route.ingress].label;
            let kept = old_actions(at).filter(|old| are_current(old, route, ingress, pools, outer));
            changed.extend(kept.is_none().then_some(at));
            by_route.push(kept.cloned().unwrap_or_default());
        }

        // A route on several ingresses has one count, whichever of them it had first.
        let ids: HashSet<_> = changed.iter().map(|at| &routing.routes[*at].id).collect();
        let namesakes = (0..served.routes.len()).filter(|at| ids.contains(&served.routes[*at].id));
        let mut limits = self.in_use.clone();
        limits.extend(namesakes.filter_map(|at| self.limits_of(served, at)));

        for at in changed {
            let route = &routing.routes[at];
            let ingress = &routing.ingresses[route.ingress];
            let old = old_actions(at);
            let limits = limits.entry(route.id.clone()).or_default().clone();
            let stats = stats.route([&ingress.label, &route.label], Some([&ingress.id, &route.id]));
            let counts_clients = counts_clients(route);
            let action = |(at, rule): (usize, &Rule)| {
                let scope = RuleScope {
                    rule: rule.number as u32,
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
                Arc::new(CompiledAction {
                    route: stats.clone(),
                    scope,
                    idle_timeout,
                    target,
                    http: http_settings(rule).cloned(),
                })
            };
            by_route[at] = route.rules.iter().enumerate().map(action).collect();
        }
        let removed = pairing.removed.iter().filter_map(|at| self.limits_of(served, *at));
        let in_use = limits.into_iter().chain(removed).filter(|(_, limits)| limits.is_in_use()).collect();
        Self { by_route, in_use, sections }
    }

    /// For the route at the place `at` in `served`.
    fn limits_of(&self, served: &Routing, at: usize) -> Option<(ObjectId, Arc<RouteLimits>)> {
        Some((served.routes[at].id.clone(), self.by_route[at].first()?.scope.limits.clone()))
    }

    /// A listener keeps its counts, and its very scope while its guards stay.
    fn next_sections(&self, routing: &Routing) -> HashMap<ObjectId, Arc<RuleScope>> {
        let mut sections = HashMap::default();
        for section in routing.rule_actions().filter_map(|action| action.section.as_ref()) {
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
    actions: &[Arc<CompiledAction>],
    route: &Route,
    ingress: &str,
    pools: &Pools,
    outer: impl Fn(&Rule) -> Option<Arc<RuleScope>>,
) -> bool {
    let is_current = |(action, rule): (&Arc<CompiledAction>, &Rule)| {
        action.scope.rule as usize == rule.number
            && action.http.as_ref() == http_settings(rule)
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
    let mut guards = route.rules.iter().filter_map(|rule| rule.action.guards.as_ref());
    guards.any(|guards| guards.max_connections_per_client.is_some())
}

fn http_settings(rule: &Rule) -> Option<&Arc<HttpSettings>> {
    if let Condition::Request(_, settings) = &rule.condition { Some(settings) } else { None }
}
