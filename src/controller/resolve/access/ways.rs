//! The ways into a routing: which rules can win, whom they admit, and which servers they lead to.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;

use crate::model::{
    ActionTarget, ClientClasses, ClientSet, Condition, Destination, Endpoints, Guards, Host, Kind,
    ListenProtocol, NamePattern, Networks, ObjectId, OtherMatch, Role, Routing, Rule, Target,
};
use crate::route::{Candidates, Choice, Client, Index};

pub struct Ways<'a> {
    pub routing: &'a Routing,
    indexes: Vec<Index>,
    /// Many rules have the same guards, and an ingress's lists may be long.
    audiences: RefCell<HashMap<Gate<'a>, Rc<Audience>>>,
    /// Whom each entrance refuses: in all, and leaving blocklists aside.
    refusals: RefCell<HashMap<OuterGuards<'a>, [Rc<ClientSet>; 2]>>,
    classes: ClientClasses,
    /// The answers of [`Self::audience`], since a rule may have thousands of names.
    by_way: RefCell<HashMap<Choice, Rc<Audience>>>,
    /// Whether any rule refuses by `client`.
    refuses_by_client: bool,
}

/// What a client passes before a rule: the place of an ingress, and the guards of a section.
type OuterGuards<'a> = (usize, Option<&'a Guards>);

/// All that decides who a rule's clients are.
#[derive(PartialEq, Eq, Hash)]
struct Gate<'a> {
    entrance: OuterGuards<'a>,
    guards: Option<&'a Guards>,
    /// The `client` conditions of which a client must meet one, if there are any.
    named: Vec<&'a Networks>,
    /// Those by which other rules refuse clients first.
    refused: Vec<&'a Networks>,
}

static CLOSED: LazyLock<Guards> = LazyLock::new(Guards::closed);

/// The clients of a rule.
pub struct Audience {
    pub by_rule: ClientSet,
    /// It is kept apart from `by_rule`, so that no rule has a copy of its ingress's blocklist.
    refused_before: Rc<ClientSet>,
    /// The clients that its names are meant for. An ingress's or a section's `deny` without an `allow` is a blocklist
    /// for that listener, and doesn't make the names behind it private.
    pub welcome: Rc<ClientSet>,
}

impl Audience {
    pub fn admitted(&self) -> ClientSet {
        self.by_rule.without(&self.refused_before)
    }

    /// A client that it admits, and that isn't among `clients`.
    pub fn first_outside(&self, clients: &ClientSet) -> Option<IpAddr> {
        if std::ptr::eq(&*self.welcome, clients) {
            return None;
        }
        self.by_rule.without(clients).first_outside(&self.refused_before)
    }
}

/// A name that a rule lists, with one ALPN id or with any offer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ListedName<'a> {
    pub name: &'a NamePattern,
    pub alpn: Option<&'a Arc<str>>,
    pub clients: Option<&'a Networks>,
}

/// Another rule that takes what a rule matches.
#[derive(Clone, Copy)]
pub struct Shadow<'a> {
    /// `None` for an entry of `nonTls`.
    pub listing: Option<ListedName<'a>>,
    pub taker: Choice,
    /// It always takes the listing. Otherwise it may take some of its names.
    pub is_total: bool,
}

/// Whether any name is kept from any client.
pub fn has_guards(routing: &Routing) -> bool {
    let is_guarded = |rule: &Rule| {
        rule.is_guarded() || rule.action.effective_guards().is_some_and(|guards| guards.is_restricted())
    };
    routing.ingresses.iter().any(|ingress| ingress.guards.allow.is_some())
        || routing.routes.iter().flat_map(|route| &route.rules).any(is_guarded)
}

