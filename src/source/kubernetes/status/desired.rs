//! The status that each object should have.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::domain::{DomainReport, Phase, Status, StatusCondition, TlsStatus};
use crate::source::ClusterSettings;
use crate::source::kubernetes::crds::DomainStatus;
use crate::source::kubernetes::lower::{
    DomainVerdict, GatewayVerdict, ListenerVerdict, PROTOCOL_CONFLICT, PolicyVerdict, PublishedAddresses,
    RouteVerdict,
};
use crate::source::kubernetes::objects::{
    GATEWAY_GROUP, GatewayClass, KubeDomain, KubeGateway, KubeIngress, KubeKind, KubeObject, KubeRoute,
    Policy, StatusFault, TargetRef, TcpRoute, TlsRoute,
};

/// The features are in the order of their names, as Gateway API asks.
const FEATURES: [&str; 4] = ["Gateway", "ReferenceGrant", "TCPRoute", "TLSRoute"];

pub enum ObjectUpdate {
    Status(Value),
    /// For a built-in kind, which would lose its annotations and labels if its status were replaced.
    StatusPatch(Value),
    Owners(Value),
}

/// `None` if the object is as it should be.
pub type Update = Option<ObjectUpdate>;

pub fn class(
    object: &KubeObject<GatewayClass>,
    fault: &Option<StatusFault>,
    takes_tcp_routes: bool,
) -> Update {
    let conditions = merged(object, &object.status, vec![condition("Accepted", fault)]);
    let features = FEATURES.into_iter().filter(|name| takes_tcp_routes || *name != TcpRoute::KIND);
    let features: Vec<_> = features.map(|name| json!({"name": name})).collect();
    changed(&object.status, json!({"conditions": conditions, "supportedFeatures": features}))
}

pub fn gateway(
    object: &KubeObject<KubeGateway>,
    verdict: &GatewayVerdict,
    published: &PublishedAddresses,
) -> Update {
    let bad = verdict.listeners.iter().filter(|listener| listener.refused.is_some());
    let bad: Vec<_> = bad.map(|listener| listener.spec.name.as_str()).collect();
    let some_bad = (!bad.is_empty())
        .then(|| ("ListenersNotValid", format!("these listeners are not accepted: {}", bad.join(", "))));
    let refused =
        verdict.refused.clone().or(some_bad.clone().filter(|_| bad.len() == verdict.listeners.len()));
    let accepted = match (&refused, some_bad) {
        (None, Some((reason, why))) => StatusCondition::new("Accepted", true, reason, &why, Timestamp::now()),
        _ => condition("Accepted", &refused),
    };
    let unprogrammed = refused.map(|(_, message)| ("Invalid", message)).or(verdict.address_fault.clone());
    let unprogrammed = unprogrammed.or(published.pending.clone());
    let served = verdict.listeners.iter().filter(|listener| listener.ingress.is_some());
    let unreachable: Option<Vec<_>> = served.map(|listener| listener.unreachable.clone()).collect();
    let addresses = Some(&published.addresses).filter(|all| !all.is_empty() && unprogrammed.is_none());
    let programmed = condition("Programmed", &unprogrammed.or(unreachable.and_then(|mut all| all.pop())));
    let conditions = merged(object, &object.status, vec![accepted, programmed]);
    let listeners: Vec<_> = verdict.listeners.iter().map(|verdict| listener(object, verdict)).collect();
    changed(&object.status, json!({"conditions": conditions, "listeners": listeners, "addresses": addresses}))
}

fn listener(gateway: &KubeObject<KubeGateway>, verdict: &ListenerVerdict) -> Value {
    let before = list(&gateway.status["listeners"]).iter().find(|old| old["name"] == verdict.spec.name);
    let why = verdict.refused.as_ref().map_or("its Gateway is not served", |(_, message)| message);
    let (conflicted, conflict) = match verdict.refused {
        Some((reason @ ("HostnameConflict" | PROTOCOL_CONFLICT), _)) => (true, (reason, why)),
        _ => (false, ("NoConflicts", "")),
    };
    let unserved = verdict.ingress.is_none().then(|| ("Invalid", why.to_owned()));
    let other_kinds = (
        "InvalidRouteKinds",
        "a TLS listener takes only TLSRoutes, and a TCP listener only TCPRoutes".to_owned(),
    );
    let conditions = vec![
        condition("Accepted", &verdict.refused),
        noted(condition("Programmed", &unserved.or(verdict.unreachable.clone())), &verdict.quic_fault),
        condition("ResolvedRefs", &verdict.names_other_kinds.then_some(other_kinds)),
        StatusCondition::new("Conflicted", conflicted, conflict.0, conflict.1, Timestamp::now()),
    ];
    json!({
        "name": verdict.spec.name,
        "attachedRoutes": verdict.attached_routes,
        "supportedKinds": Vec::from_iter(verdict.route_kind.map(|kind| json!({"group": GATEWAY_GROUP, "kind": kind}))),
        "conditions": merged(gateway, before.unwrap_or_default(), conditions),
    })
}

