//! Finds the rules for a name. A lookup costs one hash for each label of the name.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::model::{Condition, Hostname, NamePattern, Route, Routing};
use crate::protocol::{AlpnList, Hello};

/// Places in [`Routing::routes`] and in that route's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub route: usize,
    pub rule: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    Name,
    /// Some match had the name, and wanted another protocol.
    Alpn,
}

/// Stands where a route would, and ends the search.
const FENCE: Choice = Choice { route: usize::MAX, rule: 0 };

#[derive(Default)]
pub struct Index {
    exact: HashMap<Hostname, Bucket>,
    below: HashMap<Hostname, Bucket>,
    no_sni: Bucket,
    any: Bucket,
    /// A fence between the exact names and every wildcard, where the ingress serves exact names only.
    before_wildcards: Bucket,
    pub other_protocol: Option<Choice>,
}

/// The matches that share a name pattern: at most one for each ALPN id, one for none, and perhaps a fence.
type Bucket = SmallVec<[BucketEntry; 1]>;

struct BucketEntry {
    alpn: Option<Arc<str>>,
    choice: Choice,
}

impl Index {
    /// One index for each ingress.
    pub fn build(routing: &Routing) -> Vec<Self> {
        let mut indexes: Vec<Self> = routing.ingresses.iter().map(|_| Self::default()).collect();
        // Most routes have one exact name, and growing a map reads every name in it again.
        let mut counts = vec![0; indexes.len()];
        for route in &routing.routes {
            counts[route.ingress] += 1;
        }
        for (index, count) in indexes.iter_mut().zip(counts) {
            index.exact.reserve(count);
        }
        for (route_at, route) in routing.routes.iter().enumerate() {
            for (rule_at, rule) in route.rules.iter().enumerate() {
                let choice = Choice { route: route_at, rule: rule_at };
                indexes[route.ingress].add(&rule.condition, choice);
            }
        }
        for (index, ingress) in indexes.iter_mut().zip(&routing.ingresses) {
            let fence = || BucketEntry { alpn: None, choice: FENCE };
            ingress.fences.iter().for_each(|pattern| index.bucket(pattern).push(fence()));
            index.before_wildcards.extend(ingress.exact_names_only.then(fence));
        }
        indexes
    }

    pub fn lookup(&self, hello: &Hello) -> Result<Choice, Miss> {
        let holds = |entry: &&BucketEntry| entry.alpn.as_ref().is_none_or(|id| hello.alpn.offers(id));
        let mut miss = Miss::Name;
        let mut buckets = self.buckets(hello.name.as_ref());
        while let Some(bucket) = buckets.next() {
            let best =
                bucket.iter().filter(holds).min_by_key(|entry| (entry.alpn.is_none(), entry.choice.route));
            let Some(best) = best else {
                miss = Miss::Alpn;
                continue;
            };
            if best.choice == FENCE {
                return Err(Miss::Name);
            }
            if best.choice.rule == 0 {
                return Ok(best.choice);
            }
            // The route is settled, but an earlier rule of it may hold by a less specific match.
            let choices = bucket.iter().chain(buckets.flatten()).filter(holds).map(|entry| entry.choice);
            let own = choices.filter(|choice| choice.route == best.choice.route);
            let first = own.min_by_key(|choice| choice.rule).unwrap_or(best.choice);
            // A fenced name is never left to such a match.
            let is_fenced = bucket.iter().chain(&self.before_wildcards).any(|entry| entry.choice == FENCE);
            let is_closed = is_fenced && bucket.iter().filter(holds).all(|entry| entry.choice != first);
            return if is_closed { Err(Miss::Name) } else { Ok(first) };
        }
        Err(miss)
    }

    /// The ALPN ids that matches for this name ask for, sorted.
    pub fn alpn_ids(&self, name: Option<&Hostname>) -> BTreeSet<Arc<str>> {
        self.buckets(name).flatten().filter_map(|entry| entry.alpn.clone()).collect()
    }

    /// The rules that a hello for this name could take: first that of a browser without HTTP/2, and then those of
    /// the most specific matches. Plain HTTP has no ALPN to choose among them by.
    fn lookup_any_alpn(&self, name: Option<&Hostname>) -> Vec<Choice> {
        let closest = self.buckets(name).next().into_iter().flatten();
        let ids = [Some("http/1.1")].into_iter().chain(closest.map(|entry| entry.alpn.as_deref()));
        let hellos =
            ids.map(|id| Hello { name: name.cloned(), alpn: AlpnList::from_ids(id.map(str::as_bytes)) });
        hellos.filter_map(|hello| self.lookup(&hello).ok()).collect()
    }

