//! Writes the status that objects should have, where it differs, while this replica holds the Lease.

mod desired;
mod events;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tokio::sync::watch;

use self::events::Events;
use super::cache::Cache;
use super::link::Link;
use super::lower::{Notice, Policy, PolicyVerdict, Verdicts};
use super::object::Object;
use super::objects::Kind;
use crate::domain::{Domains, Phase, Report};
use crate::model::text::with_causes;
use crate::telemetry::log::throttled;

const GATHERING: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(5);
/// For Events, which expire.
const REFRESH: Duration = Duration::from_secs(600);
const WRITE_DEADLINE: Duration = Duration::from_secs(10);
const WRITES_AT_ONCE: usize = 8;
/// A pass stops here and starts again from the top, so that a flood of routes holds up nothing else.
const WRITES_PER_PASS: usize = 500;

struct Write {
    resource: ApiResource,
    uid: String,
    /// A name, a namespace and the version that this was worked out from, so that nobody's change is lost.
    metadata: Value,
    change: Change,
}

enum Change {
    Status(Value),
    /// For a built-in kind, which would lose its annotations and labels if its status were replaced.
    StatusPatch(Value),
    Owners(Value),
}

pub async fn keep_current(link: Link, mut verdicts: watch::Receiver<Arc<Verdicts>>, domains: Arc<Domains>) {
    let (mut objects, mut reports) = (link.cluster.changes.any.subscribe(), domains.changes());
    // The version of each object that was written to. Until the cache has a newer one, it is left alone.
    let mut written: HashMap<String, Value> = HashMap::new();
    let mut events = Events::default();
    loop {
        let current = verdicts.borrow_and_update().clone();
        objects.mark_unchanged();
        reports.mark_unchanged();
        let mut writes = if link.lease.is_held() { plan(&link, &current, &domains) } else { Vec::new() };
        let earlier = std::mem::take(&mut written);
        let waiting = writes.extract_if(.., |write| earlier.get(&write.uid) == Some(&write.metadata));
        written.extend(waiting.map(|write| (write.uid, write.metadata)));
        writes.truncate(WRITES_PER_PASS);
        let results: Vec<_> = futures_util::stream::iter(writes)
            .map(|write| send(&link, write))
            .buffer_unordered(WRITES_AT_ONCE)
            .collect()
            .await;
        let failed = results.iter().any(Option::is_none);
        written.extend(results.into_iter().flatten());
        let has_more = link.lease.is_held() && events.send(&link, notices(&current, &domains)).await;
        tokio::select! {
            _ = verdicts.changed() => {}
            _ = objects.changed() => {}
            _ = reports.changed() => {}
            () = tokio::time::sleep(REFRESH) => {}
            () = tokio::time::sleep(RETRY), if failed || has_more => {}
        }
        tokio::time::sleep(GATHERING).await;
    }
}

fn plan(link: &Link, verdicts: &Verdicts, domains: &Domains) -> Vec<Write> {
    let (cluster, mut writes) = (&link.cluster, Vec::new());
    for (object, fault) in &verdicts.classes {
        writes.extend(write(&cluster.classes, object, |now| desired::class(now, fault).map(Change::Status)));
    }
    for verdict in &verdicts.gateways {
        writes.extend(write(&cluster.gateways, &verdict.object, |now| {
            desired::gateway(now, verdict, &verdicts.published).map(Change::Status)
        }));
    }
    let reports = domains.reports();
    let reports: HashMap<_, _> = reports
        .iter()
        .map(|report| ((report.metadata.namespace(), report.metadata.name()), report))
        .collect();
    for verdict in &verdicts.domains {
        let report = reports.get(&(verdict.object.namespace.as_str(), verdict.object.name.as_str())).copied();
        writes.extend(write(&cluster.domains, &verdict.object, |now| {
            desired::domain(now, verdict, report)
                .map(Change::Status)
                .or_else(|| desired::owners(now, verdict).map(Change::Owners))
        }));
    }
    writes.extend(of_policies(link, &cluster.listener_policies, &verdicts.listener_policies));
    writes.extend(of_policies(link, &cluster.route_policies, &verdicts.route_policies));
    writes.extend(of_policies(link, &cluster.backend_policies, &verdicts.backend_policies));
    for verdict in &verdicts.ingresses {
        writes.extend(write(&cluster.ingresses, &verdict.object, |now| {
            desired::ingress(now, !verdict.names.is_empty(), &verdicts.published).map(Change::StatusPatch)
        }));
    }
    for verdict in &verdicts.routes {
        writes.extend(write(&cluster.tls_routes, &verdict.object, |now| {
            desired::route(now, verdict, &link.settings.controller).map(Change::Status)
        }));
    }
    // These come last, so that RBAC without the right to them holds up no other status.
    writes.extend(of_routes(link, verdicts, &reports));
    writes
}

