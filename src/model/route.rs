//! Routes and their rules. Every way to a backend is a rule: a condition on what the client opens with, and an action.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::backend::{Destination, ProxyVersion};
use super::guards::{Guards, Networks};
use super::hostname::NamePattern;
use super::id::ObjectId;
use super::opening::OtherMatch;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub id: ObjectId,
    /// What logs, metrics and `/status` call the route.
    pub label: Arc<str>,
    /// The place of its ingress in the list of ingresses.
    pub ingress: usize,
    /// Most routes have one rule, with one destination, and those take no allocation of their own.
    pub rules: SmallVec<[Rule; 1]>,
    pub description: Option<Arc<str>>,
}

impl Route {
    pub fn new(id: ObjectId, ingress: usize, rules: SmallVec<[Rule; 1]>) -> Self {
        Self { label: id.full_name().clone(), id, ingress, rules, description: None }
    }

    pub fn names(&self) -> impl Iterator<Item = &NamePattern> {
        self.rules.iter().flat_map(Rule::hello_matches).flat_map(|condition| &condition.names)
    }

    /// The place of the rule that passes on plain HTTP for the names of the rule at `at`.
    pub fn http_rule(&self, at: usize) -> Option<usize> {
        let next = self.rules.get(at + 1)?;
        matches!(next.condition, Condition::Request(..)).then_some(at + 1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// Its place among the rules as they were written, from 0. One written rule may make several of these.
    pub number: usize,
    pub condition: Condition,
    pub action: Action,
}

impl Rule {
    /// The matches by which it takes a hello. A rule for another protocol has none.
    pub fn hello_matches(&self) -> &[Match] {
        match &self.condition {
            Condition::Hello(matches) => matches,
            Condition::Request(..) | Condition::OtherProtocol(_) | Condition::Always => &[],
        }
    }

    /// Whether it keeps some client from what it matches, by its own guards, by `client` or by refusing.
    pub fn is_guarded(&self) -> bool {
        self.action.target == ActionTarget::Refuse
            || self.action.guards.as_ref().is_some_and(|guards| guards.is_restricted())
            || self.hello_matches().iter().any(|each| each.clients.is_some())
            || self.entry().is_some_and(|entry| entry.clients.is_some())
    }

    /// Its condition, if it is an entry of `nonTls`.
    pub fn entry(&self) -> Option<&Arc<OtherMatch>> {
        if let Condition::OtherProtocol(entry) = &self.condition { Some(entry) } else { None }
    }
}

/// What a client must open with for a rule to take it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// A TLS or QUIC hello for which any of the matches holds.
    Hello(Arc<[Match]>),
    /// A plain HTTP request for a Host that the rule just before this one takes over TLS, by these matches.
    Request(Arc<[Match]>, Arc<HttpSettings>),
    /// First bytes on a TLS listener that aren't TLS, or silence.
    OtherProtocol(Arc<OtherMatch>),
    /// Every connection to an ingress with `forward`, before it has sent anything.
    Always,
}

/// What `action.http` says, apart from its destinations.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HttpSettings {
    /// Prefixes. If there are any, only a request below one of them is passed on, and nothing after that request.
    pub paths: Vec<Box<str>>,
    /// Replaces the backends' own. `Some(None)` sends no header.
    pub proxy_protocol: Option<Option<ProxyVersion>>,
    /// The ports at which the rule dials TLS by name. Its plain HTTP counts as a way to those too, unless it has `paths`.
    pub tls_ports: Vec<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Match {
    pub names: SmallVec<[NamePattern; 1]>,
    /// The client must offer one of these, unless there are none.
    pub alpn: Box<[Arc<str>]>,
    /// It holds only for these clients. Others go on to the next rule or route.
    pub clients: Option<Arc<Networks>>,
}

impl Match {
    /// The match that takes every hello for these names.
    pub fn of_names(names: Vec<NamePattern>) -> Arc<[Self]> {
        [Self { names: names.into(), alpn: Box::default(), clients: None }].into()
    }

    /// Each pair of a name and an ALPN id that makes the match hold. `None` stands for any offer.
    pub fn pairs(&self) -> impl Iterator<Item = (&NamePattern, Option<&Arc<str>>)> {
        let ids = self.alpn.iter().map(Some).chain(self.alpn.is_empty().then_some(None));
        ids.flat_map(|id| self.names.iter().map(move |name| (name, id)))
    }

    /// In words, for one of its names.
    pub fn describe(&self, name: &NamePattern) -> String {
        let mut words = name.to_string();
        words.extend((!self.alpn.is_empty()).then(|| format!(" with ALPN {}", self.alpn.join(" or "))));
        words.extend(self.clients.as_ref().map(|clients| format!(" from {clients}")));
        words
    }
}

/// What a rule does with a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Action {
    pub target: ActionTarget,
    /// Zero is never.
    pub idle_timeout: Duration,
    /// The rule's own guards. Those of its section and its ingress apply as well.
    pub guards: Option<Arc<Guards>>,
    pub section: Option<Arc<Section>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ActionTarget {
    /// One is drawn by weight.
    Destinations(SmallVec<[Destination; 1]>),
    /// Every client is denied. The rule keeps its names, so that no wider rule takes them.
    Refuse,
}

impl Action {
    pub fn destinations(&self) -> &[Destination] {
        match &self.target {
            ActionTarget::Destinations(destinations) => destinations,
            ActionTarget::Refuse => &[],
        }
    }

    pub fn dials_by_name(&self) -> bool {
        self.destinations().iter().any(|to| to.backend.by_name.is_some())
    }

    /// What a client meets after the ingress: the rule's guards, narrowed by its section's `allow` and `deny`.
    pub fn effective_guards(&self) -> Option<Arc<Guards>> {
        let section = self.section.as_ref().filter(|section| section.guards.is_restricted());
        match (&self.target, section) {
            (ActionTarget::Refuse, _) => Some(Guards::closed().into()),
            (_, Some(section)) => {
                let own = self.guards.as_deref().cloned().unwrap_or_default();
                Some(own.restricted_by(&section.guards).into())
            }
            (_, None) => self.guards.clone(),
        }
    }
}

/// One listener of a Gateway, which shares its port with others. Its guards apply once the name has picked it.
#[derive(Debug, PartialEq, Eq)]
pub struct Section {
    pub id: ObjectId,
    /// The limits among these are held against the connections of all its routes together.
    pub guards: Arc<Guards>,
    pub idle_timeout: Option<Duration>,
}
