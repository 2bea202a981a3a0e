//! The objects that scenarios apply, as JSON.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::harness::free_address;

/// `name` is `namespace/name`, or a name alone for a kind of the cluster.
pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    let api_version = match kind {
        "Namespace" | "Service" | "Secret" | "Pod" | "LimitRange" => "v1",
        "Ingress" | "IngressClass" => "networking.k8s.io/v1",
        "ListenerPolicy" | "RoutePolicy" | "BackendPolicy" => "snigate.io/v1alpha1",
        "EndpointSlice" => "discovery.k8s.io/v1",
        "Route" | "Domain" => "networks.blanketops.dev/v1alpha1",
        _ => "gateway.networking.k8s.io/v1",
    };
    let metadata = name
        .split_once('/')
        .map_or(json!({"name": name}), |(namespace, name)| json!({"namespace": namespace, "name": name}));
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
    if !spec.is_null() {
        object["spec"] = spec;
    }
    object
}

pub fn listener(name: &str, port: u16, hostname: Option<&str>) -> Value {
    let mut listener = json!({"name": name, "port": port, "protocol": "TLS", "tls": {"mode": "Passthrough"}, "allowedRoutes": {"namespaces": {"from": "All"}}});
    if let Some(hostname) = hostname {
        listener["hostname"] = hostname.into();
    }
    listener
}

/// The Gateway `default/edge`.
pub fn edge(listeners: &[Value]) -> Value {
    object("Gateway", "default/edge", json!({"gatewayClassName": "snigate", "listeners": listeners}))
}

/// A TLSRoute on `default/edge` to port 443 of a Service.
pub fn tls_route(name: &str, hostname: &str, service: &str) -> Value {
    let rules = json!([{"backendRefs": [{"name": service, "port": 443}]}]);
    object(
        "TLSRoute",
        name,
        json!({"parentRefs": [{"name": "edge", "namespace": "default"}], "hostnames": [hostname], "rules": rules}),
    )
}

pub fn tcp_listener(name: &str, port: u16) -> Value {
    json!({"name": name, "port": port, "protocol": "TCP", "allowedRoutes": {"namespaces": {"from": "All"}}})
}

/// A TCPRoute on the TCP listeners of `default/edge` to port 443 of a Service.
pub fn tcp_route(name: &str, service: &str) -> Value {
    let rules = json!([{"backendRefs": [{"name": service, "port": 443}]}]);
    object(
        "TCPRoute",
        name,
        json!({"parentRefs": [{"name": "edge", "namespace": "default"}], "rules": rules}),
    )
}

/// An Ingress of the class `nginx` with `ssl-passthrough`, to the Service `shop`.
pub fn ingress(name: &str, host: &str, annotations: &[(&str, &str)]) -> Value {
    let path = json!({"path": "/", "pathType": "Prefix", "backend": {"service": {"name": "shop", "port": {"name": "https"}}}});
    let spec = json!({"ingressClassName": "nginx", "rules": [{"host": host, "http": {"paths": [path]}}]});
    let mut ingress = object("Ingress", name, spec);
    for (key, value) in [("ssl-passthrough", "true")].iter().chain(annotations) {
        ingress["metadata"]["annotations"][format!("nginx.ingress.kubernetes.io/{key}")] = (*value).into();
    }
    ingress
}

/// A Service whose second port, `https`, leads to `endpoint`, and its slice.
pub fn service(name: &str, endpoint: SocketAddr) -> [Value; 2] {
    let ports = |https: u16| json!([{"name": "metrics", "port": 9}, {"name": "https", "port": https}]);
    let mut slice = object("EndpointSlice", name, Value::Null);
    slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": slice["metadata"]["name"]});
    slice["addressType"] = if endpoint.is_ipv4() { "IPv4" } else { "IPv6" }.into();
    slice["ports"] = ports(endpoint.port());
    slice["endpoints"] = json!([{"addresses": [endpoint.ip()], "conditions": {"ready": true}}]);
    [object("Service", name, json!({"ports": ports(443)})), slice]
}

/// A Domain and its Route, whose Service has the same name.
pub fn domain(name: &str, host: &str, strategy: &str) -> [Value; 2] {
    let reference = json!({"name": name.split_once('/').unwrap().1});
    [
        object("Route", name, json!({"contract": {"host": host, "serviceUnitRef": reference}})),
        object(
            "Domain",
            name,
            json!({"contract": {"host": host, "routeRef": reference, "tlsStrategy": strategy}}),
        ),
    ]
}

/// A Domain with `mtls.enforced`, and its Route.
pub fn enforced_domain(name: &str, host: &str, strategy: &str) -> [Value; 2] {
    let [route, mut domain] = domain(name, host, strategy);
    domain["spec"]["contract"]["mtls"] = json!({"enforced": true});
    [route, domain]
}

/// `target` is a name, or `name/section`.
pub fn policy(kind: &str, name: &str, target: &str, mut fields: Value) -> Value {
    fields["targetRefs"] = json!([target
        .split_once('/')
        .map_or(json!({"name": target}), |(name, section)| json!({"name": name, "sectionName": section}))]);
    object(kind, name, fields)
}

/// An address that a slice accepts.
pub fn pod_address() -> SocketAddr {
    ([10, 7, 0, 1], free_address().port()).into()
}

/// A condition as `Status/Reason`.
pub fn condition(owner: &Value, kind: &str) -> String {
    let found =
        owner["conditions"].as_array().into_iter().flatten().find(|condition| condition["type"] == kind);
    found
        .map(|found| format!("{}/{}", found["status"].as_str().unwrap(), found["reason"].as_str().unwrap()))
        .unwrap_or_default()
}
