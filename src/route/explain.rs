//! Says in words which route a hello takes, or why it takes none.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::index::{Choice, Index};
use crate::model::duration;
use crate::model::hostname::{Hostname, NamePattern};
use crate::model::text::Shown;
use crate::model::{Endpoints, Match, ObjectId, Routing, Rule};
use crate::protocol::Hello;

const NEAREST_SHOWN: usize = 5;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    ingress: Arc<str>,
    sni: Option<Hostname>,
    alpn: Vec<String>,
    route: Option<Arc<str>>,
    rule: Option<usize>,
    matched: Option<String>,
    idle_timeout: Option<String>,
    destinations: Vec<WeightedBackend>,
    nearest: Vec<NearMiss>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WeightedBackend {
    deployment_config: Arc<str>,
    weight: u32,
    /// From 0 to 1.
    share: f64,
    endpoints: Vec<String>,
}

#[derive(Serialize)]
struct NearMiss {
    route: Arc<str>,
    rule: usize,
    reason: String,
}

impl Explanation {
    /// `index` is that of the ingress at `ingress` in `routing`.
    pub fn new(
        routing: &Routing,
        endpoints: &Endpoints,
        ingress: usize,
        index: &Index,
        hello: &Hello,
    ) -> Self {
        let choice = index.lookup(hello).ok();
        let rule = choice.map(|Choice { route, rule }| &routing.routes[route].rules[rule]);
        Self {
            ingress: routing.ingresses[ingress].id.label().clone(),
            sni: hello.name.clone(),
            alpn: hello.alpn.ids().map(|id| String::from_utf8_lossy(id).into()).collect(),
            route: choice.map(|choice| routing.routes[choice.route].id.label().clone()),
            rule: rule.map(|rule| rule.number),
            matched: rule.and_then(|rule| holding_match(rule, hello)),
            idle_timeout: rule.map(|rule| duration::format(rule.idle_timeout)),
            destinations: rule.map(|rule| weighted(rule, endpoints)).unwrap_or_default(),
            nearest: if choice.is_none() { nearest(routing, ingress, hello) } else { Vec::new() },
        }
    }

