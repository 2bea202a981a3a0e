//! Which clients reach each name and each endpoint of a view.

use std::cell::RefCell;

use std::ptr;
use std::rc::Rc;

use foldhash::HashMap;

use super::landing::{IndexedView, Landing, Traffic};
use crate::model::ClientSet;
use crate::model::address::{HostPort, Target};
use crate::view::objects::{BackendView, DestinationView, GuardsView};

/// A name, and the clients whom it lets through to some endpoint.
type Entrance<'a> = (Traffic<'a>, Rc<ClientSet>);

pub struct Reach<'a> {
    pub backends: HashMap<&'a str, &'a BackendView>,
    /// Where each name lands, on every ingress that lists it and for every ALPN id.
    pub landings: HashMap<Traffic<'a>, Vec<Landing<'a>>>,
    /// For each endpoint, one name for each set of clients.
    entrances: HashMap<String, Vec<Entrance<'a>>>,
    /// Keyed by the guards of an ingress and of a rule. Thousands of names may share a list of thousands of networks.
    known: RefCell<HashMap<[*const GuardsView; 2], Rc<ClientSet>>>,
}

/// One way from a rule to an endpoint.
pub struct Exit<'a> {
    pub destination: &'a DestinationView,
    pub is_http: bool,
    pub endpoint: String,
}

impl<'a> Reach<'a> {
    pub fn new(side: &IndexedView<'a>) -> Self {
        let mut reach = Self {
            backends: side.view.backends.iter().map(|backend| (&*backend.name, backend)).collect(),
            landings: HashMap::default(),
            entrances: HashMap::default(),
            known: RefCell::default(),
        };
        // A name that leads to one backend from several ingresses has the clients of all of them.
        let mut clients_of = HashMap::<_, Rc<ClientSet>>::default();
        let mut in_order = Vec::new();
        for landing in side.landings(|_| true) {
            reach.landings.entry(landing.traffic).or_default().push(landing);
            let clients = reach.clients(&landing);
            for (to, port, _) in ports(&landing) {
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
                for endpoint in reach.endpoints(backend, port) {
                    reach.entrances.entry(endpoint).or_default().push((name, clients.clone()));
                }
            }
        }
        reach
    }

    /// The clients whom the ingress and the rule admit.
    pub fn clients(&self, Landing { ingress, rule, .. }: &Landing<'_>) -> Rc<ClientSet> {
        let own =
            Some(&rule.action.guards).filter(|guards| guards.allow.is_some() || !guards.deny.is_empty());
        let guards = [&ingress.guards, own.unwrap_or(&ingress.guards)];
        let admitted = || ClientSet::admitted_by(&guards.map(GuardsView::address_filter)).into();
        self.known.borrow_mut().entry(guards.map(ptr::from_ref)).or_insert_with(admitted).clone()
    }

    pub fn entrances(&self, endpoint: &str) -> &[Entrance<'a>] {
        self.entrances.get(endpoint).map_or(&[], Vec::as_slice)
    }

    /// Where the rule sends new connections, given this view's backends.
    pub fn exits(&self, landing: &Landing<'a>) -> impl Iterator<Item = Exit<'a>> {
        ports(landing).filter(|(to, ..)| !to.drain).flat_map(|(destination, port, is_http)| {
            let endpoints = self.endpoints(&destination.deployment_config, port).into_iter();
            endpoints.map(move |endpoint| Exit { destination, is_http, endpoint })
        })
    }

    /// A backend's endpoints, each spelt in the one way in which endpoints compare.
    fn endpoints(&self, backend: &str, port: Option<u16>) -> Vec<String> {
        let Some(backend) = self.backends.get(backend) else { return Vec::new() };
        let spell = |written: HostPort| {
            let port = port.or(written.port).unwrap_or(backend.default_port);
            Target { host: written.host, port }.to_string().replace(".:", ":")
        };
        backend.endpoints.iter().filter_map(|text| text.parse().ok()).map(spell).collect()
    }
}

/// Each destination with the port that replaces its endpoints', and whether that is for plain HTTP. Plain HTTP counts
/// as a way to the TLS port too, since one server mostly has both.
fn ports<'a>(
    landing: &Landing<'a>,
) -> impl Iterator<Item = (&'a DestinationView, Option<u16>, bool)> + use<'a> {
    let action = &landing.rule.action;
    action.destinations.iter().flat_map(|to| {
        let http = action.http_port.map(|port| [(to, to.port, true), (to, Some(port), true)]);
        [(to, to.port, false)].into_iter().chain(http.into_iter().flatten())
    })
}
