//! Decides on one Pod. No I/O.

use serde_json::{Value, json};

use super::annotations::{PROBE_PORT, SidecarSettings};
use super::probes;
use crate::manifest::probe::Probe;
use crate::source::kubernetes::objects::{KubeDomain, KubeObject};

pub const DOMAIN_LABEL: &str = "snigate.io/domain";
const CONTAINER: &str = "snigate-sidecar";
/// The user that the image runs as.
const USER: u32 = 65532;
const PROBE_FLAG: &str = "--probe=";

/// The JSON Patch that gives the Pod its sidecar, or why the Pod is refused. `None` if the Pod has that sidecar.
pub fn patch(
    pod: &Value,
    name: &str,
    domain: Option<&KubeObject<KubeDomain>>,
    image: &str,
) -> Result<Option<Value>, String> {
    let domain = domain.ok_or_else(|| {
        format!("the label {DOMAIN_LABEL} names `{name}`, and this namespace has no such Domain")
    })?;
    if let Some(why) = &domain.unreadable {
        return Err(format!("the Domain `{name}` can't be read: {why}"));
    }
    let settings = SidecarSettings::read(&pod["metadata"]["annotations"], domain.is_enforced())?;
    let secrets = &["tls", "identity"][..1 + usize::from(domain.is_enforced())];
    // Only the sidecar mounts the Secrets, so their mode needs no fsGroup.
    let volume = |kind| json!({"name": format!("snigate-{kind}"), "secret": {"secretName": format!("{name}-{kind}"), "defaultMode": 0o444}});
    let volumes: Vec<_> = secrets.iter().map(volume).collect();

    let mut spec = Value::Object(pod["spec"].as_object().cloned().ok_or("the Pod has no spec")?);
    let earlier = take(&mut spec, "initContainers", &json!(CONTAINER)).unwrap_or_default();
    let earlier_probes: Vec<Probe> = items(&earlier["args"])
        .filter_map(|arg| arg.as_str()?.strip_prefix(PROBE_FLAG)?.parse().ok())
        .collect();
    // The API server asks again once anything else has changed the Pod. A LimitRange's defaults and other webhooks'
    // changes to the sidecar and to probes have to stay.
    let has_volume = |ours: &Value| {
        let secret = &ours["secret"]["secretName"];
        items(&spec["volumes"]).any(|it| it["name"] == ours["name"] && it["secret"]["secretName"] == *secret)
    };
    if acts_as(&earlier, &container(&settings, &earlier_probes, secrets, image))
        && volumes.iter().all(has_volume)
    {
        return Ok(None);
    }

    let probes = probes::redirect(&mut spec, &settings, &earlier_probes)?;
    put_first(&mut spec, "initContainers", vec![container(&settings, &probes, secrets, image)]);
    put_first(&mut spec, "volumes", volumes);
    let replace = |list| json!({"op": "add", "path": format!("/spec/{list}"), "value": spec[list]});
    let mut changes = Vec::from(["initContainers", "containers", "volumes"].map(replace));
    // A replica that knows no probes would replace the sidecar in a second pass. This has it refuse the Pod instead.
    if let Some(port) = settings.probe_port.filter(|_| !probes.is_empty()) {
        let path = format!("/metadata/annotations/{}", PROBE_PORT.replace('/', "~1"));
        changes.push(json!({"op": "add", "path": path, "value": port.to_string()}));
    }
    Ok(Some(changes.into()))
}

fn container(settings: &SidecarSettings, probes: &[Probe], secrets: &[&str], image: &str) -> Value {
    let mut args = settings.args.clone();
    let mut ports = vec![json!({"name": "snigate", "containerPort": settings.listen_port})];
    if let Some(port) = settings.probe_port.filter(|_| !probes.is_empty()) {
        args.push(format!("--probe-listen=:{port}"));
        args.extend(probes.iter().map(|probe| format!("{PROBE_FLAG}{probe}")));
        ports.push(json!({"name": "snigate-probes", "containerPort": port}));
    }
    let mount =
        |kind| json!({"name": format!("snigate-{kind}"), "mountPath": format!("/{kind}"), "readOnly": true});
    json!({
        "name": CONTAINER,
        "image": image,
        "args": args,
        "restartPolicy": "Always",
        "ports": ports,
        "volumeMounts": Vec::from_iter(secrets.iter().map(mount)),
        "resources": settings.resources,
        "securityContext": {
            "runAsNonRoot": true, "runAsUser": USER, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
        },
    })
}

/// Whether a container is run as `ours` is, with the same Secrets. Its image may have been moved to a mirror.
fn acts_as(container: &Value, ours: &Value) -> bool {
    ["command", "args", "restartPolicy"].iter().all(|field| container[field] == ours[field])
        && items(&ours["volumeMounts"]).all(|mount| items(&container["volumeMounts"]).any(|it| it == mount))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Takes the item of this name out of one of the Pod's lists.
fn take(spec: &mut Value, list: &str, name: &Value) -> Option<Value> {
    let items = spec.get_mut(list)?.as_array_mut()?;
    let at = items.iter().position(|item| item["name"] == *name)?;
    Some(items.remove(at))
}

/// Items of the Pod with the same names are replaced.
fn put_first(spec: &mut Value, list: &str, mut ours: Vec<Value>) {
    for item in &ours {
        take(spec, list, &item["name"]);
    }
    ours.extend(items(&spec[list]).cloned());
    spec[list] = ours.into();
}
