//! The compiled configuration that workers route by.

use std::sync::Arc;
use std::time::Duration;

use socket2::Socket;

use crate::address::{ListenAddr, unmapped};
use crate::hello::Hello;
use crate::model::{self, Identity, Model};
use crate::route::{Index, Miss};
use crate::telemetry::{IngressStats, RouteStats, Stats};
use crate::upstream::{Pools, Share};

#[derive(Default)]
pub struct Table {
    /// These three follow the order of the model.
    ingresses: Vec<Arc<Ingress>>,
    indexes: Vec<Index>,
    actions: Vec<Box<[Arc<Action>]>>,
}

/// An ingress apart from its routes, which a connection may hold without holding the table.
pub struct Ingress {
    pub settings: model::Ingress,
    pub stats: Arc<IngressStats>,
}

/// What a rule does, likewise.
pub struct Action {
    pub route: Arc<RouteStats>,
    pub idle_timeout: Duration,
    pub shares: Box<[Share]>,
}

impl Table {
    pub fn compile(model: Model, pools: &Pools, stats: &Stats) -> Self {
        let ingress = |settings: &model::Ingress| {
            Arc::new(Ingress { settings: settings.clone(), stats: stats.ingress(&settings.id) })
        };
        let actions = model.routes.iter().map(|route| {
            let stats = stats.route(&model.ingresses[route.ingress].id, &route.id);
            let action = |rule: &model::Rule| Action {
                route: stats.clone(),
                idle_timeout: rule.idle_timeout,
                shares: pools.shares(&rule.destinations),
            };
            route.rules.iter().map(action).map(Arc::new).collect()
        });
        Self {
            ingresses: model.ingresses.iter().map(ingress).collect(),
            indexes: Index::build(&model),
            actions: actions.collect(),
        }
    }

    /// The ingress that serves a socket accepted on `listener`, with its place in the model.
    pub fn ingress_of(&self, socket: &Socket, listener: ListenAddr) -> Option<(usize, &Arc<Ingress>)> {
        let covering =
            |addr| self.find_ingress(|ingress| ingress.listen.iter().any(|listen| listen.covers(addr)));
        // A listener that has outlived a move to narrower addresses is served only in part.
        covering(listener)
            .or_else(|| covering(ListenAddr::One(unmapped(socket.local_addr().ok()?.as_socket()?))))
    }

    pub fn ingress_named(&self, id: &Identity) -> Option<(usize, &Arc<Ingress>)> {
        self.find_ingress(|ingress| ingress.id == *id)
    }

    fn find_ingress(&self, wanted: impl Fn(&model::Ingress) -> bool) -> Option<(usize, &Arc<Ingress>)> {
        self.ingresses.iter().enumerate().find(|(_, ingress)| wanted(&ingress.settings))
    }

    pub fn route(&self, ingress: usize, hello: &Hello) -> Result<&Arc<Action>, Miss> {
        let choice = self.indexes[ingress].lookup(hello)?;
        Ok(&self.actions[choice.route][choice.rule])
    }
}
