//! Domains, with the Routes or TLSRoutes that own them.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::gateways::{GatewayVerdict, ListenerVerdict, closest};
use super::lowering::Lowering;
use crate::model::{
    DeclaredDomain, Destination, Domain, Hostname, Kind, NamePattern, ObjectName, Owner, Reason,
    RouteContract, Section, Strategy, duration, parse_fqdn,
};
use crate::source::ClusterSettings;
use crate::source::kubernetes::cluster::ClusterSnapshot;
use crate::source::kubernetes::objects::{
    CLASS_LABEL, KubeDomain, KubeObject, KubeRoute, StatusFault, object_key,
};

/// The places of ingresses in the model, each with the settings of a listener.
type Sections = BTreeMap<usize, Option<Arc<Section>>>;

pub struct DomainVerdict {
    pub object: Arc<KubeObject<KubeDomain>>,
    pub owner: Option<OwnerReference>,
    pub route: Option<Arc<KubeObject<KubeRoute>>>,
    /// Why its Route serves nobody, though the Domain has its host.
    pub route_closed: Option<StatusFault>,
    /// What is wrong with its own spec.
    pub invalid: Option<String>,
}

pub fn lower(pass: &mut Lowering<'_>, gateways: &[GatewayVerdict]) -> Vec<DomainVerdict> {
    let Lowering { cluster, settings, .. } = *pass;
    let routes = pass.model.routes.iter().filter(|_| !cluster.domains.is_empty());
    let served: HashSet<_> = routes.map(|route| route.id.clone()).collect();
    let mut verdicts = Vec::new();
    for object in cluster.domains.values().filter(|domain| is_ours(domain, cluster, settings)) {
        let name = &object.body.spec.contract.route_ref.name;
        let wanted = object_key(&object.namespace, name);
        let route = cluster.routes.get(&wanted);
        let tls_route = cluster.tls_routes.get(&wanted);
        let read = read(object);
        let invalid = read.as_ref().err().cloned();
        if let Some(domain) = read.ok().or_else(|| placeholder(object)) {
            let on_record = claimed_host(object) == domain.host.as_str();
            let owner = match (&invalid, route, tls_route.map(|route| route.id(Kind::GatewayRoute))) {
                (Some(why), ..) => Owner::Unusable(Reason::new(why, "correct it")),
                (None, Some(route), _) => {
                    let ingresses = ingresses(pass, &domain, on_record, gateways);
                    workload(pass, &domain, route, ingresses)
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
            pass.model.domains.push(DeclaredDomain { domain, owner, created: object.created, on_record });
        }
        // A TLSRoute serves its host without a Domain. If renaming it deleted an enforced Domain, the host would open.
        let tls_owner = tls_route.filter(|_| !object.is_enforced()).map(|route| route.as_owner());
        verdicts.push(DomainVerdict {
            object: object.clone(),
            owner: route.map(|route| route.as_owner()).or(tls_owner),
            route: route.cloned(),
            route_closed: None,
            invalid,
        });
    }
    verdicts
}

/// The Routes that no Domain names.
pub fn unclaimed(cluster: &ClusterSnapshot, settings: &ClusterSettings) -> Vec<Arc<KubeObject<KubeRoute>>> {
    let all = cluster.domains.values();
    let named: HashSet<_> =
        all.map(|domain| (&domain.namespace, &domain.body.spec.contract.route_ref.name)).collect();
    let routes = cluster.routes.values().filter(|_| settings.classes.is_empty());
    routes.filter(|route| !named.contains(&(&route.namespace, &route.name))).cloned().collect()
}

/// A label that names no GatewayClass counts as none, so that a slip in it can't open an enforced host.
fn is_ours(domain: &KubeObject<KubeDomain>, cluster: &ClusterSnapshot, settings: &ClusterSettings) -> bool {
    let label = domain.labels.get(CLASS_LABEL);
    if !settings.classes.is_empty() {
        return label.is_some_and(|class| settings.classes.contains(class));
    }
    let class = label.and_then(|class| cluster.classes.get(&object_key("", class)));
    class.is_none_or(|class| class.body.spec.controller_name == settings.controller)
}

fn read(object: &KubeObject<KubeDomain>) -> Result<Domain, String> {
    if let Some(why) = &object.unreadable {
        return Err(format!("its spec can't be read: {why}"));
    }
    let invalid = |field: &str, why: &dyn Display| format!("its `{field}` is not valid: {why}");
    let contract = &object.body.spec.contract;
    let renew_before = contract.renew_before.as_deref().filter(|text| !text.is_empty()).map(duration::parse);
    let renew_before = renew_before.transpose().map_err(|why| invalid("renewBefore", &why));
    Ok(Domain {
        host: parse_fqdn(&contract.host).map_err(|why| invalid("host", &why))?,
        name: ObjectName::new(&object.namespace, &object.name).map_err(|why| invalid("name", &why))?,
        strategy: match contract.tls_strategy.as_str() {
            "platform" => Strategy::Platform,
            "custom" => Strategy::Custom,
            _ => return Err("its `tlsStrategy` must be `platform` or `custom`".to_owned()),
        },
        renew_before: renew_before?.filter(|window| !window.is_zero()),
        mtls: object.is_enforced(),
    })
}

/// A mistake elsewhere in a Domain must not leave an enforced host open, nor give its host to another Domain.
fn placeholder(object: &KubeObject<KubeDomain>) -> Option<Domain> {
    let name = ObjectName::new(&object.namespace, &object.name).ok()?;
    let hosts = [object.body.spec.contract.host.as_str(), claimed_host(object)];
    let host = hosts.into_iter().find_map(|host| Hostname::parse(host).ok())?;
    Some(Domain::placeholder(name, host, object.is_enforced()))
}

fn claimed_host(object: &KubeObject<KubeDomain>) -> &str {
    match object.unreadable {
        None => &object.body.status.contract.claimed_host,
        Some(_) => object.status["contract"]["claimedHost"].as_str().unwrap_or_default(),
    }
}

/// The ingresses of the listeners whose hostname and namespaces admit the Domain, each with its closest one's settings.
fn ingresses(pass: &Lowering<'_>, domain: &Domain, on_record: bool, gateways: &[GatewayVerdict]) -> Sections {
    let host = NamePattern::Exact(domain.host.clone());
    let mut closest_last = Vec::new();
    for GatewayVerdict { listeners, .. } in gateways {
        closest_last.extend(listeners.iter().filter(|listener| {
            // Another Gateway's more specific listener can't take away a host that has been granted.
            let mut closer = host.with_wider().take_while(|wider| *wider != listener.hostname);
            let is_own =
                |wider| listeners.iter().any(|it| it.ingress == listener.ingress && it.hostname == wider);
            let isolated = if on_record { !closer.any(is_own) } else { listener.owns(&host, pass.model) };
            !listener.is_tcp()
                && listener.hostname.matches(Some(&domain.host))
                && isolated
                && listener.admits(domain.name.namespace(), pass.cluster)
        }));
    }
    closest_last.sort_by_key(|listener| listener.hostname.with_wider().count());
    let section = |listener: &ListenerVerdict| {
        let unserved =
            closest(gateways, listener.spec.port, &host).filter(|closest| closest.ingress.is_none());
        unserved.and_then(|closest| closest.section.clone()).or(listener.section.clone())
    };
    closest_last.iter().filter_map(|listener| Some((listener.ingress?, section(listener)))).collect()
}

fn workload(pass: &mut Lowering<'_>, domain: &Domain, route: &KubeObject<KubeRoute>, on: Sections) -> Owner {
    let written = &route.body.spec.contract;
    let Ok(host) = Hostname::parse(&written.host) else {
        let why = format!("its Route `{}` has no valid `host` and `serviceUnitRef`", route.name);
        return Owner::Unusable(Reason::new(why, "correct it"));
    };
    let enabled = written.enabled != Some(false);
    let tls_enabled = written.tls_enabled != Some(false);
    let path = written.path.clone().unwrap_or_default();
    let contract = RouteContract { host, enabled, tls_enabled, path };
    if let Some(objection) = contract.objection(&route.name, &domain.host) {
        return objection;
    }
    if on.is_empty() {
        let why = format!("no Gateway listener admits {} from this namespace", domain.host);
        return Owner::Absent(Reason::new(why, "check their `hostname` and `allowedRoutes`"));
    }
    let backend = pass.backends.service(&route.namespace, &written.service_unit_ref.name, |ports| {
        ports.iter().find(|port| port.name == "https" || port.name == "tls").or(ports.first()).copied()
    });
    match backend {
        Ok(backend) => Owner::Route {
            id: route.id(Kind::Route),
            ingresses: on.into_iter().collect(),
            destination: Destination::new(backend, None, 1),
            tls_enabled,
        },
        Err((_, why)) => Owner::Unusable(Reason::new(why, "correct its Route's `serviceUnitRef`")),
    }
}
