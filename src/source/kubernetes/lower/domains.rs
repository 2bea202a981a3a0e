//! Domains, with the Routes or TLSRoutes that own them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::backends::ServiceBackends;
use super::fault::StatusFault;
use super::gateways::{GatewayVerdict, ListenerVerdict, all_listeners, closest};

use crate::model::hostname::{Hostname, NamePattern};
use crate::model::{
    Declared, DeclaredDomain, Destination, Domain, Kind, ObjectName, Owner, Reason, RouteContract, Section,
    Strategy, duration, parse_fqdn,
};
use crate::source::ClusterSettings;
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::crds::{KubeDomain, KubeRoute};
use crate::source::kubernetes::names::CLASS_LABEL;
use crate::source::kubernetes::object::KubeObject;

pub struct DomainVerdict {
    pub object: Arc<KubeObject<KubeDomain>>,
    pub owner: Option<OwnerReference>,
    pub route: Option<Arc<KubeObject<KubeRoute>>>,
    /// Why its Route serves nobody, though the Domain has its host.
    pub route_closed: Option<StatusFault>,
    /// A TLSRoute serves its host without a Domain. If renaming it deleted an enforced Domain, the host would open.
    pub outlives_tls_route: bool,
    /// What is wrong with its own spec.
    pub invalid: Option<String>,
}

