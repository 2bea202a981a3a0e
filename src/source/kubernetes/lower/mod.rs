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

pub use self::addresses::Published;
use self::backends::Backends;
pub use self::backends::endpoints;
pub use self::domains::DomainVerdict;
pub use self::fault::Fault;
pub use self::gateways::{GatewayVerdict, ListenerVerdict};
use self::policies::Attachments;
pub use self::policies::{Policy, PolicyVerdict};
use self::ports::Ports;
pub use self::routes::RouteVerdict;
pub use self::verdicts::{Notice, Verdicts};
use super::cluster::Snapshot;
use super::object::Object;
use super::objects::GatewayClass;
use crate::dataplane::listen::BindError;
use crate::model::Declared;
use crate::model::address::ListenAddr;
use crate::source::ClusterSettings;

/// Adds to `model`, which may hold what files say. `can_listen` says why an address can't be had.
pub fn lower(
    cluster: &Snapshot,
    settings: &ClusterSettings,
    model: &mut Declared,
    can_listen: &dyn Fn(ListenAddr) -> Result<(), BindError>,
) -> Verdicts {
    let ours = cluster.classes.values().filter(|class| {
        class.body.spec.controller_name == settings.controller
            && (settings.classes.is_empty() || settings.classes.contains(&class.name))
    });
    let fault = |class: &Object<GatewayClass>| {
        class
            .body
            .spec
            .parameters_ref
            .as_ref()
            .map(|_| ("InvalidParameters", "snigate takes no parameters".to_owned()))
    };
    let classes: Vec<_> = ours.map(|class| (class.clone(), fault(class))).collect();
    let published = Published::new(cluster, settings);
    let (mut backends, mut ports) = (Backends::new(cluster, settings), Ports::new(settings, can_listen));

    let mut gateways = gateways::lower(cluster, &classes, &published, &mut ports, model);
    let mut listener_policies = Attachments::new(&cluster.listener_policies, |_| Ok(()));
    listener_settings::apply(&mut gateways, &mut listener_policies, &ports, &mut backends, model);
    let mut route_policies = Attachments::new(&cluster.route_policies, |_| Ok(()));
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
