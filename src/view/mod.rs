//! The one description of a configuration: by labels, in the manifests' words, and serialisable. `explain`, `diff`,
//! `/status` and the summary of a reload are queries on it. Each object has a view of its own, so a query builds
//! only those that it shows.

mod diff;
mod endpoints;
mod explain;
mod objects;
mod outlook;
mod values;

use serde::{Deserialize, Serialize};

pub use self::diff::{Diff, Summary};
pub use self::endpoints::EndpointView;
pub use self::explain::{Explanation, HelloQuery, choose_ingress};
pub(crate) use self::objects::view;
pub use self::objects::{
    ActionView, BackendFlags, DestinationView, HttpView, IngressView, LookupView, listed_names, written,
};
use self::objects::{BackendView, DomainView, RouteView};
pub use self::outlook::Outlook;
pub use self::values::{LazyList, abridged, set_fields};
use crate::model::{Backend, Claim, Domain, Endpoints, Routing};

/// All that a load comes to.
#[derive(Clone, Copy)]
pub struct Loaded<'a> {
    pub routing: &'a Routing,
    pub endpoints: &'a Endpoints,
    pub domains: &'a [(Domain, Claim)],
}

#[derive(Serialize, Deserialize)]
pub struct View<Routes = Vec<RouteView>, Backends = Vec<BackendView>> {
    ingresses: Vec<IngressView>,
    /// In the order that breaks ties.
    routes: Routes,
    /// The backends that some rule leads to.
    backends: Backends,
    domains: Vec<DomainView>,
}

impl<'a> Loaded<'a> {
    pub fn view(self) -> View {
        self.view_with(self.routes().collect(), self.backend_views(|_| true).collect())
    }

    /// Serialises as the view does, without ever holding all of it.
    pub fn lazy_view(self) -> impl Serialize + 'a {
        self.view_with(LazyList(move || self.routes()), LazyList(move || self.backend_views(|_| true)))
    }

    fn view_with<R, B>(self, routes: R, backends: B) -> View<R, B> {
        let ingresses = IngressView::all(self.routing).collect();
        View { ingresses, routes, backends, domains: DomainView::all(self.domains, self.routing) }
    }

    fn routes(self) -> impl Iterator<Item = RouteView> + 'a {
        self.routing.routes.iter().map(move |route| RouteView::new(route, self.routing, self.endpoints))
    }

    fn backend_views(self, is_wanted: impl Fn(&Backend) -> bool) -> impl Iterator<Item = BackendView> {
        let mut seen = foldhash::HashSet::default();
        // Many rules share a backend, and its address tells so without reading it.
        let mut addresses = foldhash::HashSet::default();
        let used = self.routing.destinations().map(|destination| &*destination.backend);
        let used = used.filter(move |backend| addresses.insert(std::ptr::from_ref(*backend).addr()));
        used.filter(move |backend| is_wanted(backend) && seen.insert(&backend.id))
            .map(move |backend| BackendView::new(backend, self.endpoints))
    }
}
