//! The addresses that status gives for this gateway, and whether clients can reach it there.

use std::sync::Arc;

use super::fault::StatusFault;
use crate::source::ClusterSettings;
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::object::KubeObject;
use crate::source::kubernetes::objects::{GatewayAddress, Service};

const MAX_ADDRESSES: usize = 16;

#[derive(Default)]
pub struct PublishedAddresses {
    pub addresses: Vec<GatewayAddress>,
    /// Why clients from outside have no address yet.
    pub pending: Option<StatusFault>,
    service: Option<Arc<KubeObject<Service>>>,
}

impl PublishedAddresses {
    /// Takes the flags' addresses, else the named Service's external ones, else its cluster IPs, else the bound address.
    pub fn new(cluster: &ClusterSnapshot, settings: &ClusterSettings) -> Self {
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
            addresses: chosen.take(MAX_ADDRESSES).map(|value| GatewayAddress::new(value)).collect(),
            pending: pending.map(|why| ("AddressNotAssigned", why)),
            service: service.cloned(),
        }
    }

    /// Why the Service passes nothing on to this port of the gateway.
    pub fn lacks(&self, port: u16) -> Option<StatusFault> {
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
