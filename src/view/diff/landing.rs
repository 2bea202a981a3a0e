//! Where a hello lands in a view. It is looked up in the index that workers use, so the two can't disagree.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::model::hostname::{Hostname, NamePattern};
use crate::model::text::Shown;
use crate::model::{ActionSpec, Ingress, Kind, ObjectId, RouteBuilder, Routing};
use crate::protocol::{AlpnList, Hello};
use crate::route::Index;
use crate::view::View;
use crate::view::objects::{DestinationView, DomainView, IngressView, MatchView, RouteView, RuleView};
use crate::view::shares::percent;

/// The connections that a match stands for. `None` is what isn't TLS.
pub type Traffic<'a> = Option<&'a NamePattern>;

/// The labels of an ingress and a route, and the number of a rule.
pub type RuleKey<'a> = (&'a str, &'a str, usize);

/// A view, ready for lookups.
pub struct IndexedView<'a> {
    pub view: &'a View,
    pub ingresses: HashMap<&'a str, (&'a IngressView, Index)>,
    /// The routes at the places that the indexes give.
    routes: Vec<&'a RouteView>,
    /// The names that each rule lists, by the places of its route and itself.
    listed: HashMap<(usize, usize), HashSet<&'a NamePattern>>,
    /// Only Domains with mTLS are here.
    domains: HashMap<&'a Hostname, Vec<&'a DomainView>>,
}

/// A name, and the rule that takes it.
#[derive(Clone, Copy)]
pub struct Landing<'a> {
    pub traffic: Traffic<'a>,
    pub ingress: &'a IngressView,
    pub route: &'a RouteView,
    pub rule: &'a RuleView,
    /// The wildcard by which the rule has a name that it doesn't list.
    pub wildcard: Option<&'a NamePattern>,
    /// A Domain enforces mTLS for the host.
    pub has_mtls: bool,
    /// That Domain has closed the host.
    pub is_denied: bool,
}

impl<'a> IndexedView<'a> {
    pub fn new(view: &'a View) -> Self {
        let place_of = |route: &RouteView| view.ingresses.iter().position(|each| each.name == route.ingress);
        let (places, routes): (Vec<_>, Vec<_>) =
            view.routes.iter().filter_map(|route| Some((place_of(route)?, route))).unzip();
        let indexes =
            Index::build(&conditions(&view.ingresses, places.into_iter().zip(routes.iter().copied())));
        let ingresses =
            view.ingresses.iter().zip(indexes).map(|(ingress, index)| (&*ingress.name, (ingress, index)));
        let mut listed = HashMap::default();
        for (route_at, route) in routes.iter().enumerate() {
            for (rule_at, rule) in route.rules.iter().enumerate() {
                listed.insert((route_at, rule_at), rule.traffic().filter_map(|(name, _)| name).collect());
            }
        }
        let mut domains = HashMap::<_, Vec<_>>::default();
        for domain in view.domains.iter().filter(|domain| domain.mtls) {
            domains.entry(&domain.host).or_default().push(domain);
        }
        Self { view, ingresses: ingresses.collect(), routes, listed, domains }
    }

    /// The ALPN ids that could make a difference to this traffic.
    pub fn alpn_ids(&self, ingress: &str, traffic: Traffic<'_>) -> BTreeSet<Arc<str>> {
        let found = self.ingresses.get(ingress).zip(traffic);
        found.map(|((_, index), pattern)| index.alpn_ids(pattern.example().as_ref())).unwrap_or_default()
    }