pub fn route<K>(object: &KubeObject<K>, verdict: &RouteVerdict<K>, controller: &str) -> Update {
    let entries = verdict.parents.iter().map(|parent| {
        let accepted = noted(condition("Accepted", &parent.refused), parent.lost.iter().map(|(_, why)| why));
        (json!(parent.reference), vec![accepted, condition("ResolvedRefs", &verdict.unresolved)])
    });
    let is_foreign =
        |old: &Value| verdict.foreign_parents.iter().any(|parent| json!(parent) == old["parentRef"]);
    with_entries(object, ["parents", "parentRef"], controller, entries, is_foreign)
}

/// Each target stands as its own ancestor.
pub fn policy<K: Policy>(
    object: &KubeObject<K>,
    verdict: &PolicyVerdict<K>,
    settings: &ClusterSettings,
) -> Update {
    let reference = |TargetRef { group, kind, name, section_name }: &TargetRef| {
        let mut whole = json!({"group": group, "kind": kind, "namespace": object.namespace, "name": name});
        if let Some(section) = section_name {
            whole["sectionName"] = json!(section);
        }
        whole
    };
    let targets = || object.body.spec().target_refs.iter().map(reference);
    let entries = targets().zip(&verdict.targets).filter_map(|(target, result)| {
        Some((target, vec![noted(condition("Accepted", &result.clone()?.err()), &verdict.notes)]))
    });
    // An installation of another class may serve the target, under our controller's name.
    let is_foreign = |old: &Value| {
        !settings.classes.is_empty()
            && old["conditions"][0]["reason"] != "TargetNotFound"
            && targets().any(|target| target == old["ancestorRef"])
    };
    with_entries(object, ["ancestors", "ancestorRef"], &settings.controller, entries, is_foreign)
}

/// A status that is a list of entries, one for each reference and controller. Others' stay as and where they are.
fn with_entries<K>(
    object: &KubeObject<K>,
    [list_key, reference_key]: [&str; 2],
    controller: &str,
    entries: impl Iterator<Item = (Value, Vec<StatusCondition>)>,
    is_foreign: impl Fn(&Value) -> bool,
) -> Update {
    let before = list(&object.status[list_key]);
    let mut all = before.to_vec();
    let mut current = Vec::new();
    for (reference, conditions) in entries {
        let at =
            all.iter().position(|old| old["controllerName"] == controller && old[reference_key] == reference);
        let conditions = merged(object, at.map_or(&Value::Null, |at| &all[at]), conditions);
        let entry = json!({reference_key: reference, "controllerName": controller, "conditions": conditions});
        match at {
            Some(at) => all[at] = entry,
            None => all.push(entry),
        }
        current.push(reference);
    }
    all.retain(|entry| {
        entry["controllerName"] != controller || current.contains(&entry[reference_key]) || is_foreign(entry)
    });
    (all != before).then(|| ObjectUpdate::Status(json!({list_key: all})))
}

