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

use self::events::EventWriter;
use super::cache::Cache;
use super::link::Link;
use super::lower::{DomainVerdict, Notice, PolicyVerdict, Verdicts};
use super::object::{KubeObject, ObjectKey};
use super::objects::{KubeKind, Policy};
use crate::domain::{Domains, Phase, Report};
use crate::model::text::with_causes;
use crate::telemetry::log::throttled;

const GATHERING: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(5);
/// Events expire, so those that still hold are looked at this often.
const REFRESH: Duration = Duration::from_secs(600);
const WRITE_DEADLINE: Duration = Duration::from_secs(10);
const WRITES_AT_ONCE: usize = 8;
/// A pass stops here and starts again from the top, so that a flood of routes holds up nothing else.
const WRITES_PER_PASS: usize = 500;

type ReportsByName = HashMap<ObjectKey, Report>;

struct ObjectWrite {
    resource: ApiResource,
    uid: String,
    /// A name, a namespace and the version that this was worked out from, so that nobody's change is lost.
    metadata: Value,
    change: ObjectUpdate,
}

enum ObjectUpdate {
    Status(Value),
    /// For a built-in kind, which would lose its annotations and labels if its status were replaced.
    StatusPatch(Value),
    Owners(Value),
}

pub async fn keep_current(link: Link, mut verdicts: watch::Receiver<Arc<Verdicts>>, domains: Arc<Domains>) {
    let mut objects = link.cluster.changes.any.subscribe();
    let mut statuses = domains.changes();
    // The version of each object that was written to. Until the cache has a newer one, it is left alone.
    let mut written: HashMap<String, Value> = HashMap::new();
    let mut events = EventWriter::default();
    loop {
        let current = verdicts.borrow_and_update().clone();
        objects.mark_unchanged();
        statuses.mark_unchanged();
        let by_name =
            |report: Report| ((report.metadata.namespace().into(), report.metadata.name().into()), report);
        let reports: ReportsByName = domains.reports().into_iter().map(by_name).collect();
        let mut writes = if link.lease.is_held() { plan(&link, &current, &reports) } else { Vec::new() };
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
        let has_more = link.lease.is_held() && events.send(&link, notices(&current, &reports)).await;
        tokio::select! {
            _ = verdicts.changed() => {}
            _ = objects.changed() => {}
            _ = statuses.changed() => {}
            () = tokio::time::sleep(REFRESH) => {}
            () = tokio::time::sleep(RETRY), if failed || has_more => {}
        }
        tokio::time::sleep(GATHERING).await;
    }
}

fn plan(link: &Link, verdicts: &Verdicts, reports: &ReportsByName) -> Vec<ObjectWrite> {
    let cluster = &link.cluster;
    let mut writes = Vec::new();
    for (object, fault) in &verdicts.classes {
        writes.extend(write(&cluster.classes, object, |now| {
            desired::class(now, fault).map(ObjectUpdate::Status)
        }));
    }
    for verdict in &verdicts.gateways {
        writes.extend(write(&cluster.gateways, &verdict.object, |now| {
            desired::gateway(now, verdict, &verdicts.published).map(ObjectUpdate::Status)
        }));
    }
    for verdict in &verdicts.domains {
        let report = report_on(verdict, reports);
        writes.extend(write(&cluster.domains, &verdict.object, |now| {
            desired::domain(now, verdict, report)
                .map(ObjectUpdate::Status)
                .or_else(|| desired::owners(now, verdict).map(ObjectUpdate::Owners))
        }));
    }
    writes.extend(of_policies(link, &cluster.listener_policies, &verdicts.listener_policies));
    writes.extend(of_policies(link, &cluster.route_policies, &verdicts.route_policies));
    writes.extend(of_policies(link, &cluster.backend_policies, &verdicts.backend_policies));
    for verdict in &verdicts.ingresses {
        writes.extend(write(&cluster.ingresses, &verdict.object, |now| {
            desired::ingress(now, !verdict.names.is_empty(), &verdicts.published)
                .map(ObjectUpdate::StatusPatch)
        }));
    }
    for verdict in &verdicts.routes {
        writes.extend(write(&cluster.tls_routes, &verdict.object, |now| {
            desired::route(now, verdict, &link.settings.controller).map(ObjectUpdate::Status)
        }));
    }
    writes.extend(of_routes(link, verdicts, reports));
    writes
}