#[derive(Debug, thiserror::Error)]
enum InvalidDomain {
    #[error("its spec can't be read: {0}")]
    Unreadable(String),
    #[error("its `{field}` is not valid: {why}")]
    Field { field: &'static str, why: String },
    #[error("its `tlsStrategy` must be `platform` or `custom`")]
    Strategy,
}

/// Gives a verdict on each Domain, and the Routes that no Domain names.
pub fn lower(
    cluster: &ClusterSnapshot,
    settings: &ClusterSettings,
    gateways: &[GatewayVerdict],
    backends: &mut ServiceBackends<'_>,
    model: &mut Declared,
) -> (Vec<DomainVerdict>, Vec<Arc<KubeObject<KubeRoute>>>) {
    let served: HashSet<_> =
        model.routes.iter().filter(|_| !cluster.domains.is_empty()).map(|route| &route.id).collect();
    let mut domains = Vec::new();
    let mut verdicts = Vec::new();
    for object in cluster.domains.values().filter(|domain| is_ours(domain, cluster, settings)) {
        let name = &object.body.spec.contract.route_ref.name;
        let wanted = (object.namespace.clone(), name.clone());
        let route = cluster.routes.get(&wanted);
        let tls_route = cluster.tls_routes.get(&wanted);
        let read = read(object);
        let invalid = read.as_ref().err().map(ToString::to_string);
        if let Some(domain) = read.ok().or_else(|| placeholder(object)) {
            let on_record = claimed_host(object) == domain.host.as_str();
            let owner = match (&invalid, route, tls_route.map(|route| route.id(Kind::GatewayRoute))) {
                (Some(why), ..) => Owner::Unusable(Reason::new(why, "correct it")),
                (None, Some(route), _) => {
                    let ingresses = ingresses(&domain, on_record, gateways, cluster, model);
                    workload(&domain, route, ingresses, backends)
                }
                (None, None, Some(id)) if served.contains(&id) => Owner::TlsRoute(id),
                (None, None, Some(_)) => Owner::Absent(Reason::new(
                    format!("its TLSRoute `{name}` is served on no listener"),
                    "see that route's status",
                )),
                (None, None, None) => Owner::Absent(Reason::new(
                    format!("there is no Route or TLSRoute `{name}` in this namespace"),
                    "add it, or remove the Domain",
                )),
            };
            domains.push(DeclaredDomain { domain, owner, created: object.created, on_record });
        }
        let outlives_tls_route = is_enforced(object);
        let tls_owner = tls_route.filter(|_| !outlives_tls_route).map(|route| route.as_owner());
        let owner = route.map(|route| route.as_owner()).or(tls_owner);
        verdicts.push(DomainVerdict {
            object: object.clone(),
            owner,
            route: route.cloned(),
            route_closed: None,
            outlives_tls_route,
            invalid,
        });
    }
    model.domains.extend(domains);
    let all = cluster.domains.values();
    let named: HashSet<_> =
        all.map(|domain| (&domain.namespace, &domain.body.spec.contract.route_ref.name)).collect();
    let routes = cluster.routes.values().filter(|_| settings.classes.is_empty());
    let unclaimed = routes.filter(|route| !named.contains(&(&route.namespace, &route.name)));
    (verdicts, unclaimed.cloned().collect())
}

/// A label that names no GatewayClass counts as none, so that a slip in it can't open an enforced host.
fn is_ours(domain: &KubeObject<KubeDomain>, cluster: &ClusterSnapshot, settings: &ClusterSettings) -> bool {
    let label = domain.labels.get(CLASS_LABEL);
    if !settings.classes.is_empty() {
        return label.is_some_and(|class| settings.classes.contains(class));
    }
    let class = label.and_then(|class| cluster.classes.get(&(String::new(), class.clone())));
    class.is_none_or(|class| class.body.spec.controller_name == settings.controller)
}

fn read(object: &KubeObject<KubeDomain>) -> Result<Domain, InvalidDomain> {
    if let Some(why) = &object.unreadable {
        return Err(InvalidDomain::Unreadable(why.clone()));
    }
    fn field<E: ToString>(field: &'static str) -> impl FnOnce(E) -> InvalidDomain {
        move |why| InvalidDomain::Field { field, why: why.to_string() }
    }
    let contract = &object.body.spec.contract;
    let renew_before = contract.renew_before.as_deref().filter(|text| !text.is_empty()).map(duration::parse);
    Ok(Domain {
        host: parse_fqdn(&contract.host).map_err(field("host"))?,
        name: ObjectName::new(&object.namespace, &object.name).map_err(field("name"))?,
        strategy: match contract.tls_strategy.as_str() {
            "platform" => Strategy::Platform,
            "custom" => Strategy::Custom,
            _ => return Err(InvalidDomain::Strategy),
        },
        renew_before: renew_before
            .transpose()
            .map_err(field("renewBefore"))?
            .filter(|window| !window.is_zero()),
        mtls: is_enforced(object),
    })
}

/// A mistake elsewhere in a Domain must not leave an enforced host open, nor give its host to another Domain.
fn placeholder(object: &KubeObject<KubeDomain>) -> Option<Domain> {
    let host =
        Hostname::parse(&object.body.spec.contract.host).or_else(|_| Hostname::parse(claimed_host(object)));
    Some(Domain::placeholder(
        ObjectName::new(&object.namespace, &object.name).ok()?,
        host.ok()?,
        is_enforced(object),
    ))
}

/// A Domain that can't be read counts as enforced.
fn is_enforced(object: &KubeObject<KubeDomain>) -> bool {
    object.unreadable.is_some() || object.body.is_enforced()
}

fn claimed_host(object: &KubeObject<KubeDomain>) -> &str {
    match object.unreadable {
        None => &object.body.status.contract.claimed_host,
        Some(_) => object.status["contract"]["claimedHost"].as_str().unwrap_or_default(),
    }
}

/// The ingresses of the listeners whose hostname and namespaces admit the Domain, each with its closest one's settings.
fn ingresses(
    domain: &Domain,
    on_record: bool,
    gateways: &[GatewayVerdict],
    cluster: &ClusterSnapshot,
    model: &Declared,
) -> BTreeMap<usize, Option<Arc<Section>>> {
    let host = NamePattern::Exact(domain.host.clone());
    let admitting = all_listeners(gateways).filter(|(gateway, listener)| {
        // Another Gateway's more specific listener can't take away a host that has been granted.
        let own_is_closer = |other: &ListenerVerdict| {
            other.ingress == listener.ingress
                && host
                    .with_wider()
                    .take_while(|wider| *wider != listener.hostname)
                    .any(|wider| wider == other.hostname)
        };
        let isolated = if on_record {
            !gateway.listeners.iter().any(own_is_closer)
        } else {
            listener.owns(&host, model)
        };
        listener.hostname.matches(Some(&domain.host))
            && isolated
            && gateway.admits(&listener.spec, domain.name.namespace(), cluster)
    });
    let mut closest_last: Vec<_> = admitting.map(|(_, listener)| listener).collect();
    closest_last.sort_by_key(|listener| listener.hostname.with_wider().count());
    let section = |listener: &ListenerVerdict| {
        let unserved =
            closest(gateways, listener.spec.port, &host).filter(|(_, closest)| closest.ingress.is_none());
        unserved.and_then(|(_, closest)| closest.section.clone()).or(listener.section.clone())
    };
    closest_last.iter().filter_map(|listener| Some((listener.ingress?, section(listener)))).collect()
}

fn workload(
    domain: &Domain,
    route: &KubeObject<KubeRoute>,
    ingresses: BTreeMap<usize, Option<Arc<Section>>>,
    backends: &mut ServiceBackends<'_>,
) -> Owner {
    let written = &route.body.spec.contract;
    let Ok(host) = Hostname::parse(&written.host) else {
        return Owner::Unusable(Reason::new(
            format!("its Route `{}` has no valid `host` and `serviceUnitRef`", route.name),
            "correct it",
        ));
    };
    let enabled = written.enabled != Some(false);
    let tls_enabled = written.tls_enabled != Some(false);
    let contract =
        RouteContract { host, enabled, tls_enabled, path: written.path.clone().unwrap_or_default() };
    if let Some(objection) = contract.objection(&route.name, &domain.host) {
        return objection;
    }
    if ingresses.is_empty() {
        return Owner::Absent(Reason::new(
            format!("no Gateway listener admits {} from this namespace", domain.host),
            "check their `hostname` and `allowedRoutes`",
        ));
    }
    let backend = backends.service(&route.namespace, &written.service_unit_ref.name, |ports| {
        ports.iter().find(|port| port.name == "https" || port.name == "tls").or(ports.first()).copied()
    });
    match backend {
        Ok(backend) => Owner::Route {
            id: route.id(Kind::Route),
            ingresses: ingresses.into_iter().collect(),
            destination: Destination::new(backend, None, 1),
            tls_enabled,
        },
        Err((_, why)) => Owner::Unusable(Reason::new(why, "correct its Route's `serviceUnitRef`")),
    }
}
