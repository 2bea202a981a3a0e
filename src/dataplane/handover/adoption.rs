//! Gives connections from the process before this one their places in this one's table, limits and counters.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use socket2::Socket;

use super::saved::{SavedConnection, SavedPhase};
use crate::admission::{Limits, RuleScope};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::quic::SavedSession;
use crate::dataplane::shared::Shared;
use crate::model::{self, Kind, ObjectId};
use crate::route::{Ingress, Table};
use crate::telemetry::{Record, Stats};
use crate::upstream::{EndpointGuard, EndpointsByLabel};

/// A connection that has been received, and is still the old process's.
pub struct Arrival<Saved = SavedConnection> {
    pub saved: Saved,
    pub sockets: Vec<Socket>,
    /// The old process read the connection's clocks at about this time.
    pub at: Instant,
}

#[derive(Default)]
pub struct Arrivals {
    pub connections: Vec<Arrival>,
    pub sessions: Vec<Arrival<SavedSession>>,
}

impl<Saved> Arrival<Saved> {
    /// Gives each of a message's entries the sockets that it says it has.
    pub fn of(
        all: Vec<Saved>,
        sockets: Vec<OwnedFd>,
        count: impl Fn(&Saved) -> usize,
    ) -> io::Result<Vec<Self>> {
        if all.iter().map(&count).sum::<usize>() != sockets.len() {
            return Err(io::Error::other("connections came without their sockets"));
        }
        let mut sockets = sockets.into_iter().map(Socket::from);
        let at = Instant::now();
        Ok(all
            .into_iter()
            .map(|saved| Self { sockets: sockets.by_ref().take(count(&saved)).collect(), saved, at })
            .collect())
    }
}

pub struct Adoption<'a> {
    shared: &'a Shared,
    stats: &'a Stats,
    endpoints: EndpointsByLabel<'a>,
    ingresses: HashMap<Arc<str>, Arc<Ingress>>,
    routes: HashMap<&'a str, &'a RuleScope>,
}

impl<'a> Adoption<'a> {
    pub fn new(
        shared: &'a Shared,
        table: &'a Table,
        stats: &'a Stats,
        endpoints: EndpointsByLabel<'a>,
    ) -> Self {
        let ingresses = table.ingresses.iter().map(|ingress| (ingress.stats.name.clone(), ingress.clone()));
        let actions = table.actions.by_route.iter().filter_map(|rules| rules.first());
        let routes = actions.map(|action| (&*action.route.route, &action.scope)).collect();
        Self { shared, stats, endpoints, ingresses: ingresses.collect(), routes }
    }

    pub fn info(
        &mut self,
        Arrival { saved: SavedConnection { record, server, tcp }, at, .. }: &Arrival,
    ) -> ConnectionInfo {
        let record = &Record::from(record.clone());
        let mut info = ConnectionInfo::resume(record, self.ingress(&record.ingress), *at);
        info.server = server.map(Box::new);
        let is_anonymous = matches!(&tcp.step, SavedPhase::Preread(saved) if saved.is_probe || saved.flight.awaits_proxy_header());
        info.resume_permit(self.shared.process(), is_anonymous);
        // A connection that was dialing gets its route and its endpoint when it is routed again.
        if !matches!(tcp.step, SavedPhase::Dialing(_)) {
            self.place(&mut info, record, true);
        }
        info
    }

    pub fn session_info(&mut self, Arrival { saved, at, .. }: &Arrival<SavedSession>) -> ConnectionInfo {
        let record = &Record::from(saved.record.clone());
        let mut info = ConnectionInfo::resume(record, self.ingress(&record.ingress), *at);
        if saved.is_confirmed() {
            info.resume_permit(self.shared.process(), false);
        }
        self.place(&mut info, record, saved.is_confirmed());
        info
    }

    fn place(&mut self, info: &mut ConnectionInfo, record: &Record, has_permit: bool) {
        if let Some((route, rule)) = record.route.as_deref().zip(record.rule) {
            let scope = self.routes.get(route).copied().filter(|_| has_permit);
            info.resume_route(self.stats.route_labelled(&record.ingress, route), rule, scope);
        }
        if let Some((backend, addr)) = record.deployment_config.as_deref().zip(record.endpoint.as_ref()) {
            info.endpoint = Some(EndpointGuard::new(self.endpoints.get(backend, addr)));
        }
    }

    /// A connection outlives its ingress, so an ingress that is gone gets a stand-in, which has no address and no route.
    fn ingress(&mut self, label: &Arc<str>) -> Arc<Ingress> {
        let stand_in = || {
            let id = ObjectId::unscoped(Kind::PublicIngress, label);
            let stats = self.stats.ingress_labelled(label);
            let limits = Arc::new(Limits::new(self.shared.wakers.len()));
            Arc::new(Ingress { settings: model::Ingress::public(id, Vec::new()), stats, limits })
        };
        self.ingresses.entry(label.clone()).or_insert_with(stand_in).clone()
    }
}