fn of_routes(link: &Link, verdicts: &Verdicts, reports: &ReportsByName) -> Vec<ObjectWrite> {
    let mut claims: HashMap<_, _> =
        verdicts.unclaimed_routes.iter().map(|route| (&route.uid, (route, None))).collect();
    for verdict in &verdicts.domains {
        let conditions = report_on(verdict, reports).map_or(&[][..], |report| &report.status.conditions);
        let claim = conditions.iter().find(|condition| condition.r#type == "DomainClaimReady");
        // Of several Domains that name one Route, one that has its host speaks for it.
        if let Some((route, claim)) = verdict.route.as_ref().zip(claim)
            && (claim.status == "True" || !claims.contains_key(&route.uid))
        {
            claims.insert(&route.uid, (route, Some((claim, &verdict.route_closed))));
        }
    }
    let writes = claims.into_values().filter_map(|(route, claim)| {
        write(&link.cluster.routes, route, |now| {
            desired::workload_route(now, claim).map(ObjectUpdate::Status)
        })
    });
    writes.collect()
}

fn of_policies<K: Policy>(link: &Link, cache: &Cache<K>, verdicts: &[PolicyVerdict<K>]) -> Vec<ObjectWrite> {
    let of = |verdict: &PolicyVerdict<K>| {
        write(cache, &verdict.object, |now| {
            desired::policy(now, verdict, &link.settings).map(ObjectUpdate::Status)
        })
    };
    verdicts.iter().filter_map(of).collect()
}

fn report_on<'a>(verdict: &DomainVerdict, reports: &'a ReportsByName) -> Option<&'a Report> {
    reports.get(&verdict.object.key())
}

fn notices(verdicts: &Verdicts, reports: &ReportsByName) -> Vec<Notice> {
    let of_domains = verdicts.domains.iter().filter_map(|verdict| {
        let failed = report_on(verdict, reports).filter(|report| report.status.phase == Phase::Failed);
        let why = verdict.invalid.as_ref().or(failed.map(|report| &report.status.message))?;
        Some(Notice::new(&verdict.object, ("Failed", why.clone())))
    });
    verdicts.notices().into_iter().chain(of_domains).collect()
}

/// A verdict on an object that has changed since says nothing of it; a new one is on its way.
fn write<K: KubeKind>(
    cache: &Cache<K>,
    judged: &KubeObject<K>,
    change: impl FnOnce(&KubeObject<K>) -> Option<ObjectUpdate>,
) -> Option<ObjectWrite> {
    let now = cache
        .get(&judged.key())
        .filter(|now| (&now.uid, now.generation) == (&judged.uid, judged.generation))?;
    let change = change(&now)?;
    let metadata =
        json!({"name": now.name, "namespace": now.namespace, "resourceVersion": now.resource_version});
    Some(ObjectWrite { resource: K::resource(now.version), uid: now.uid.clone(), metadata, change })
}

/// Gives what was written to, unless it has to be tried again.
async fn send(
    link: &Link,
    ObjectWrite { resource, uid, mut metadata, change }: ObjectWrite,
) -> Option<(String, Value)> {
    let version = metadata.clone();
    let namespace = version["namespace"].as_str().unwrap_or_default();
    let name = version["name"].as_str().unwrap_or_default();
    let client = Some(link.client.clone()).filter(|_| link.lease.is_held())?;
    let api: Api<DynamicObject> = if namespace.is_empty() {
        Api::all_with(client, &resource)
    } else {
        Api::namespaced_with(client, namespace, &resource)
    };
    let request = async {
        match change {
            ObjectUpdate::Status(status) => {
                let object = json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "status": status});
                let object = serde_json::from_value(object).map_err(kube::Error::SerdeError)?;
                api.replace_status(name, &PostParams::default(), &object).await
            }
            ObjectUpdate::StatusPatch(status) => {
                let patch = Patch::Merge(json!({"metadata": metadata, "status": status}));
                api.patch_status(name, &PatchParams::default(), &patch).await
            }
            ObjectUpdate::Owners(owners) => {
                metadata["ownerReferences"] = owners;
                api.patch(name, &PatchParams::default(), &Patch::Merge(json!({"metadata": metadata}))).await
            }
        }
    };
    match tokio::time::timeout(WRITE_DEADLINE, request).await.ok()? {
        // Whatever changed or removed it will come through the watch.
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => {}
        Err(error) => {
            let error = with_causes(&error);
            throttled!(warn, kind = resource.kind, namespace, name, error, "can't write status");
            return None;
        }
        Ok(_) => {}
    }
    Some((uid, version))
}
