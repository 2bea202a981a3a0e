//! The rules that a hello misses most narrowly, and why.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{Match, NamePattern, Routing, Shown};
use crate::protocol::Hello;
use crate::route::Client;
use crate::view::objects::listed_names;

const NEAREST_SHOWN: usize = 5;

#[derive(Serialize, Deserialize)]
pub struct NearMiss {
    pub route: Arc<str>,
    pub rule: usize,
    pub reason: String,
}

/// The rules that come closest to a hello that no rule takes.
pub fn nearest(routing: &Routing, ingress: usize, hello: &Hello, client: Option<IpAddr>) -> Vec<NearMiss> {
    let mut misses = Vec::new();
    for route in &routing.routes {
        for rule in &route.rules {
            let names = listed_names(rule).map(|(each, name)| (distance(name, hello), each, name));
            let closest = names.min_by_key(|(distance, ..)| *distance);
            let counted = closest.filter(|(distance, ..)| route.ingress == ingress || *distance == 0);
            misses.extend(counted.map(|(distance, each, name)| (distance, route, rule.number, each, name)));
        }
    }
    misses.sort_by_key(|(distance, ..)| *distance);
    let shown = misses.into_iter().take(NEAREST_SHOWN).map(|(_, route, rule, condition, pattern)| {
        let its_ingress = Shown(&routing.ingresses[route.ingress].label);
        let reason = match route.ingress == ingress {
            true => reason(condition, pattern, hello, client),
            false => format!("it has this name, but is served on ingress {its_ingress}"),
        };
        NearMiss { route: route.label.clone(), rule, reason }
    });
    shown.collect()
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
        (NamePattern::Regex(regex), Some(name)) => {
            regex.sample().map_or(usize::MAX, |sample| strsim::levenshtein(sample, name.as_str()))
        }
        _ => usize::MAX,
    }
}

fn reason(condition: &Match, pattern: &NamePattern, hello: &Hello, client: Option<IpAddr>) -> String {
    let others = condition.clients.as_deref().filter(|networks| !Client::from(client).meets(Some(networks)));
    match (pattern, &hello.name) {
        _ if let Some(networks) = others.filter(|_| pattern.matches(hello.name.as_ref())) => {
            format!("{pattern} matches, but only for a client in {networks}")
        }
        _ if pattern.matches(hello.name.as_ref()) => {
            let ids = condition.alpn.join(" or ");
            format!("{pattern} matches, but the client must offer ALPN {}", Shown(&ids))
        }
        (NamePattern::Below(parent), Some(name)) if parent == name => {
            format!("{pattern} covers the names below {parent}, not {parent} itself")
        }
        (NamePattern::Regex(_), Some(_)) => format!("{pattern} has to match the whole name"),
        (NamePattern::NoSni, _) => "it takes only hellos without a name".to_owned(),
        (_, None) => format!("it wants the name {pattern}, and the hello has none"),
        (_, Some(_)) => format!("it wants the name {pattern}"),
    }
}
