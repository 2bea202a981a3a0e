//! An ordered list of cases, of which the first that holds gives the value.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::ops::Range;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;

use super::condition::Condition;
use super::solver::{Clients, Solver};
use crate::import::report::Place;
use crate::model::NamePattern;

/// What making a case costs, which stands for its memory.
const CASE_STEPS: usize = 20;

/// Past this many patterns, no one of them is compared with all the others. A hidden one then stays, and does no harm.
const MAX_COMPARED_PATTERNS: usize = 500;

#[derive(Clone, Debug)]
pub struct Case<T> {
    pub condition: Condition,
    pub value: T,
    /// The line that a reader of the output would look for.
    pub place: Option<Place>,
}

/// Its last case always holds. It is cheap to clone.
#[derive(Clone)]
pub struct Decision<T>(Rc<Cases<T>>);

struct Cases<T> {
    all: Vec<Case<T>>,
    index: OnceCell<Index>,
}

/// The cases by their names, so that combining two long lists takes linear time.
#[derive(Default)]
struct Index {
    named: HashMap<NamePattern, Vec<usize>>,
    /// By wildcard, the names and the narrower wildcards within it.
    within: HashMap<NamePattern, Vec<usize>>,
    /// The cases with a pattern, or with no name.
    broad: Vec<usize>,
}

impl<T: Clone + Eq + Hash> Decision<T> {
    pub fn always(value: T) -> Self {
        Self::new(Vec::new(), value)
    }

    pub fn new(mut cases: Vec<Case<T>>, otherwise: T) -> Self {
        cases.push(Case { condition: Condition::always(), value: otherwise, place: None });
        Self::of(cases)
    }

    /// A decision by the client's address. Each network has a rank and a value, and the highest rank wins.
    pub fn by_networks(networks: HashMap<IpNet, (usize, T)>, otherwise: T, solver: &Solver) -> Self
    where
        T: Ord,
    {
        let mut ranked = BTreeMap::<_, Vec<_>>::new();
        networks.into_iter().for_each(|(network, rank)| ranked.entry(rank).or_default().push(network));
        let mut left = Clients::EVERYONE;
        let mut by_value = BTreeMap::<_, Vec<_>>::new();
        for ((_, value), networks) in ranked.into_iter().rev() {
            let taken = solver.both(solver.clients(networks), left);
            left = solver.without(left, taken);
            by_value.entry(value).or_default().push(taken);
        }
        by_value.remove(&otherwise);
        let case = |(value, sets): (T, Vec<_>)| Case {
            condition: Condition::from_clients(solver.any_of(&sets)),
            value,
            place: None,
        };
        Self::new(by_value.into_iter().map(case).collect(), otherwise)
    }

    /// The last of `all` must always hold. Those after the first that does are dropped.
    pub fn of(mut all: Vec<Case<T>>) -> Self {
        all.retain(|case| case.condition.clients != Clients::NOBODY);
        all.truncate(all.iter().position(|case| case.condition.is_always()).map_or(all.len(), |at| at + 1));
        Self(Rc::new(Cases { all, index: OnceCell::new() }))
    }

    pub fn cases(&self) -> &[Case<T>] {
        &self.0.all
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.cases().iter().map(|case| &case.value)
    }