    pub fn is_match(&self) -> bool {
        self.route.is_some()
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.sni.as_ref().map_or("no SNI", Hostname::as_str);
        let alpn = if self.alpn.is_empty() {
            "no ALPN".to_owned()
        } else {
            format!("ALPN {}", self.alpn.join(", "))
        };
        writeln!(f, "hello         {name}, {}", Shown(&alpn))?;
        writeln!(f, "ingress       {}", Shown(&self.ingress))?;
        let (Some(route), Some(rule)) = (&self.route, self.rule) else {
            writeln!(f, "route         no match")?;
            for miss in &self.nearest {
                writeln!(f, "nearest       {}, rule {}: {}", Shown(&miss.route), miss.rule, miss.reason)?;
            }
            return Ok(());
        };
        writeln!(f, "route         {}", Shown(route))?;
        writeln!(f, "rule          {rule} ({})", Shown(self.matched.as_deref().unwrap_or_default()))?;
        let idle = self.idle_timeout.as_deref().filter(|&timeout| timeout != "0s");
        writeln!(f, "idle timeout  {}", idle.unwrap_or("never"))?;
        for share in &self.destinations {
            let percent = (share.share * 1000.0).round() / 10.0;
            let endpoints = share.endpoints.join(", ");
            writeln!(
                f,
                "destination   {percent}% {} ({})",
                Shown(&share.deployment_config),
                Shown(&endpoints)
            )?;
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no one ingress is named `{}`; there are: {}", Shown(.wanted), Shown(&.known.join(", ")))]
pub struct UnknownIngress {
    wanted: String,
    known: Vec<Arc<str>>,
}

/// Finds an ingress by its full name, else by its own name. With no name: the sole one, else `default`.
pub fn choose_ingress(routing: &Routing, name: Option<&str>) -> Result<usize, UnknownIngress> {
    if name.is_none() && routing.ingresses.len() == 1 {
        return Ok(0);
    }
    let wanted = name.unwrap_or("default");
    let ids = || routing.ingresses.iter().map(|ingress| &ingress.id);
    let find = |name_of: fn(&ObjectId) -> &str| {
        ids().enumerate().filter(|(_, id)| name_of(id) == wanted).map(|(at, _)| at).collect::<Vec<_>>()
    };
    match (&find(|id| id.label())[..], &find(|id| id.name().rsplit('/').next().unwrap_or_default())[..]) {
        (&[at], _) | (&[], &[at]) => Ok(at),
        _ => Err(UnknownIngress {
            wanted: wanted.to_owned(),
            known: ids().map(ObjectId::label).cloned().collect(),
        }),
    }
}

fn alpn_holds(condition: &Match, hello: &Hello) -> bool {
    condition.alpn.is_empty() || condition.alpn.iter().any(|id| hello.alpn.offers(id))
}

fn holding_match(rule: &Rule, hello: &Hello) -> Option<String> {
    rule.matches.iter().filter(|condition| alpn_holds(condition, hello)).find_map(|condition| {
        let pattern = condition.names.iter().find(|pattern| pattern.matches(hello.name.as_ref()))?;
        Some(condition.describe(pattern))
    })
}

fn weighted(rule: &Rule, endpoints: &Endpoints) -> Vec<WeightedBackend> {
    let total: f64 = rule.destinations.iter().map(|destination| f64::from(destination.weight)).sum();
    rule.destinations
        .iter()
        .map(|destination| WeightedBackend {
            deployment_config: destination.backend.id.label().clone(),
            weight: destination.weight,
            share: f64::from(destination.weight) / total,
            endpoints: destination
                .targets(&endpoints.of(&destination.backend.id))
                .map(|target| target.to_string())
                .collect(),
        })
        .collect()
}

fn nearest(routing: &Routing, ingress: usize, hello: &Hello) -> Vec<NearMiss> {
    let mut misses = Vec::new();
    for route in &routing.routes {
        for rule in &route.rules {
            let patterns = rule
                .matches
                .iter()
                .flat_map(|condition| condition.names.iter().map(move |name| (condition, name)));
            let closest = patterns
                .map(|(condition, pattern)| (distance(pattern, hello), condition, pattern))
                .min_by_key(|(distance, ..)| *distance);
            match closest {
                Some((distance, condition, pattern)) if route.ingress == ingress || distance == 0 => {
                    misses.push((distance, route, rule.number, condition, pattern));
                }
                _ => {}
            }
        }
    }
    misses.sort_by_key(|(distance, ..)| *distance);
    misses
        .into_iter()
        .take(NEAREST_SHOWN)
        .map(|(_, route, rule, condition, pattern)| NearMiss {
            route: route.id.label().clone(),
            rule,
            reason: match route.ingress == ingress {
                true => reason(condition, pattern, hello),
                false => format!(
                    "it has this name, but is served on ingress {}",
                    &routing.ingresses[route.ingress].id
                ),
            },
        })
        .collect()
}

/// Roughly how many letters would have to change for the pattern to cover the name.
fn distance(pattern: &NamePattern, hello: &Hello) -> usize {
    match (pattern, &hello.name) {
        _ if pattern.matches(hello.name.as_ref()) => 0,
        (NamePattern::Exact(exact), Some(name)) => strsim::levenshtein(exact.as_str(), name.as_str()),
        (NamePattern::Below(parent), Some(name)) => {
            let above = name.parents().next().unwrap_or_default();
            let as_apex = 1 + strsim::levenshtein(parent.as_str(), name.as_str());
            as_apex.min(strsim::levenshtein(parent.as_str(), above))
        }
        _ => usize::MAX,
    }
}

fn reason(condition: &Match, pattern: &NamePattern, hello: &Hello) -> String {
    match (pattern, &hello.name) {
        _ if pattern.matches(hello.name.as_ref()) => {
            format!(
                "{pattern} matches, but the client must offer ALPN {}",
                Shown(&condition.alpn.join(" or "))
            )
        }
        (NamePattern::Below(parent), Some(name)) if parent == name => {
            format!("{pattern} covers the names below {parent}, not {parent} itself")
        }
        (NamePattern::NoSni, _) => "it takes only hellos without a name".to_owned(),
        (_, None) => format!("it wants the name {pattern}, and the hello has none"),
        (_, Some(_)) => format!("it wants the name {pattern}"),
    }
}
