//! What changes from one view to another, as connections would meet it, in full or as a summary. No I/O.

mod access;
mod names;
mod settings;
#[cfg(test)]
mod tests;
mod widening;

use std::fmt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::Serialize;

use self::names::{IndexedView, Move, NameChange, Sides, follow_names};
use self::settings::{ChangeSubject, SettingChange, of_objects, of_rules};
use crate::model::{Destination, NamePattern, ObjectId, Route, Shown, counted};
use crate::view::objects::{DomainView, IngressView, RouteView};
use crate::view::values::abridged;
use crate::view::{Loaded, View};

#[derive(Serialize)]
pub struct Diff<'a> {
    names: Vec<NameChange<'a>>,
    settings: Vec<SettingChange<'a>>,
    #[serde(skip)]
    sides: Sides<'a>,
}

impl<'a> Diff<'a> {
    pub fn new(before: &'a View, after: &'a View) -> Self {
        let views = [before, after];
        let sides = views.map(IndexedView::new);
        let (names, rules) = follow_names(&sides);
        let settings = [
            of_objects(views.map(|view| &view.ingresses), |each| &each.name, ChangeSubject::Ingress),
            rules.into_iter().flat_map(of_rules).collect(),
            of_objects(views.map(|view| &view.backends), |each| &each.name, ChangeSubject::Backend),
            of_objects(views.map(|view| &view.domains), |each| &each.name, ChangeSubject::Domain),
        ];
        Self { names, settings: settings.into_iter().flatten().collect(), sides }
    }

    /// Marks each change that lets in a client who was kept out. Both views must be whole, since any route may
    /// share an endpoint with a changed one.
    pub fn with_widenings(mut self) -> Self {
        widening::mark(&self.sides, &mut self.names, &mut self.settings);
        self
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.settings.is_empty()
    }

    /// A row for each change: what happens, to what, and how that is before and after. Its widening comes with it.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = ([String; 4], Option<&str>)> {
        (0..self.names.len() + self.settings.len()).map(|at| match at.checked_sub(self.names.len()) {
            None => (self.names[at].row(), self.names[at].widening.as_deref()),
            Some(at) => (self.settings[at].row(), self.settings[at].widening.as_deref()),
        })
    }

    pub fn widening_count(&self) -> usize {
        let names = self.names.iter().map(|change| &change.widening);
        names.chain(self.settings.iter().map(|change| &change.widening)).flatten().count()
    }

    /// How many changes there are of each sort.
    pub fn tally(&self) -> String {
        let names = |change| self.names.iter().filter(|name| name.change == change).count();
        let counts = [
            (names(Move::Appears), "name", "added"),
            (names(Move::Vanishes), "name", "removed"),
            (names(Move::Moves), "name", "moved"),
            (self.settings.len(), "setting", "changed"),
        ];
        let some = counts.into_iter().filter(|(count, ..)| *count > 0);
        let parts: Vec<_> =
            some.map(|(count, noun, verb)| format!("{} {verb}", counted(count, noun))).collect();
        parts.join(", ")
    }
}

/// With more names or backends than this to compare, a summary only counts.
const MOST_COMPARED: usize = 10_000;
const CHANGES_SHOWN: usize = 5;

/// A reload's changes in one bounded line. Only what changed gets a view, so a large table is never copied.
#[derive(Debug, PartialEq)]
pub struct Summary(String);

impl Summary {
    /// `None` if no connection would meet a difference.
    pub fn new(before: Loaded<'_>, after: Loaded<'_>) -> Option<Self> {
        let routes = changed_routes(before, after);
        let backends = changed_backends(before, after, &routes);
        let ids: HashSet<_> = routes.iter().map(|route| &route.id).collect();
        let names = || routes.iter().flat_map(|route| route.names());
        let in_counts = || {
            let routes = counted(ids.len(), "route");
            Some(Self(format!("{routes} and {} differ", counted(backends.len(), "backend"))))
        };
        if names().count().max(backends.len()) > MOST_COMPARED {
            return in_counts();
        }
        // A name may come from, or fall to, any route that has a pattern as wide. Beside an `sniRegex`, which is
        // neither wider nor narrower, any wildcard may have a part in it.
        let all_names = || {
            [before, after].into_iter().flat_map(|side| &side.routing.routes).flat_map(|route| route.names())
        };
        let meets_any_wildcard = names()
            .any(|name| matches!(name, NamePattern::Below(_) | NamePattern::Regex(_)))
            && all_names().any(|name| matches!(name, NamePattern::Regex(_)));
        let is_wildcard = |name: &NamePattern| matches!(name, NamePattern::Below(_));
        if meets_any_wildcard && all_names().filter(|name| is_wildcard(name)).count() > MOST_COMPARED {
            return in_counts();
        }
        let covering: HashSet<_> = names().flat_map(NamePattern::with_wider).collect();
        let may_cover = |name: &NamePattern| {
            covering.contains(name)
                || matches!(name, NamePattern::Regex(_))
                || (meets_any_wildcard && is_wildcard(name))
        };
        let is_wanted = |route: &&Arc<Route>| {
            !ids.is_empty() && (ids.contains(&route.id) || route.names().any(may_cover))
        };
        let has_same_domains = before.domains == after.domains && before.routing.hosts == after.routing.hosts;
        let [before, after] = [before, after].map(|loaded @ Loaded { routing, endpoints, domains }| {
            let routes = routing.routes.iter().filter(is_wanted);
            let domains = domains.iter().filter(|(domain, _)| {
                !has_same_domains || covering.contains(&NamePattern::Exact(domain.host.clone()))
            });
            View {
                ingresses: IngressView::all(routing).collect(),
                routes: routes.map(|route| RouteView::new(route, routing, endpoints)).collect(),
                backends: loaded.backend_views(|backend| backends.contains(&backend.id)).collect(),
                domains: DomainView::all(domains, routing),
            }
        });
        Self::of(&Diff::new(&before, &after))
    }