impl<'a> Ways<'a> {
    pub fn new(routing: &'a Routing) -> Self {
        let refuses_by_client = routing.routes.iter().flat_map(|route| &route.rules).any(|rule| {
            rule.action.target == ActionTarget::Refuse
                && rule.hello_matches().iter().any(|each| each.clients.is_some())
        });
        Self {
            routing,
            indexes: Index::build(routing),
            refuses_by_client,
            by_way: RefCell::default(),
            audiences: RefCell::default(),
            refusals: RefCell::default(),
            classes: ClientClasses::default(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Choice> + use<'a> {
        let routes = self.routing.routes.iter().enumerate();
        routes.flat_map(|(route, written)| (0..written.rules.len()).map(move |rule| Choice { route, rule }))
    }

    pub fn rule(&self, way: Choice) -> &'a Rule {
        &self.routing.routes[way.route].rules[way.rule]
    }

    pub fn ingress(&self, way: Choice) -> usize {
        self.routing.routes[way.route].ingress
    }

    /// The way in words, as the subject of a sentence.
    pub fn describe(&self, way: Choice) -> String {
        let route = &self.routing.routes[way.route];
        let ingress = &self.routing.ingresses[route.ingress].id;
        let Rule { number, condition, .. } = self.rule(way);
        match condition {
            Condition::Hello(_) => format!("rule {number} of `{}`", route.id),
            Condition::Request(..) => {
                format!("the `{}` of rule {number} of `{}`", field_of(self.rule(way)), route.id)
            }
            Condition::Always if route.id.kind() != ingress.kind() => {
                format!("`{}`, which forwards plain TCP,", route.id)
            }
            Condition::OtherProtocol(_) if route.rules.len() > 1 => {
                format!("entry {number} of the `nonTls` of `{ingress}`")
            }
            Condition::OtherProtocol(_) | Condition::Always => {
                format!("the `{}` of `{ingress}`", field_of(self.rule(way)))
            }
        }
    }

    pub fn listings(&self, way: Choice) -> impl Iterator<Item = ListedName<'a>> + use<'a> {
        self.rule(way).hello_matches().iter().flat_map(|each| {
            each.pairs().map(|(name, alpn)| ListedName { name, alpn, clients: each.clients.as_deref() })
        })
    }

    /// The rule that takes a listing on an ingress. A hello with no other id, with no name that a narrower pattern has,
    /// and from no client that another match names, meets the fewest rivals.
    pub fn taker(&self, ingress: usize, listing: ListedName<'_>) -> Option<Choice> {
        listing.taker_among(&self.indexes[ingress].for_pattern(listing.name, None))
    }

    /// The rules that take a listing without a `client`: for unlisted clients, and for each `client` that it meets.
    pub fn takers_by_client(&self, ingress: usize, listing: ListedName<'a>) -> Vec<(Choice, ListedName<'a>)> {
        let candidates = self.indexes[ingress].for_pattern(listing.name, None);
        let conditions = candidates.conditional_rules().flat_map(|way| self.client_conditions(way));
        let listings =
            conditions.map(|clients| ListedName { clients: Some(clients), ..listing }).chain([listing]);
        listings.filter_map(|listing| Some((listing.taker_among(&candidates)?, listing))).collect()
    }

    /// Whether the rule takes the name from this client, who offers no ALPN id.
    pub fn takes(&self, way: Choice, name: &NamePattern, client: IpAddr) -> bool {
        self.indexes[self.ingress(way)].for_pattern(name, None).choose([], Client::At(client)) == Some(way)
    }

    /// Every rule, on any ingress, that takes one of the names for some ALPN offer and some client. Where patterns are
    /// involved, it may list more.
    pub fn takers(&self, name: &NamePattern) -> Vec<Choice> {
        let mut takers = BTreeSet::new();
        for index in &self.indexes {
            let mut winners = self.winners(&index.for_pattern(name, None));
            let mut by_rivals = Vec::new();
            for rival in index.rivals(name, |_| true) {
                let candidates = index.for_pattern(name, Some(&rival));
                winners.extend(self.winners(&candidates));
                by_rivals.extend(candidates.rules());
            }
            // One pattern may settle the route, and another pick an earlier rule of it.
            let has_later =
                |rule: &Choice| winners.range(rule..).next().is_some_and(|it| it.route == rule.route);
            takers.extend(by_rivals.into_iter().filter(has_later));
            takers.extend(&winners);
        }
        takers.into_iter().collect()
    }

    /// One id settles the route and another may pick its rule, so pairs of ids are enough.
    fn winners(&self, candidates: &Candidates<'_>) -> BTreeSet<Choice> {
        let ids = candidates.alpn_ids();
        let mut winners = BTreeSet::new();
        for client in self.classes.of(candidates.client_conditions()).iter().map(|class| class.example.into())
        {
            winners.extend(candidates.choose([], client));
            for (at, first) in ids.iter().enumerate() {
                let pairs = ids.iter().skip(at).map(|second| [&**first, &**second]);
                winners.extend(pairs.filter_map(|pair| candidates.choose(pair, client)));
            }
        }
        winners
    }

    /// The other rules that take what this one matches.
    pub fn shadows(&self, way: Choice) -> Vec<Shadow<'a>> {
        let index = &self.indexes[self.ingress(way)];
        let mut shadows = Vec::new();
        if let Condition::OtherProtocol(entry) = &self.rule(way).condition {
            let taker = index.lookup_signature(&entry.signature, Client::of(entry.clients.as_deref()));
            shadows.extend(taker.map(|taker| Shadow { listing: None, taker, is_total: true }));
        }
        for listing in self.listings(way) {
            let shadow = |taker, is_total| Shadow { listing: Some(listing), taker, is_total };
            shadows.extend(self.taker(self.ingress(way), listing).map(|taker| shadow(taker, true)));
            if self.rule(way).is_guarded() {
                shadows.extend(self.partial_taker(way, listing).map(|taker| shadow(taker, false)));
            }
        }
        shadows.retain(|shadow| shadow.taker != way);
        shadows
    }

