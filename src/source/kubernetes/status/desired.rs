//! The status that each object should have. Each function gives `None` if it has that already.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::domain::{Condition, Phase, Report, Status, TlsStatus};
use crate::source::kubernetes::cache::Object;
use crate::source::kubernetes::crds;
use crate::source::kubernetes::crds::{Domain, DomainStatus};
use crate::source::kubernetes::lower::{DomainVerdict, Fault, GatewayVerdict, ListenerVerdict, RouteVerdict};
use crate::source::kubernetes::names::{CONTROLLER, GATEWAY_GROUP};
use crate::source::kubernetes::objects::{Address, Gateway, GatewayClass, Kind, TlsRoute};

pub fn class(object: &Object<GatewayClass>, fault: &Option<Fault>) -> Option<Value> {
    let conditions = merged(object, &object.status, vec![condition("Accepted", fault)]);
    changed(&object.status, json!({"conditions": conditions}))
}

pub fn gateway(object: &Object<Gateway>, verdict: &GatewayVerdict, addresses: &[Address]) -> Option<Value> {
    let bad: Vec<_> = verdict
        .listeners
        .iter()
        .filter(|listener| listener.refused.is_some())
        .map(|listener| listener.spec.name.as_str())
        .collect();
    let some_bad = (!bad.is_empty())
        .then(|| ("ListenersNotValid", format!("these listeners are not accepted: {}", bad.join(", "))));
    let refused =
        verdict.refused.clone().or(some_bad.clone().filter(|_| bad.len() == verdict.listeners.len()));
    let accepted = match (&refused, some_bad) {
        (None, Some((reason, message))) => {
            Condition::new("Accepted", true, reason, &message, Timestamp::now())
        }
        _ => condition("Accepted", &refused),
    };
    let unprogrammed = refused.map(|(_, message)| ("Invalid", message)).or(verdict.address_fault.clone());
    let listeners: Vec<_> = verdict.listeners.iter().map(|verdict| listener(object, verdict)).collect();
    let addresses = Some(addresses).filter(|addresses| !addresses.is_empty() && unprogrammed.is_none());
    let conditions = merged(object, &object.status, vec![accepted, condition("Programmed", &unprogrammed)]);
    changed(&object.status, json!({"conditions": conditions, "listeners": listeners, "addresses": addresses}))
}

fn listener(gateway: &Object<Gateway>, verdict: &ListenerVerdict) -> Value {
    let before = list(&gateway.status["listeners"])
        .iter()
        .find(|listener| listener["name"] == verdict.spec.name)
        .unwrap_or_default();
    let why = verdict.refused.as_ref().map_or("its Gateway is not served", |(_, message)| message);
    let conflict = if verdict.conflicted { ("HostnameConflict", why) } else { ("NoConflicts", "") };
    let conditions = vec![
        condition("Accepted", &verdict.refused),
        condition("Programmed", &verdict.ingress.is_none().then(|| ("Invalid", why.to_owned()))),
        condition(
            "ResolvedRefs",
            &verdict
                .names_other_kinds
                .then(|| ("InvalidRouteKinds", "only TLSRoute is supported".to_owned())),
        ),
        Condition::new("Conflicted", verdict.conflicted, conflict.0, conflict.1, Timestamp::now()),
    ];
    json!({
        "name": verdict.spec.name,
        "attachedRoutes": verdict.attached_routes,
        "supportedKinds": Vec::from_iter(verdict.takes_tls_routes.then(|| json!({"group": GATEWAY_GROUP, "kind": TlsRoute::KIND}))),
        "conditions": merged(gateway, before, conditions),
    })
}

