//! The endpoints in `/status`: which of them a search finds, and which need attention first.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::Serialize;

use crate::admin::search::{Fit, Search};
use crate::controller::Gateway;
use crate::dataplane::Leftover;
use crate::model::{Address, Destination, Host, Route, Target};
use crate::upstream::{Endpoint, EndpointState, Pool};
use crate::view::EndpointView;

const REMOVED: &str = "removed";

#[derive(Serialize)]
pub struct EndpointRow {
    #[serde(flatten)]
    view: EndpointView,
    /// The name that the address was looked up by.
    #[serde(skip_serializing_if = "Option::is_none")]
    written: Option<String>,
    /// How well the address fits the search, as it is dialled or as it is written.
    #[serde(skip)]
    address_fit: Option<Fit>,
}

/// Every endpoint, and what a search makes of it.
pub struct SearchedEndpoints<'a> {
    search: &'a Search,
    /// Those of every pool, and then those that only have connections: removed ones, and those that names have led to.
    rows: Vec<EndpointRow>,
    /// The best fit among the addresses of a backend, at a destination's own port if it has one.
    by_destination: HashMap<(Arc<str>, Option<u16>), Fit>,
    /// Only a search with text needs these.
    leftovers: Vec<Leftover>,
    /// The routes that still have connections to a removed endpoint that the search finds.
    former_routes: HashSet<Box<str>>,
}

impl<'a> SearchedEndpoints<'a> {
    pub fn new(gateway: &Gateway, search: &'a Search) -> Self {
        let mut rows = Vec::new();
        let mut by_destination = HashMap::default();
        for pool in gateway.upstreams.pools() {
            let of_pool = rows_of_pool(&pool, search);
            if let Some(fit) = of_pool.iter().filter_map(|row| row.address_fit).max() {
                let best =
                    by_destination.entry((pool.spec.backend.label.clone(), pool.spec.port)).or_insert(fit);
                *best = fit.max(*best);
            }
            rows.extend(of_pool);
        }

        // One address can be in the pools of several ports.
        let mut seen = HashSet::default();
        rows.retain(|row| seen.insert(row.key()));

        let mut removed = gateway.upstreams.endpoints_in_use();
        removed.retain(|endpoint| seen.insert(key(&endpoint.backend.name, &endpoint.addr)));
        let needs_leftovers = !search.is_empty() && !removed.is_empty();
        let leftovers = if needs_leftovers { gateway.dataplane.leftovers(&removed) } else { Vec::new() };
        let removed = removed_rows(&removed, search);
        let found =
            HashSet::from_iter(removed.iter().filter(|row| row.fit(search).is_some()).map(EndpointRow::key));
        let on_found =
            leftovers.iter().filter(|leftover| found.contains(&key(&leftover.backend, &leftover.address)));
        let former_routes = on_found.map(|leftover| leftover.route.clone()).collect();

        rows.extend(removed);
        Self { search, rows, by_destination, leftovers, former_routes }
    }

    pub fn count(&self) -> usize {
        self.rows.len()
    }

    /// How well a route fits the search for having this destination.
    pub fn fit_of(&self, to: &Destination) -> Option<Fit> {
        let of_address = self.by_destination.get(&(to.backend.label.clone(), to.port)).copied();
        let fit = self.search.name(&to.backend.label).max(of_address)?;
        Some(if fit > Fit::Part { Fit::Backend } else { Fit::Part })
    }

    /// Whether the route still has connections to a removed endpoint that the search finds.
    pub fn is_former_route(&self, route: &Route) -> bool {
        self.former_routes.contains(&*route.label)
    }