    /// Whether both have the same cases, wherever those are written.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Case<T>, &Case<T>)| a.condition == b.condition && a.value == b.value;
        self.cases().len() == other.cases().len() && self.cases().iter().zip(other.cases()).all(is_same)
    }

    pub fn depends_on_client(&self) -> bool {
        self.cases().iter().any(|case| case.condition.clients != Clients::EVERYONE)
    }

    /// Gives `place` to the cases that have none.
    pub fn placed(&self, place: Place) -> Self {
        self.edit(|case| case.place = case.place.or(Some(place)))
    }

    /// `change` must leave the last case one that always holds.
    pub fn edit(&self, change: impl FnMut(&mut Case<T>)) -> Self {
        let mut all = self.cases().to_vec();
        all.iter_mut().for_each(change);
        Self::of(all)
    }

    pub fn map<U: Clone + Eq + Hash>(&self, mut convert: impl FnMut(&T) -> U) -> Decision<U> {
        let convert = |Case { condition, value, place }: &Case<T>| Case {
            condition: condition.clone(),
            value: convert(value),
            place: *place,
        };
        Decision::of(self.cases().iter().map(convert).collect())
    }

    /// What it decides if every connection comes from `client`.
    pub fn for_client(&self, client: IpAddr, solver: &Solver) -> Self {
        self.edit(|Case { condition, .. }| {
            let holds = solver.contains(condition.clients, client);
            condition.clients = if holds { Clients::EVERYONE } else { Clients::NOBODY };
        })
    }

    /// Decides by `self`, and then by what `next` gives for that value. It calls `next` once for each value.
    pub fn then<U: Clone + Eq + Hash>(
        &self,
        solver: &Solver,
        next: impl FnMut(&T) -> Decision<U>,
    ) -> Decision<U> {
        self.combine(solver, next, |_, inner| inner.clone())
    }

    /// What both decide.
    pub fn zip<U: Clone + Eq + Hash>(&self, other: &Decision<U>, solver: &Solver) -> Decision<(T, U)> {
        self.combine(solver, |_| other.clone(), |own, other| (own.clone(), other.clone()))
    }

    fn combine<U: Clone + Eq + Hash, V: Clone + Eq + Hash>(
        &self,
        solver: &Solver,
        mut next: impl FnMut(&T) -> Decision<U>,
        join: impl Fn(&T, &U) -> V,
    ) -> Decision<V> {
        let mut known = HashMap::default();
        // Two lists often have the same patterns. One that an earlier case has had needs no pairing with the later ones.
        let mut passed = HashSet::default();
        let mut all = Vec::new();
        for outer in self.cases() {
            if solver.is_exhausted() && !outer.condition.is_always() {
                continue;
            }
            let inner: &Decision<U> = known.entry(&outer.value).or_insert_with(|| next(&outer.value));
            for case in inner.near(outer.condition.name(), 0..inner.cases().len(), solver) {
                if case.condition.has_pattern() && passed.contains(&case.condition) {
                    continue;
                }
                let Some(condition) = outer.condition.and(&case.condition, solver) else { continue };
                let is_last = condition == outer.condition;
                let is_named_inside = condition.name() != outer.condition.name() || condition.is_always();
                let place =
                    if is_named_inside { case.place.or(outer.place) } else { outer.place.or(case.place) };
                solver.spend(CASE_STEPS);
                all.push(Case { condition, value: join(&outer.value, &case.value), place });
                if is_last {
                    break;
                }
            }
            passed.extend(Some(&outer.condition).filter(|it| it.has_pattern()));
        }
        Decision::of(all)
    }

    /// Drops the cases that earlier ones leave no connection for.
    pub fn without_hidden(&self, solver: &Solver) -> Self {
        let mut all = Vec::new();
        for (at, case) in self.cases().iter().enumerate() {
            let left = self.clients_left(at, solver);
            if case.condition.tests.is_empty()
                && solver.without(left, case.condition.clients) == Clients::NOBODY
            {
                all.push(Case { condition: Condition::always(), ..case.clone() });
                break;
            }
            all.extend((solver.both(left, case.condition.clients) != Clients::NOBODY).then(|| case.clone()));
        }
        Self::of(all)
    }

    /// Drops the hidden cases, and those of `may_go` whose connections would get the same value from later ones.
    pub fn simplified(&self, solver: &Solver, may_go: impl Fn(&Case<T>) -> bool) -> Self {
        let shown = self.without_hidden(solver);
        let all = shown.cases();
        let mut stays = vec![true; all.len()];
        let is_open =
            |(_, case): &(usize, &Case<T>)| may_go(case) && !shown.is_past_comparing(&case.condition);
        for (at, case) in all.iter().enumerate().rev().skip(1).filter(is_open) {
            let mut left = case.condition.clone();
            for later in shown.places_near(case.condition.name(), at + 1..all.len(), solver) {
                let Case { condition, value, .. } = &all[later];
                match *value == case.value {
                    _ if !stays[later] => {}
                    true if condition.covers_hellos(&left, solver) => {
                        left.clients = solver.without(left.clients, condition.clients);
                    }
                    false if condition.may_overlap(&left, solver) => break,
                    _ => {}
                }
            }
            stays[at] = left.clients != Clients::NOBODY;
        }
        Self::of(all.iter().zip(stays).filter(|(_, stays)| *stays).map(|(case, _)| case.clone()).collect())
    }

    /// The clients whose hellos for the case at `at` no earlier case is certain to take.
    pub fn clients_left(&self, at: usize, solver: &Solver) -> Clients {
        let own = &self.cases()[at].condition;
        if at == 0 || self.is_past_comparing(own) {
            return Clients::EVERYONE;
        }
        let earlier = self.index().around(own.name(), 0..at, false, solver);
        let earlier = earlier.into_iter().map(|at| &self.cases()[at].condition);
        let takers = earlier.filter(|condition| condition.covers_hellos(own, solver));
        takers.fold(Clients::EVERYONE, |left, condition| solver.without(left, condition.clients))
    }

    /// In order, those of the cases in `range` that may share a name with `name`.
    pub fn near(
        &self,
        name: &NamePattern,
        range: Range<usize>,
        solver: &Solver,
    ) -> impl Iterator<Item = &Case<T>> + use<'_, T> {
        self.places_near(name, range, solver).into_iter().map(|at| &self.cases()[at])
    }

    pub fn places_near(&self, name: &NamePattern, range: Range<usize>, solver: &Solver) -> Vec<usize> {
        let is_broad = matches!(name, NamePattern::Regex(_) | NamePattern::Any);
        match range.len() {
            // Without the last case, a result would have no case that always holds.
            count if !solver.spend(if is_broad { count } else { 1 }) => range.last().into_iter().collect(),
            count if is_broad || count < 4 => range.collect(),
            _ => self.index().around(name, range, true, solver),
        }
    }

    /// A condition with two patterns is compared anyway, since no rule can say it.
    fn is_past_comparing(&self, condition: &Condition) -> bool {
        condition.has_pattern() && condition.is_writable() && self.index().broad.len() > MAX_COMPARED_PATTERNS
    }

    fn index(&self) -> &Index {
        self.0.index.get_or_init(|| Index::of(self.cases().iter().map(|case| case.condition.name())))
    }
}