    /// A rule that admits more clients, and takes some names of a pattern from another route. Within one route the order
    /// is its author's, so an earlier pattern counts only if it may take all of them.
    fn partial_taker(&self, way: Choice, listing: ListedName<'a>) -> Option<Choice> {
        let NamePattern::Regex(regex) = listing.name else { return None };
        let index = &self.indexes[self.ingress(way)];
        let admitted = self.audience_by(way, Some(listing)).admitted();
        let is_wider = |other: Choice| self.audience(other).first_outside(&admitted).is_some();
        let counts = |taker: Choice, rival: &NamePattern| match rival {
            NamePattern::Regex(other) => taker.route != way.route || other.may_cover(regex, &index.effort),
            _ => taker.route != way.route,
        };
        // A wildcard for a small part of the pattern's names is an exception to it, as an exact name is to a wildcard.
        let is_exception = |rival: &NamePattern| match rival {
            NamePattern::Below(parent) => {
                parent.as_str() != regex.suffix() && regex.covers_below(parent.as_str())
            }
            _ => false,
        };
        let rivals =
            index.rivals(listing.name, |other| (other.route != way.route || other < way) && is_wider(other));
        rivals.iter().filter(|rival| !is_exception(rival)).find_map(|rival| {
            let taker = listing.taker_among(&index.for_pattern(listing.name, Some(rival)))?;
            (taker != way && is_wider(taker) && counts(taker, rival)).then_some(taker)
        })
    }

    /// Whether the rule takes some client by what it matches itself.
    pub fn is_taken(&self, way: Choice) -> bool {
        let ingress = self.ingress(way);
        match &self.rule(way).condition {
            Condition::Hello(_) => {
                self.listings(way).any(|listing| self.taker(ingress, listing) == Some(way))
            }
            Condition::Request(..) => self.is_live(way),
            Condition::OtherProtocol(entry) => {
                let index = &self.indexes[ingress];
                let client = Client::of(entry.clients.as_deref());
                [index.lookup_signature(&entry.signature, client), index.lookup_other(&[], client)]
                    .contains(&Some(way))
            }
            Condition::Always => true,
        }
    }

    /// Whether any client may come by this rule.
    pub fn is_live(&self, way: Choice) -> bool {
        match self.rule(way).condition {
            Condition::Request(..) => {
                self.routing.ingresses[self.ingress(way)].takes(ListenProtocol::Http)
                    && self.may_win(Choice { rule: way.rule - 1, ..way })
            }
            _ => !self.is_http_only(way) && self.may_win(way),
        }
    }

    /// Whether the rule's ingress serves only plain HTTP.
    pub fn is_http_only(&self, way: Choice) -> bool {
        self.routing.ingresses[self.ingress(way)].is_http_only()
    }