    /// The endpoints that the search finds, those that the `related` routes lead to, and the removed ones that have
    /// connections of those routes, or of a route or a host that the search finds and that may be gone too.
    pub fn found<'r>(self, related: impl Iterator<Item = &'r Route>) -> Vec<(Fit, EndpointRow)> {
        let Self { search, rows, leftovers, .. } = self;
        let mut routes = HashSet::default();
        let mut backends = HashSet::default();
        for route in related.filter(|_| !search.is_empty()) {
            routes.insert(&*route.label);
            let destinations = route.rules.iter().flat_map(|rule| rule.action.destinations());
            backends.extend(destinations.map(|to| &*to.backend.label));
        }
        let wanted = leftovers.iter().filter(|Leftover { route, sni, .. }| {
            routes.contains(&**route)
                || search.name(route).is_some()
                || sni.as_ref().is_some_and(|name| search.hostname(name).is_some())
        });
        let held = HashSet::from_iter(wanted.map(|leftover| key(&leftover.backend, &leftover.address)));
        let is_related =
            |row: &EndpointRow| backends.contains(&*row.view.deployment_config) || held.contains(&row.key());
        let fit = |row: &EndpointRow| row.fit(search).or_else(|| is_related(row).then_some(Fit::Part));
        rows.into_iter().filter_map(|row| Some((fit(&row)?, row))).collect()
    }
}

/// What an endpoint's state asks of an operator, with the most pressing first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Concern {
    /// It is down, and clients may still be sent to it.
    DownInService,
    /// It is down and gets no client, as is usual for a replica.
    Down,
    /// It still serves, but its latest checks have failed.
    Faltering,
    Unchecked,
    /// It is draining, and has an error.
    DownWhileLeaving,
    /// It is draining or removed, and still has connections.
    Leaving,
    /// It is draining, and has no connection.
    Drained,
    None,
}

impl EndpointRow {
    fn new(view: EndpointView, written: Option<String>, search: &Search) -> Self {
        let address_fit = written.iter().chain([&view.address]).filter_map(|text| search.address(text)).max();
        Self { view, written, address_fit }
    }

    /// Sorts the worst first, and then the busiest.
    pub fn rank(&self) -> impl Ord + use<> {
        let view = &self.view;
        let is_leaving = view.is(EndpointState::Draining) || view.state == REMOVED;
        let concern = match view.error {
            Some(_) if is_leaving => Concern::DownWhileLeaving,
            None if is_leaving && view.active_connections > 0 => Concern::Leaving,
            None if is_leaving => Concern::Drained,
            _ if view.is(EndpointState::Unchecked) => Concern::Unchecked,
            _ if !view.is_in_service() => Concern::Down,
            _ if !view.is_well() => Concern::DownInService,
            Some(_) => Concern::Faltering,
            None => Concern::None,
        };
        (concern, Reverse(view.active_connections))
    }

    fn fit(&self, search: &Search) -> Option<Fit> {
        search.name(&self.view.deployment_config).max(self.address_fit)
    }

    fn key(&self) -> (Arc<str>, String) {
        (self.view.deployment_config.clone(), self.view.address.clone())
    }
}

fn key(backend: &Arc<str>, address: &Address) -> (Arc<str>, String) {
    (backend.clone(), address.to_string())
}

fn rows_of_pool(pool: &Pool, search: &Search) -> Vec<EndpointRow> {
    let members = pool.members.load();
    let mut names = HashMap::from_iter(members.list.iter().filter_map(|member| {
        let host = Some(&members.written[member.origin].host).filter(|host| host.is_looked_up())?;
        Some((member.endpoint.addr.to_string(), with_port(host.clone(), &member.endpoint)))
    }));
    let row = |(view, _): (EndpointView, bool)| {
        let written = names.remove(&view.address);
        EndpointRow::new(view, written, search)
    };
    EndpointView::of_pool(pool, None).into_iter().map(row).collect()
}

fn removed_rows(removed: &[Arc<Endpoint>], search: &Search) -> Vec<EndpointRow> {
    let mut rows = Vec::from_iter(removed.iter().map(|endpoint| {
        let written = endpoint.name().map(|host| with_port(host, endpoint));
        let view = match endpoint.is_by_name {
            true => EndpointView::of_name(endpoint),
            false => EndpointView::of_address(endpoint, REMOVED, None),
        };
        EndpointRow::new(view, written, search)
    }));
    rows.sort_by_cached_key(EndpointRow::key);
    rows
}

fn with_port(host: Host, endpoint: &Endpoint) -> String {
    Target::new(host, endpoint.addr.target().port).to_string()
}
