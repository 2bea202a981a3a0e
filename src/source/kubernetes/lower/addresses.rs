//! The addresses that status gives for this gateway, and whether clients can reach it there.

use std::sync::Arc;

use super::fault::Fault;
use crate::source::ClusterSettings;
use crate::source::kubernetes::cluster::Snapshot;
use crate::source::kubernetes::object::Object;
use crate::source::kubernetes::objects::{Address, Service};

const MAX_ADDRESSES: usize = 16;

#[derive(Default)]
pub struct Published {
    pub addresses: Vec<Address>,
    /// Why clients from outside have no address yet.
    pub pending: Option<Fault>,
    service: Option<Arc<Object<Service>>>,
}

impl Published {
    /// The flags' addresses, else those that the named Service has outside, else inside, else the bound one.
    pub fn new(cluster: &Snapshot, settings: &ClusterSettings) -> Self {
        let named = settings.publish_service.as_ref().filter(|_| settings.publish_addresses.is_empty());
        let service =
            named.and_then(|name| cluster.services.get(&(name.namespace().into(), name.name().into())));
        let mut choices = vec![settings.publish_addresses.clone()];
        let mut pending =
            named.filter(|_| service.is_none()).map(|name| format!("there is no Service {name}"));
        if let Some((name, Service { spec, status })) = named.zip(service.map(|service| &service.body)) {
            let balancers = status.load_balancer.ingress.iter();
            choices.push(
                balancers.filter_map(|ingress| ingress.ip.clone().or(ingress.hostname.clone())).collect(),
            );
            choices.push(spec.external_ips.clone());
            if spec.r#type == "LoadBalancer" && choices.iter().all(Vec::is_empty) {
                pending = Some(format!("the Service {name} still waits for its load balancer"));
            }
            choices.push(spec.cluster_ips.iter().filter(|ip| *ip != "None").cloned().collect());
        }
        choices
            .push(settings.bind.iter().filter(|ip| !ip.is_unspecified()).map(ToString::to_string).collect());
        let chosen = choices.iter().find(|values| !values.is_empty()).into_iter().flatten();
        Self {
            addresses: chosen.take(MAX_ADDRESSES).map(|value| Address::new(value)).collect(),
            pending: pending.map(|why| ("AddressNotAssigned", why)),
            service: service.cloned(),
        }
    }

    /// Why the Service passes nothing on to this port of the gateway.
    pub fn lacks(&self, port: u16) -> Option<Fault> {
        let service = self.service.as_ref()?;
        let mut ports = service.body.spec.ports.iter().filter(|known| known.is_tcp());
        // A port that goes by name can't be followed without the Pod, and so may be this one.
        let leads_here = ports.any(|known| {
            known.target_port.is_string()
                || known.target_port.as_u64().or(known.port.map(u64::from)) == Some(port.into())
        });
        (!leads_here).then(|| {
            ("Pending", format!("add the port {port} to the Service {}/{}", service.namespace, service.name))
        })
    }
}
