//! A reload's changes in one bounded line. Only what changed is outlined, so a large table is never copied.

use std::fmt;

use foldhash::{HashMap, HashSet};

use super::names::Move;
use super::whole::Diff;
use crate::model::hostname::NamePattern;
use crate::model::text::{Shown, counted};
use crate::model::{self, ObjectId};
use crate::route::outline::{Backend, Domain, Ingress, Loaded, Outline, Route};

/// With more names or backends than this to compare, a summary only counts.
const MOST_COMPARED: usize = 10_000;
const CHANGES_SHOWN: usize = 5;

#[derive(Debug, PartialEq)]
pub enum Summary {
    Compared { appear: usize, vanish: usize, moved: usize, settings: usize, first: Vec<String> },
    Counted { routes: usize, backends: usize },
}

impl Summary {
    /// `None` if no connection would meet a difference.
    pub fn new(before: Loaded<'_>, after: Loaded<'_>) -> Option<Self> {
        let routes = changed_routes(before, after);
        let backends = changed_backends(before, after, &routes);
        let ids: HashSet<_> = routes.iter().flatten().map(|route| &route.id).collect();
        let names = || routes.iter().flatten().flat_map(|route| route.names());
        if names().count().max(backends.len()) > MOST_COMPARED {
            return Some(Self::Counted { routes: ids.len(), backends: backends.len() });
        }
        // A name may come from, or fall to, any route that has a pattern as wide.
        let covering: HashSet<_> = names().flat_map(NamePattern::with_wider).collect();
        let scope = Scope { ids, covering, backends };
        Self::of(&Diff::new(&scope.outline(before, after), &scope.outline(after, before)))
    }

    pub fn of(diff: &Diff<'_>) -> Option<Self> {
        let count = |change| diff.names.iter().filter(|name| name.change == change).count();
        let in_words = |[change, what, before, after]: [String; 4]| {
            let values: Vec<_> = [before, after].into_iter().filter(|value| !value.is_empty()).collect();
            Shown(&format!("{what} {change} ({})", values.join(" -> "))).to_string()
        };
        (!diff.is_empty()).then(|| Self::Compared {
            appear: count(Move::Appears),
            vanish: count(Move::Vanishes),
            moved: count(Move::Moves),
            settings: diff.settings.len(),
            first: diff.rows().take(CHANGES_SHOWN).map(in_words).collect(),
        })
    }

    /// How many changes there are of each sort.
    pub fn tally(&self) -> String {
        match *self {
            Self::Counted { routes, backends } => {
                format!("{} and {} differ", counted(routes, "route"), counted(backends, "backend"))
            }
            Self::Compared { appear, vanish, moved, settings, .. } => {
                let counts = [
                    (appear, "name", "added"),
                    (vanish, "name", "removed"),
                    (moved, "name", "moved"),
                    (settings, "setting", "changed"),
                ];
                let some = counts.into_iter().filter(|(count, ..)| *count > 0);
                let words = some.map(|(count, noun, verb)| format!("{} {verb}", counted(count, noun)));
                words.collect::<Vec<_>>().join(", ")
            }
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.tally())?;
        let Self::Compared { appear, vanish, moved, settings, first } = self else { return Ok(()) };
        write!(f, ": {}", first.join("; "))?;
        match appear + vanish + moved + settings - first.len() {
            0 => Ok(()),
            more => write!(f, "; and {more} more"),
        }
    }
}

/// What has to be outlined for the diff to come out as that of the whole.
struct Scope<'a> {
    ids: HashSet<&'a ObjectId>,
    covering: HashSet<NamePattern>,
    backends: HashSet<&'a ObjectId>,
}

impl Scope<'_> {
    fn outline(&self, loaded: Loaded<'_>, other: Loaded<'_>) -> Outline {
        let Loaded { routing, endpoints, domains } = loaded;
        let is_wanted = |route: &&model::Route| {
            self.ids.contains(&route.id) || route.names().any(|name| self.covering.contains(name))
        };
        let routes: Vec<_> =
            if self.ids.is_empty() { Vec::new() } else { routing.routes.iter().filter(is_wanted).collect() };
        let ingresses = routing
            .ingresses
            .iter()
            .filter(|ingress| !self.ids.is_empty() || !other.routing.ingresses.contains(ingress));
        let mut left = self.backends.clone();
        let backends =
            routing.destinations().map(|to| &to.backend).filter(|backend| left.remove(&backend.id));
        let has_same_domains = (domains, &routing.hosts) == (other.domains, &other.routing.hosts);
        let domains = domains.iter().filter(|(domain, _)| {
            !has_same_domains || self.covering.contains(&NamePattern::Exact(domain.host.clone()))
        });
        Outline {
            ingresses: ingresses.map(Ingress::new).collect(),
            routes: routes.into_iter().map(|route| Route::new(route, routing, endpoints)).collect(),
            backends: backends.map(|backend| Backend::new(backend, endpoints)).collect(),
            domains: Domain::all(domains, routing),
        }
    }
}

/// The routes of each side that the other doesn't have just so.
fn changed_routes<'a>(before: Loaded<'a>, after: Loaded<'a>) -> [Vec<&'a model::Route>; 2] {
    let is_same = |old: &model::Route, new: &model::Route| {
        // Where some endpoints are drained, a change of the others can change the rule's shares.
        let mut draining = new
            .rules
            .iter()
            .flat_map(|rule| rule.action.destinations())
            .filter(|to| !to.backend.drain.is_empty());
        (std::ptr::eq(old, new) || (&old.id, &old.rules) == (&new.id, &new.rules))
            && before.routing.ingresses[old.ingress].id == after.routing.ingresses[new.ingress].id
            && draining.all(|to| before.endpoints.of(&to.backend.id) == after.endpoints.of(&to.backend.id))
    };
    // Routes keep their order, so one edit leaves most of them in a common start and a common end.
    let (old, new) = (&before.routing.routes[..], &after.routing.routes[..]);
    let start = old.iter().zip(new).take_while(|(old, new)| is_same(old, new)).count();
    let (old, new) = (&old[start..], &new[start..]);
    let end = old.iter().rev().zip(new.iter().rev()).take_while(|(old, new)| is_same(old, new)).count();
    let (old, new) = (&old[..old.len() - end], &new[..new.len() - end]);

    let key = |loaded: Loaded<'a>, route: &'a model::Route| {
        (&loaded.routing.ingresses[route.ingress].id, &route.id)
    };
    let mut unmatched: HashMap<_, _> =
        old.iter().enumerate().map(|(at, route)| (key(before, route), at)).collect();
    let (mut is_kept, mut come) = (vec![false; old.len()], Vec::new());
    for route in new {
        match unmatched.remove(&key(after, route)).filter(|at| is_same(&old[*at], route)) {
            Some(at) => is_kept[at] = true,
            None => come.push(route),
        }
    }
    [old.iter().zip(is_kept).filter(|(_, is_kept)| !is_kept).map(|(route, _)| route).collect(), come]
}

/// Those of the changed routes, which is where any new setting shows, and those whose endpoints differ.
fn changed_backends<'a>(
    before: Loaded<'a>,
    after: Loaded<'a>,
    routes: &[Vec<&'a model::Route>; 2],
) -> HashSet<&'a ObjectId> {
    let rules = routes.iter().flatten().flat_map(|route| &route.rules);
    let of_routes = rules.flat_map(|rule| rule.action.destinations()).map(|to| &to.backend.id);
    let used = after.routing.destinations().map(|to| &to.backend.id);
    of_routes.chain(used.filter(|id| before.endpoints.of(id) != after.endpoints.of(id))).collect()
}
