//! The matches that share a name or a pattern, and the choice of a rule among those that cover a hello's name.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::model::{Effort, NamePattern, NameRegex, NameRegexSet, Networks};
use crate::protocol::AlpnList;

/// Places in [`Routing::routes`](crate::model::Routing::routes) and in that route's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Choice {
    pub route: usize,
    pub rule: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    Name,
    /// Every match that had the name is for other clients.
    Client,
    /// Some match had the name and the client, and wanted another protocol.
    Alpn,
}

impl Miss {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Name => "no rule matches this name",
            Self::Client => "the rules for this name are for other clients",
            Self::Alpn => "the rules for this name want another ALPN id",
        }
    }
}

/// Whom a lookup is for.
#[derive(Clone, Copy)]
pub enum Client<'a> {
    At(IpAddr),
    /// Anybody in these networks, so only a condition that takes them all holds.
    Among(&'a Networks),
    /// Somebody whom no `client` condition takes.
    Unlisted,
}

impl<'a> Client<'a> {
    /// The clients of a `client` condition. Without one, those whom no other condition takes.
    pub fn of(condition: Option<&'a Networks>) -> Self {
        condition.map_or(Self::Unlisted, Self::Among)
    }

    /// Whether a match with this `client` condition, or with none, holds for it.
    pub fn meets(self, condition: Option<&Networks>) -> bool {
        let Some(networks) = condition else { return true };
        match self {
            Self::At(ip) => networks.allows(ip),
            Self::Among(all) => networks.covers(all),
            Self::Unlisted => false,
        }
    }
}

impl From<Option<IpAddr>> for Client<'_> {
    fn from(ip: Option<IpAddr>) -> Self {
        ip.map_or(Self::Unlisted, Self::At)
    }
}

pub type Bucket = SmallVec<[BucketEntry; 1]>;

/// Matches whose names rank alike.
pub type Tier<'a> = Cow<'a, [BucketEntry]>;

/// The index has one for each name, so it is kept small.
#[derive(Clone)]
pub struct BucketEntry {
    /// `None` if the name is all that the match asks for.
    conditions: Option<Arc<Conditions>>,
    /// The limits on a configuration's size keep these places within 32 bits.
    route: u32,
    rule: u32,
}

struct Conditions {
    alpn: Option<Arc<str>>,
    clients: Option<Arc<Networks>>,
}

/// Stands where a match would, and ends the search.
pub const FENCE: BucketEntry = BucketEntry { conditions: None, route: u32::MAX, rule: 0 };

impl BucketEntry {
    pub fn new(alpn: Option<Arc<str>>, clients: Option<Arc<Networks>>, choice: Choice) -> Self {
        let conditions = (alpn.is_some() || clients.is_some()).then(|| Conditions { alpn, clients }.into());
        Self { conditions, route: choice.route as u32, rule: choice.rule as u32 }
    }

    pub fn choice(&self) -> Choice {
        Choice { route: self.route as usize, rule: self.rule as usize }
    }

    pub fn alpn(&self) -> Option<&Arc<str>> {
        self.conditions.as_ref()?.alpn.as_ref()
    }

    pub fn clients(&self) -> Option<&Arc<Networks>> {
        self.conditions.as_ref()?.clients.as_ref()
    }

    pub fn takes(&self, client: Client<'_>) -> bool {
        client.meets(self.clients().map(Arc::as_ref))
    }

    pub fn always_holds(&self) -> bool {
        self.conditions.is_none()
    }

    /// Within a tier the lowest wins: the match with the most conditions, and then that of the first route.
    fn rank(&self) -> (u8, u32) {
        (u8::from(self.alpn().is_none()) + u8::from(self.clients().is_none()), self.route)
    }
}

