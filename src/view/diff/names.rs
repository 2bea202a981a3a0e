//! Where each name lands before and after. It is looked up in the index that workers use, so the two can't disagree.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::model::{
    ActionSpec, ClientClass, ClientClasses, ClientSet, Hostname, Ingress, Kind, Match, NamePattern, Networks,
    ObjectId, RouteBuilder, Routing, Shown,
};
use crate::route::{Candidates, Choice, Client, Index};
use crate::view::View;
use crate::view::objects::{
    DestinationView, DomainView, IngressView, MatchView, RouteView, RuleView, Traffic,
};
use crate::view::values::percent;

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
    /// The names that each rule lists, by the places of its route and itself, and the matches that have each.
    listed: HashMap<(usize, usize), HashMap<&'a NamePattern, Vec<&'a MatchView>>>,
    classes: ClientClasses,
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
    /// The `client` of the match by which it has the name, or of its entry of `nonTls`.
    pub clients: Option<&'a Networks>,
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
    /// It holds only for the names that this other pattern or wildcard has too.
    #[serde(skip_serializing_if = "Option::is_none")]
    also: Option<NamePattern>,
    /// It holds only for the clients that `client` conditions treat as they treat this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    client: Option<IpAddr>,
    /// All the clients that it holds for, where `client` conditions tell some apart.
    #[serde(skip)]
    pub clients: Option<Rc<ClientSet>>,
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
            let (_, ingresses) = affected.entry(traffic.to_string()).or_insert((traffic, BTreeSet::new()));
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

/// Gives a change for each way that the traffic takes on the ingress: for each class of clients, and for the names that
/// it shares with each pattern that overlaps it.
pub fn follow<'a>(traffic: Traffic<'a>, ingress: &str, sides: &Sides<'a>) -> Vec<NameChange<'a>> {
    let mut rivals: Vec<_> = sides.iter().flat_map(|side| side.rivals(ingress, traffic)).collect();
    rivals.sort_by_cached_key(ToString::to_string);
    rivals.dedup();
    let mut ways = Vec::<NameChange<'a>>::new();
    let mut places = HashMap::<_, usize>::default();
    for also in [None].into_iter().chain(rivals.into_iter().map(Some)) {
        let candidates = sides.each_ref().map(|side| side.candidates(ingress, traffic, also.as_ref()));
        let indexes = sides.iter().filter_map(|side| side.index(ingress));
        let is_entry = matches!(traffic, Traffic::Other(_) | Traffic::Silence);
        let of_entries = indexes.filter(|_| is_entry).flat_map(Index::entry_clients);
        let of_matches = candidates.iter().flat_map(Candidates::client_conditions);
        let classes = sides[0].classes.of(of_matches.chain(of_entries));
        for class in classes.iter() {
            let clients = (classes.len() > 1).then(|| Rc::new(class.clients.clone()));
            let found = by_offer(traffic, also.as_ref(), ingress, class, sides, &candidates);
            for way in found.into_iter().filter(|way| !way.stays_with_rival()) {
                let at = *places.entry(way.keys()).or_insert(ways.len());
                match ways.get_mut(at).filter(|_| also.is_some() || class.example.is_some()) {
                    Some(known) => {
                        let both = known.clients.as_ref().zip(clients.as_ref());
                        known.clients = both.map(|(known, more)| known.union(more).into());
                    }
                    None => ways.push(NameChange { clients: clients.clone(), ..way }),
                }
            }
        }
    }
    ways
}

