//! Finds the rules for a name. A lookup costs one hash for each label of the name, and one pass over it for all patterns.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::buckets::{Bucket, BucketEntry, Choice, Client, FENCE, Miss, PatternBuckets, Tier, choose};
use crate::model::{
    AskedName, Condition, Effort, Hostname, Match, NamePattern, Networks, OtherMatch, Routing, Signature,
};
use crate::protocol::{AlpnList, Hello, opens_with};

#[derive(Default)]
pub struct Index {
    exact: HashMap<Hostname, Bucket>,
    below: HashMap<Hostname, Bucket>,
    patterns: PatternBuckets,
    no_sni: Bucket,
    any: Bucket,
    /// No wildcard or pattern takes any name, or one that a fenced pattern matches.
    exact_names_only: bool,
    fenced_patterns: PatternBuckets,
    /// The entries of `nonTls`, in order.
    other_protocols: Vec<(Arc<OtherMatch>, Choice)>,
    pub forward: Option<Choice>,
    pub effort: Effort,
}

/// The matches that hold for a set of names, whatever else may hold for some of them. It serves questions about
/// wildcards and patterns, which no single hello could answer.
#[derive(Default)]
pub struct Candidates<'a> {
    tiers: Vec<Tier<'a>>,
    bars_wildcards: bool,
}

