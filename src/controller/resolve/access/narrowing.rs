//! Finds the names that a change would keep from more clients, for saying so when it is refused.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::ways::{ListedName, Ways};
use crate::model::{ClientSet, Ingress, Routing};
use crate::route::Choice;

/// The names that `wanted` would keep from more clients. It is taken as it is written, even where another rule would
/// take a guarded rule's names.
pub fn narrowed_names<'a>(served: &'a Routing, wanted: &'a Routing) -> BTreeSet<String> {
    let places: HashMap<_, _> = served.ingresses.iter().map(|ingress| &ingress.id).zip(0..).collect();
    let place = |ingress: &Ingress| places.get(&ingress.id).copied();
    let unchanged = |ingress: &Ingress| {
        place(ingress).filter(|at: &usize| served.ingresses[*at].guards == ingress.guards)
    };
    let unchanged: Vec<_> = wanted.ingresses.iter().map(unchanged).collect();
    let served = Ways::new(served);
    let wanted = Ways::new(wanted);

    // For each listing: the rules that are to have it, and the ingresses being served that have it or are to have it.
    let mut listings = HashMap::<ListedName<'_>, (Vec<_>, Vec<usize>)>::default();
    for way in wanted.all() {
        for listing in wanted.listings(way) {
            let (ways, ingresses) = listings.entry(ListedName { clients: None, ..listing }).or_default();
            ways.push((way, listing));
            ingresses.extend(place(&wanted.routing.ingresses[wanted.ingress(way)]));
        }
    }
    for way in served.all() {
        for listing in served.listings(way) {
            listings
                .entry(ListedName { clients: None, ..listing })
                .and_modify(|(_, ingresses)| ingresses.push(served.ingress(way)));
        }
    }
    listings.retain(|listing, (ways, ingresses)| {
        let is_narrowed = |(taker, had): (Choice, ListedName<'a>)| {
            let before = served.audience_by(taker, Some(had));
            let after = ways.iter().map(|(way, wants)| (way, wanted.audience_by(*way, Some(*wants))));
            // Most names keep their guards, and an ingress's lists may be long.
            let mut behind_the_same = after
                .clone()
                .filter(|(way, _)| unchanged[wanted.ingress(**way)] == Some(served.ingress(taker)));
            if behind_the_same.any(|(_, after)| after.by_rule == before.by_rule) {
                return false;
            }
            let admitted = after.fold(ClientSet::default(), |all, (_, some)| all.union(&some.admitted()));
            before.first_outside(&admitted).is_some()
        };
        ingresses.iter().flat_map(|ingress| served.takers_by_client(*ingress, *listing)).any(is_narrowed)
    });
    listings.into_keys().map(|listing| listing.name.to_string()).collect()
}