fn of_routes(link: &Link, verdicts: &Verdicts, reports: &HashMap<(&str, &str), &Report>) -> Vec<Write> {
    let (cluster, mut writes) = (&link.cluster, Vec::new());
    let mut claims = HashMap::new();
    for verdict in &verdicts.domains {
        let report = reports.get(&(verdict.object.namespace.as_str(), verdict.object.name.as_str()));
        let claim = report
            .and_then(|report| report.status.conditions.iter().find(|it| it.r#type == "DomainClaimReady"));
        // Of several Domains that name one Route, one that has its host speaks for it.
        if let Some((route, claim)) = verdict.route.as_ref().zip(claim) {
            let known = claims.entry(&route.uid).or_insert((route, Some(claim)));
            known.1 = Some(claim).filter(|_| claim.status == "True").or(known.1);
        }
    }
    for (route, claim) in
        claims.into_values().chain(verdicts.unclaimed_routes.iter().map(|route| (route, None)))
    {
        writes.extend(write(&cluster.routes, route, |now| {
            desired::workload_route(now, claim).map(Change::Status)
        }));
    }
    writes
}

fn of_policies<K: Policy>(link: &Link, cache: &Cache<K>, verdicts: &[PolicyVerdict<K>]) -> Vec<Write> {
    let of = |verdict: &PolicyVerdict<K>| {
        write(cache, &verdict.object, |now| desired::policy(now, verdict, &link.settings).map(Change::Status))
    };
    verdicts.iter().filter_map(of).collect()
}

fn notices(verdicts: &Verdicts, domains: &Domains) -> Vec<Notice> {
    let reports = domains.reports();
    let failed = reports.iter().filter(|report| report.status.phase == Phase::Failed);
    let failed: HashMap<_, _> = failed
        .map(|report| ((report.metadata.namespace(), report.metadata.name()), &report.status.message))
        .collect();
    let of_domains = verdicts.domains.iter().filter_map(|verdict| {
        let Object { namespace, name, .. } = &*verdict.object;
        let why = verdict.invalid.as_ref().or(failed.get(&(namespace.as_str(), name.as_str())).copied())?;
        Some(Notice::new(&verdict.object, ("Failed", why.clone())))
    });
    verdicts.notices().into_iter().chain(of_domains).collect()
}

/// A verdict on an object that has changed since says nothing of it; a new one is on its way.
fn write<K: Kind>(
    cache: &Cache<K>,
    judged: &Object<K>,
    change: impl FnOnce(&Object<K>) -> Option<Change>,
) -> Option<Write> {
    let now = cache
        .get(&judged.key())
        .filter(|now| (&now.uid, now.generation) == (&judged.uid, judged.generation))?;
    let change = change(&now)?;
    let metadata =
        json!({"name": now.name, "namespace": now.namespace, "resourceVersion": now.resource_version});
    Some(Write { resource: K::resource(now.version), uid: now.uid.clone(), metadata, change })
}

/// Gives what was written to, unless it has to be tried again.
async fn send(link: &Link, Write { resource, uid, mut metadata, change }: Write) -> Option<(String, Value)> {
    let (version, text) =
        (metadata.clone(), |key: &str| metadata[key].as_str().unwrap_or_default().to_owned());
    let (namespace, name) = (text("namespace"), text("name"));
    let client = Some(link.client.clone()).filter(|_| link.lease.is_held())?;
    let api: Api<DynamicObject> = if namespace.is_empty() {
        Api::all_with(client, &resource)
    } else {
        Api::namespaced_with(client, &namespace, &resource)
    };
    let request = async {
        match change {
            Change::Status(status) => {
                let object = json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "status": status});
                api.replace_status(
                    &name,
                    &PostParams::default(),
                    &serde_json::from_value(object).map_err(kube::Error::SerdeError)?,
                )
                .await
            }
            Change::StatusPatch(status) => {
                let patch = Patch::Merge(json!({"metadata": metadata, "status": status}));
                api.patch_status(&name, &PatchParams::default(), &patch).await
            }
            Change::Owners(owners) => {
                metadata["ownerReferences"] = owners;
                api.patch(&name, &PatchParams::default(), &Patch::Merge(json!({"metadata": metadata}))).await
            }
        }
    };
    match tokio::time::timeout(WRITE_DEADLINE, request).await.ok()? {
        // Whatever changed or removed it will come through the watch.
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
        Err(error) => {
            throttled!(
                warn,
                kind = resource.kind,
                namespace,
                name,
                error = with_causes(&error),
                "can't write status"
            );
            return None;
        }
        Ok(_) => {}
    }
    Some((uid, version))
}