static FENCE_TIER: [BucketEntry; 1] = [FENCE];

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
            for fence in &ingress.fences {
                match fence {
                    NamePattern::Regex(regex) => index.fenced_patterns.bucket(regex).push(FENCE),
                    _ => index.bucket(fence).push(FENCE),
                }
            }
            index.exact_names_only = ingress.exact_names_only;
            index.patterns.compile();
            index.fenced_patterns.compile();
        }
        indexes
    }

    /// Without a `client`, it answers for those that no `client` condition takes.
    pub fn lookup(&self, hello: &Hello, client: Option<IpAddr>) -> Result<Choice, Miss> {
        let name = hello.name.as_ref();
        let bars_wildcards = self.bars_wildcards(name);
        choose(self.tiers(name, bars_wildcards), bars_wildcards, &hello.alpn, client.into())
    }

    /// The rule for plain HTTP that this Host takes. Where it has none, its rule for hellos, whose guards judge the redirect.
    pub fn lookup_http(
        &self,
        routing: &Routing,
        name: Option<&Hostname>,
        client: Option<IpAddr>,
    ) -> Option<Choice> {
        // Plain HTTP has no ALPN to choose by. A browser without HTTP/2 is tried first, and then the most specific matches.
        let candidates = self.for_name(name);
        let is_for_client = |entry: &&BucketEntry| entry.takes(client.into());
        let closest = candidates.tiers.iter().find(|tier| tier.iter().any(|entry| is_for_client(&entry)));
        let closest = closest.into_iter().flat_map(|tier| tier.iter().filter(is_for_client));
        let ids = [Some("http/1.1")].into_iter().chain(closest.map(|entry| entry.alpn().map(|id| &**id)));
        let choices: Vec<_> = ids.filter_map(|id| candidates.choose(id, client.into())).collect();
        let http = |choice: &Choice| {
            Some(Choice { rule: routing.routes[choice.route].http_rule(choice.rule)?, ..*choice })
        };
        choices.iter().find_map(http).or(choices.first().copied())
    }

    /// The entry of `nonTls` that takes these first bytes, or the one that takes silence if there are none.
    pub fn lookup_other(&self, bytes: &[u8], client: Client<'_>) -> Option<Choice> {
        let mut entries = self.entries_for(client);
        let found = match bytes {
            [] => entries
                .filter(|(entry, _)| entry.after_silence.is_some())
                .min_by_key(|(it, _)| it.after_silence),
            _ => entries.find(|(entry, _)| opens_with(&entry.signature, bytes) == Some(true)),
        };
        found.map(|(_, choice)| *choice)
    }

    /// Whether further bytes could change what [`Self::lookup_other`] gives.
    pub fn wants_more_than(&self, bytes: &[u8], client: Client<'_>) -> bool {
        let mut verdicts = self.entries_for(client).map(|(entry, _)| opens_with(&entry.signature, bytes));
        verdicts.find(|verdict| *verdict != Some(false)) == Some(None)
    }

    /// The first entry of `nonTls` that takes all that `signature` does.
    pub fn lookup_signature(&self, signature: &Signature, client: Client<'_>) -> Option<Choice> {
        self.entries_for(client)
            .find(|(entry, _)| entry.signature.covers(signature))
            .map(|(_, choice)| *choice)
    }

    pub fn other_protocols(&self) -> impl Iterator<Item = Choice> {
        self.other_protocols.iter().map(|(_, choice)| *choice)
    }

    /// The `client` conditions of the entries of `nonTls`.
    pub fn entry_clients(&self) -> impl Iterator<Item = &Arc<Networks>> {
        self.other_protocols.iter().filter_map(|(entry, _)| entry.clients.as_ref())
    }

    /// The name with the groups of the match by which the rule for hellos at `choice` took it: those of the longest
    /// wildcard, or else of the first pattern, or else of `*`. Plain HTTP has no `alpn`.
    pub fn groups<'a>(
        &self,
        routing: &Routing,
        choice: Choice,
        name: &'a Hostname,
        alpn: Option<&AlpnList>,
        client: Option<IpAddr>,
    ) -> AskedName<'a> {
        let text = name.as_str();
        let is_offered = |id: &Arc<str>| alpn.is_none_or(|alpn| alpn.offers(id));
        let is_own = |entry: &BucketEntry| {
            entry.choice() == choice && entry.takes(client.into()) && entry.alpn().is_none_or(is_offered)
        };
        let holds = |each: &&Match| {
            (each.alpn.is_empty() || each.alpn.iter().any(is_offered))
                && Client::from(client).meets(each.clients.as_deref())
        };
        let by_pattern = || {
            let matches =
                routing.routes[choice.route].rules[choice.rule].hello_matches().iter().filter(holds);
            matches.flat_map(|each| &each.names).find_map(|pattern| match pattern {
                NamePattern::Regex(regex) => regex.groups(text),
                _ => None,
            })
        };
        let has_own = |parent: &&str| self.below.get(*parent).is_some_and(|bucket| bucket.iter().any(is_own));
        let first = |len: usize| std::iter::once(0..len).collect();
        let by_wildcard = name.parents().find(has_own).map(|parent| first(text.len() - parent.len() - 1));
        let groups = by_wildcard
            .or_else(by_pattern)
            .or_else(|| self.any.iter().any(is_own).then(|| first(text.len())));
        AskedName { name: Some(text), groups: groups.unwrap_or_default() }
    }

    /// Whether a match has this name, or a pattern or a wildcard other than `*` that covers it.
    pub fn names(&self, name: &Hostname) -> bool {
        self.exact.contains_key(name)
            || name.parents().any(|parent| self.below.contains_key(parent))
            || self.patterns.matching(name.as_str()).next().is_some()
    }

    pub fn for_name(&self, name: Option<&Hostname>) -> Candidates<'_> {
        let bars_wildcards = self.bars_wildcards(name);
        Candidates { tiers: self.tiers(name, bars_wildcards).collect(), bars_wildcards }
    }

    /// The matches that certainly hold for every name of `pattern`, or for those that `rival` matches too.
    pub fn for_pattern(&self, pattern: &NamePattern, rival: Option<&NamePattern>) -> Candidates<'_> {
        match pattern {
            NamePattern::Exact(name) => return self.for_name(Some(name)),
            NamePattern::NoSni => return self.for_name(None),
            NamePattern::Below(_) | NamePattern::Regex(_) | NamePattern::Any => {}
        }
        let both = || [pattern].into_iter().chain(rival);
        let mut wildcards = Vec::new();
        for wider in both().flat_map(NamePattern::with_wider) {
            let NamePattern::Below(parent) = wider else { continue };
            wildcards.extend(self.below.get_key_value(&parent));
        }
        wildcards.sort_by_key(|(parent, _)| std::cmp::Reverse(parent.as_str().len()));
        wildcards.dedup_by_key(|(parent, _)| *parent);

        // Comparing is costly. Behind a wildcard that always holds, only an earlier rule of the same route can still win.
        let above = || wildcards.iter().flat_map(|(_, bucket)| bucket.iter());
        let is_settled = above().any(BucketEntry::always_holds);
        let may_win = |bucket: &Bucket| {
            let is_earlier =
                |own: Choice| above().any(|it| it.choice().route == own.route && own < it.choice());
            !is_settled || bucket.iter().any(|entry| is_earlier(entry.choice()))
        };
        let patterns = both().flat_map(|each| self.patterns.covering(each, may_win, &self.effort));
        let bars_wildcards = self.exact_names_only
            || both()
                .any(|each| self.fenced_patterns.covering(each, |_| true, &self.effort).next().is_some());
        let tiers = (bars_wildcards.then_some(Cow::Borrowed(&FENCE_TIER[..])).into_iter())
            .chain(wildcards.iter().map(|&(_, bucket)| Cow::Borrowed(&bucket[..])))
            .chain([merged(patterns), Cow::Borrowed(&self.any[..])]);
        Candidates { tiers: tiers.filter(|tier| !tier.is_empty()).collect(), bars_wildcards }
    }

    /// The patterns that may match some names of `pattern`, and for an `sniRegex` the wildcards that may.
    /// Neither of two such is the more specific, so their order of rank can surprise. It gives only those that a
    /// `wanted` rule lists.
    pub fn rivals(&self, pattern: &NamePattern, wanted: impl Fn(Choice) -> bool) -> Vec<NamePattern> {
        let is_wanted =
            |bucket: &Bucket| bucket.iter().any(|it| it.choice() != FENCE.choice() && wanted(it.choice()));
        if !matches!(pattern, NamePattern::Below(_) | NamePattern::Regex(_)) {
            return Vec::new();
        }
        let overlapping = self.patterns.overlapping(pattern, is_wanted, &self.effort).into_iter().cloned();
        let mut rivals: Vec<_> =
            overlapping.map(NamePattern::Regex).filter(|rival| rival != pattern).collect();
        if let NamePattern::Regex(regex) = pattern {
            // Those with a shorter end cover it, and are no rivals.
            let overlapping = self.below.iter().filter(|(parent, bucket)| {
                let parent = parent.as_str();
                parent.ends_with(regex.suffix()) && regex.may_match_below(parent) && is_wanted(bucket)
            });
            let mut parents: Vec<_> = overlapping.map(|(parent, _)| parent.clone()).collect();
            parents.sort();
            rivals.extend(parents.into_iter().map(NamePattern::Below));
        }
        rivals
    }

    fn entries_for(&self, client: Client<'_>) -> impl Iterator<Item = &(Arc<OtherMatch>, Choice)> {
        self.other_protocols.iter().filter(move |(entry, _)| client.meets(entry.clients.as_deref()))
    }

    fn bars_wildcards(&self, name: Option<&Hostname>) -> bool {
        self.exact_names_only
            || name.is_some_and(|name| self.fenced_patterns.matching(name.as_str()).next().is_some())
    }

    /// The matches whose name or pattern covers the name, most specific first. Patterns are tried only if it comes to them.
    fn tiers<'a>(&'a self, name: Option<&Hostname>, bars_wildcards: bool) -> impl Iterator<Item = Tier<'a>> {
        let exact = name.map_or(Some(&self.no_sni), |name| self.exact.get(name));
        let below = name.into_iter().flat_map(Hostname::parents).filter_map(|parent| self.below.get(parent));
        let borrowed = |bucket: &'a Bucket| Cow::Borrowed(&bucket[..]);
        (exact.into_iter().map(borrowed))
            .chain(bars_wildcards.then_some(Cow::Borrowed(&FENCE_TIER[..])))
            .chain(below.map(borrowed))
            .chain(name.into_iter().map(|name| merged(self.patterns.matching(name.as_str()))))
            .chain([borrowed(&self.any)])
            .filter(|tier| !tier.is_empty())
    }

    fn add(&mut self, condition: &Condition, choice: Choice) {
        match condition {
            Condition::Hello(matches) => {
                for each in matches.iter() {
                    each.names.iter().for_each(|pattern| self.insert(pattern, each, choice));
                }
            }
            // It is found from the rule before it.
            Condition::Request(..) => {}
            Condition::OtherProtocol(entry) => self.other_protocols.push((entry.clone(), choice)),
            Condition::Always => _ = self.forward.get_or_insert(choice),
        }
    }

    fn bucket(&mut self, pattern: &NamePattern) -> &mut Bucket {
        match pattern {
            NamePattern::Exact(name) => self.exact.entry(name.clone()).or_default(),
            NamePattern::Below(parent) => self.below.entry(parent.clone()).or_default(),
            NamePattern::Regex(regex) => self.patterns.bucket(regex),
            NamePattern::NoSni => &mut self.no_sni,
            NamePattern::Any => &mut self.any,
        }
    }

    fn insert(&mut self, pattern: &NamePattern, Match { alpn, clients, .. }: &Match, choice: Choice) {
        let bucket = self.bucket(pattern);
        for alpn in alpn.iter().cloned().map(Some).chain(alpn.is_empty().then_some(None)) {
            // Routes and rules come in order, so a repeated condition can never win.
            if clients.is_some()
                || bucket.iter().all(|entry| entry.alpn() != alpn.as_ref() || entry.clients().is_some())
            {
                bucket.push(BucketEntry::new(alpn, clients.clone(), choice));
            }
        }
    }
}

