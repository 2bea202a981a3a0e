//! Where each name lands before and after. It is looked up in the index that workers use, so the two can't disagree.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::model::{
    ActionSpec, Hostname, Ingress, Kind, Match, NamePattern, ObjectId, RouteBuilder, Routing, Shown,
};
use crate::protocol::{AlpnList, Hello};
use crate::route::Index;
use crate::view::View;
use crate::view::objects::{DestinationView, DomainView, IngressView, RouteView, RuleView};
use crate::view::values::percent;

/// The connections that a match stands for. `None` is what isn't TLS.
pub type Traffic<'a> = Option<&'a NamePattern>;

/// The labels of an ingress and a route, and the number of a rule.
pub type RuleKey<'a> = (&'a str, &'a str, usize);

/// The views before and after.
pub type Sides<'a> = [IndexedView<'a>; 2];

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
    /// A Domain has closed the host.
    pub is_denied: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NameChange<'a> {
    pub change: Move,
    /// A wildcard stands for the names below it that nothing more specific takes.
    pub name: String,
    /// It holds for hellos that offer these ids.
    alpn: Vec<Arc<str>>,
    /// It doesn't hold for those that offer one of these.
    except_alpn: Vec<Arc<str>>,
    pub before: Option<Landing<'a>>,
    pub after: Option<Landing<'a>>,
    /// Whom it lets in that was kept out.
    pub widening: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Move {
    Appears,
    Vanishes,
    Moves,
}

/// A rule, and the one that had some of its traffic before, which is mostly itself.
#[derive(Serialize)]
#[serde(tag = "kind", rename = "rule")]
pub struct RulePair<'a> {
    /// The name of its route.
    pub name: &'a str,
    pub rule: usize,
    /// The names that land on both.
    pub hosts: BTreeSet<String>,
    /// The rule that had the traffic before, if that is another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    #[serde(skip)]
    pub landings: [Landing<'a>; 2],
}

