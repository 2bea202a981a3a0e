//! Who reaches each name and each endpoint on one side of a diff.

use std::cell::RefCell;
use std::ptr;
use std::rc::Rc;

use foldhash::HashMap;

use super::names::{IndexedView, Landing};
use crate::model::{ClientSet, HostPort, Networks, Target};
use crate::view::objects::{ActionView, BackendView, DestinationView, GuardsView, Traffic};

/// A name, and the clients whom it lets through to some endpoint.
type Entrance<'a> = (Traffic<'a>, Rc<ClientSet>);

type GateKey = ([*const GuardsView; 2], Option<*const Networks>);

/// Which clients reach each name and each endpoint of a view.
#[derive(Default)]
pub struct Access<'a> {
    pub backends: HashMap<&'a str, &'a BackendView>,
    /// Where each name lands, on every ingress that lists it and for every ALPN id.
    pub landings: HashMap<Traffic<'a>, Vec<Landing<'a>>>,
    /// For each endpoint, one name for each set of clients.
    entrances: HashMap<String, Vec<Entrance<'a>>>,
    /// Keyed by the guards of an ingress and of a rule, and by a match's `client`. Thousands of names may share a list of thousands of networks.
    known: RefCell<HashMap<GateKey, Rc<ClientSet>>>,
}

/// Only declared endpoints can be compared with another backend's.
#[derive(Clone, Copy, PartialEq)]
pub enum BackendKind {
    Declared,
    ByName,
}

/// One way from a rule to an endpoint.
pub struct Exit<'a> {
    pub destination: &'a DestinationView,
    pub backend: &'a BackendView,
    pub is_http: bool,
    pub endpoint: String,
}

impl<'a> Access<'a> {
    pub fn new(side: &IndexedView<'a>) -> Self {
        let backends = side.view.backends.iter().map(|backend| (&*backend.name, backend)).collect();
        let mut access = Self { backends, ..Self::default() };
        // A name that leads to one backend from several ingresses has the clients of all of them.
        let mut clients_of = HashMap::<_, Rc<ClientSet>>::default();
        let mut in_order = Vec::new();
        for landing in side.landings(|_| true) {
            access.landings.entry(landing.traffic).or_default().push(landing);
            let clients = access.clients(&landing);
            for (to, port, _) in ports(&landing.rule.action) {
                let key = (&*to.deployment_config, port, landing.traffic);
                let all = clients_of.entry(key).or_insert(clients.clone());
                if *all != clients {
                    *all = all.union(&clients).into();
                }
                in_order.push(key);
            }
        }
        let mut seen = HashMap::<_, Vec<_>>::default();
        for key @ (backend, port, name) in in_order {
            let clients = &clients_of[&key];
            let sets = seen.entry((backend, port)).or_default();
            if !sets.contains(clients) {
                sets.push(clients.clone());
                let declared = access.backend(backend, BackendKind::Declared);
                for endpoint in declared.into_iter().flat_map(|backend| spellings(backend, port)) {
                    access.entrances.entry(endpoint).or_default().push((name, clients.clone()));
                }
            }
        }
        access
    }

    /// The clients whom the ingress, the rule and its match admit.
    pub fn clients(&self, Landing { ingress, rule, clients, .. }: &Landing<'_>) -> Rc<ClientSet> {
        let own =
            Some(&rule.action.guards).filter(|guards| guards.allow.is_some() || !guards.deny.is_empty());
        let guards = [&ingress.guards, own.unwrap_or(&ingress.guards)];
        let admitted = || {
            let admitted = ClientSet::admitted_by(&guards.map(GuardsView::address_filter));
            clients
                .map(|named| admitted.intersection(&ClientSet::allowed_by(named)))
                .unwrap_or(admitted)
                .into()
        };
        self.known
            .borrow_mut()
            .entry((guards.map(ptr::from_ref), clients.map(ptr::from_ref)))
            .or_insert_with(admitted)
            .clone()
    }

    /// The clients whom the ingress, the rule and any of its matches admit.
    pub fn clients_of_rule(&self, landing: &Landing<'_>) -> Rc<ClientSet> {
        let named: Option<Vec<_>> = landing.rule.matches.iter().map(|each| each.client.as_deref()).collect();
        let each = named
            .into_iter()
            .flatten()
            .map(|named| self.clients(&Landing { clients: Some(named), ..*landing }));
        each.reduce(|all, more| all.union(&more).into())
            .unwrap_or_else(|| self.clients(&Landing { clients: landing.rule.entry_clients(), ..*landing }))
    }

    pub fn entrances(&self, endpoint: &str) -> &[Entrance<'a>] {
        self.entrances.get(endpoint).map_or(&[], Vec::as_slice)
    }

    /// Where the rule sends new connections, given this view's backends.
    pub fn exits(&self, landing: &Landing<'a>, kind: BackendKind) -> impl Iterator<Item = Exit<'a>> {
        let open = ports(&landing.rule.action).filter(|(to, ..)| !to.drain);
        let exits = open.filter_map(move |(destination, port, is_http)| {
            let backend = self.backend(&destination.deployment_config, kind)?;
            let endpoints = spellings(backend, port).into_iter();
            Some(endpoints.map(move |endpoint| Exit { destination, backend, is_http, endpoint }))
        });
        exits.flatten()
    }

    pub fn backend(&self, name: &str, kind: BackendKind) -> Option<&'a BackendView> {
        let backend = *self.backends.get(name)?;
        (backend.lookups.reach.is_some() == (kind == BackendKind::ByName)).then_some(backend)
    }
}

/// A backend's endpoints, each spelt in the one way in which endpoints compare.
pub fn spellings(backend: &BackendView, port: Option<u16>) -> Vec<String> {
    let spell = |written: HostPort| {
        let port = port.or(written.port).unwrap_or(backend.default_port);
        Target { host: written.host, port }.to_string().replace(".:", ":")
    };
    backend.endpoints.iter().filter_map(|text| HostPort::parse_endpoint(text).ok()).map(spell).collect()
}

/// Each destination with the port that replaces its endpoints', and whether that is for plain HTTP. Without `paths`,
/// plain HTTP counts as a way to the TLS port too, since one server mostly has both.
pub fn ports(action: &ActionView) -> impl Iterator<Item = (&DestinationView, Option<u16>, bool)> {
    let is_unconfined = action.http.as_ref().map_or(action.http_port.is_some(), |http| http.paths.is_empty());
    let own = action.destinations.iter().flat_map(move |to| {
        let ways = [
            Some((to.port, false)),
            is_unconfined.then_some((to.port, true)),
            action.http_port.map(|port| (Some(port), true)),
        ];
        ways.into_iter().flatten().map(move |(port, is_http)| (to, port, is_http))
    });
    own.chain(action.http.iter().flat_map(|http| &http.destinations).map(|to| (to, to.port, true)))
}