/// `tiers` are the matches that cover the name, most specific first. `bars_wildcards` says that a fence is among them
/// which leaves the name to its exact matches.
pub fn choose<'a>(
    mut tiers: impl Iterator<Item = Tier<'a>>,
    bars_wildcards: bool,
    alpn: &AlpnList,
    client: Client<'_>,
) -> Result<Choice, Miss> {
    let holds = |entry: &&BucketEntry| entry.takes(client) && entry.alpn().is_none_or(|id| alpn.offers(id));
    let mut miss = Miss::Name;
    while let Some(tier) = tiers.next() {
        let Some(best) =
            tier.iter().filter(holds).min_by_key(|entry| entry.rank()).map(|entry| entry.choice())
        else {
            miss = miss.max(if tier.iter().any(|entry| entry.takes(client)) {
                Miss::Alpn
            } else {
                Miss::Client
            });
            continue;
        };
        if best == FENCE.choice() {
            return Err(Miss::Name);
        }
        if best.rule == 0 {
            return Ok(best);
        }
        // The route is settled, but an earlier rule of it may hold by a less specific match.
        let first_in = |tier: &[BucketEntry]| {
            tier.iter()
                .filter(|entry| entry.choice().route == best.route)
                .filter(holds)
                .map(|entry| entry.choice())
                .min()
        };
        let here = first_in(&tier).unwrap_or(best);
        let first = tiers.filter_map(|tier| first_in(&tier)).fold(here, Choice::min);
        // A fenced name is never left to such a match.
        let is_fenced = bars_wildcards || tier.iter().any(|entry| entry.choice() == FENCE.choice());
        return if is_fenced && first != here { Err(Miss::Name) } else { Ok(first) };
    }
    Err(miss)
}

/// A bucket for each `sniRegex`.
#[derive(Default)]
pub struct PatternBuckets {
    all: Vec<(NameRegex, Bucket)>,
    places: HashMap<NameRegex, usize>,
    set: NameRegexSet,
}

impl PatternBuckets {
    pub fn bucket(&mut self, regex: &NameRegex) -> &mut Bucket {
        let at = *self.places.entry(regex.clone()).or_insert(self.all.len());
        if at == self.all.len() {
            self.all.push((regex.clone(), Bucket::new()));
        }
        &mut self.all[at].1
    }

    /// Comes after the last bucket has been added, and before any lookup.
    pub fn compile(&mut self) {
        self.set = NameRegexSet::new(self.all.iter().map(|(regex, _)| regex));
    }

    /// The patterns of `wanted` buckets that may match some name of `pattern`.
    pub fn overlapping(
        &self,
        pattern: &NamePattern,
        wanted: impl Fn(&Bucket) -> bool,
        effort: &Effort,
    ) -> Vec<&NameRegex> {
        let found: Vec<_> = match pattern {
            NamePattern::Regex(regex) if let Some(places) = self.set.overlapping(regex, effort) => {
                places.into_iter().map(|at| &self.all[at]).collect()
            }
            // Two automata can still be compared where all together are too many.
            _ => self.all.iter().filter(|(regex, _)| pattern.may_overlap(regex, effort)).collect(),
        };
        found.into_iter().filter(|(_, bucket)| wanted(bucket)).map(|(regex, _)| regex).collect()
    }

    pub fn matching(&self, name: &str) -> impl Iterator<Item = &Bucket> + use<'_> {
        self.set.matching(name).into_iter().map(|at| &self.all[at].1)
    }

    /// The `wanted` buckets whose pattern certainly matches every name of `pattern`.
    pub fn covering(
        &self,
        pattern: &NamePattern,
        wanted: impl Fn(&Bucket) -> bool,
        effort: &Effort,
    ) -> impl Iterator<Item = &Bucket> {
        // Only those that match one of its names can match all of them.
        let places = match pattern {
            _ if self.all.is_empty() => SmallVec::new(),
            _ if let Some(sample) = pattern.sample() => self.set.matching(&sample),
            NamePattern::Regex(regex) => SmallVec::from_iter(self.places.get(regex).copied()),
            _ => SmallVec::new(),
        };
        let found = places.into_iter().map(|at| &self.all[at]);
        let covers = move |(regex, bucket): &&(NameRegex, Bucket)| {
            wanted(bucket) && pattern.is_covered_by(regex, effort)
        };
        found.filter(covers).map(|(_, bucket)| bucket)
    }
}
