//! The connections that are still open on removed endpoints. Only they know which route led there.

use std::sync::Arc;

use foldhash::HashSet;

use super::filter::Filter;
use super::running::Dataplane;
use crate::model::{Address, Hostname};
use crate::upstream::Endpoint;

/// One or more open connections to an endpoint that the configuration no longer has.
pub struct Leftover {
    pub route: Box<str>,
    pub sni: Option<Hostname>,
    pub backend: Arc<str>,
    pub address: Address,
}

impl Dataplane {
    /// The connections to the `removed` endpoints. Each worker looks at all of its connections for this.
    pub fn leftovers(&self, removed: &[Arc<Endpoint>]) -> Vec<Leftover> {
        let identity = |endpoint: &Arc<Endpoint>| Arc::as_ptr(endpoint).addr();
        let removed = Arc::new(HashSet::from_iter(removed.iter().map(identity)));
        let lists = self.workers.ask(move |worker| {
            let every = Filter::default();
            let distinct = HashSet::from_iter(worker.matching(&every).filter_map(|info| {
                let endpoint =
                    info.endpoint.as_ref().filter(|endpoint| removed.contains(&identity(endpoint)))?;
                Some((info.route_name()?, &info.hello.name, &endpoint.backend.name, &endpoint.addr))
            }));
            Vec::from_iter(distinct.into_iter().map(|(route, sni, backend, address)| Leftover {
                route: route.into(),
                sni: sni.clone(),
                backend: backend.clone(),
                address: address.clone(),
            }))
        });
        lists.into_iter().flatten().collect()
    }
}
