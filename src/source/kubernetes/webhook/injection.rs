//! Decides on one Pod. No I/O.

use serde_json::{Map, Value, json};

use crate::pki::IdentityPattern;
use crate::source::kubernetes::objects::{KubeDomain, KubeObject};

pub const DOMAIN_LABEL: &str = "snigate.io/domain";
const FORWARD_PORT: &str = "snigate.io/forward-port";
const LISTEN_PORT: &str = "snigate.io/listen-port";
const ALLOW: &str = "snigate.io/allow";
const ALPN: &str = "snigate.io/alpn";
const DEFAULT_LISTEN_PORT: u16 = 8443;
const CONTAINER: &str = "snigate-sidecar";
/// The user that the image runs as.
const USER: u32 = 65532;

/// The JSON Patch that gives the Pod its sidecar, or why the Pod is refused.
pub fn patch(
    pod: &Value,
    name: &str,
    domain: Option<&KubeObject<KubeDomain>>,
    image: &str,
) -> Result<Value, String> {
    let domain = domain.ok_or_else(|| {
        format!("the label {DOMAIN_LABEL} names `{name}`, and this namespace has no such Domain")
    })?;
    if let Some(why) = &domain.unreadable {
        return Err(format!("the Domain `{name}` can't be read: {why}"));
    }
    let is_enforced = domain.is_enforced();
    let (listen, args) = arguments(&pod["metadata"]["annotations"], is_enforced)?;
    let secrets = [("snigate-tls", "tls"), ("snigate-identity", "identity")];
    let secrets = &secrets[..1 + usize::from(is_enforced)];
    let mounts: Vec<_> = secrets
        .iter()
        .map(|(volume, kind)| json!({"name": volume, "mountPath": format!("/{kind}"), "readOnly": true}))
        .collect();
    let sidecar = json!({
        "name": CONTAINER,
        "image": image,
        "args": args,
        "restartPolicy": "Always",
        "ports": [{"name": "snigate", "containerPort": listen}],
        "volumeMounts": mounts,
        "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"memory": "256Mi"}},
        "securityContext": {
            "runAsNonRoot": true, "runAsUser": USER, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    // Only the sidecar mounts the Secrets, so their mode needs no fsGroup.
    let volumes = secrets.iter().map(|(volume, kind)| json!({"name": volume, "secret": {"secretName": format!("{name}-{kind}"), "defaultMode": 0o444}}));
    Ok(json!([put_first(pod, "initContainers", vec![sidecar]), put_first(pod, "volumes", volumes.collect())]))
}

/// The port that the sidecar listens on, and its arguments.
fn arguments(annotations: &Value, is_enforced: bool) -> Result<(u16, Vec<String>), String> {
    let keys = annotations.as_object().into_iter().flat_map(Map::keys);
    let mut ours = keys.filter(|key| key.starts_with("snigate.io/"));
    if let Some(key) = ours.find(|key| ![FORWARD_PORT, LISTEN_PORT, ALLOW, ALPN].contains(&key.as_str())) {
        let known = format!("{FORWARD_PORT}, {LISTEN_PORT}, {ALLOW} and {ALPN}");
        return Err(format!("the annotation {key} is unknown; there are {known}"));
    }
    let port = |key: &str| {
        let Some(text) = annotations[key].as_str() else { return Ok(None) };
        let port = text.trim().parse().ok().filter(|port| *port > 0);
        port.map(Some).ok_or(format!("{key} is `{text}`, which is no port"))
    };
    let list = |key: &str| {
        annotations[key].as_str().unwrap_or_default().split([',', ' ', '\n']).filter(|item| !item.is_empty())
    };
    let forward: u16 = port(FORWARD_PORT)?
        .ok_or(format!("add the annotation {FORWARD_PORT}, with the port of the plain-text workload"))?;
    let listen = port(LISTEN_PORT)?.unwrap_or(DEFAULT_LISTEN_PORT);
    if listen == forward {
        return Err(format!(
            "the workload has the sidecar's port {listen}; choose another with {LISTEN_PORT}"
        ));
    }
    let mut args = vec![
        "sidecar".to_owned(),
        format!("--listen=:{listen}"),
        format!("--forward=127.0.0.1:{forward}"),
        "--cert-dir=/tls".to_owned(),
    ];
    args.extend(list(ALPN).map(|id| format!("--alpn={id}")));
    if is_enforced != list(ALLOW).next().is_some() {
        return Err(if is_enforced {
            format!(
                "its Domain enforces mTLS, and it allows nobody; list SPIFFE ids in the annotation {ALLOW}"
            )
        } else {
            format!("{ALLOW} would keep nobody out, because its Domain doesn't have `mtls.enforced`")
        });
    }
    args.extend(is_enforced.then(|| "--client-ca=/identity/ca.crt".to_owned()));
    for id in list(ALLOW) {
        id.parse::<IdentityPattern>().map_err(|why| format!("{ALLOW} has `{id}`: {why}"))?;
        args.push(format!("--allow={id}"));
    }
    Ok((listen, args))
}

/// Items of the Pod with the same names are replaced, so a second pass changes nothing and no Pod brings a sidecar of its own.
fn put_first(pod: &Value, list: &str, mut items: Vec<Value>) -> Value {
    let others = pod["spec"][list].as_array().into_iter().flatten();
    let others: Vec<_> =
        others.filter(|other| items.iter().all(|item| item["name"] != other["name"])).cloned().collect();
    items.extend(others);
    json!({"op": "add", "path": format!("/spec/{list}"), "value": items})
}