impl<'a> Candidates<'a> {
    /// The rule for a hello that offers these ALPN ids.
    pub fn choose<'i>(&self, ids: impl IntoIterator<Item = &'i str>, client: Client<'_>) -> Option<Choice> {
        let alpn = AlpnList::from_ids(ids.into_iter().map(str::as_bytes));
        choose(self.tiers.iter().map(|tier| Cow::Borrowed(&**tier)), self.bars_wildcards, &alpn, client).ok()
    }

    /// The ALPN ids that the matches ask for, sorted.
    pub fn alpn_ids(&self) -> BTreeSet<Arc<str>> {
        self.entries().filter_map(|entry| entry.alpn().cloned()).collect()
    }

    pub fn client_conditions(&self) -> impl Iterator<Item = &Arc<Networks>> {
        self.entries().filter_map(BucketEntry::clients)
    }

    /// The rule of each match that has an `alpn` or a `client`.
    pub fn conditional_rules(&self) -> impl Iterator<Item = Choice> {
        self.entries().filter(|entry| !entry.always_holds()).map(|entry| entry.choice())
    }

    /// The rule of each match, whether or not it can win.
    pub fn rules(&self) -> impl Iterator<Item = Choice> {
        self.entries().map(|entry| entry.choice()).filter(|choice| *choice != FENCE.choice())
    }

    fn entries(&self) -> impl Iterator<Item = &BucketEntry> {
        self.tiers.iter().flat_map(|tier| tier.iter())
    }
}

/// All patterns rank alike, so the matches of those that hold make one tier.
fn merged<'a>(buckets: impl Iterator<Item = &'a Bucket>) -> Tier<'a> {
    match &SmallVec::<[_; 4]>::from_iter(buckets)[..] {
        [] => Cow::Borrowed(&[]),
        &[only] => Cow::Borrowed(only),
        several => several.iter().flat_map(|bucket| bucket.iter().cloned()).collect(),
    }
}
