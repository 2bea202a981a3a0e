//! A route, its rules and their destinations.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ingress::Guards;
use super::words::Name;
use crate::model::{self, Endpoints, Role, Routing, duration};
use crate::route::shares::shares;

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    pub name: Arc<str>,
    pub ingress: Arc<str>,
    pub non_tls: bool,
    pub rules: Vec<Rule>,
}

impl Route {
    pub fn new(
        route @ model::Route { id, ingress, rules, .. }: &model::Route,
        routing: &Routing,
        endpoints: &Endpoints,
    ) -> Self {
        Self {
            name: id.label().clone(),
            ingress: routing.ingresses[*ingress].id.label().clone(),
            non_tls: rules.iter().any(|rule| rule.condition == model::Condition::OtherProtocol),
            rules: rules
                .iter()
                .enumerate()
                .filter(|(_, rule)| !matches!(rule.condition, model::Condition::Request(_)))
                .map(|(at, rule)| Rule {
                    http_port: route
                        .http_rule(at)
                        .and_then(|at| rules[at].action.destinations().first()?.http_port),
                    ..Rule::new(rule, endpoints)
                })
                .collect(),
        }
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rule {
    pub number: usize,
    pub matches: Vec<Match>,
    pub destinations: Vec<Destination>,
    pub idle_timeout: String,
    pub http_port: Option<u16>,
    pub guards: Option<Box<Guards>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listener_guards: Option<Box<Guards>>,
}

impl Rule {
    fn new(rule: &model::Rule, endpoints: &Endpoints) -> Self {
        let model::Rule { number, action: model::Action { idle_timeout, section, .. }, .. } = rule;
        let matches = rule.hello_matches();
        let destinations = rule.action.destinations();
        let guards = rule.action.effective_guards();
        let condition = |model::Match { names, alpn }: &model::Match| Match {
            names: names.iter().cloned().map(Name).collect(),
            alpn: alpn.clone(),
        };
        Self {
            number: *number,
            matches: matches.iter().map(condition).collect(),
            destinations: destinations.iter().zip(shares(rule, endpoints)).map(Destination::new).collect(),
            idle_timeout: duration::format(*idle_timeout),
            http_port: None,
            guards: guards.as_deref().map(Guards::new).map(Box::new),
            listener_guards: section.as_ref().map(|section| Guards::new(&section.guards).into()),
        }
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Match {
    pub names: Vec<Name>,
    pub alpn: Vec<Arc<str>>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Destination {
    pub deployment_config: Arc<str>,
    pub port: Option<u16>,
    weight: u32,
    /// From 0 to 1, with few enough digits that it reads back from JSON unchanged.
    pub share: f64,
    pub drain: bool,
    pub standby: bool,
}

impl Destination {
    pub fn label(&self) -> String {
        let name = &self.deployment_config;
        self.port.map_or_else(|| name.to_string(), |port| format!("{name}:{port}"))
    }

    fn new((destination, share): (&model::Destination, f64)) -> Self {
        let model::Destination { backend, port, http_port: _, weight, role } = destination;
        Self {
            deployment_config: backend.id.label().clone(),
            port: *port,
            weight: *weight,
            share: (share * 1e9).round() / 1e9,
            drain: *role == Role::Drained,
            standby: *role == Role::Standby,
        }
    }
}