    /// The rule for plain HTTP that this Host takes. Where it has none, its rule for hellos, whose guards judge the redirect.
    pub fn lookup_http(&self, routing: &Routing, name: Option<&Hostname>) -> Option<Choice> {
        let choices = self.lookup_any_alpn(name);
        let http = |choice: &Choice| {
            Some(Choice { rule: routing.routes[choice.route].http_rule(choice.rule)?, ..*choice })
        };
        choices.iter().find_map(http).or(choices.first().copied())
    }

    /// Whether a match has this name, or a wildcard other than `*` that covers it.
    pub fn names(&self, name: &Hostname) -> bool {
        self.exact.contains_key(name) || name.parents().any(|parent| self.below.contains_key(parent))
    }

    /// The buckets whose pattern covers the name, most specific first.
    fn buckets<'a>(&'a self, name: Option<&'a Hostname>) -> impl Iterator<Item = &'a Bucket> {
        let exact = name.map_or(Some(&self.no_sni), |name| self.exact.get(name));
        let below = name.into_iter().flat_map(Hostname::parents).filter_map(|parent| self.below.get(parent));
        exact
            .into_iter()
            .chain([&self.before_wildcards])
            .chain(below)
            .chain([&self.any])
            .filter(|bucket| !bucket.is_empty())
    }

    fn add(&mut self, condition: &Condition, choice: Choice) {
        match condition {
            Condition::Hello(matches) => {
                for each in matches.iter() {
                    each.names.iter().for_each(|pattern| self.insert(pattern, &each.alpn, choice));
                }
            }
            // It is found from the rule before it.
            Condition::Request(_) => {}
            Condition::OtherProtocol => self.other_protocol = Some(choice),
        }
    }

    fn bucket(&mut self, pattern: &NamePattern) -> &mut Bucket {
        match pattern {
            NamePattern::Exact(name) => self.exact.entry(name.clone()).or_default(),
            NamePattern::Below(parent) => self.below.entry(parent.clone()).or_default(),
            NamePattern::NoSni => &mut self.no_sni,
            NamePattern::Any => &mut self.any,
        }
    }

    fn insert(&mut self, pattern: &NamePattern, alpn: &[Arc<str>], choice: Choice) {
        let bucket = self.bucket(pattern);
        for alpn in alpn.iter().cloned().map(Some).chain(alpn.is_empty().then_some(None)) {
            // Routes and rules come in order, so a repeated condition can never win.
            if bucket.iter().all(|entry| entry.alpn != alpn) {
                bucket.push(BucketEntry { alpn, choice });
            }
        }
    }
}

/// The rules of every ingress that match given hosts, found in one pass over the routes however many hosts there are.
pub struct RulesByHost(HashMap<NamePattern, Vec<Choice>>);

impl RulesByHost {
    pub fn new<'a>(routes: &[Route], hosts: impl Iterator<Item = &'a Hostname>) -> Self {
        let mut rules: HashMap<_, _> =
            hosts.flat_map(covering).map(|pattern| (pattern, Vec::new())).collect();
        if rules.is_empty() {
            return Self(rules);
        }
        for (route, Route { rules: written, .. }) in routes.iter().enumerate() {
            for (rule, written) in written.iter().enumerate() {
                for pattern in written.hello_matches().iter().flat_map(|condition| &condition.names) {
                    if let Some(found) = rules.get_mut(pattern) {
                        found.push(Choice { route, rule });
                    }
                }
            }
        }
        Self(rules)
    }

    /// Each rule that holds for one of the hosts with some ALPN id or other, most specific pattern first.
    pub fn matching(&self, host: &Hostname) -> impl Iterator<Item = (&NamePattern, Choice)> {
        let found = covering(host).into_iter().filter_map(|pattern| self.0.get_key_value(&pattern));
        found.flat_map(|(pattern, rules)| rules.iter().map(move |choice| (pattern, *choice)))
    }
}

fn covering(host: &Hostname) -> Vec<NamePattern> {
    NamePattern::Exact(host.clone()).with_wider().collect()
}
