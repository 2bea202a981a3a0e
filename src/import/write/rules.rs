//! Turns a decision into the rules that a person would write.

use std::rc::Rc;

use crate::import::logic::{Case, Clients, Condition, Decision, Solver, Test};
use crate::import::proxy::Backend;
use crate::import::report::Place;
use crate::import::source::Source;
use crate::model::NamePattern;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Action {
    /// `None` refuses.
    pub to: Option<Rc<Backend>>,
    pub http: Option<PlainHttp>,
    /// Its guard.
    pub admits: Clients,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PlainHttp {
    pub to: Rc<Backend>,
    /// Without any, all requests are passed on.
    pub paths: Vec<String>,
}

impl Action {
    pub fn to(backend: Option<Rc<Backend>>) -> Self {
        Self { to: backend, http: None, admits: Clients::EVERYONE }
    }

    pub fn backends(&self) -> impl Iterator<Item = &Rc<Backend>> {
        self.to.iter().chain(self.http.iter().map(|http| &http.to))
    }

    pub fn is_by_name(&self) -> bool {
        self.backends().any(|backend| backend.is_by_name())
    }
}

/// The clients whom all of `ways` together admit, if that makes a guard of the ingress which some rule would otherwise need.
pub fn shared_guard<'a>(ways: impl Iterator<Item = &'a Decision<Action>>, solver: &Solver) -> Clients {
    let mut each = foldhash::HashSet::default();
    for way in ways {
        let passing = way.cases().iter().enumerate().filter(|(_, case)| case.value.to.is_some());
        let is_for_all = !way.depends_on_client();
        for (at, case) in passing {
            each.insert(if is_for_all {
                Clients::EVERYONE
            } else {
                solver.both(way.clients_left(at, solver), case.condition.clients)
            });
        }
    }
    let all = solver.any_of(&Vec::from_iter(each.iter().copied()));
    if each.contains(&all) && all != Clients::NOBODY { all } else { Clients::EVERYONE }
}

/// The same decision, for an ingress that admits only these clients.
pub fn among(way: &Decision<Action>, admitted: Clients, solver: &Solver) -> Decision<Action> {
    way.edit(|Case { condition, .. }| match solver.both(condition.clients, admitted) {
        Clients::NOBODY => condition.clients = Clients::NOBODY,
        both if both == admitted => condition.clients = Clients::EVERYONE,
        _ => {}
    })
}

/// The rules for hellos, in order. What none of them takes is refused. `fallback` is the place for a case that has none.
pub fn rules_of(way: &Decision<Action>, fallback: Place, source: &Source) -> Vec<Case<Action>> {
    let solver = &source.solver;
    // A name that its author has listed stays, even if a wildcard would do the same for it.
    let may_go = |case: &Case<Action>| {
        let is_listed =
            matches!(&case.condition.tests[..], [Test::Name(name)] if *name != NamePattern::NoSni);
        !is_listed || case.condition.clients != Clients::EVERYONE || case.value.to.is_none()
    };
    let mut way = way.simplified(solver, may_go);
    if way.depends_on_client() {
        way = with_guards(&without_detours(&way, solver), solver).without_hidden(solver);
    }
    let mut is_changed = false;
    way = way.edit(|case| is_changed |= make_writable(case, fallback, source));
    if is_changed {
        way = way.simplified(solver, may_go);
    }

    let mut rules = way.cases().to_vec();
    rules.pop_if(|last| last.value.to.is_none());
    // A backend by name refuses a hello without a name by itself.
    if rules.iter().all(|rule| *rule.condition.name() != NamePattern::Any || rule.value.is_by_name()) {
        rules.retain(|rule| *rule.condition.name() != NamePattern::NoSni || rule.value.to.is_some());
    }
    rules
}

/// For a decision by the client alone: each action that isn't a refusal, with all its clients.
pub fn by_clients(way: &Decision<Action>, solver: &Solver) -> Vec<Case<Action>> {
    split_clients(way.cases().iter(), solver)
}

fn split_clients<'a>(cases: impl Iterator<Item = &'a Case<Action>>, solver: &Solver) -> Vec<Case<Action>> {
    let mut left = Clients::EVERYONE;
    let mut passing: Vec<Case<Action>> = Vec::new();
    for case in cases.take_while(|_| solver.spend(1)) {
        let taken = solver.both(left, case.condition.clients);
        left = solver.without(left, taken);
        solver.spend(passing.len());
        match passing.iter_mut().find(|known| known.value == case.value) {
            Some(known) => known.condition.clients = solver.either(known.condition.clients, taken),
            None if case.value.to.is_none() || taken == Clients::NOBODY => {}
            None => passing.push(Case { condition: Condition::from_clients(taken), ..case.clone() }),
        }
    }
    passing
}

