//! What a Pod's annotations say about its sidecar.

use serde_json::{Map, Value, json};

use crate::pki::IdentityPattern;

const FORWARD_PORT: &str = "snigate.io/forward-port";
const LISTEN_PORT: &str = "snigate.io/listen-port";
pub const PROBE_PORT: &str = "snigate.io/probe-port";
const ALLOW: &str = "snigate.io/allow";
const ALPN: &str = "snigate.io/alpn";
/// Each annotation for a resource, its place in the container's `resources`, and its default.
const RESOURCES: [(&str, [&str; 2], &str); 4] = [
    ("snigate.io/cpu-request", ["requests", "cpu"], "10m"),
    ("snigate.io/cpu-limit", ["limits", "cpu"], UNSET),
    ("snigate.io/memory-request", ["requests", "memory"], "16Mi"),
    ("snigate.io/memory-limit", ["limits", "memory"], "256Mi"),
];
/// Leaves a resource to the namespace's LimitRange.
const UNSET: &str = "none";
const DEFAULT_LISTEN_PORT: u16 = 8443;
const DEFAULT_PROBE_PORT: u16 = 9904;

pub struct SidecarSettings {
    pub listen_port: u16,
    pub forward_port: u16,
    /// `None` leaves the Pod's probes as they are.
    pub probe_port: Option<u16>,
    /// The sidecar's arguments, without those for probes.
    pub args: Vec<String>,
    pub resources: Value,
}

impl SidecarSettings {
    pub fn read(annotations: &Value, is_enforced: bool) -> Result<Self, String> {
        let known = [FORWARD_PORT, LISTEN_PORT, PROBE_PORT, ALLOW, ALPN];
        let known = [&known[..], &RESOURCES.map(|(key, ..)| key)].concat();
        let mut keys = annotations.as_object().into_iter().flat_map(Map::keys);
        if let Some(key) = keys.find(|key| key.starts_with("snigate.io/") && !known.contains(&key.as_str())) {
            return Err(format!("the annotation {key} is unknown; there are {}", known.join(", ")));
        }
        let port = |key: &str| {
            let Some(text) = annotations[key].as_str() else { return Ok(None) };
            let port = text.trim().parse().ok().filter(|port| *port > 0);
            port.map(Some).ok_or(format!("{key} is `{text}`, which is no port"))
        };
        let forward_port: u16 = port(FORWARD_PORT)?
            .ok_or(format!("add the annotation {FORWARD_PORT}, with the port of the plain-text workload"))?;
        let listen_port = port(LISTEN_PORT)?.unwrap_or(DEFAULT_LISTEN_PORT);
        if listen_port == forward_port {
            return Err(format!(
                "the workload has the sidecar's port {listen_port}; choose another with {LISTEN_PORT}"
            ));
        }
        let probe_port = match annotations[PROBE_PORT].as_str() {
            Some(UNSET) => None,
            _ => port(PROBE_PORT)?.or(Some(DEFAULT_PROBE_PORT)),
        };
        let mut args = vec![
            "sidecar".to_owned(),
            format!("--listen=:{listen_port}"),
            format!("--forward=127.0.0.1:{forward_port}"),
            "--cert-dir=/tls".to_owned(),
        ];
        args.extend(list(&annotations[ALPN]).map(|id| format!("--alpn={id}")));
        args.extend(client_args(&annotations[ALLOW], is_enforced)?);
        Ok(Self { listen_port, forward_port, probe_port, args, resources: resources(annotations)? })
    }
}

fn list(annotation: &Value) -> impl Iterator<Item = &str> {
    annotation.as_str().unwrap_or_default().split([',', ' ', '\n']).filter(|item| !item.is_empty())
}

/// The arguments by which the sidecar checks clients.
fn client_args(allow: &Value, is_enforced: bool) -> Result<Vec<String>, String> {
    if is_enforced != list(allow).next().is_some() {
        return Err(if is_enforced {
            format!(
                "its Domain enforces mTLS, and it allows nobody; list SPIFFE ids in the annotation {ALLOW}"
            )
        } else {
            format!("{ALLOW} would keep nobody out, because its Domain doesn't have `mtls.enforced`")
        });
    }
    let mut args = Vec::from_iter(is_enforced.then(|| "--client-ca=/identity/ca.crt".to_owned()));
    for id in list(allow) {
        id.parse::<IdentityPattern>().map_err(|why| format!("{ALLOW} has `{id}`: {why}"))?;
        args.push(format!("--allow={id}"));
    }
    Ok(args)
}

fn resources(annotations: &Value) -> Result<Value, String> {
    let mut resources = json!({});
    for (key, [bound, resource], default) in RESOURCES {
        match annotations[key].as_str().unwrap_or(default).trim() {
            UNSET => {}
            amount if is_quantity(amount) => resources[bound][resource] = amount.into(),
            text => {
                return Err(format!("{key} is `{text}`; write an amount such as 100m or 64Mi, or {UNSET}"));
            }
        }
    }
    Ok(resources)
}

/// The API server's own error for a bad amount in a patch names neither the annotation nor the field.
fn is_quantity(text: &str) -> bool {
    let units = ["m", "k", "M", "G", "T", "Ki", "Mi", "Gi", "Ti"];
    let number = units.iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(text);
    number.chars().all(|c| c.is_ascii_digit() || c == '.') && number.parse::<f64>().is_ok()
}
