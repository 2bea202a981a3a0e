//! Writes the status and the Events that objects should have, while this replica holds the Lease.

mod desired;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{Event, EventSource};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, ObjectMeta, Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tokio::sync::watch;

use self::desired::{ObjectUpdate, Update};
use super::cache::Cache;
use super::cluster::ClusterLink;
use super::lower::{Notice, PolicyVerdict, Verdicts};
use super::objects::{KubeKind, KubeObject, ObjectKey, Policy, object_key};
use crate::domain::{DomainReport, Domains, Phase};
use crate::model::with_causes;
use crate::pki::Fingerprint;
use crate::telemetry::log::throttled;

const GATHERING: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(5);
/// Events expire, so those that still hold are looked at this often.
const REFRESH: Duration = Duration::from_secs(600);
const WRITE_DEADLINE: Duration = Duration::from_secs(10);
const WRITES_AT_ONCE: usize = 8;
/// A pass stops here and starts again from the top, so that a flood of routes holds up nothing else.
const WRITES_PER_PASS: usize = 500;
/// Status comes first, so a flood of faults is told of slowly.
const EVENTS_PER_PASS: usize = 25;
const EVENT_DEADLINE: Duration = Duration::from_secs(2);
/// The API server forgets an Event after this many seconds, so one that still holds is written again.
const EVENT_LIFETIME: i64 = 3600;

type ReportsByName = HashMap<ObjectKey, DomainReport>;

struct ObjectWrite {
    resource: ApiResource,
    uid: String,
    /// A name, a namespace and the version that this was worked out from, so that nobody's change is lost.
    metadata: Value,
    change: ObjectUpdate,
}

