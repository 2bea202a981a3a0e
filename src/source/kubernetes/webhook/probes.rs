//! Points a Pod's probes at its sidecar. The kubelet probes the Pod's address, where a workload on loopback is not.

use serde_json::{Map, Value, json};

use super::annotations::{PROBE_PORT, SidecarSettings};
use crate::manifest::probe::Probe;

const KINDS: [&str; 3] = ["liveness", "readiness", "startup"];
const ACTIONS: [&str; 3] = ["httpGet", "tcpSocket", "grpc"];

/// Changes the probes of the containers in `spec`, and gives what the sidecar is to carry out for them. `earlier` are
/// the probes of a sidecar that the Pod has had, at which some may point already.
pub fn redirect(
    spec: &mut Value,
    settings: &SidecarSettings,
    earlier: &[Probe],
) -> Result<Vec<Probe>, String> {
    let is_on_host = spec["hostNetwork"] == true;
    let mut taken = vec![settings.listen_port.into(), settings.forward_port.into()];
    let mut probes = Vec::new();
    let lists = spec.as_object_mut().into_iter().flatten();
    let lists = lists.filter(|(key, _)| ["initContainers", "containers"].contains(&key.as_str()));
    for container in lists.filter_map(|(_, list)| list.as_array_mut()).flatten() {
        let ports = container["ports"].as_array().cloned().unwrap_or_default();
        taken.extend(ports.iter().filter_map(|port| port["containerPort"].as_u64()));
        for kind in KINDS {
            let name = format!("{}/{kind}", container["name"].as_str().unwrap_or_default());
            let Some(Value::Object(written)) = container.get_mut(format!("{kind}Probe")) else { continue };
            let path = json!(format!("/{name}"));
            let is_redirected = written.get("httpGet").is_some_and(|get| get["path"] == path);
            let known = earlier.iter().find(|probe| is_redirected && probe.name == name).cloned();
            let Some(probe) = known.clone().or_else(|| read(&name, written, &ports, is_on_host)) else {
                continue;
            };
            let action = match settings.probe_port {
                // The kubelet reaches the sidecar's own port.
                Some(port) if probe.port() != settings.listen_port => {
                    taken.push(probe.port().into());
                    probes.push(probe);
                    json!({"httpGet": {"path": path, "port": port, "scheme": "HTTP"}})
                }
                _ if known.is_some() => json!(probe.action),
                _ => continue,
            };
            written.retain(|key, _| !ACTIONS.contains(&key.as_str()));
            written.extend(action.as_object().cloned().unwrap_or_default());
        }
    }
    match settings.probe_port.filter(|port| !probes.is_empty() && taken.contains(&u64::from(*port))) {
        Some(port) => Err(format!(
            "the Pod uses the sidecar's port for probes, {port}; choose another with {PROBE_PORT}"
        )),
        None => Ok(probes),
    }
}

/// `None` for a probe that is left to the kubelet, or to the API server's validation: a command, one of another host,
/// and one that has a mistake or a field that the sidecar doesn't know.
fn read(name: &str, written: &Map<String, Value>, ports: &[Value], is_on_host: bool) -> Option<Probe> {
    let mut fields = written.clone();
    fields.retain(|key, _| ACTIONS.contains(&key.as_str()) || key == "exec" || key == "timeoutSeconds");
    for action in fields.values_mut().filter_map(Value::as_object_mut) {
        // To the kubelet, loopback is the node's. Outside the node's network, a probe that names it means the Pod's.
        if !is_on_host && action.get("host").is_some_and(|host| host == "127.0.0.1" || host == "localhost") {
            action.remove("host");
        }
        if let Some(port) = action.get_mut("port").filter(|port| port.is_string()) {
            *port = ports.iter().find(|known| known["name"] == *port)?["containerPort"].clone();
        }
    }
    Probe::new(name, fields).ok()
}
