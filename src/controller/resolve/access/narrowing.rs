//! Which names a configuration that wasn't loaded would have kept from more clients.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::ways::{Listing, Ways};
use crate::model::{ClientSet, Routing};

/// `wanted` is taken as it is written, even where another rule would take a guarded rule's names.
pub fn narrowed_names(served: &Routing, wanted: &Routing) -> BTreeSet<String> {
    let served = Ways::new(served);
    let wanted = Ways::new(wanted);
    let places: HashMap<_, _> = served.routing.ingresses.iter().map(|ingress| &ingress.id).zip(0..).collect();

    // For each listing: whom it is to admit, and the ingresses being served that have it or are to have it.
    let mut listings = HashMap::<Listing<'_>, (ClientSet, Vec<usize>)>::default();
    for way in wanted.all() {
        for listing in wanted.listings(way) {
            let (clients, ingresses) = listings.entry(listing).or_default();
            *clients = clients.union(&wanted.audience(way).admitted);
            ingresses.extend(places.get(&wanted.routing.ingresses[wanted.ingress(way)].id));
        }
    }
    for way in served.all() {
        for listing in served.listings(way) {
            listings.entry(listing).and_modify(|(_, ingresses)| ingresses.push(served.ingress(way)));
        }
    }
    listings.retain(|listing, (clients, ingresses)| {
        let mut takers = ingresses.iter().filter_map(|ingress| served.taker(*ingress, *listing));
        takers.any(|taker| !served.audience(taker).admitted.is_within(clients))
    });
    listings.into_keys().map(|listing| listing.name.to_string()).collect()
}
