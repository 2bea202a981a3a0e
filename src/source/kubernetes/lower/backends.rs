//! Services, through their EndpointSlices.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::policies::Attachments;
use crate::manifest::action::DestinationSpec;
use crate::model::{Backend, Destination, Endpoints, Family, Host, HostPort, Kind, ObjectId, Scope};
use crate::source::ClusterSettings;
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::objects::{
    BackendPolicy, BackendRef, EndpointSlice, GATEWAY_GROUP, GrantFrom, GrantSpec, GrantTo, NamedPort,
    ObjectKey, Service, StatusFault, object_key,
};

pub struct ServiceBackends<'a> {
    cluster: &'a ClusterSnapshot,
    /// The slices by namespace and Service.
    slices: HashMap<(&'a str, &'a str), Vec<&'a EndpointSlice>>,
    grants: HashMap<&'a str, Vec<&'a GrantSpec>>,
    made: HashMap<ObjectId, Arc<Backend>>,
    pub endpoints: Endpoints,
    pub policies: Attachments<BackendPolicy>,
    /// The ports of each Service that some route leads to.
    pub used: HashMap<ObjectKey, Vec<ServicePort>>,
}

/// What it takes to find a backend's endpoints in its Service's slices.
pub struct ServicePort {
    pub backend: ObjectId,
    name: String,
    prefers_ipv6: bool,
    /// The only family that is dialled.
    family: Option<Family>,
    /// The Service's own addresses. Any of its ports may lead to this one's `targetPort`, so it has them all.
    virtual_addresses: Vec<SocketAddr>,
}

impl<'a> ServiceBackends<'a> {
    pub fn new(cluster: &'a ClusterSnapshot, settings: &ClusterSettings) -> Self {
        let check = |written: &Backend| match written.transparent && !settings.can_dial_transparently {
            true => Err("`transparent` needs the gateway to have CAP_NET_ADMIN".to_owned()),
            false => Ok(()),
        };
        let exists = |_: &str, key: &ObjectKey| cluster.services.contains_key(key);
        let mut backends = Self {
            cluster,
            slices: HashMap::new(),
            grants: HashMap::new(),
            made: HashMap::new(),
            endpoints: Endpoints::default(),
            policies: Attachments::new(&cluster.backend_policies, settings, exists, check),
            used: HashMap::new(),
        };
        for slice in cluster.slices.values() {
            if let Some(service) = slice.service() {
                backends.slices.entry((&slice.namespace, service)).or_default().push(&slice.body);
            }
        }
        for grant in cluster.grants.values() {
            backends.grants.entry(&grant.namespace).or_default().push(&grant.body.spec);
        }
        backends
    }

    /// What a route of this kind in the namespace `from` refers to.
    pub fn resolve(
        &mut self,
        reference: &BackendRef,
        kind: &str,
        from: &str,
    ) -> Result<Arc<Backend>, StatusFault> {
        let namespace = reference.namespace.as_deref().unwrap_or(from);
        let name = &reference.name;
        if !reference.group.is_empty() || reference.kind.as_deref().is_some_and(|kind| kind != "Service") {
            let why = format!("{name} is not a Service, the only kind of backend that is supported");
            return Err(("InvalidKind", why));
        }
        let is_from = |it: &GrantFrom| it.group == GATEWAY_GROUP && it.kind == kind && it.namespace == from;
        let is_to =
            |to: &GrantTo| to.group.is_empty() && to.kind == "Service" && to.name.iter().all(|it| it == name);
        let permits = |grant: &&GrantSpec| grant.from.iter().any(is_from) && grant.to.iter().any(is_to);
        if namespace != from && !self.grants.get(namespace).into_iter().flatten().any(permits) {
            let why =
                format!("no ReferenceGrant in {namespace} lets {kind}s in {from} use the Service {name}");
            return Err(("RefNotPermitted", why));
        }
        self.service(namespace, name, |ports| ports.into_iter().find(|port| port.port == reference.port))
    }

    /// A policy's destinations, where `deploymentConfig` is a Service of `namespace`, and `port` one of that Service's.
    /// One that is broken keeps its share and refuses it, and adds to `faults`.
    pub fn destinations(
        &mut self,
        written: &[DestinationSpec],
        namespace: &str,
        faults: &mut Vec<String>,
    ) -> Vec<Destination> {
        let resolve = |to: &DestinationSpec| {
            let name = &to.deployment.value;
            let wanted = to.port.as_ref().map(|port| port.value);
            let found = self.service(namespace, name, |ports| {
                ports.into_iter().find(|port| wanted.is_none() || port.port == wanted)
            });
            let backend = found.unwrap_or_else(|(_, why)| {
                faults.push(why);
                unresolved(namespace, name)
            });
            Destination { role: to.role, ..Destination::new(backend, None, to.weight) }
        };
        written.iter().map(resolve).collect()
    }