pub async fn keep_current(
    link: ClusterLink,
    mut verdicts: watch::Receiver<Arc<Verdicts>>,
    domains: Arc<Domains>,
) {
    let mut objects = link.cluster.changes.any.subscribe();
    let mut statuses = domains.changes();
    // The version of each object that was written to. Until the cache has a newer one, it is left alone.
    let mut written: HashMap<String, Value> = HashMap::new();
    let mut events = HashSet::new();
    loop {
        let current = verdicts.borrow_and_update().clone();
        objects.mark_unchanged();
        statuses.mark_unchanged();
        let by_name = |it: DomainReport| (object_key(it.metadata.namespace(), it.metadata.name()), it);
        let reports: ReportsByName = domains.reports().into_iter().map(by_name).collect();
        let mut writes = if link.lease.is_held() { plan(&link, &current, &reports) } else { Vec::new() };
        let earlier = std::mem::take(&mut written);
        let waiting = writes.extract_if(.., |write| earlier.get(&write.uid) == Some(&write.metadata));
        written.extend(waiting.map(|write| (write.uid, write.metadata)));
        writes.truncate(WRITES_PER_PASS);
        let sending = futures_util::stream::iter(writes).map(|write| send(&link, write));
        let results: Vec<_> = sending.buffer_unordered(WRITES_AT_ONCE).collect().await;
        let failed = results.iter().any(Option::is_none);
        written.extend(results.into_iter().flatten());
        let has_more =
            link.lease.is_held() && send_events(&link, notices(&current, &reports), &mut events).await;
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

fn plan(link: &ClusterLink, verdicts: &Verdicts, reports: &ReportsByName) -> Vec<ObjectWrite> {
    let ClusterLink { cluster, settings, .. } = link;
    let published = &verdicts.published;
    let mut writes = Vec::new();
    for (object, fault) in &verdicts.classes {
        writes.extend(write(&cluster.classes, object, |now| {
            desired::class(now, fault, verdicts.takes_tcp_routes)
        }));
    }
    for it in &verdicts.gateways {
        writes.extend(write(&cluster.gateways, &it.object, |now| desired::gateway(now, it, published)));
    }
    let mut claims: HashMap<_, _> =
        verdicts.unclaimed_routes.iter().map(|it| (&it.uid, (it, None))).collect();
    for verdict in &verdicts.domains {
        let report = reports.get(&verdict.object.key());
        writes.extend(write(&cluster.domains, &verdict.object, |now| {
            desired::domain(now, verdict, report).or_else(|| desired::owners(now, verdict))
        }));
        let mut conditions = report.into_iter().flat_map(|report| &report.status.conditions);
        let claim = conditions.find(|condition| condition.r#type == "DomainClaimReady");
        // Of several Domains that name one Route, one that has its host speaks for it.
        if let Some((route, claim)) = verdict.route.as_ref().zip(claim)
            && (claim.status == "True" || !claims.contains_key(&route.uid))
        {
            claims.insert(&route.uid, (route, Some((claim, verdict))));
        }
    }
    writes.extend(of_policies(link, &cluster.listener_policies, &verdicts.listener_policies));
    writes.extend(of_policies(link, &cluster.route_policies, &verdicts.route_policies));
    writes.extend(of_policies(link, &cluster.backend_policies, &verdicts.backend_policies));
    for verdict in &verdicts.ingresses {
        writes.extend(write(&cluster.ingresses, &verdict.object, |now| {
            desired::ingress(now, !verdict.names.is_empty(), published)
        }));
    }
    for verdict in &verdicts.routes {
        writes.extend(write(&cluster.tls_routes, &verdict.object, |now| {
            desired::route(now, verdict, &settings.controller)
        }));
    }
    for verdict in &verdicts.tcp_routes {
        writes.extend(write(&cluster.tcp_routes, &verdict.object, |now| {
            desired::route(now, verdict, &settings.controller)
        }));
    }
    for (route, claim) in claims.into_values() {
        writes.extend(write(&cluster.routes, route, |now| desired::workload_route(now, claim)));
    }
    writes
}

fn of_policies<K: Policy>(
    link: &ClusterLink,
    cache: &Cache<K>,
    verdicts: &[PolicyVerdict<K>],
) -> Vec<ObjectWrite> {
    let of = |it: &PolicyVerdict<K>| write(cache, &it.object, |now| desired::policy(now, it, &link.settings));
    verdicts.iter().filter_map(of).collect()
}

fn notices(verdicts: &Verdicts, reports: &ReportsByName) -> Vec<Notice> {
    let of_domains = verdicts.domains.iter().filter_map(|verdict| {
        let failed = reports.get(&verdict.object.key()).filter(|report| report.status.phase == Phase::Failed);
        let why = verdict.invalid.as_ref().or(failed.map(|report| &report.status.message))?;
        Some(Notice::new(&verdict.object, ("Failed", why.clone())))
    });
    verdicts.notices().into_iter().chain(of_domains).collect()
}

/// A verdict on an object that has changed since says nothing of it; a new one is on its way.
fn write<K: KubeKind>(
    cache: &Cache<K>,
    judged: &KubeObject<K>,
    change: impl FnOnce(&KubeObject<K>) -> Update,
) -> Option<ObjectWrite> {
    let is_same = |now: &Arc<KubeObject<K>>| now.uid == judged.uid && now.generation == judged.generation;
    let now = cache.get(&judged.key()).filter(is_same)?;
    let change = change(&now)?;
    let metadata =
        json!({"name": now.name, "namespace": now.namespace, "resourceVersion": now.resource_version});
    Some(ObjectWrite { resource: K::resource(now.version), uid: now.uid.clone(), metadata, change })
}

/// Gives what was written to, unless it has to be tried again.
async fn send(link: &ClusterLink, write: ObjectWrite) -> Option<(String, Value)> {
    let ObjectWrite { resource, uid, mut metadata, change } = write;
    let version = metadata.clone();
    let namespace = version["namespace"].as_str().unwrap_or_default();
    let name = version["name"].as_str().unwrap_or_default();
    let client = Some(link.client.clone()).filter(|_| link.lease.is_held())?;
    let api: Api<DynamicObject> = match namespace {
        "" => Api::all_with(client, &resource),
        _ => Api::namespaced_with(client, namespace, &resource),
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

/// Writes a warning Event for each notice, once. `written` holds the names of the Events that have been written, and
/// still hold. Says whether any are left for another pass.
async fn send_events(link: &ClusterLink, notices: Vec<Notice>, written: &mut HashSet<String>) -> bool {
    let earlier = std::mem::take(written);
    let mut unsent = Vec::new();
    let now = k8s_openapi::jiff::Timestamp::now();
    for notice in notices {
        // Every replica makes the same name, so a new leader repeats nothing.
        let essence =
            format!("{:?} {} {}", notice.about.uid, notice.message, now.as_second() / EVENT_LIFETIME);
        let name = format!("snigate.{}", &Fingerprint::of(essence.as_bytes()).as_str()[..32]);
        if earlier.contains(&name) { _ = written.insert(name) } else { unsent.push((name, notice)) }
    }
    let has_more = unsent.len() > EVENTS_PER_PASS;
    for (name, Notice { about, reason, message }) in unsent.into_iter().take(EVENTS_PER_PASS) {
        let api = Api::namespaced(link.client.clone(), about.namespace.as_deref().unwrap_or_default());
        let event = Event {
            metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() },
            involved_object: about,
            type_: Some("Warning".to_owned()),
            reason: Some(reason.to_owned()),
            message: Some(message),
            source: Some(EventSource { component: Some(link.lease.name.clone()), host: None }),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            count: Some(1),
            ..Default::default()
        };
        match tokio::time::timeout(EVENT_DEADLINE, api.create(&PostParams::default(), &event)).await {
            Ok(Ok(_)) => {}
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
            Ok(Err(error @ kube::Error::Api(_))) => {
                throttled!(warn, error = with_causes(&error), "can't write an Event")
            }
            _ => return true,
        }
        written.insert(name);
    }
    has_more
}
