//! Follows each name of a changed route to where it lands before and after.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;

use super::landing::{IndexedView, Landing, RuleKey, Traffic, traffic_name};
use crate::model::text::Shown;
use crate::view::objects::RouteView;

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

/// A rule, and one that takes some of its traffic afterwards, which is mostly itself.
pub struct RulePair<'a> {
    pub before: Landing<'a>,
    pub after: Landing<'a>,
    /// The names that land on both.
    pub hosts: BTreeSet<String>,
}

pub fn follow_names<'a>(
    before: &IndexedView<'a>,
    after: &IndexedView<'a>,
) -> (Vec<NameChange<'a>>, Vec<RulePair<'a>>) {
    let [old, new] = [before, after].map(|side| &side.view.routes);
    let mut affected = BTreeMap::<String, (Traffic<'a>, BTreeSet<&str>)>::new();
    for route in not_among(old, new).chain(not_among(new, old)) {
        for (traffic, _) in route.rules.iter().flat_map(|rule| rule.traffic()) {
            affected
                .entry(traffic_name(traffic))
                .or_insert((traffic, BTreeSet::new()))
                .1
                .insert(&route.ingress);
        }
    }
    let mut changes = Vec::new();
    let mut pairs = BTreeMap::new();
    for (name, (traffic, ingresses)) in affected {
        let on = |ingress| follow(traffic, ingress, before, after);
        for found in across_ingresses(ingresses.into_iter().flat_map(on).collect()) {
            if let (Some(before), Some(after)) = (found.before, found.after) {
                let pair = RulePair { before, after, hosts: BTreeSet::new() };
                pairs.entry((after.key(), before.key())).or_insert(pair).hosts.insert(name.clone());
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
pub fn follow<'a>(
    traffic: Traffic<'a>,
    ingress: &str,
    before: &IndexedView<'a>,
    after: &IndexedView<'a>,
) -> Vec<NameChange<'a>> {
    let offering = |alpn: Vec<Arc<str>>| {
        let [before, after] = [before, after].map(|side| side.landing(ingress, traffic, &alpn));
        let change = match (before, after) {
            (None, _) => Move::Appears,
            (_, None) => Move::Vanishes,
            _ => Move::Moves,
        };
        NameChange {
            change,
            name: traffic_name(traffic),
            alpn,
            except_alpn: Vec::new(),
            before,
            after,
            widening: None,
        }
    };
    let ids = &before.alpn_ids(ingress, traffic) | &after.alpn_ids(ingress, traffic);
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