    /// The ready endpoints of the Service's port that `choose` picks.
    pub fn service(
        &mut self,
        namespace: &str,
        name: &str,
        choose: impl FnOnce(Vec<&'a NamedPort>) -> Option<&'a NamedPort>,
    ) -> Result<Arc<Backend>, StatusFault> {
        let service = self.cluster.services.get(&object_key(namespace, name));
        let service =
            service.ok_or_else(|| ("BackendNotFound", format!("there is no Service {namespace}/{name}")))?;
        let unusable = |why: &str| ("BackendNotFound", format!("the Service {namespace}/{name} {why}"));
        let spec = &service.body.spec;
        // An ExternalName could name anything that the gateway can reach, in any namespace.
        if spec.r#type == "ExternalName" {
            let why = format!("{namespace}/{name} is an ExternalName Service, which is not supported");
            return Err(("InvalidKind", why));
        }
        let port = choose(spec.ports.iter().filter(|port| port.is_tcp()).collect());
        let port = port.ok_or_else(|| unusable("has no such TCP port"))?;
        let with_port = format!("{name}:{}", port.port.unwrap_or_default());
        let id = ObjectId::new(Kind::Service, Scope::of_namespace(namespace), &with_port);
        if let Some(backend) = self.made.get(&id) {
            return Ok(backend.clone());
        }
        let names: Vec<_> = spec.ports.iter().map(|port| port.name.as_str()).collect();
        let effective = self.policies.effective(service, Some(&port.name), &names);
        if let Some((_, why)) = effective.closed {
            return Err(unusable(&format!("can't be used: {why}")));
        }
        let target_port = if port.target_port.is_null() {
            port.port
        } else {
            port.target_port.as_u64().and_then(|number| number.try_into().ok())
        };
        let backend = Arc::new(Backend {
            id: id.clone(),
            label: id.full_name().clone(),
            default_port: target_port.unwrap_or(0),
            ..effective.spec.unwrap_or_else(|| Backend::new(id.clone()))
        });
        let prefers_ipv6 = spec.ip_families.first().is_some_and(|family| family == "IPv6");
        let port = ServicePort {
            backend: id.clone(),
            name: port.name.clone(),
            prefers_ipv6,
            family: backend.dns.family,
            virtual_addresses: virtual_addresses(&service.body),
        };
        let slices = self.slices.get(&(namespace, name)).into_iter().flatten().copied();
        self.endpoints.aliases.insert(id.clone(), aliases(&port, slices.clone()));
        self.endpoints.insert(id.clone(), endpoints(&port, slices));
        self.used.entry(service.key()).or_default().push(port);
        self.made.insert(id, backend.clone());
        Ok(backend)
    }
}

/// The ready endpoints, or else those that are terminating and still serve. A Pod of a dual-stack Service is in the
/// slices of both families, so one family is used: its policy's `family`, or else the Service's first, unless that has none.
pub fn endpoints<'a>(port: &ServicePort, slices: impl Iterator<Item = &'a EndpointSlice>) -> Arc<[HostPort]> {
    let mut ranked = BTreeSet::new();
    for slice in slices {
        let Some(number) = port_in(slice, port) else { continue };
        for endpoint in slice.endpoints.iter().flatten() {
            let is_unready = endpoint.conditions.ready == Some(false);
            let ip = endpoint.addresses.first().and_then(|ip| ip.parse::<IpAddr>().ok());
            let ip =
                ip.filter(|ip| port.family.is_none_or(|family| (family == Family::Ipv6) == ip.is_ipv6()));
            if let Some(ip) = ip.filter(|_| !is_unready || endpoint.conditions.serving == Some(true)) {
                ranked.insert(((is_unready, ip.is_ipv6() != port.prefers_ipv6), ip, number));
            }
        }
    }
    let best = ranked.first().map(|(rank, ..)| *rank);
    let chosen = ranked.into_iter().take_while(|(rank, ..)| Some(*rank) == best);
    chosen.map(|(_, ip, port)| HostPort { host: Host::Ip(ip), port: Some(port) }).collect()
}

/// Every address that is known to lead to the port's Pods: the Service's own, and those of the Pods, ready or not.
pub fn aliases<'a>(port: &ServicePort, slices: impl Iterator<Item = &'a EndpointSlice>) -> Arc<[SocketAddr]> {
    let mut all = BTreeSet::from_iter(port.virtual_addresses.iter().copied());
    for slice in slices {
        let Some(number) = port_in(slice, port) else { continue };
        let ips = slice.endpoints.iter().flatten().flat_map(|endpoint| &endpoint.addresses);
        all.extend(ips.filter_map(|ip| Some(SocketAddr::new(ip.parse().ok()?, number))));
    }
    all.into_iter().collect()
}

fn virtual_addresses(Service { spec, status }: &Service) -> Vec<SocketAddr> {
    let of_balancer = status.load_balancer.ingress.iter().filter_map(|at| at.ip.as_ref());
    let ips = spec.cluster_ips.iter().chain(&spec.external_ips).chain(of_balancer);
    let at_each_port = |ip| spec.ports.iter().filter_map(move |known| Some(SocketAddr::new(ip, known.port?)));
    ips.filter_map(|ip| ip.parse::<IpAddr>().ok()).flat_map(at_each_port).collect()
}

/// A slice's ports go by the Service's port names, and give the number that the Pods really use.
fn port_in(slice: &EndpointSlice, port: &ServicePort) -> Option<u16> {
    slice.ports.iter().flatten().find(|known| known.name == port.name && known.is_tcp())?.port
}

/// A backend without endpoints, which keeps its share and refuses it.
pub fn unresolved(namespace: &str, name: &str) -> Arc<Backend> {
    let name = format!("{name} (unresolved)");
    Backend::new(ObjectId::new(Kind::Service, Scope::of_namespace(namespace), &name)).into()
}