/// Follows each name of a changed route to where it lands before and after.
pub fn follow_names<'a>(sides: &Sides<'a>) -> (Vec<NameChange<'a>>, Vec<RulePair<'a>>) {
    let [old, new] = sides.each_ref().map(|side| &side.view.routes);
    let mut affected = BTreeMap::<String, (Traffic<'a>, BTreeSet<&str>)>::new();
    for route in not_among(old, new).chain(not_among(new, old)) {
        for (traffic, _) in route.rules.iter().flat_map(|rule| rule.traffic()) {
            let (_, ingresses) = affected.entry(traffic_name(traffic)).or_insert((traffic, BTreeSet::new()));
            ingresses.insert(&route.ingress);
        }
    }
    let mut changes = Vec::new();
    let mut pairs = BTreeMap::new();
    for (name, (traffic, ingresses)) in affected {
        let on = |ingress| follow(traffic, ingress, sides);
        for found in across_ingresses(ingresses.into_iter().flat_map(on).collect()) {
            if let (Some(before), Some(after)) = (found.before, found.after) {
                let pair = pairs.entry((after.key(), before.key())).or_insert_with(|| RulePair {
                    name: &after.route.name,
                    rule: after.rule.number,
                    hosts: BTreeSet::new(),
                    from: (before.key() != after.key())
                        .then(|| format!("{}#{}", before.route.name, before.rule.number)),
                    landings: [before, after],
                });
                pair.hosts.insert(name.clone());
            }
            let [before, after] = found.keys();
            changes.extend((before != after).then_some(found));
        }
    }
    (changes, pairs.into_values().collect())
}

fn not_among<'a>(routes: &'a [RouteView], others: &'a [RouteView]) -> impl Iterator<Item = &'a RouteView> {
    // A Domain may repeat a part of a route under the same name.
    let mut by_name = HashMap::<_, Vec<_>>::default();
    for other in others {
        by_name.entry(&other.name).or_default().push(other);
    }
    routes.iter().filter(move |route| by_name.get(&route.name).is_none_or(|alike| !alike.contains(route)))
}

/// Gives a change for each way that the traffic takes on the ingress: without ALPN, with each id, and with all of them.
pub fn follow<'a>(traffic: Traffic<'a>, ingress: &str, sides: &Sides<'a>) -> Vec<NameChange<'a>> {
    let offering = |alpn: Vec<Arc<str>>| {
        let [before, after] = sides.each_ref().map(|side| side.landing(ingress, traffic, &alpn));
        let change = match (before, after) {
            (None, _) => Move::Appears,
            (_, None) => Move::Vanishes,
            _ => Move::Moves,
        };
        let name = traffic_name(traffic);
        NameChange { change, name, alpn, except_alpn: Vec::new(), before, after, widening: None }
    };
    let ids = &sides[0].alpn_ids(ingress, traffic) | &sides[1].alpn_ids(ingress, traffic);
    let mut ways = vec![offering(Vec::new())];
    for id in &ids {
        let way = offering(vec![id.clone()]);
        if way.keys() != ways[0].keys() {
            ways[0].except_alpn.push(id.clone());
            ways.push(way);
        }
    }
    if ids.len() > 1 {
        let way = offering(ids.into_iter().collect());
        if ways.iter().all(|known| known.keys() != way.keys()) {
            ways.push(way);
        }
    }
    ways
}

/// What vanishes from one ingress and appears on another has moved.
fn across_ingresses(mut ways: Vec<NameChange<'_>>) -> Vec<NameChange<'_>> {
    ways.retain(|way| way.before.is_some() || way.after.is_some());
    let gone: Vec<_> = ways.extract_if(.., |way| way.change == Move::Vanishes).collect();
    for gone in gone {
        let is_its_arrival = |way: &&mut NameChange<'_>| {
            way.change == Move::Appears && (&way.alpn, &way.except_alpn) == (&gone.alpn, &gone.except_alpn)
        };
        match ways.iter_mut().find(is_its_arrival) {
            Some(arrival) => {
                arrival.change = Move::Moves;
                arrival.before = gone.before;
            }
            None => ways.push(gone),
        }
    }
    ways
}

impl<'a> NameChange<'a> {
    fn keys(&self) -> [Option<RuleKey<'a>>; 2] {
        [self.before, self.after].map(|landing| landing.as_ref().map(Landing::key))
    }

    pub fn row(&self) -> [String; 4] {
        let what = match (&self.alpn[..], &self.except_alpn[..]) {
            ([], []) => self.name.clone(),
            ([], ids) => format!("{} without ALPN {}", self.name, ids.join(" or ")),
            (ids, _) => format!("{} with ALPN {}", self.name, ids.join(" and ")),
        };
        let [before, after] = [self.before, self.after]
            .map(|landing| landing.map_or("no route".to_owned(), |at| at.to_string()));
        [format!("{:?}", self.change).to_lowercase(), Shown(&what).to_string(), before, after]
    }
}

impl<'a> IndexedView<'a> {
    pub fn new(view: &'a View) -> Self {
        let place_of = |route: &RouteView| view.ingresses.iter().position(|each| each.name == route.ingress);
        let placed: Vec<_> = view.routes.iter().filter_map(|route| Some((place_of(route)?, route))).collect();
        let indexes = view.ingresses.iter().zip(build_indexes(&view.ingresses, &placed));
        let ingresses = indexes.map(|(ingress, index)| (&*ingress.name, (ingress, index))).collect();
        let routes: Vec<_> = placed.into_iter().map(|(_, route)| route).collect();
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
        Self { view, ingresses, routes, listed, domains }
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

/// Builds the indexes from a routing that has only the conditions. Each route comes with the place of its ingress.
fn build_indexes(ingresses: &[IngressView], routes: &[(usize, &RouteView)]) -> Vec<Index> {
    let id = ObjectId::unscoped(Kind::TlsRoute, "");
    let ingress = |view: &IngressView| Ingress {
        fences: view.fences.iter().cloned().collect(),
        exact_names_only: view.exact_names_only,
        ..Ingress::public(id.clone(), Vec::new())
    };
    let ingresses: Vec<_> = ingresses.iter().map(ingress).collect();
    let routes = routes.iter().map(|(at, route)| {
        let builder = RouteBuilder::new(id.clone(), &ingresses, *at);
        let builder = route.rules.iter().fold(builder, |builder, rule| {
            let matches =
                rule.matches.iter().map(|each| Match { names: each.names.clone(), alpn: each.alpn.clone() });
            match rule.non_tls {
                true => builder.other_protocol(Vec::new(), &ActionSpec::default()),
                false => builder.tls(matches.collect(), Vec::new(), &ActionSpec::default()),
            }
        });
        builder.finish()
    });
    Index::build(&Routing { routes: routes.collect(), ingresses, ..Routing::default() })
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
            "ingress": ingress, "route": route, "rule": rule, "wildcard": self.wildcard,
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