impl<T: Clone + Eq + Hash> Decision<Option<T>> {
    /// The first of `rules` that gives a value.
    pub fn first_of(rules: &[Self], solver: &Solver) -> Self {
        let (early, late) = match rules {
            [] => return Self::always(None),
            [only] => return only.clone(),
            _ => rules.split_at(rules.len() / 2),
        };
        Self::first_of(early, solver).or(&Self::first_of(late, solver), solver)
    }

    fn or(&self, other: &Self, solver: &Solver) -> Self {
        match self.cases().split_last() {
            // Most rules only add cases before the rest.
            Some((last, cases)) if last.value.is_none() && cases.iter().all(|case| case.value.is_some()) => {
                solver.spend(cases.len() + other.cases().len());
                Self::of([cases, other.cases()].concat())
            }
            _ => {
                let next = |value: &Option<T>| match value {
                    Some(_) => Self::always(value.clone()),
                    None => other.clone(),
                };
                self.then(solver, next).without_hidden(solver)
            }
        }
    }
}

impl Index {
    fn of<'a>(names: impl Iterator<Item = &'a NamePattern>) -> Self {
        let mut index = Self::default();
        for (at, name) in names.enumerate() {
            if matches!(name, NamePattern::Regex(_) | NamePattern::Any) {
                index.broad.push(at);
                continue;
            }
            index.named.entry(name.clone()).or_default().push(at);
            for wider in name.with_wider().skip(1).filter(|wider| *wider != NamePattern::Any) {
                index.within.entry(wider).or_default().push(at);
            }
        }
        index
    }

    /// The places in `range` of the cases that may take all of `name`, and if asked of those within it.
    fn around(
        &self,
        name: &NamePattern,
        range: Range<usize>,
        with_inner: bool,
        solver: &Solver,
    ) -> Vec<usize> {
        let wider = name.with_wider().filter_map(|wider| self.named.get(&wider));
        let mut found = Vec::new();
        for places in wider.chain(self.within.get(name).filter(|_| with_inner)).chain([&self.broad]) {
            let [start, end] = [range.start, range.end].map(|bound| places.partition_point(|at| *at < bound));
            found.extend(&places[start..end]);
            if !solver.spend(end - start) {
                return range.last().into_iter().collect();
            }
        }
        found.sort_unstable();
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::import::logic::Test;
    use crate::model::NameRegex;

    #[test]
    fn two_lists_of_the_same_patterns_pair_each_only_with_itself() {
        let case = |value: usize| {
            let pattern = NamePattern::Regex(NameRegex::parse(&format!(".*site{value}.*")).unwrap());
            Case { condition: Condition::of(Test::Name(pattern)), value, place: None }
        };
        let list = Decision::new((1..=3).map(case).collect(), 0);

        let pairs = list.zip(&list, &Solver::default());

        assert_eq!(Vec::from_iter(pairs.values().copied()), [(1, 1), (2, 2), (3, 3), (0, 0)]);
    }
}