/// Where a name's clients either get one action or are refused, a guard says so better than a condition.
fn with_guards(way: &Decision<Action>, solver: &Solver) -> Decision<Action> {
    let all = way.cases();
    let guarded = |(at, case): (usize, &Case<Action>)| {
        let hellos = Condition { clients: Clients::EVERYONE, ..case.condition.clone() };
        let mut left = hellos.clone();
        let mut deciding = Vec::new();
        for later in way.near(hellos.name(), at..all.len(), solver) {
            if later.condition.may_overlap(&left, solver) {
                later.condition.covers_hellos(&hellos, solver).then_some(())?;
                left.clients = solver.without(left.clients, later.condition.clients);
                deciding.push(later);
            }
        }
        let [only] = &split_clients(deciding.into_iter(), solver)[..] else { return None };
        let value = Action { admits: only.condition.clients, ..only.value.clone() };
        Some(Case { condition: hellos, value, place: case.place.or(only.place) })
    };
    let each = all.iter().enumerate().map(|(at, case)| {
        (case.condition.clients != Clients::EVERYONE)
            .then(|| guarded((at, case)))
            .flatten()
            .unwrap_or_else(|| case.clone())
    });
    Decision::of(each.collect())
}

/// A case for some clients may lead where its names go anyway, only to keep those clients from the cases between.
/// snigate would take that backend for a guarded one, so the clients are taken out of those cases instead.
fn without_detours(way: &Decision<Action>, solver: &Solver) -> Decision<Action> {
    let mut all = way.cases().to_vec();
    for at in (0..all.len()).rev() {
        let Case { condition, value, .. } = all[at].clone();
        if condition.clients == Clients::EVERYONE || value.to.is_none() {
            continue;
        }
        let mut near = way.places_near(condition.name(), at + 1..all.len(), solver);
        let is_twin =
            |later: &usize| all[*later].condition.tests == condition.tests && all[*later].value == value;
        let Some(twin) = near.iter().rposition(is_twin) else { continue };
        let twin = near.drain(twin..).next().unwrap_or(at);
        near.retain(|between| {
            all[*between].value != value && all[*between].condition.may_overlap(&condition, solver)
        });
        if near.iter().all(|between| condition.covers_hellos(&all[*between].condition, solver)) {
            for between in near {
                all[between].condition.clients =
                    solver.without(all[between].condition.clients, condition.clients);
            }
            all[twin].condition.clients = solver.either(all[twin].condition.clients, condition.clients);
            all[at].condition.clients = Clients::NOBODY;
        }
    }
    Decision::of(all)
}

/// Makes a refusal of a case that no rule can say, and reports it. It says whether it has changed the case.
fn make_writable(case: &mut Case<Action>, fallback: Place, source: &Source) -> bool {
    if case.condition.tests.len() > 1 {
        case.condition = case.condition.joined();
    }
    let name = case.condition.name().clone();
    let lacks_groups = |backend: &Rc<Backend>| {
        backend.groups_of.as_ref().is_some_and(|regex| NamePattern::Regex(regex.clone()) != name)
    };
    let (reason, help) = match &case.condition {
        condition if condition.tests.iter().any(|test| matches!(test, Test::WholeOffer { .. })) => (
            "this judges a client's whole ALPN offer, and snigate asks only whether an id is among those offered",
            r"write a pattern for one id, as in `~\bh2\b`, and import again",
        ),
        condition if !condition.is_writable() => (
            "this holds only where two patterns for the name, or two ALPN ids, match at once, which one rule can't say",
            "write the two as one pattern, and import again",
        ),
        _ if case.value.backends().any(lacks_groups) => (
            "this uses the groups of a pattern for only a part of its names",
            "give those names a pattern of their own, and import again",
        ),
        _ => return false,
    };
    source.report.block(case.place.unwrap_or(fallback), reason, help);
    let alpn = case.condition.alpn().cloned().map(Test::Alpn);
    case.condition.tests = Condition::of(Test::Name(name)).tests.into_iter().chain(alpn).collect();
    case.value = Action::to(None);
    true
}
