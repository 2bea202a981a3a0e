//! Remembers which routes are served to some clients only, so that no reload opens one to others by accident.

use std::collections::{HashMap, HashSet};

use crate::manifest::ManifestFile;
use crate::model::hostname::NamePattern;
use crate::model::{ObjectId, Route, Routing};

/// A route that is being served on a private ingress, or on one with `allow` or `deny`.
#[derive(Clone, Copy)]
pub struct Guarded<'a> {
    pub route: &'a ObjectId,
    pub ingress: &'a ObjectId,
}

pub struct Restricted<'a> {
    by_route: HashMap<&'a ObjectId, Guarded<'a>>,
    /// Of the routes that are going. One that is renamed is still known by its names.
    by_name: HashMap<&'a NamePattern, Guarded<'a>>,
    /// Who serves one of those names already, and so is no renamed route.
    twins: HashSet<(&'a ObjectId, &'a NamePattern)>,
}

impl<'a> Restricted<'a> {
    /// `files` are those that would replace `served`.
    pub fn among(served: &'a Routing, files: &[&ManifestFile]) -> Self {
        let guarded =
            |route: &'a Route| Guarded { route: &route.id, ingress: &served.ingresses[route.ingress].id };
        let restricted =
            served.routes.iter().filter(|route| served.ingresses[route.ingress].guards.is_restricted());
        let mut going: HashMap<_, _> = restricted.map(|route| (&route.id, route)).collect();
        let by_route = going.iter().map(|(id, route)| (*id, guarded(route))).collect();
        for id in files.iter().flat_map(|file| file.route_ids()) {
            going.remove(id);
        }
        let names =
            going.into_values().flat_map(|route| route.names().map(move |name| (name, guarded(route))));
        let by_name: HashMap<_, _> = names.collect();
        let served_names = served.routes.iter().flat_map(|route| route.names().map(|name| (&route.id, name)));
        let twins = served_names.filter(|(_, name)| by_name.contains_key(name)).collect();
        Self { by_route, by_name, twins }
    }

    /// The guard that a route would leave by being on `ingress`, which is `None` for the built-in one.
    pub fn left_by<'n>(
        &self,
        route: &ObjectId,
        names: impl Iterator<Item = &'n NamePattern>,
        ingress: Option<&ObjectId>,
    ) -> Option<Guarded<'a>> {
        // To change the kind of an ingress and keep its name is no accident.
        let is_left = |Guarded { ingress: before, .. }: &Guarded<'_>| {
            ingress.is_none_or(|now| (now.scope(), now.name()) != (before.scope(), before.name()))
        };
        match self.by_route.get(route) {
            Some(before) => Some(*before).filter(is_left),
            None => {
                let new_names = names.filter(|name| !self.twins.contains(&(route, *name)));
                new_names.filter_map(|name| self.by_name.get(name).copied()).find(is_left)
            }
        }
    }
}
