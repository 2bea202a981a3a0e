//! Remembers which routes are served to some clients only, so that no reload opens one to others by accident.

use std::collections::HashMap;

use crate::manifest::ManifestFile;
use crate::model::hostname::NamePattern;
use crate::model::{ObjectId, Route, Routing};

/// The routes being served on a private ingress, or on one with `allow` or `deny`, each with that ingress.
pub struct Restricted<'a> {
    by_route: HashMap<&'a ObjectId, &'a ObjectId>,
    /// Of the routes that are going. One that is renamed is still known by its names.
    by_name: HashMap<&'a NamePattern, &'a ObjectId>,
}

impl<'a> Restricted<'a> {
    /// `files` are those that would replace `served`.
    pub fn among(served: &'a Routing, files: &[&ManifestFile]) -> Self {
        let ingress = |route: &Route| &served.ingresses[route.ingress];
        let restricted = served.routes.iter().filter(|route| ingress(route).is_restricted());
        let mut going: HashMap<_, _> = restricted.map(|route| (&route.id, route)).collect();
        let by_route = going.iter().map(|(id, route)| (*id, &ingress(route).id)).collect();
        for file in files {
            let tls_routes = file.routes.iter().map(|route| &route.metadata.id);
            for id in tls_routes.chain(file.workload_routes.iter().map(|route| &route.metadata.id)) {
                going.remove(id);
            }
        }
        let names =
            going.into_values().flat_map(|route| route.names().map(move |name| (name, &ingress(route).id)));
        Self { by_route, by_name: names.collect() }
    }

    /// The restricted ingress that a route would leave by being on `ingress`, which is `None` for the built-in one.
    pub fn left_by<'n>(
        &self,
        route: &ObjectId,
        names: impl Iterator<Item = &'n NamePattern>,
        ingress: Option<&ObjectId>,
    ) -> Option<&'a ObjectId> {
        // To change the kind of an ingress and keep its name is no accident.
        let is_left = |before: &&ObjectId| {
            ingress.is_none_or(|now| (now.scope(), now.name()) != (before.scope(), before.name()))
        };
        match self.by_route.get(route) {
            Some(before) => Some(*before).filter(is_left),
            None => names.filter_map(|name| self.by_name.get(name).copied()).find(is_left),
        }
    }
}