    fn may_win(&self, way: Choice) -> bool {
        // A later rule of its route can win it a name from the other route that outranks its pattern.
        let is_outranked = |listing: ListedName<'_>| {
            matches!(listing.name, NamePattern::Regex(_))
                && self.taker(self.ingress(way), listing).is_none_or(|taker| taker.route != way.route)
        };
        self.is_taken(way) || self.listings(way).any(is_outranked)
    }

    /// The destinations that it gives new connections to. Plain HTTP counts as a way to its rule's TLS endpoints too,
    /// since one program usually serves the same names at both. With `paths`, the client can't choose another Host.
    pub fn open_destinations(&self, way: Choice) -> impl Iterator<Item = &'a Destination> + use<'a> {
        let Rule { condition, action, .. } = self.rule(way);
        let is_unconfined = matches!(condition, Condition::Request(_, http) if http.paths.is_empty());
        let of_tls =
            is_unconfined.then(|| self.rule(Choice { rule: way.rule - 1, ..way }).action.destinations());
        action.destinations().iter().chain(of_tls.unwrap_or_default()).filter(|to| to.role != Role::Drained)
    }

    /// The clients of the rule, by any of its matches.
    pub fn audience(&self, way: Choice) -> Rc<Audience> {
        if let Condition::Request(..) = self.rule(way).condition {
            return self.audience(Choice { rule: way.rule - 1, ..way });
        }
        let work_out = || {
            if let Some(entry) = self.rule(way).entry() {
                let named = Vec::from_iter(entry.clients.as_deref());
                return self.audience_among(way, named, self.refused_before_entry(way, entry));
            }
            let named: Option<_> =
                self.rule(way).hello_matches().iter().map(|each| each.clients.as_deref()).collect();
            let refused =
                self.listings(way).map(|listing| self.refused(way, listing)).reduce(|mut all, own| {
                    all.retain(|networks| own.contains(networks));
                    all
                });
            self.audience_among(way, named.unwrap_or_default(), refused.unwrap_or_default())
        };
        self.by_way.borrow_mut().entry(way).or_insert_with(work_out).clone()
    }

    /// The clients of the rule for one of its names.
    pub fn audience_by(&self, way: Choice, listing: Option<ListedName<'a>>) -> Rc<Audience> {
        let Some(listing) = listing else { return self.audience(way) };
        self.audience_among(way, Vec::from_iter(listing.clients), self.refused(way, listing))
    }

    /// The `client` conditions of the rules that refuse a listing before it can come to this rule. They keep
    /// clients from it as its own `deny` would.
    fn refused(&self, way: Choice, listing: ListedName<'_>) -> Vec<&'a Networks> {
        if !self.refuses_by_client {
            return Vec::new();
        }
        let candidates = self.indexes[self.ingress(way)].for_pattern(listing.name, None);
        // A refusal in another route is no bar if another offer, or a narrower name, can settle on this route.
        let is_last =
            self.routing.routes[way.route].rules.last().is_some_and(|it| it.number == self.rule(way).number);
        let is_outranked = (is_last || matches!(listing.name, NamePattern::Exact(_)))
            && candidates.conditional_rules().all(|other| other.route != way.route);
        let is_ahead = |other: Choice| if other.route == way.route { other < way } else { is_outranked };
        let refusals = candidates.conditional_rules();
        let refusals: BTreeSet<_> = refusals
            .filter(|other| self.rule(*other).action.target == ActionTarget::Refuse && is_ahead(*other))
            .collect();
        let wins = |(other, clients): &(Choice, &Networks)| {
            ListedName { clients: Some(clients), ..listing }.taker_among(&candidates) == Some(*other)
        };
        let named =
            refusals.into_iter().flat_map(|other| self.client_conditions(other).map(move |it| (other, it)));
        named.filter(wins).map(|(_, clients)| clients).collect()
    }

    /// As [`Self::refused`], for an entry of `nonTls`.
    fn refused_before_entry(&self, way: Choice, entry: &OtherMatch) -> Vec<&'a Networks> {
        let earlier = self.routing.routes[way.route].rules[..way.rule].iter();
        let refusals =
            earlier.filter(|rule| rule.action.target == ActionTarget::Refuse).filter_map(Rule::entry);
        let barring = refusals.filter(|refusal| refusal.keeps_its_clients_from(entry));
        barring.filter_map(|refusal| refusal.clients.as_deref()).collect()
    }

    fn client_conditions(&self, way: Choice) -> impl Iterator<Item = &'a Networks> + use<'a> {
        self.rule(way).hello_matches().iter().filter_map(|each| each.clients.as_deref())
    }

    fn audience_among(
        &self,
        way: Choice,
        named: Vec<&'a Networks>,
        refused: Vec<&'a Networks>,
    ) -> Rc<Audience> {
        let action = &self.rule(way).action;
        let section = action.section.as_ref().map(|section| &*section.guards);
        let entrance = (self.ingress(way), section);
        let refusals = || {
            let guards = || section.into_iter().chain([&self.routing.ingresses[entrance.0].guards]);
            let admitted = [
                ClientSet::admitted_by(guards()),
                ClientSet::admitted_by(guards().filter(|guards| guards.allow.is_some())),
            ];
            admitted.map(|clients| ClientSet::everyone().without(&clients).into())
        };
        let own =
            if action.target == ActionTarget::Refuse { Some(&*CLOSED) } else { action.guards.as_deref() };
        let audience = |Gate { named, refused, .. }: &Gate<'a>| {
            let [refused_before, unwelcome] =
                self.refusals.borrow_mut().entry(entrance).or_insert_with(refusals).clone();
            let any_of =
                |all: &[&Networks]| all.iter().copied().map(ClientSet::allowed_by).reduce(|a, b| a.union(&b));
            let admitted = ClientSet::admitted_by(own).without(&any_of(refused).unwrap_or_default());
            let by_rule = any_of(named).map(|named| admitted.intersection(&named)).unwrap_or(admitted);
            Rc::new(Audience { welcome: by_rule.without(&unwelcome).into(), by_rule, refused_before })
        };
        self.audiences
            .borrow_mut()
            .entry(Gate { entrance, guards: own, named, refused })
            .or_insert_with_key(audience)
            .clone()
    }
}

