//! Where a hello lands in an outline. It is looked up in the index that workers use, so the two can't disagree.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::model::hostname::{Hostname, NamePattern};
use crate::model::text::Shown;
use crate::protocol::{AlpnList, Hello};
use crate::route::index::{Choice, Index};
use crate::route::outline::{Destination, Domain, Ingress, Outline, Route, Rule};
use crate::route::shares::percent;

/// The connections that a match stands for. `None` is what isn't TLS.
pub type Traffic<'a> = Option<&'a NamePattern>;

/// One of the two outlines, ready for lookups.
pub struct Side<'a> {
    pub routes: &'a [Route],
    ingresses: HashMap<&'a str, (&'a Ingress, Index)>,
    /// The patterns of each rule, by the places of its route and itself.
    patterns: HashMap<(usize, usize), HashSet<&'a NamePattern>>,
    domains: HashMap<&'a str, Vec<&'a Domain>>,
}

#[derive(Clone, Copy)]
pub struct Landing<'a> {
    pub ingress: &'a Ingress,
    pub route: &'a Route,
    pub rule: &'a Rule,
    /// The wildcard by which the rule has a name that it doesn't list.
    by: Option<&'a NamePattern>,
    /// An enforced Domain has closed the host.
    is_denied: bool,
}

impl<'a> Side<'a> {
    pub fn new(outline: &'a Outline) -> Self {
        let mut ingresses: HashMap<_, _> =
            outline.ingresses.iter().map(|ingress| (&*ingress.name, (ingress, Index::default()))).collect();
        let mut patterns = HashMap::<_, HashSet<_>>::default();
        for (route_at, route) in outline.routes.iter().enumerate() {
            let Some((_, index)) = ingresses.get_mut(&*route.ingress) else { continue };
            for (rule_at, rule) in route.rules.iter().enumerate() {
                let choice = Choice { route: route_at, rule: rule_at };
                if route.non_tls {
                    index.other_protocol = Some(choice);
                }
                for condition in &rule.matches {
                    for name in &condition.names {
                        index.insert(&name.0, &condition.alpn, choice);
                        patterns.entry((route_at, rule_at)).or_default().insert(&name.0);
                    }
                }
            }
        }
        for (ingress, index) in ingresses.values_mut() {
            for name in &ingress.fences {
                index.fence(&name.0);
            }
        }
        let mut domains = HashMap::<_, Vec<_>>::default();
        for domain in &outline.domains {
            domains.entry(&*domain.host).or_default().push(domain);
        }
        Self { routes: &outline.routes, ingresses, patterns, domains }
    }

    /// The ALPN ids that could make a difference to this traffic.
    pub fn alpn_ids(&self, ingress: &str, traffic: Traffic<'_>) -> BTreeSet<Arc<str>> {
        let found = self.ingresses.get(ingress).zip(traffic);
        found.map(|((_, index), pattern)| index.alpn_ids(example(pattern).as_ref())).unwrap_or_default()
    }

    pub fn landing(&self, ingress: &str, traffic: Traffic<'_>, alpn: &[Arc<str>]) -> Option<Landing<'a>> {
        let (ingress, index) = self.ingresses.get(ingress)?;
        let name = traffic.and_then(example);
        let alpn = AlpnList::from_ids(alpn.iter().map(|id| id.as_bytes()));
        let choice = match traffic {
            Some(_) => index.lookup(&Hello { name: name.clone(), alpn }).ok()?,
            None => index.other_protocol?,
        };
        let route = &self.routes[choice.route];
        let mut covering = traffic.into_iter().flat_map(NamePattern::with_wider);
        let by = covering.find_map(|wider| {
            self.patterns.get(&(choice.route, choice.rule))?.get::<NamePattern>(&wider).copied()
        });
        let domains = name.and_then(|name| self.domains.get(name.as_str()));
        let closes = |domain: &&Domain| domain.closes_host || domain.closes_routes.contains(&route.name);
        Some(Landing {
            ingress,
            route,
            rule: &route.rules[choice.rule],
            by: by.filter(|by| Some(*by) != traffic),
            is_denied: domains.into_iter().flatten().any(closes),
        })
    }
}

/// A name that the pattern matches, and no narrower one does: no manifest can have a `*` in a host.
fn example(pattern: &NamePattern) -> Option<Hostname> {
    match pattern {
        NamePattern::NoSni => None,
        _ => Hostname::from_wire(pattern.to_string().as_bytes()).ok(),
    }
}

impl<'a> Landing<'a> {
    /// What tells it from another: its ingress, its route and its rule.
    pub fn place(&self) -> (&'a str, &'a str, usize) {
        (&self.ingress.name, &self.route.name, self.rule.number)
    }
}

impl Serialize for Landing<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (ingress, route, rule) = self.place();
        let (wildcard, destinations) = (self.by.map(ToString::to_string), &self.rule.destinations);
        json!({
            "ingress": ingress, "route": route, "rule": rule, "wildcard": wildcard,
            "destinations": destinations, "denied": self.is_denied,
        })
        .serialize(serializer)
    }
}

impl fmt::Display for Landing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ingress, route, rule) = self.place();
        write!(f, "{}#{rule} on {}", Shown(route), Shown(ingress))?;
        if let Some(wildcard) = self.by {
            write!(f, ", by {wildcard}")?;
        }
        if self.is_denied {
            return f.write_str(": denied, for mTLS");
        }
        let share = |to: &Destination| format!("{} {}", percent(to.share), to.label());
        write!(f, ": {}", Shown(&self.rule.destinations.iter().map(share).collect::<Vec<_>>().join(", ")))
    }
}
