//! The ways into a routing: which rules can win, whom they admit, and which servers they lead to.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use crate::model::{
    Action, ClientSet, Condition, Destination, Endpoints, Guards, Host, Ingress, Kind, ListenProtocol,
    NamePattern, ObjectId, Role, Routing, Rule, Target,
};
use crate::protocol::{AlpnList, Hello};
use crate::route::{Choice, Index};

pub struct Ways<'a> {
    pub routing: &'a Routing,
    indexes: Vec<Index>,
    /// Many rules have the same guards, and an ingress's lists may be long.
    audiences: RefCell<HashMap<Gate<'a>, Rc<Audience>>>,
    /// Whom each entrance refuses: in all, and leaving blocklists aside.
    refusals: RefCell<HashMap<OuterGuards<'a>, [Rc<ClientSet>; 2]>>,
}

/// What a client passes before a rule: the place of an ingress, and the guards of a section.
type OuterGuards<'a> = (usize, Option<&'a Guards>);

/// An entrance, and the guards of a rule behind it.
type Gate<'a> = (OuterGuards<'a>, Option<&'a Guards>);

/// The clients of a rule.
pub struct Audience {
    by_rule: ClientSet,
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
}

/// Whether any name is kept from any client.
pub fn has_guards(routing: &Routing) -> bool {
    routing.ingresses.iter().any(|ingress| ingress.guards.allow.is_some())
        || routing.rule_actions().filter_map(Action::effective_guards).any(|guards| guards.is_restricted())
}

impl<'a> Ways<'a> {
    pub fn new(routing: &'a Routing) -> Self {
        let indexes = Index::build(routing);
        Self { routing, indexes, audiences: RefCell::default(), refusals: RefCell::default() }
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

    pub fn listings(&self, way: Choice) -> impl Iterator<Item = ListedName<'a>> + use<'a> {
        let pairs = self.rule(way).hello_matches().iter().flat_map(|condition| condition.pairs());
        pairs.map(|(name, alpn)| ListedName { name, alpn })
    }

    /// The rule that takes a listing on an ingress. A hello with no other id, and with no name that a narrower pattern
    /// has, meets the fewest rivals. So a rule that doesn't get this hello gets none by this listing.
    pub fn taker(&self, ingress: usize, listing: ListedName<'_>) -> Option<Choice> {
        self.lookup(ingress, listing.name, listing.alpn)
    }

    /// Every rule, on any ingress, that takes the name for some ALPN offer. One id settles the route and another may
    /// pick its rule, so pairs of ids are enough.
    pub fn takers(&self, name: &NamePattern) -> Vec<Choice> {
        let mut takers = Vec::new();
        for (ingress, index) in self.indexes.iter().enumerate() {
            let ids = index.alpn_ids(name.example().as_ref());
            takers.extend(self.lookup(ingress, name, None));
            for (at, first) in ids.iter().enumerate() {
                let pairs = ids.iter().skip(at).map(|second| [first, second]);
                takers.extend(pairs.filter_map(|pair| self.lookup(ingress, name, pair)));
            }
        }
        takers
    }

    /// Whether any client can come by this rule.
    pub fn is_live(&self, way: Choice) -> bool {
        let ingress = self.ingress(way);
        match self.rule(way).condition {
            Condition::Hello(_) => {
                self.listings(way).any(|listing| self.taker(ingress, listing) == Some(way))
            }
            Condition::Request(_) => {
                self.routing.ingresses[ingress].takes(ListenProtocol::Http)
                    && self.is_live(Choice { rule: way.rule - 1, ..way })
            }
            Condition::OtherProtocol => true,
        }
    }

    /// The destinations that it gives new connections to.
    pub fn open_destinations(&self, way: Choice) -> impl Iterator<Item = &'a Destination> + use<'a> {
        self.rule(way).action.destinations().iter().filter(|to| to.role != Role::Drained)
    }

    pub fn audience(&self, way: Choice) -> Rc<Audience> {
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
        let audience = || {
            let [refused_before, unwelcome] =
                self.refusals.borrow_mut().entry(entrance).or_insert_with(refusals).clone();
            let by_rule = ClientSet::admitted_by(action.guards.as_deref());
            Rc::new(Audience { welcome: by_rule.without(&unwelcome).into(), by_rule, refused_before })
        };
        let gate = (entrance, action.guards.as_deref());
        self.audiences.borrow_mut().entry(gate).or_insert_with(audience).clone()
    }

    fn lookup<'i>(
        &self,
        ingress: usize,
        name: &NamePattern,
        alpn: impl IntoIterator<Item = &'i Arc<str>>,
    ) -> Option<Choice> {
        let alpn = AlpnList::from_ids(alpn.into_iter().map(|id| id.as_bytes()));
        self.indexes[ingress].lookup(&Hello { name: name.example(), alpn }).ok()
    }
}

