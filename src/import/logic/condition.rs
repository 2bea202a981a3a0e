//! What one case of a decision asks of a connection.

use std::rc::Rc;

use smallvec::SmallVec;

use super::pattern::join;
use super::solver::{Clients, Solver};
use crate::model::NamePattern;

/// Comparing two patterns walks their automata, where other tests compare a few bytes.
const PATTERN_STEPS: usize = 20;

/// A test of a hello.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    /// It is never `*`, which is the absence of a test.
    Name(NamePattern),
    /// The client offers one of these ids.
    Alpn(Rc<[String]>),
    /// The client's whole offer is like this text. No manifest can ask that, so it is only carried where it makes no difference.
    WholeOffer { text: Rc<str>, is_exact: bool },
}

/// It holds for these clients, if all the tests do. No test implies another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Condition {
    pub tests: SmallVec<[Test; 1]>,
    pub clients: Clients,
}

impl Condition {
    pub fn always() -> Self {
        Self::from_clients(Clients::EVERYONE)
    }

    pub fn from_clients(clients: Clients) -> Self {
        Self { tests: SmallVec::new(), clients }
    }

    pub fn of(test: Test) -> Self {
        let tests = Some(test).into_iter().filter(|test| *test != Test::Name(NamePattern::Any)).collect();
        Self { tests, clients: Clients::EVERYONE }
    }

    pub fn is_always(&self) -> bool {
        self.tests.is_empty() && self.clients == Clients::EVERYONE
    }

    /// A pattern that all its names match.
    pub fn name(&self) -> &NamePattern {
        static ANY: NamePattern = NamePattern::Any;
        self.names().min_by_key(|name| matches!(name, NamePattern::Regex(_))).unwrap_or(&ANY)
    }

    /// Whether only a regular expression confines its names.
    pub fn has_pattern(&self) -> bool {
        matches!(self.name(), NamePattern::Regex(_))
    }

    pub fn names(&self) -> impl Iterator<Item = &NamePattern> {
        self.tests.iter().filter_map(|test| if let Test::Name(name) = test { Some(name) } else { None })
    }

    pub fn alpn(&self) -> Option<&Rc<[String]>> {
        self.tests.iter().find_map(|test| if let Test::Alpn(ids) = test { Some(ids) } else { None })
    }

    /// Whether one match of a TlsRoute can say it.
    pub fn is_writable(&self) -> bool {
        self.tests.len() == usize::from(self.names().next().is_some()) + usize::from(self.alpn().is_some())
    }

    /// `None` if no connection meets both.
    pub fn and(&self, other: &Self, solver: &Solver) -> Option<Self> {
        let clients = solver.both(self.clients, other.clients);
        if clients == Clients::NOBODY {
            return None;
        }
        let mut tests = self.tests.clone();
        for test in &other.tests {
            if tests.iter().any(|own| own.implies(test, solver)) {
                continue;
            }
            if tests.iter().any(|own| own.excludes(test, solver)) {
                return None;
            }
            tests.retain(|own| !test.implies(own, solver));
            tests.push(test.clone());
        }
        Some(Self { tests, clients })
    }

    /// The same condition, with a start and an end of the name written as one pattern.
    pub fn joined(&self) -> Self {
        let [first, second] = Vec::from_iter(self.names())[..] else { return self.clone() };
        let Some(both) = join(first, second).or_else(|| join(second, first)) else { return self.clone() };
        let others = self.tests.iter().filter(|test| !matches!(test, Test::Name(_))).cloned();
        Self { tests: others.chain([Test::Name(both)]).collect(), clients: self.clients }
    }

    /// False only if no connection meets both.
    pub fn may_overlap(&self, other: &Self, solver: &Solver) -> bool {
        solver.both(self.clients, other.clients) != Clients::NOBODY
            && !self.tests.iter().any(|own| other.tests.iter().any(|test| own.excludes(test, solver)))
    }

    /// Whether it certainly takes every hello that `other` does, leaving clients aside.
    pub fn covers_hellos(&self, other: &Self, solver: &Solver) -> bool {
        self.tests.iter().all(|own| other.tests.iter().any(|test| test.implies(own, solver)))
    }
}

impl Test {
    fn implies(&self, other: &Self, solver: &Solver) -> bool {
        match (self, other) {
            _ if self == other => true,
            (Self::Name(NamePattern::Exact(name)), Self::Name(wider)) => wider.matches(Some(name)),
            (Self::Name(own), Self::Name(NamePattern::Regex(wider))) => {
                solver.spend(PATTERN_STEPS)
                    && own.sample().is_some_and(|name| name.starts_with('*') || wider.is_match(&name))
                    && own.is_covered_by(wider, &solver.effort)
            }
            (Self::Name(own), Self::Name(wider)) => own.with_wider().any(|it| it == *wider),
            (Self::Alpn(own), Self::Alpn(wider)) => own.iter().all(|id| wider.contains(id)),
            _ => false,
        }
    }

    fn excludes(&self, other: &Self, solver: &Solver) -> bool {
        match (self, other) {
            (Self::Name(NamePattern::Regex(regex)), Self::Name(name))
            | (Self::Name(name), Self::Name(NamePattern::Regex(regex))) => {
                solver.spend(PATTERN_STEPS) && !name.may_overlap(regex, &solver.effort)
            }
            (Self::WholeOffer { text, is_exact: true }, Self::Alpn(ids))
            | (Self::Alpn(ids), Self::WholeOffer { text, is_exact: true }) => {
                !text.split(',').any(|offered| ids.iter().any(|id| id == offered))
            }
            // Names and wildcards that share a name lie one within the other.
            (Self::Name(_), Self::Name(_)) => !self.implies(other, solver) && !other.implies(self, solver),
            _ => false,
        }
    }
}