/// Other controllers' entries stay as they are and where they are.
pub fn route(object: &Object<TlsRoute>, verdict: &RouteVerdict) -> Option<Value> {
    let before = list(&object.status["parents"]);
    let is_ours = |entry: &Value| entry["controllerName"] == CONTROLLER;
    let mut ours: Vec<Value> = Vec::new();
    for (parent, fault) in &verdict.parents {
        let parent = json!(parent);
        let old =
            before.iter().find(|entry| is_ours(entry) && entry["parentRef"] == parent).unwrap_or_default();
        let conditions = merged(
            object,
            old,
            vec![condition("Accepted", fault), condition("ResolvedRefs", &verdict.unresolved)],
        );
        ours.push(json!({"parentRef": parent, "controllerName": CONTROLLER, "conditions": conditions}));
    }
    let keep = |old: &Value| match ours.iter().position(|new| new["parentRef"] == old["parentRef"]) {
        _ if !is_ours(old) => Some(old.clone()),
        at => Some(ours.remove(at?)),
    };
    let mut parents: Vec<Value> = before.iter().filter_map(keep).collect();
    parents.append(&mut ours);
    (parents != before).then(|| json!({"parents": parents}))
}

/// The Domain's owners with its Route among them, so that deleting that deletes the Domain.
pub fn owners(object: &Object<Domain>, verdict: &DomainVerdict) -> Option<Value> {
    let route_kinds = [crds::Route::resource(), TlsRoute::resource()];
    let mut owners = object.owners.clone();
    // One to a Route of the right name that is gone stays: that is the cascade under way.
    owners.retain(|owner| {
        object.unreadable.is_some()
            || owner.name == object.body.spec.contract.route_ref.name
            || !route_kinds
                .iter()
                .any(|kind| kind.kind == owner.kind && kind.api_version == owner.api_version)
    });
    if verdict.outlives_tls_route {
        owners.retain(|owner| owner.kind != TlsRoute::KIND);
    }
    let missing = verdict.owner.clone().filter(|route| owners.iter().all(|owner| owner.uid != route.uid));
    owners.extend(missing);
    (owners != object.owners).then(|| json!(owners))
}

pub fn domain(object: &Object<Domain>, verdict: &DomainVerdict, report: Option<&Report>) -> Option<Value> {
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
    let is_looking = status
        .conditions
        .iter()
        .any(|condition| ["Accepted", "Probing"].contains(&condition.reason.as_str()));
    if is_looking
        && object.status["contract"]["conditions"][0]["observedGeneration"] == json!(object.generation)
    {
        return None;
    }
    stamp(object, &object.status, &mut status.conditions);
    let mut wanted = json!(DomainStatus { status: &status, contract: &status });
    wanted["conditions"] = merged(object, &object.status, status.conditions);
    // Another definition of Domain may prune all else.
    ["conditions", "contract"].iter().any(|key| wanted[key] != object.status[key]).then_some(wanted)
}

fn condition(kind: &str, fault: &Option<Fault>) -> Condition {
    let (reason, message) = fault.as_ref().map_or((kind, ""), |(reason, message)| (reason, message));
    Condition::new(kind, fault.is_none(), reason, message, Timestamp::now())
}

/// Gives conditions the object's generation, and their earlier times.
fn stamp<K>(object: &Object<K>, before: &Value, conditions: &mut [Condition]) {
    let before: Vec<Condition> = list(&before["conditions"])
        .iter()
        .filter_map(|old| serde::Deserialize::deserialize(old).ok())
        .collect();
    Condition::keep_times(conditions, &before);
    for condition in conditions {
        condition.observed_generation = object.generation;
    }
}

/// Ours in place of those of the same type in `before`, with other people's left alone.
fn merged<K>(object: &Object<K>, before: &Value, mut ours: Vec<Condition>) -> Value {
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
fn changed(status: &Value, fields: Value) -> Option<Value> {
    let mut wanted = status.as_object().cloned().unwrap_or_default();
    wanted.extend(fields.as_object().cloned().unwrap_or_default());
    wanted.retain(|_, value| !value.is_null());
    Some(Value::Object(wanted)).filter(|wanted| wanted != status)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