    /// Where each name lands that a wanted rule lists, for each ALPN id that it is listed with.
    pub fn landings(
        &self,
        is_wanted: impl Fn(&RuleView) -> bool + Copy,
    ) -> impl Iterator<Item = Landing<'a>> {
        self.routes.iter().flat_map(move |route| {
            let rules = route.rules.iter().filter(move |rule| is_wanted(rule));
            rules.flat_map(RuleView::traffic).flat_map(move |(traffic, ids)| {
                let offers = ids.chunks(1).chain(ids.is_empty().then_some(ids));
                offers.filter_map(move |offer| self.landing(&route.ingress, traffic, offer))
            })
        })
    }

    pub fn landing(&self, ingress: &str, traffic: Traffic<'a>, alpn: &[Arc<str>]) -> Option<Landing<'a>> {
        let (ingress, index) = self.ingresses.get(ingress)?;
        let name = traffic.and_then(NamePattern::example);
        let alpn = AlpnList::from_ids(alpn.iter().map(|id| id.as_bytes()));
        let choice = match traffic {
            Some(_) => index.lookup(&Hello { name: name.clone(), alpn }).ok()?,
            None => index.other_protocol?,
        };
        let route = self.routes[choice.route];
        let mut covering = traffic.into_iter().flat_map(NamePattern::with_wider);
        let listed =
            covering.find_map(|wider| self.listed[&(choice.route, choice.rule)].get(&wider).copied());
        let domains = name.and_then(|name| self.domains.get(&name)).map_or(&[][..], Vec::as_slice);
        let is_denied =
            domains.iter().any(|domain| domain.closes_host || domain.closes_routes.contains(&route.name));
        Some(Landing {
            traffic,
            ingress,
            route,
            rule: &route.rules[choice.rule],
            wildcard: listed.filter(|listed| Some(*listed) != traffic),
            has_mtls: is_denied || domains.iter().any(|domain| domain.tls_enabled.is_some()),
            is_denied,
        })
    }
}

/// A routing that has only what an index is built from. Each route comes with the place of its ingress.
fn conditions<'a>(
    ingresses: &[IngressView],
    routes: impl Iterator<Item = (usize, &'a RouteView)>,
) -> Routing {
    let id = ObjectId::unscoped(Kind::TlsRoute, "");
    let ingress = |view: &IngressView| Ingress {
        fences: view.fences.0.iter().cloned().collect(),
        exact_names_only: view.exact_names_only,
        ..Ingress::public(id.clone(), Vec::new())
    };
    let ingresses: Vec<_> = ingresses.iter().map(ingress).collect();
    let routes = routes.map(|(at, route)| {
        let rules =
            route.rules.iter().fold(RouteBuilder::new(id.clone(), &ingresses, at), |builder, rule| {
                let matches = rule.matches.iter().map(MatchView::to_model).collect();
                match rule.non_tls {
                    true => builder.other_protocol(Vec::new(), &ActionSpec::default()),
                    false => builder.tls(matches, Vec::new(), &ActionSpec::default()),
                }
            });
        rules.finish()
    });
    Routing { routes: routes.collect(), ingresses, ..Routing::default() }
}

pub fn traffic_name(traffic: Traffic<'_>) -> String {
    traffic.map_or("(not TLS)".to_owned(), ToString::to_string)
}

impl<'a> Landing<'a> {
    pub fn key(&self) -> RuleKey<'a> {
        (&self.ingress.name, &self.route.name, self.rule.number)
    }
}

impl Serialize for Landing<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (ingress, route, rule) = self.key();
        json!({
            "ingress": ingress, "route": route, "rule": rule, "wildcard": self.wildcard.map(ToString::to_string),
            "destinations": self.rule.action.destinations, "denied": self.is_denied || self.rule.action.refuse,
        })
        .serialize(serializer)
    }
}

impl fmt::Display for Landing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ingress, route, rule) = self.key();
        write!(f, "{}#{rule} on {}", Shown(route), Shown(ingress))?;
        if let Some(wildcard) = self.wildcard {
            write!(f, ", by {wildcard}")?;
        }
        let share = |to: &DestinationView| format!("{} {}", percent(to.share), to.label());
        let shares: Vec<_> = self.rule.action.destinations.iter().map(share).collect();
        match (self.is_denied, self.rule.action.refuse) {
            (true, _) => f.write_str(": denied, for mTLS"),
            (_, true) => f.write_str(": denied"),
            _ => write!(f, ": {}", Shown(&shares.join(", "))),
        }
    }
}
