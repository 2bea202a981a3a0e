//! Follows each name of a changed route to where it lands before and after.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;

use super::landing::{Landing, Side, Traffic};
use crate::model::text::Shown;
use crate::route::outline::Route;

const NOT_TLS: &str = "(not TLS)";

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
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Move {
    Appears,
    Vanishes,
    Moves,
}

/// A rule, and one that takes some of its traffic afterwards, which is mostly itself.
pub type Succession<'a> = (Landing<'a>, Landing<'a>);

pub fn follow_names<'a>(before: &Side<'a>, after: &Side<'a>) -> (Vec<NameChange<'a>>, Vec<Succession<'a>>) {
    let mut affected = BTreeMap::<String, (Traffic<'a>, BTreeSet<&str>)>::new();
    for route in not_among(before.routes, after.routes).chain(not_among(after.routes, before.routes)) {
        let names = route.rules.iter().flat_map(|rule| &rule.matches).flat_map(|condition| &condition.names);
        for traffic in names.map(|name| Some(&name.0)).chain(route.non_tls.then_some(None)) {
            let name = traffic.map_or(NOT_TLS.to_owned(), ToString::to_string);
            affected.entry(name).or_insert((traffic, BTreeSet::new())).1.insert(&route.ingress);
        }
    }
    let (mut changes, mut successions) = (Vec::new(), BTreeMap::new());
    for (name, (traffic, ingresses)) in affected {
        let on = |ingress| follow(&name, traffic, ingress, before, after);
        for found in across_ingresses(ingresses.into_iter().flat_map(on).collect()) {
            if let (Some(before), Some(after)) = (found.before, found.after) {
                successions.insert((after.place(), before.place()), (before, after));
            }
            let (before, after) = found.places();
            changes.extend((before != after).then_some(found));
        }
    }
    (changes, successions.into_values().collect())
}

fn not_among<'a>(routes: &'a [Route], others: &'a [Route]) -> impl Iterator<Item = &'a Route> {
    // A Domain may repeat a part of a route under the same name.
    let mut by_name = HashMap::<_, Vec<_>>::default();
    for other in others {
        by_name.entry(&other.name).or_default().push(other);
    }
    routes.iter().filter(move |route| by_name.get(&route.name).is_none_or(|alike| !alike.contains(route)))
}

/// One for each way that the traffic takes on the ingress: without ALPN, with each id, and with all of them.
fn follow<'a>(
    name: &str,
    traffic: Traffic<'_>,
    ingress: &str,
    before: &Side<'a>,
    after: &Side<'a>,
) -> Vec<NameChange<'a>> {
    let offering = |alpn: Vec<Arc<str>>| {
        let [before, after] = [before, after].map(|side| side.landing(ingress, traffic, &alpn));
        let change = match (before, after) {
            (None, _) => Move::Appears,
            (_, None) => Move::Vanishes,
            _ => Move::Moves,
        };
        NameChange { change, name: name.to_owned(), alpn, except_alpn: Vec::new(), before, after }
    };
    let ids = &before.alpn_ids(ingress, traffic) | &after.alpn_ids(ingress, traffic);
    let mut ways = vec![offering(Vec::new())];
    for id in &ids {
        let way = offering(vec![id.clone()]);
        if way.places() != ways[0].places() {
            ways[0].except_alpn.push(id.clone());
            ways.push(way);
        }
    }
    if ids.len() > 1 {
        let way = offering(ids.into_iter().collect());
        if ways.iter().all(|known| known.places() != way.places()) {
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
            Some(arrival) => (arrival.change, arrival.before) = (Move::Moves, gone.before),
            None => ways.push(gone),
        }
    }
    ways
}

type Place<'a> = Option<(&'a str, &'a str, usize)>;

impl<'a> NameChange<'a> {
    fn places(&self) -> (Place<'a>, Place<'a>) {
        (self.before.as_ref().map(Landing::place), self.after.as_ref().map(Landing::place))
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