pub fn ingress(object: &KubeObject<KubeIngress>, is_served: bool, published: &PublishedAddresses) -> Update {
    let addresses = published.addresses.iter().filter(|_| published.pending.is_none());
    let entries: Vec<_> = addresses
        .map(|address| json!({if address.r#type == "Hostname" { "hostname" } else { "ip" }: address.value}))
        .collect();
    let has_ours = list(&object.status["loadBalancer"]["ingress"]) == entries;
    let is_due = if is_served { !has_ours } else { has_ours && !entries.is_empty() };
    is_due.then(|| {
        ObjectUpdate::StatusPatch(json!({"loadBalancer": {"ingress": is_served.then_some(entries)}}))
    })
}

/// A Route is served through its Domain, so `claim` is that Domain's condition and verdict, if it has a Domain.
pub fn workload_route(
    object: &KubeObject<KubeRoute>,
    claim: Option<(&StatusCondition, &DomainVerdict)>,
) -> Update {
    let accepted = match claim {
        Some((_, domain)) if domain.route_closed.is_some() => condition("Accepted", &domain.route_closed),
        Some((claim, _)) => StatusCondition { r#type: "Accepted".to_owned(), ..claim.clone() },
        None => condition("Accepted", &Some(("NoDomain", "no Domain names it in its routeRef".to_owned()))),
    };
    changed(&object.status, json!({"conditions": merged(object, &object.status, vec![accepted])}))
}

/// The Domain's owners with its Route among them, so that deleting that deletes the Domain.
pub fn owners(object: &KubeObject<KubeDomain>, verdict: &DomainVerdict) -> Update {
    let route_kinds = [(KubeRoute::GROUP, KubeRoute::KIND), (TlsRoute::GROUP, TlsRoute::KIND)];
    let mut owners = object.owners.clone();
    // A reference to a deleted Route of the right name stays, since the garbage collector is about to follow it.
    owners.retain(|owner| {
        let is_route = route_kinds
            .iter()
            .any(|(group, kind)| *kind == owner.kind && owner.api_version.starts_with(group));
        object.unreadable.is_some() || owner.name == object.body.spec.contract.route_ref.name || !is_route
    });
    owners.retain(|owner| !verdict.object.is_enforced() || owner.kind != TlsRoute::KIND);
    let missing = verdict.owner.clone().filter(|route| owners.iter().all(|owner| owner.uid != route.uid));
    owners.extend(missing);
    (owners != object.owners).then(|| ObjectUpdate::Owners(json!(owners)))
}

pub fn domain(
    object: &KubeObject<KubeDomain>,
    verdict: &DomainVerdict,
    report: Option<&DomainReport>,
) -> Update {
    let mut status = match &verdict.invalid {
        Some(why) => {
            let conditions = ["DomainClaimReady", "CertificateReady", "Ready"]
                .map(|kind| condition(kind, &Some(("Invalid", why.clone()))));
            Status {
                phase: Phase::Failed,
                tls_status: TlsStatus::Failed,
                message: why.clone(),
                conditions: conditions.into(),
                // A mistake in its spec must not lose it the host.
                claimed_host: report.and_then(|report| report.status.claimed_host.clone()),
                ..Status::default()
            }
        }
        None => report?.status.clone(),
    };
    // A replica that has just started knows less than the status does.
    let is_looking = status.conditions.iter().any(|it| ["Accepted", "Probing"].contains(&it.reason.as_str()));
    let observed = &object.status["contract"]["conditions"][0]["observedGeneration"];
    if is_looking && *observed == json!(object.generation) {
        return None;
    }
    stamp(object, &object.status, &mut status.conditions);
    let mut wanted = json!(DomainStatus { status: &status, contract: &status });
    wanted["conditions"] = merged(object, &object.status, status.conditions);
    // Another definition of Domain may prune all else.
    let differs = ["conditions", "contract"].iter().any(|key| wanted[key] != object.status[key]);
    differs.then_some(ObjectUpdate::Status(wanted))
}

fn condition(kind: &str, fault: &Option<StatusFault>) -> StatusCondition {
    let (reason, message) = fault.as_ref().map_or((kind, ""), |(reason, message)| (reason, message));
    StatusCondition::new(kind, fault.is_none(), reason, message, Timestamp::now())
}

/// A true condition can still have something to say.
fn noted<'a>(mut condition: StatusCondition, notes: impl IntoIterator<Item = &'a String>) -> StatusCondition {
    if condition.message.is_empty() {
        condition.message = Vec::from_iter(notes.into_iter().cloned()).join("; ");
    }
    condition
}

/// Gives conditions the object's generation, and their earlier times.
fn stamp<K>(object: &KubeObject<K>, before: &Value, conditions: &mut [StatusCondition]) {
    let before = list(&before["conditions"]).iter();
    let before: Vec<_> = before.filter_map(|old| StatusCondition::deserialize(old).ok()).collect();
    StatusCondition::keep_times(conditions, &before);
    for condition in conditions {
        condition.observed_generation = object.generation;
    }
}

/// Puts our conditions in place of those of the same type in `before`, with other people's left alone.
fn merged<K>(object: &KubeObject<K>, before: &Value, mut ours: Vec<StatusCondition>) -> Value {
    stamp(object, before, &mut ours);
    let mut all = list(&before["conditions"]).to_vec();
    for condition in ours {
        match all.iter_mut().find(|old| old["type"] == condition.r#type) {
            Some(old) => *old = json!(condition),
            None => all.push(json!(condition)),
        }
    }
    all.into()
}

/// `status` with these fields set, or removed where they are null.
fn changed(status: &Value, fields: Value) -> Update {
    let mut wanted = status.as_object().cloned().unwrap_or_default();
    wanted.extend(fields.as_object().cloned().unwrap_or_default());
    wanted.retain(|_, value| !value.is_null());
    Some(Value::Object(wanted)).filter(|wanted| wanted != status).map(ObjectUpdate::Status)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
