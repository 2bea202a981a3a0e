//! Services, through their EndpointSlices.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use super::fault::Fault;
use crate::model::address::{Host, HostPort};
use crate::model::{Backend, Endpoints, Kind, ObjectId, Scope};
use crate::source::kubernetes::cluster::Snapshot;
use crate::source::kubernetes::names::GATEWAY_GROUP;
use crate::source::kubernetes::objects::{BackendRef, EndpointSlice, GrantSpec, Port};

pub struct Backends<'a> {
    cluster: &'a Snapshot,
    /// By namespace and Service.
    slices: HashMap<(&'a str, &'a str), Vec<&'a EndpointSlice>>,
    grants: HashMap<&'a str, Vec<&'a GrantSpec>>,
    made: HashMap<ObjectId, Arc<Backend>>,
    pub endpoints: Endpoints,
}

impl<'a> Backends<'a> {
    pub fn new(cluster: &'a Snapshot) -> Self {
        let mut backends = Self {
            cluster,
            slices: HashMap::new(),
            grants: HashMap::new(),
            made: HashMap::new(),
            endpoints: Endpoints::default(),
        };
        for slice in cluster.slices.values() {
            if let Some(service) = slice.labels.get("kubernetes.io/service-name") {
                backends.slices.entry((&slice.namespace, service)).or_default().push(&slice.body);
            }
        }
        for grant in cluster.grants.values() {
            backends.grants.entry(&grant.namespace).or_default().push(&grant.body.spec);
        }
        backends
    }

    /// What a TLSRoute in the namespace `from` refers to.
    pub fn resolve(&mut self, reference: &BackendRef, from: &str) -> Result<Arc<Backend>, Fault> {
        let (namespace, name) = (reference.namespace.as_deref().unwrap_or(from), &reference.name);
        if !reference.group.is_empty() || reference.kind.as_deref().is_some_and(|kind| kind != "Service") {
            return Err((
                "InvalidKind",
                format!("{name} is not a Service, the only kind of backend that is supported"),
            ));
        }
        let permits = |grant: &&GrantSpec| {
            grant.from.iter().any(|source| {
                source.group == GATEWAY_GROUP && source.kind == "TLSRoute" && source.namespace == from
            }) && grant.to.iter().any(|target| {
                target.group.is_empty()
                    && target.kind == "Service"
                    && target.name.as_ref().is_none_or(|only| only == name)
            })
        };
        if namespace != from && !self.grants.get(namespace).into_iter().flatten().any(permits) {
            return Err((
                "RefNotPermitted",
                format!("no ReferenceGrant in {namespace} lets TLSRoutes in {from} use the Service {name}"),
            ));
        }
        self.service(namespace, name, |ports| ports.into_iter().find(|port| port.port == reference.port))
    }

    /// The ready endpoints of the Service's port that `choose` picks.
    pub fn service(
        &mut self,
        namespace: &str,
        name: &str,
        choose: impl FnOnce(Vec<&'a Port>) -> Option<&'a Port>,
    ) -> Result<Arc<Backend>, Fault> {
        let service = self.cluster.services.get(&(namespace.to_owned(), name.to_owned()));
        let spec = &service
            .ok_or_else(|| ("BackendNotFound", format!("there is no Service {namespace}/{name}")))?
            .body
            .spec;
        // It could name anything that the gateway can reach, in any namespace.
        if spec.r#type == "ExternalName" {
            return Err((
                "InvalidKind",
                format!("{namespace}/{name} is an ExternalName Service, which is not supported"),
            ));
        }
        let port = choose(spec.ports.iter().filter(|port| port.is_tcp()).collect());
        let port = port.ok_or_else(|| {
            ("BackendNotFound", format!("the Service {namespace}/{name} has no such TCP port"))
        })?;
        let backend = self
            .made
            .entry(ObjectId::new(
                Kind::Service,
                Scope::of_namespace(namespace),
                &format!("{name}:{}", port.port.unwrap_or_default()),
            ))
            .or_insert_with_key(|id| {
                let slices = self.slices.get(&(namespace, name)).into_iter().flatten();
                let addresses: BTreeSet<_> =
                    slices.flat_map(|slice| ready_addresses(slice, &port.name)).collect();
                let endpoints =
                    addresses.into_iter().map(|(ip, port)| HostPort { host: Host::Ip(ip), port: Some(port) });
                self.endpoints.insert(id.clone(), endpoints.collect());
                Arc::new(Backend::new(id.clone()))
            });
        Ok(backend.clone())
    }
}

/// A slice's ports go by the Service's port names, and give the number that the pods really use.
fn ready_addresses(slice: &EndpointSlice, port_name: &str) -> impl Iterator<Item = (IpAddr, u16)> {
    let port = slice
        .ports
        .iter()
        .flatten()
        .find(|port| port.name == port_name && port.is_tcp())
        .and_then(|port| port.port);
    let ready = slice.endpoints.iter().flatten().filter(|endpoint| endpoint.conditions.ready != Some(false));
    ready.filter_map(move |endpoint| Some((endpoint.addresses.first()?.parse().ok()?, port?)))
}
