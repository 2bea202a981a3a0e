//! From the cluster's objects to the model, and to a verdict on each object. No I/O.
//!
//! All Gateways share the replica's ports: each port becomes one ingress.

mod backends;
mod domains;
mod fault;
mod gateways;
mod routes;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::domains::DomainVerdict;
pub use self::fault::Fault;
pub use self::gateways::{GatewayVerdict, ListenerVerdict};
pub use self::routes::RouteVerdict;
use super::cache::Object;
use super::cluster::Snapshot;
use super::names::CONTROLLER;
use super::objects::{Address, GatewayClass};
use crate::dataplane::listen::BindError;
use crate::model::Declared;
use crate::model::address::ListenAddr;
use crate::source::ClusterSettings;

#[derive(Default)]
pub struct Verdicts {
    pub classes: Vec<(Arc<Object<GatewayClass>>, Option<Fault>)>,
    pub gateways: Vec<GatewayVerdict>,
    pub routes: Vec<RouteVerdict>,
    pub domains: Vec<DomainVerdict>,
    pub addresses: Vec<Address>,
}

/// Adds to `model`, which may hold what files say. `can_listen` says why an address can't be had.
pub fn lower(
    cluster: &Snapshot,
    settings: &ClusterSettings,
    model: &mut Declared,
    can_listen: &dyn Fn(ListenAddr) -> Result<(), BindError>,
) -> Verdicts {
    let ours = cluster.classes.values().filter(|class| class.body.spec.controller_name == CONTROLLER);
    let fault = |class: &Object<GatewayClass>| {
        class
            .body
            .spec
            .parameters_ref
            .as_ref()
            .map(|_| ("InvalidParameters", "snigate takes no parameters".to_owned()))
    };
    let mut verdicts = Verdicts {
        classes: ours.map(|class| (class.clone(), fault(class))).collect(),
        addresses: addresses(cluster, settings),
        ..Verdicts::default()
    };
    verdicts.gateways =
        gateways::lower(cluster, &verdicts.classes, &verdicts.addresses, settings, model, can_listen);
    let mut backends = backends::Backends::new(cluster);
    verdicts.routes = routes::lower(cluster, &mut verdicts.gateways, &mut backends, model);
    verdicts.domains = domains::lower(cluster, &verdicts.gateways, &mut backends, model);
    model.endpoints.extend(backends.endpoints);
    verdicts
}

/// The flags' addresses, else those that the named Service has outside, else inside, else the bound one.
fn addresses(cluster: &Snapshot, settings: &ClusterSettings) -> Vec<Address> {
    const MOST: usize = 16;
    let mut choices = vec![settings.publish_addresses.clone()];
    if let Some(service) = settings
        .publish_service
        .as_ref()
        .and_then(|name| cluster.services.get(&(name.namespace().into(), name.name().into())))
    {
        let (spec, balancers) = (&service.body.spec, &service.body.status.load_balancer.ingress);
        choices.push(
            balancers.iter().filter_map(|ingress| ingress.ip.clone().or(ingress.hostname.clone())).collect(),
        );
        choices.push(spec.external_ips.clone());
        choices.push(spec.cluster_ips.iter().filter(|ip| *ip != "None").cloned().collect());
    }
    choices.push(settings.bind.iter().filter(|ip| !ip.is_unspecified()).map(ToString::to_string).collect());
    choices
        .iter()
        .find(|values| !values.is_empty())
        .into_iter()
        .flatten()
        .take(MOST)
        .map(|value| Address::new(value))
        .collect()
}