    fn of(diff: &Diff<'_>) -> Option<Self> {
        let in_words = |([change, what, before, after], _): ([String; 4], _)| {
            let values: Vec<_> = [before, after].into_iter().filter(|value| !value.is_empty()).collect();
            Shown(&format!("{what} {change} ({})", values.join(" -> "))).to_string()
        };
        let first = abridged(diff.rows().map(in_words), CHANGES_SHOWN);
        (!diff.is_empty()).then(|| Self(format!("{}: {}", diff.tally(), first.join("; "))))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The routes of each side that the other doesn't have just so.
fn changed_routes<'a>(before: Loaded<'a>, after: Loaded<'a>) -> Vec<&'a Route> {
    let has_same_ingresses =
        before.routing.ingresses.iter().map(|it| &it.id).eq(after.routing.ingresses.iter().map(|it| &it.id));
    let has_same_context = has_same_ingresses && before.endpoints == after.endpoints;
    let is_same = |old: &Route, new: &Route| {
        if has_same_context && std::ptr::eq(old, new) {
            return true;
        }
        // Where some endpoints are drained, a change of the others can change the rule's shares.
        let mut draining = destinations(new).filter(|to| !to.backend.drain.is_empty());
        (std::ptr::eq(old, new) || (&old.id, &old.label, &old.rules) == (&new.id, &new.label, &new.rules))
            && before.routing.ingresses[old.ingress].id == after.routing.ingresses[new.ingress].id
            && draining.all(|to| before.endpoints.of(&to.backend.id) == after.endpoints.of(&to.backend.id))
    };
    // Routes keep their order, so one edit leaves most of them in a common start and a common end.
    let mut old = &before.routing.routes[..];
    let mut new = &after.routing.routes[..];
    let start = old.iter().zip(new).take_while(|(old, new)| is_same(old, new)).count();
    let ends = old[start..].iter().rev().zip(new[start..].iter().rev());
    let end = ends.take_while(|(old, new)| is_same(old, new)).count();
    old = &old[start..old.len() - end];
    new = &new[start..new.len() - end];

    let key = |loaded: Loaded<'a>, route: &'a Route| (&loaded.routing.ingresses[route.ingress].id, &route.id);
    let mut unmatched: HashMap<_, _> =
        old.iter().enumerate().map(|(at, route)| (key(before, route), at)).collect();
    let mut is_kept = vec![false; old.len()];
    let mut come = Vec::new();
    for route in new {
        match unmatched.remove(&key(after, route)).filter(|at| is_same(&old[*at], route)) {
            Some(at) => is_kept[at] = true,
            None => come.push(&**route),
        }
    }
    old.iter().zip(is_kept).filter(|(_, is_kept)| !is_kept).map(|(route, _)| &**route).chain(come).collect()
}

/// The backends of the changed routes, which is where any new setting shows, and the backends whose endpoints differ.
fn changed_backends<'a>(before: Loaded, after: Loaded<'a>, routes: &[&'a Route]) -> HashSet<&'a ObjectId> {
    let of_routes = routes.iter().flat_map(|route| destinations(route)).map(|to| &to.backend.id);
    let mut seen = HashSet::default();
    let used = after.routing.destinations().filter(|to| seen.insert(Arc::as_ptr(&to.backend)));
    let used = used.map(|to| &to.backend.id);
    of_routes.chain(used.filter(|id| before.endpoints.of(id) != after.endpoints.of(id))).collect()
}

fn destinations(route: &Route) -> impl Iterator<Item = &Destination> {
    route.rules.iter().flat_map(|rule| rule.action.destinations())
}
