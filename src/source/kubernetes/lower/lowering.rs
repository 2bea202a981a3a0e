//! What the steps of one lowering share: the model that they add to, and the gateway's ports and addresses.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::backends::ServiceBackends;
use crate::model::{Declared, Ingress, Kind, ListenAddr, ListenProtocol, Listener, ObjectId, OnNoMatch};
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::objects::{GatewayAddress, KubeObject, Service, StatusFault, object_key};
use crate::source::{CanListen, ClusterSettings};

pub const PORT_UNAVAILABLE: &str = "PortUnavailable";

pub struct Lowering<'a> {
    pub cluster: &'a ClusterSnapshot,
    pub settings: &'a ClusterSettings,
    pub model: &'a mut Declared,
    pub backends: ServiceBackends<'a>,
    pub published: PublishedAddresses,
    pub can_listen: CanListen<'a>,
    /// For each port that has been asked for, the place of its ingress in the model.
    pub ports: BTreeMap<u16, Result<usize, StatusFault>>,
}

impl Lowering<'_> {
    /// The place in the model of the port's ingress, which is made by the first call.
    pub fn ingress(&mut self, port: u16) -> Result<usize, StatusFault> {
        let known = self.ports.remove(&port);
        let opened = known.unwrap_or_else(|| self.open(port).map_err(|why| (PORT_UNAVAILABLE, why)));
        self.ports.entry(port).or_insert(opened).clone()
    }

    /// The place of the port's ingress, if it has one.
    pub fn opened(&self, port: u16) -> Option<usize> {
        self.ports.get(&port)?.as_ref().ok().copied()
    }

    fn open(&mut self, port: u16) -> Result<usize, String> {
        let addr = self.free(ListenAddr::Every(port), ListenProtocol::Tls)?;
        if let Some(challenges) = self.settings.challenges.filter(|challenges| challenges.overlaps(addr)) {
            return Err(format!("the gateway answers ACME challenges on {challenges}"));
        }
        let id = ObjectId::unscoped(Kind::GatewayPort, &format!("port-{port}"));
        let ingress = Ingress { on_no_match: OnNoMatch::Close, ..Ingress::public(id, vec![addr]) };
        self.model.ingresses.push(ingress);
        Ok(self.model.ingresses.len() - 1)
    }

    /// Has the ingress at the place `at` take QUIC too, or says why its UDP port can't be had.
    pub fn add_quic(&mut self, at: usize) -> Result<(), String> {
        let ingress = &mut self.model.ingresses[at];
        for addr in ingress.addresses(ListenProtocol::Tls) {
            let listener = Listener { addr, protocol: ListenProtocol::Quic };
            (self.can_listen)(listener)
                .map_err(|error| format!("QUIC is off, and TCP is served: {error}"))?;
        }
        ingress.add_quic();
        Ok(())
    }

    /// Has the ingress at the place `at` take plain HTTP at `addr`, or says why it can't.
    pub fn add_http(&mut self, at: usize, addr: ListenAddr) -> Result<(), String> {
        let protocol = ListenProtocol::Http;
        let addr = self.free(addr, protocol)?;
        self.model.ingresses[at].listeners.push(Listener { addr, protocol });
        Ok(())
    }

    /// The TCP address as it would be bound, or why it can't be.
    fn free(&self, addr: ListenAddr, protocol: ListenProtocol) -> Result<ListenAddr, String> {
        let addr = match (addr, self.settings.bind) {
            (ListenAddr::Every(port), Some(ip)) => ListenAddr::One((ip, port).into()),
            _ => addr,
        };
        let is_taken = |ingress: &&Ingress| ingress.tcp_addresses().any(|taken| taken.overlaps(addr));
        match self.model.ingresses.iter().find(is_taken).map(|other| &other.id) {
            Some(other) if other.kind() == Kind::GatewayPort => Err(format!("{other} has {addr} already")),
            Some(_) => Err(format!("an ingress from the gateway's files listens on {addr}")),
            None => (self.can_listen)(Listener { addr, protocol })
                .map(|()| addr)
                .map_err(|error| error.to_string()),
        }
    }
}

const MAX_ADDRESSES: usize = 16;

/// The addresses that status gives for this gateway, and whether clients can reach it there.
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
        let service = named.and_then(|name| cluster.services.get(&object_key(name.namespace(), name.name())));
        let mut choices = vec![settings.publish_addresses.clone()];
        let mut pending =
            named.filter(|_| service.is_none()).map(|name| format!("there is no Service {name}"));
        if let Some((name, Service { spec, status })) = named.zip(service.map(|service| &service.body)) {
            let balancers = status.load_balancer.ingress.iter();
            choices.push(balancers.filter_map(|at| at.ip.clone().or(at.hostname.clone())).collect());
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
        let KubeObject { namespace, name, body, .. } = self.service.as_deref()?;
        let mut ports = body.spec.ports.iter().filter(|known| known.is_tcp());
        // A port that goes by name can't be followed without the Pod, and so may be this one.
        let leads_here = ports.any(|known| {
            known.target_port.is_string()
                || known.target_port.as_u64().or(known.port.map(u64::from)) == Some(port.into())
        });
        (!leads_here).then(|| ("Pending", format!("add the port {port} to the Service {namespace}/{name}")))
    }
}