impl ListedName<'_> {
    fn taker_among(self, candidates: &Candidates<'_>) -> Option<Choice> {
        candidates.choose(self.alpn.map(|id| &**id), Client::of(self.clients))
    }
}

/// The field that a rule other than one for hellos is written as.
pub fn field_of(Rule { condition, action, .. }: &Rule) -> &'static str {
    match condition {
        Condition::Request(..) if action.destinations().iter().all(|to| to.http_port.is_some()) => "httpPort",
        Condition::Request(..) => "http",
        Condition::OtherProtocol(_) => "nonTls",
        Condition::Always => "forward",
        Condition::Hello(_) => "rules",
    }
}

/// An endpoint in the form in which endpoints compare: a host and a port, or a Service and a port.
pub type ServerKey = Rc<str>;

/// Tells one set of servers from another without listing it.
pub type PoolId<'a> = (&'a ObjectId, Option<u16>, Option<u16>);

pub fn pool_id(to: &Destination) -> PoolId<'_> {
    (&to.backend.id, to.port, to.http_port)
}

/// The servers that a destination dials. Those of a backend by name are judged at each dial instead.
pub fn servers(to: &Destination, endpoints: &Endpoints) -> Vec<ServerKey> {
    let id = &to.backend.id;
    if id.kind() == Kind::Service {
        // Several ports of a Service may lead to one port of its Pods, and `httpPort` is such a port too.
        let service = id.full_name().rsplit_once(':').map(|(service, _)| service);
        let port = Some(to.http_port.unwrap_or(to.backend.default_port)).filter(|port| *port != 0);
        let of_pods = port
            .zip(service)
            .map(|(port, service)| format!("the target port {port} of the Service {service}"));
        let whole = to.http_port.is_none().then(|| format!("the Service {id}"));
        return of_pods.into_iter().chain(whole).map(ServerKey::from).collect();
    }
    let mut servers = Vec::new();
    for target in to.targets(&endpoints.of(id)) {
        let port = to.http_port.unwrap_or(target.port);
        servers
            .extend(spellings(&target.host).into_iter().map(|host| Target { host, port }.to_string().into()));
    }
    servers
}

/// One spelling for each address that a host certainly stands for.
fn spellings(host: &Host) -> Vec<Host> {
    let loopback: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    match host {
        Host::Ip(ip) if ip.is_unspecified() => vec![Host::Ip(loopback[usize::from(ip.is_ipv6())])],
        // The zone is dropped, since one interface can be written by its name or by its number.
        Host::Scoped(scoped) => vec![Host::Ip(scoped.ip.into())],
        Host::Name(name) => match name.trim_end_matches('.') {
            "localhost" => loopback.map(Host::Ip).into(),
            name => vec![Host::Name(name.into())],
        },
        Host::Template(_) => Vec::new(),
        other => vec![other.clone()],
    }
}
