//! A configuration by labels and in the manifests' words, so that two can be compared across processes.
//!
//! Each conversion takes its model apart field by field, so a new field can't be left out of a diff unnoticed.

mod backend;
mod domain;
mod ingress;
mod route;
mod words;

use serde::{Deserialize, Serialize, Serializer};

pub use self::backend::Backend;
pub use self::domain::Domain;
pub use self::ingress::{Guards, Ingress};
pub use self::route::{Destination, Route, Rule};
use crate::model::{self, Claim, Endpoints, Routing};

/// All that a load comes to.
#[derive(Clone, Copy)]
pub struct Loaded<'a> {
    pub routing: &'a Routing,
    pub endpoints: &'a Endpoints,
    pub domains: &'a [(model::Domain, Claim)],
}

#[derive(Serialize, Deserialize)]
pub struct Outline<Routes = Vec<Route>, Backends = Vec<Backend>> {
    pub ingresses: Vec<Ingress>,
    /// In the order that breaks ties.
    pub routes: Routes,
    /// Those that some rule leads to.
    pub backends: Backends,
    pub domains: Vec<Domain>,
}

impl<'a> Loaded<'a> {
    pub fn outline(self) -> Outline {
        self.outline_with(self.routes().collect(), self.backends().collect())
    }

    /// Serialises as the outline does, without ever holding all of it.
    pub fn lazy_outline(self) -> impl Serialize + 'a {
        self.outline_with(Each(move || self.routes()), Each(move || self.backends()))
    }

    fn outline_with<R, B>(self, routes: R, backends: B) -> Outline<R, B> {
        let ingresses = self.routing.ingresses.iter().map(Ingress::new).collect();
        Outline { ingresses, routes, backends, domains: Domain::all(self.domains, self.routing) }
    }

    fn routes(self) -> impl Iterator<Item = Route> + 'a {
        self.routing.routes.iter().map(move |route| Route::new(route, self.routing, self.endpoints))
    }

    fn backends(self) -> impl Iterator<Item = Backend> + 'a {
        let mut seen = foldhash::HashSet::default();
        let used = self.routing.destinations().map(|destination| &*destination.backend);
        used.filter(move |backend| seen.insert(&backend.id))
            .map(|backend| Backend::new(backend, self.endpoints))
    }
}

struct Each<F>(F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for Each<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}
