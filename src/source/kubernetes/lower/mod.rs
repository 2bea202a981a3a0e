//! From the cluster's objects to the model, and to a verdict on each object. No I/O.
//!
//! All Gateways share the replica's ports: each port becomes one ingress.

mod addresses;
mod backends;
mod domains;
mod fault;
mod gateways;
mod ingresses;
mod listener_settings;
mod policies;
mod ports;
mod routes;
#[cfg(test)]
mod tests;
mod verdicts;

use std::sync::Arc;

pub use self::addresses::PublishedAddresses;
use self::backends::ServiceBackends;
pub use self::backends::endpoints;
pub use self::domains::DomainVerdict;
pub use self::fault::StatusFault;
pub use self::gateways::{GatewayVerdict, ListenerVerdict};
use self::policies::Attachments;
pub use self::policies::PolicyVerdict;
use self::ports::SharedPorts;
pub use self::routes::RouteVerdict;
pub use self::verdicts::{Notice, Verdicts};
use super::cluster::ClusterSnapshot;
use super::object::KubeObject;
use super::objects::GatewayClass;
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
    let ours = cluster.classes.values().filter(|class| {
        class.body.spec.controller_name == settings.controller
            && (settings.classes.is_empty() || settings.classes.contains(&class.name))
    });
    let judge = |class: &Arc<KubeObject<GatewayClass>>| {
        let has_parameters = class.body.spec.parameters_ref.is_some();
        (
            class.clone(),
            has_parameters.then(|| ("InvalidParameters", "snigate takes no parameters".to_owned())),
        )
    };
    let classes: Vec<_> = ours.map(judge).collect();
    let published = PublishedAddresses::new(cluster, settings);
    let mut backends = ServiceBackends::new(cluster, settings);
    let mut ports = SharedPorts::new(settings, can_listen);

    let mut gateways = gateways::lower(cluster, &classes, &published, &mut ports, model);
    let mut listener_policies = Attachments::new(&cluster.listener_policies, settings, |_| Ok(()));
    listener_settings::apply(&mut gateways, &mut listener_policies, &ports, &mut backends, model);
    let mut route_policies = Attachments::new(&cluster.route_policies, settings, |_| Ok(()));
    let routes = routes::lower(cluster, settings, &mut gateways, &mut route_policies, &mut backends, model);
    let ingresses = ingresses::lower(cluster, &gateways, &mut ports, &mut backends, model);
    let (domains, unclaimed_routes) = domains::lower(cluster, settings, &gateways, &mut backends, model);
    model.endpoints.extend(backends.endpoints);
    Verdicts {
        classes,
        gateways,
        routes,
        ingresses,
        domains,
        unclaimed_routes,
        listener_policies: listener_policies.finish(|key| cluster.gateways.contains_key(key)),
        route_policies: route_policies.finish(|key| cluster.tls_routes.contains_key(key)),
        backend_policies: backends.policies.finish(|key| cluster.services.contains_key(key)),
        services: backends.used,
        published,
    }
}
