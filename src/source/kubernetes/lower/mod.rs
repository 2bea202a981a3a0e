//! From the cluster's objects to the model, and to a verdict on each object. No I/O.
//!
//! All Gateways share the replica's ports: each port becomes one ingress.

mod backends;
mod domains;
mod fault;
mod gateways;
mod ingresses;
mod listener_settings;
mod lowering;
mod policies;
mod routes;
#[cfg(test)]
mod tests;
mod verdicts;

use self::backends::ServiceBackends;
pub use self::backends::endpoints;
pub use self::domains::DomainVerdict;
pub use self::fault::StatusFault;
pub use self::gateways::{GatewayVerdict, ListenerVerdict};
use self::lowering::Lowering;
pub use self::lowering::PublishedAddresses;
use self::policies::Attachments;
pub use self::policies::PolicyVerdict;
pub use self::routes::RouteVerdict;
pub use self::verdicts::{Notice, Verdicts};
use super::cluster::ClusterSnapshot;
use crate::model::Declared;
use crate::model::address::ListenAddr;
use crate::net::BindError;
use crate::source::ClusterSettings;

/// Adds to `model`, which may hold what files say. `can_listen` says why an address can't be had.
pub fn lower(
    cluster: &ClusterSnapshot,
    settings: &ClusterSettings,
    model: &mut Declared,
    can_listen: &dyn Fn(ListenAddr) -> Result<(), BindError>,
) -> Verdicts {
    let backends = ServiceBackends::new(cluster, settings);
    let published = PublishedAddresses::new(cluster, settings);
    let mut pass = Lowering { cluster, settings, model, backends, published, can_listen, ports: [].into() };
    let classes = gateways::classes(cluster, settings);
    let mut gateways = gateways::lower(&mut pass, &classes);
    let listener_policies = listener_settings::apply(&mut pass, &mut gateways);
    let mut route_policies = Attachments::new(&cluster.route_policies, settings, |_| Ok(()));
    let routes = routes::lower(&mut pass, &mut gateways, &mut route_policies);
    let ingresses = ingresses::lower(&mut pass, &gateways);
    let domains = domains::lower(&mut pass, &gateways);
    pass.model.endpoints.extend(pass.backends.endpoints);
    Verdicts {
        classes,
        gateways,
        routes,
        ingresses,
        domains,
        unclaimed_routes: domains::unclaimed(cluster, settings),
        listener_policies,
        route_policies: route_policies.finish(&cluster.tls_routes),
        backend_policies: pass.backends.policies.finish(&cluster.services),
        services: pass.backends.used,
        published: pass.published,
    }
}