/// An endpoint in the form in which endpoints compare: a host and a port, or a Service and a port.
pub type ServerKey = Rc<str>;

/// Tells one set of servers from another without listing it.
pub type PoolId<'a> = (&'a ObjectId, Option<u16>, Option<u16>);

pub fn pool_id(to: &Destination) -> PoolId<'_> {
    (&to.backend.id, to.port, to.http_port)
}

/// The servers that a client can talk to by a destination. Plain HTTP counts as a way to the TLS port too, since one
/// program usually serves the same names at both.
pub fn servers(to: &Destination, endpoints: &Endpoints) -> Vec<ServerKey> {
    let id = &to.backend.id;
    if id.kind() == Kind::Service {
        // Several ports of a Service may lead to one port of its Pods, and `httpPort` is such a port too.
        let service = id.full_name().rsplit_once(':').map(|(service, _)| service);
        let ports = to.http_port.into_iter().chain([to.backend.default_port]).filter(|port| *port != 0);
        let of_pods =
            ports.filter_map(|port| Some(format!("the target port {port} of the Service {}", service?)));
        return of_pods.chain([format!("the Service {id}")]).map(ServerKey::from).collect();
    }
    let mut servers = Vec::new();
    for target in to.targets(&endpoints.of(id)) {
        for host in spellings(&target.host) {
            let ports = to.http_port.into_iter().chain([target.port]);
            servers.extend(ports.map(|port| Target { host: host.clone(), port }.to_string().into()));
        }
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
        other => vec![other.clone()],
    }
}

/// The names that `wanted` would keep from more clients. It is taken as it is written, even where another rule would
/// take a guarded rule's names.
pub fn narrowed_names(served: &Routing, wanted: &Routing) -> BTreeSet<String> {
    let places: HashMap<_, _> = served.ingresses.iter().map(|ingress| &ingress.id).zip(0..).collect();
    let place = |ingress: &Ingress| places.get(&ingress.id).copied();
    let unchanged = |ingress: &Ingress| {
        place(ingress).filter(|at: &usize| served.ingresses[*at].guards == ingress.guards)
    };
    let unchanged: Vec<_> = wanted.ingresses.iter().map(unchanged).collect();
    let served = Ways::new(served);
    let wanted = Ways::new(wanted);

    // For each listing: the rules that are to have it, and the ingresses being served that have it or are to have it.
    let mut listings = HashMap::<ListedName<'_>, (Vec<Choice>, Vec<usize>)>::default();
    for way in wanted.all() {
        for listing in wanted.listings(way) {
            let (ways, ingresses) = listings.entry(listing).or_default();
            ways.push(way);
            ingresses.extend(place(&wanted.routing.ingresses[wanted.ingress(way)]));
        }
    }
    for way in served.all() {
        for listing in served.listings(way) {
            listings.entry(listing).and_modify(|(_, ingresses)| ingresses.push(served.ingress(way)));
        }
    }
    listings.retain(|listing, (ways, ingresses)| {
        let is_narrowed = |taker: Choice| {
            let is_alike = |way: &Choice| {
                unchanged[wanted.ingress(*way)] == Some(served.ingress(taker))
                    && wanted.rule(*way).action.guards == served.rule(taker).action.guards
            };
            if ways.iter().any(is_alike) {
                return false;
            }
            let admitted = ways.iter().map(|way| wanted.audience(*way).admitted());
            let admitted = admitted.fold(ClientSet::default(), |all, some| all.union(&some));
            served.audience(taker).first_outside(&admitted).is_some()
        };
        ingresses.iter().filter_map(|ingress| served.taker(*ingress, *listing)).any(is_narrowed)
    });
    listings.into_keys().map(|listing| listing.name.to_string()).collect()
}
