//! Domains, with the Routes or TLSRoutes that own them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::GatewayVerdict;
use super::backends::Backends;
use crate::kubernetes::cache::Object;
use crate::kubernetes::cluster::Snapshot;
use crate::kubernetes::crds;
use crate::model::duration;
use crate::model::hostname::{Hostname, NamePattern};
use crate::model::{
    Destination, Domain, Enforcement, Kind, Mapping, Model, ObjectId, ObjectName, Owner, RouteContract,
    Scope, Strategy, parse_fqdn,
};

pub struct DomainVerdict {
    pub object: Arc<Object<crds::Domain>>,
    pub owner: Option<OwnerReference>,
    /// Why it isn't in the model at all.
    pub invalid: Option<String>,
}

pub fn lower(
    cluster: &Snapshot,
    gateways: &[GatewayVerdict],
    backends: &mut Backends<'_>,
    model: &mut Model,
) -> Vec<DomainVerdict> {
    let served = model.routes.iter().enumerate().filter(|_| !cluster.domains.is_empty());
    let served: HashMap<&ObjectId, usize> = served.map(|(at, route)| (&route.id, at)).collect();
    let (mut domains, mut closed, mut verdicts) = (Vec::new(), Vec::new(), Vec::new());
    for object in cluster.domains.values() {
        let wanted = (object.namespace.clone(), object.body.spec.contract.route_ref.name.clone());
        let (route, tls_route) = (cluster.routes.get(&wanted), cluster.tls_routes.get(&wanted));
        let domain = read(object).map(|mut domain| {
            let name = &wanted.1;
            domain.owner = match (
                route,
                tls_route.map(|tls_route| served.get(&super::routes::identity(tls_route))),
            ) {
                (Some(route), _) => {
                    workload(&domain, route, ingresses(&domain, gateways, cluster, model), backends)
                }
                (None, Some(Some(at))) => Owner::TlsRoute(*at),
                (None, Some(None)) => Owner::Absent(format!(
                    "its TLSRoute `{name}` is served on no listener; see that route's status"
                )),
                (None, None) => Owner::Absent(format!(
                    "there is no Route or TLSRoute `{name}` in this namespace; add it, or remove the Domain"
                )),
            };
            domains.push(domain);
        });
        if let (Err(_), Some(tls_route)) = (&domain, tls_route) {
            closed.extend(closed_mapping(object, &super::routes::identity(tls_route), model));
        }
        let owner = route.map(|route| route.as_owner()).or_else(|| tls_route.map(|route| route.as_owner()));
        verdicts.push(DomainVerdict { object: object.clone(), owner, invalid: domain.err() });
    }
    model.domains.extend(domains);
    model.mappings.extend(closed);
    verdicts
}

/// A mistake elsewhere in a Domain that enforces mTLS must not leave its TLSRoute serving the host to all.
fn closed_mapping(object: &Object<crds::Domain>, route: &ObjectId, model: &Model) -> Option<Mapping> {
    let contract = &object.body.spec.contract;
    contract.mtls.as_ref()?.enforced.filter(|enforced| *enforced)?;
    Some(Mapping {
        domain: ObjectName::new(&object.namespace, &object.name).ok()?,
        host: Hostname::parse(&contract.host).ok()?,
        routes: (0..model.routes.len()).filter(|at| model.routes[*at].id == *route).collect(),
        enforcement: Enforcement::Closed,
    })
}

/// All but its owner.
fn read(object: &Object<crds::Domain>) -> Result<Domain, String> {
    object.unreadable.iter().try_for_each(|why| Err(format!("its spec can't be read: {why}")))?;
    let contract = &object.body.spec.contract;
    let host = parse_fqdn(&contract.host).map_err(|why| format!("its `host` is not valid: {why}"))?;
    let renew_before =
        contract.renew_before.as_deref().filter(|text| !text.is_empty()).map(duration::parse).transpose();
    Ok(Domain {
        name: ObjectName::new(&object.namespace, &object.name).map_err(|error| error.to_string())?,
        strategy: match contract.tls_strategy.as_str() {
            "platform" => Strategy::Platform,
            "custom" => Strategy::Custom,
            _ => return Err("its `tlsStrategy` must be `platform` or `custom`".to_owned()),
        },
        renew_before: renew_before
            .map_err(|why| format!("its `renewBefore` is not valid: {why}"))?
            .filter(|window| !window.is_zero()),
        mtls: contract.mtls.as_ref().is_some_and(|mtls| mtls.enforced == Some(true)),
        owner: Owner::Absent(String::new()),
        created: object.created,
        on_record: object.body.status.contract.claimed_host == host.as_str(),
        host,
    })
}

/// Those of the listeners whose hostname and namespaces admit the Domain.
fn ingresses(domain: &Domain, gateways: &[GatewayVerdict], cluster: &Snapshot, model: &Model) -> Vec<usize> {
    let host = NamePattern::Exact(domain.host.clone());
    let listeners =
        gateways.iter().flat_map(|gateway| gateway.listeners.iter().map(move |listener| (gateway, listener)));
    let admitting = listeners.filter(|(gateway, listener)| {
        // Another Gateway's more specific listener can't take away a host that has been granted.
        let own_is_closer = |other: &super::ListenerVerdict| {
            other.ingress == listener.ingress
                && host
                    .with_wider()
                    .take_while(|wider| *wider != listener.hostname)
                    .any(|wider| wider == other.hostname)
        };
        let isolated = if domain.on_record {
            !gateway.listeners.iter().any(own_is_closer)
        } else {
            listener.owns(&host, model)
        };
        listener.hostname.matches(Some(&domain.host))
            && isolated
            && gateway.admits(&listener.spec, domain.name.namespace(), cluster)
    });
    admitting.filter_map(|(_, listener)| listener.ingress).collect::<BTreeSet<_>>().into_iter().collect()
}

fn workload(
    domain: &Domain,
    route: &Object<crds::Route>,
    ingresses: Vec<usize>,
    backends: &mut Backends<'_>,
) -> Owner {
    let written = &route.body.spec.contract;
    let Ok(host) = Hostname::parse(&written.host) else {
        return Owner::Unusable(format!(
            "its Route `{}` has no valid `host` and `serviceUnitRef`; correct it",
            route.name
        ));
    };
    let (enabled, tls_enabled) = (written.enabled != Some(false), written.tls_enabled != Some(false));
    let contract =
        RouteContract { host, enabled, tls_enabled, path: written.path.clone().unwrap_or_default() };
    if let Some(objection) = contract.objection(&route.name, &domain.host) {
        return objection;
    }
    if ingresses.is_empty() {
        return Owner::Absent(format!(
            "no Gateway listener admits {} from this namespace; check their `hostname` and `allowedRoutes`",
            domain.host
        ));
    }
    let backend = backends.service(&route.namespace, &written.service_unit_ref.name, |ports| {
        ports.iter().find(|port| port.name == "https" || port.name == "tls").or(ports.first()).copied()
    });
    match backend {
        Ok(backend) => Owner::Route {
            id: ObjectId::new(Kind::Route, Scope::of_namespace(&route.namespace), &route.name),
            ingresses,
            destination: Destination { backend, port: None, weight: 1 },
            tls_enabled,
        },
        Err((_, why)) => Owner::Unusable(format!("{why}; correct its Route's `serviceUnitRef`")),
    }
}