/// Gives a change for each way that one class of clients can take: without ALPN, with each id, and with all of them.
fn by_offer<'a>(
    traffic: Traffic<'a>,
    also: Option<&NamePattern>,
    ingress: &str,
    class: &ClientClass,
    sides: &Sides<'a>,
    candidates: &[Candidates<'_>; 2],
) -> Vec<NameChange<'a>> {
    let offering = |alpn: Vec<Arc<str>>| {
        let [before, after] = [0, 1].map(|side| {
            let choice =
                sides[side].choose(ingress, traffic, &candidates[side], &alpn, class.example.into())?;
            sides[side].landing(ingress, traffic, also, choice, class.example.into())
        });
        let change = match (before, after) {
            (None, _) => Move::Appears,
            (_, None) => Move::Vanishes,
            _ => Move::Moves,
        };
        NameChange {
            change,
            name: traffic.to_string(),
            alpn,
            except_alpn: Vec::new(),
            also: also.cloned(),
            client: class.example,
            clients: None,
            before,
            after,
            widening: None,
        }
    };
    let ids = &candidates[0].alpn_ids() | &candidates[1].alpn_ids();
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
            way.change == Move::Appears
                && (&way.alpn, &way.except_alpn, &way.also) == (&gone.alpn, &gone.except_alpn, &gone.also)
                && way.clients == gone.clients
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

    /// Whether the other pattern or wildcard takes these names before and after, so that they are its business.
    fn stays_with_rival(&self) -> bool {
        let [before, after] = self.keys();
        before == after
            && self.also.is_some()
            && self.after.is_none_or(|at| at.wildcard == self.also.as_ref())
    }

    pub fn row(&self) -> [String; 4] {
        let mut what = match (&self.alpn[..], &self.except_alpn[..]) {
            ([], []) => self.name.clone(),
            ([], ids) => format!("{} without ALPN {}", self.name, ids.join(" or ")),
            (ids, _) => format!("{} with ALPN {}", self.name, ids.join(" and ")),
        };
        what.extend(self.also.as_ref().map(|other| format!(", where {other} matches too")));
        what.extend(self.client.map(|client| format!(", for clients such as {client}")));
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
                let names: &mut HashMap<_, Vec<_>> = listed.entry((route_at, rule_at)).or_default();
                for (name, each) in rule.traffic().filter_map(|(traffic, each)| traffic.name().zip(each)) {
                    names.entry(name).or_default().push(each);
                }
            }
        }
        let mut domains = HashMap::<_, Vec<_>>::default();
        for domain in view.domains.iter().filter(|domain| domain.mtls) {
            domains.entry(&domain.host).or_default().push(domain);
        }
        Self { view, ingresses, routes, listed, classes: ClientClasses::default(), domains }
    }

    fn index(&self, ingress: &str) -> Option<&Index> {
        self.ingresses.get(ingress).map(|(_, index)| index)
    }

    fn rivals(&self, ingress: &str, traffic: Traffic<'_>) -> Vec<NamePattern> {
        self.index(ingress)
            .zip(traffic.name())
            .map(|(index, name)| index.rivals(name, |_| true))
            .unwrap_or_default()
    }

    fn candidates(&self, ingress: &str, traffic: Traffic<'_>, also: Option<&NamePattern>) -> Candidates<'_> {
        self.index(ingress)
            .zip(traffic.name())
            .map(|(index, name)| index.for_pattern(name, also))
            .unwrap_or_default()
    }

    fn choose(
        &self,
        ingress: &str,
        traffic: Traffic<'_>,
        candidates: &Candidates<'_>,
        alpn: &[Arc<str>],
        client: Client<'_>,
    ) -> Option<Choice> {
        match traffic {
            Traffic::Name(_) => candidates.choose(alpn.iter().map(|id| &**id), client),
            Traffic::Other(signature) => self.index(ingress)?.lookup_signature(signature, client),
            Traffic::Silence => self.index(ingress)?.lookup_other(&[], client),
            Traffic::Forwarded => self.index(ingress)?.forward,
        }
    }

    /// Where each name lands that a wanted rule lists, for each ALPN id and the clients that it is listed with.
    pub fn landings(&self, is_wanted: impl Fn(&RuleView) -> bool) -> Vec<Landing<'a>> {
        let mut landings = Vec::new();
        for route in &self.routes {
            let rules = route.rules.iter().filter(|rule| is_wanted(rule));
            for (rule, (traffic, each)) in rules.flat_map(|rule| rule.traffic().map(move |it| (rule, it))) {
                let ids = each.map_or(&[][..], |each| &each.alpn);
                let client =
                    Client::of(each.and_then(|each| each.client.as_deref()).or(rule.entry_clients()));
                let candidates = self.candidates(&route.ingress, traffic, None);
                let offers = ids.chunks(1).chain(ids.is_empty().then_some(ids));
                let choices = offers
                    .filter_map(|offer| self.choose(&route.ingress, traffic, &candidates, offer, client));
                landings.extend(
                    choices.filter_map(|choice| self.landing(&route.ingress, traffic, None, choice, client)),
                );
            }
        }
        landings
    }

    fn landing(
        &self,
        ingress: &str,
        traffic: Traffic<'a>,
        also: Option<&NamePattern>,
        choice: Choice,
        client: Client<'_>,
    ) -> Option<Landing<'a>> {
        let (ingress, _) = self.ingresses.get(ingress)?;
        let route = self.routes[choice.route];
        let rule = &route.rules[choice.rule];
        let names = &self.listed[&(choice.route, choice.rule)];
        let holding = |name: &NamePattern| {
            let (name, matches) = names.get_key_value(name)?;
            let holding = matches.iter().filter(|each| client.meets(each.client.as_deref()));
            Some((*name, holding.min_by_key(|each| each.client.is_some())?.client.as_deref()))
        };
        let wider = traffic.name().into_iter().chain(also).flat_map(NamePattern::with_wider);
        // A rule that has the name by none of those has it by a pattern.
        let patterns = rule.traffic().filter_map(|(listed, _)| listed.name()).filter(|listed| {
            let mut samples = traffic.name().into_iter().chain(also).filter_map(NamePattern::sample);
            matches!(listed, NamePattern::Regex(regex) if samples.any(|name| regex.is_match(&name)))
        });
        let listed = wider.chain(patterns.cloned()).find_map(|name| holding(&name));
        let host = if let Some(NamePattern::Exact(host)) = traffic.name() { Some(host) } else { None };
        let domains = host.and_then(|host| self.domains.get(host)).map_or(&[][..], Vec::as_slice);
        let is_denied =
            domains.iter().any(|domain| domain.closes_host || domain.closes_routes.contains(&route.name));
        Some(Landing {
            traffic,
            ingress,
            route,
            rule,
            wildcard: listed.map(|(name, _)| name).filter(|listed| Some(*listed) != traffic.name()),
            clients: listed.and_then(|(_, clients)| clients).or(rule.entry_clients()),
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
            let lower = |each: &MatchView| Match {
                names: each.names[..].into(),
                alpn: each.alpn[..].into(),
                clients: each.client.clone(),
            };
            let action = &ActionSpec::default();
            match &rule.non_tls {
                Some(entry) => builder.other_protocol(entry.clone(), Vec::new(), action),
                None if rule.forward => builder.forward(Vec::new(), action),
                None => builder.tls(rule.matches.iter().map(lower).collect(), Vec::new(), action),
            }
        });
        builder.finish()
    });
    Index::build(&Routing { routes: routes.collect(), ingresses, ..Routing::default() })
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
