//! Turns a resolved configuration into the least that has to change.

use std::sync::Arc;

use super::resolve::Resolved;
use crate::model::Endpoints;
use crate::route::Table;
use crate::telemetry::Stats;
use crate::upstream::Upstreams;

pub enum Compiled {
    Table(Box<Table>),
    /// The table being served stays, and its pools get these.
    Endpoints(Arc<Endpoints>),
}

pub fn compile(
    resolved: &mut Resolved,
    served: &Table,
    upstreams: &Upstreams,
    stats: &Stats,
    workers: usize,
) -> Compiled {
    let routing = &mut resolved.history.routing;
    let endpoints = resolved.endpoints.clone();
    if *routing == served.routing {
        // One copy is enough.
        *routing = served.routing.clone();
        return Compiled::Endpoints(endpoints);
    }
    let pools = upstreams.pools_for(routing, endpoints);
    Compiled::Table(Box::new(served.succeeded_by(routing.clone(), &pools, stats, workers)))
}
