//! The parts of other people's kinds that snigate reads. Absent fields take their defaults, so that
//! no object fails to parse for what we don't need.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::ByteString;
use kube::api::{ApiResource, GroupVersionKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::names::{GATEWAY_GROUP, POLICY_GROUP};
use crate::manifest::ingress::IngressSpec;
use crate::manifest::policy::{Fields, PolicyPart};
use crate::model::{ActionSpec, Backend};
pub(super) use kinds;

/// What is read of a kind's objects, apart from their metadata.
pub trait KubeKind: DeserializeOwned + Default + PartialEq + Send + Sync + 'static {
    const GROUP: &str;
    /// The versions that read alike, the preferred one first.
    const VERSIONS: &[&str] = &["v1"];
    const KIND: &str;
    const PLURAL: &str;
    const IMPACT: ChangeImpact = ChangeImpact::Routing;
    const KEEPS_STATUS: bool = false;
    const KEEPS_ANNOTATIONS: bool = false;
    const MAY_DEMAND_POLICY: bool = false;
    const LABELS: Option<&str> = None;
    const FIELDS: Option<&str> = None;

    fn resource(version: &str) -> ApiResource {
        ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(Self::GROUP, version, Self::KIND),
            Self::PLURAL,
        )
    }
}

/// What a change to one of a kind's objects calls for.
#[derive(PartialEq)]
pub enum ChangeImpact {
    Routing,
    /// New endpoints for the Service that the object is labelled with.
    Endpoints,
    /// Nothing, since those who need the kind read its cache.
    Nothing,
}

/// Declares structs that are read in camel case, with every field optional.
macro_rules! lenient {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty),* $(,)? })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$attribute])* pub $field: $type),* }
    )+};
}

lenient! {
    struct GatewayClass { spec: GatewayClassSpec }
    struct GatewayClassSpec { controller_name: String, parameters_ref: Option<Value> }

    struct KubeGateway { spec: GatewaySpec }
    struct GatewaySpec { gateway_class_name: String, listeners: Vec<ListenerSpec>, addresses: Vec<GatewayAddress>, infrastructure: Infrastructure }
    #[derive(Serialize)]
    struct GatewayAddress { r#type: String, value: String }
    struct Infrastructure { parameters_ref: Option<Value> }
    struct ListenerSpec { name: String, hostname: Option<String>, port: u16, protocol: String, tls: ListenerTls, allowed_routes: AllowedRoutes }
    struct ListenerTls { mode: String }
    struct AllowedRoutes { namespaces: RouteNamespaces, kinds: Vec<RouteKind> }
    struct RouteNamespaces { from: String, selector: Option<Selector> }
    struct RouteKind { group: Option<String>, kind: String }
    struct Selector { match_labels: BTreeMap<String, String>, match_expressions: Vec<Requirement> }
    struct Requirement { key: String, operator: String, values: Vec<String> }

    struct TlsRoute { spec: TlsRouteSpec }
    struct TlsRouteSpec { parent_refs: Vec<ParentRef>, hostnames: Vec<String>, rules: Vec<RouteRule> }
    /// Written back into a route's status just as it was read.
    #[derive(Serialize)]
    struct ParentRef {
        group: String,
        kind: String,
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")] namespace: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")] section_name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")] port: Option<u16>,
    }
    struct RouteRule { name: Option<String>, backend_refs: Vec<BackendRef> }
    struct BackendRef { group: String, kind: Option<String>, name: String, namespace: Option<String>, port: Option<u16>, weight: Option<u32> }

    struct ReferenceGrant { spec: GrantSpec }
    struct GrantSpec { from: Vec<GrantFrom>, to: Vec<GrantTo> }
    struct GrantFrom { group: String, kind: String, namespace: String }
    struct GrantTo { group: String, kind: String, name: Option<String> }

    struct Service { spec: ServiceSpec, status: ServiceStatus }
    struct ServiceSpec {
        r#type: String,
        ports: Vec<NamedPort>,
        ip_families: Vec<String>,
        #[serde(rename = "clusterIPs")] cluster_ips: Vec<String>,
        #[serde(rename = "externalIPs")] external_ips: Vec<String>,
    }
    struct ServiceStatus { load_balancer: LoadBalancer }
    struct LoadBalancer { ingress: Vec<LoadBalancerIngress> }
    struct LoadBalancerIngress { ip: Option<String>, hostname: Option<String> }
    struct NamedPort { name: String, port: Option<u16>, protocol: Option<String>, target_port: Value }

    /// A slice's lists may be null.
    struct EndpointSlice { endpoints: Option<Vec<SliceEndpoint>>, ports: Option<Vec<NamedPort>> }
    struct SliceEndpoint { addresses: Vec<String>, conditions: EndpointConditions }
    struct EndpointConditions { ready: Option<bool>, serving: Option<bool> }

    struct KubeIngress { spec: KubeIngressSpec }
    struct KubeIngressSpec { ingress_class_name: Option<String>, default_backend: Option<IngressBackend>, rules: Vec<IngressRule> }
    struct IngressRule { host: String, http: IngressPaths }
    struct IngressPaths { paths: Vec<IngressPath> }
    struct IngressPath { path: String, backend: IngressBackend }
    struct IngressBackend { service: Option<IngressService> }
    struct IngressService { name: String, port: IngressPort }
    struct IngressPort { name: Option<String>, number: Option<u16> }

    struct ListenerPolicy { spec: PolicySpec }
    struct RoutePolicy { spec: PolicySpec }
    struct BackendPolicy { spec: PolicySpec }
    struct PolicySpec { target_refs: Vec<TargetRef>, #[serde(flatten)] fields: Fields }
    struct TargetRef { group: String, kind: String, name: String, section_name: Option<String> }

    /// Only a namespace's labels matter.
    struct Namespace {}
    struct Secret { data: BTreeMap<String, ByteString> }
    /// A TLS Secret that another program made. Its private key is never kept.
    struct ForeignSecret { data: ForeignData }
    struct ForeignData { #[serde(rename = "tls.crt")] chain: ByteString }
}

impl GatewayAddress {
    pub fn new(value: &str) -> Self {
        let kind = if value.parse::<IpAddr>().is_ok() { "IPAddress" } else { "Hostname" };
        Self { r#type: kind.to_owned(), value: value.to_owned() }
    }
}

impl NamedPort {
    pub fn is_tcp(&self) -> bool {
        self.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
    }
}

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let holds = |requirement: &Requirement| {
            let value = labels.get(&requirement.key);
            let listed = value.is_some_and(|value| requirement.values.contains(value));
            match requirement.operator.as_str() {
                "In" => listed,
                "NotIn" => !listed,
                "Exists" => value.is_some(),
                "DoesNotExist" => value.is_none(),
                _ => false,
            }
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }
}

macro_rules! kinds {
    ($($type:ty: $group:expr, $kind:literal, $plural:literal $(, $name:ident: $constant:ty = $value:expr)*;)+) => {$(
        impl KubeKind for $type {
            const GROUP: &str = $group;
            const KIND: &str = $kind;
            const PLURAL: &str = $plural;
            $(const $name: $constant = $value;)*
        }
    )+};
}

kinds! {
    GatewayClass: GATEWAY_GROUP, "GatewayClass", "gatewayclasses", KEEPS_STATUS: bool = true;
    KubeGateway: GATEWAY_GROUP, "Gateway", "gateways", KEEPS_STATUS: bool = true, MAY_DEMAND_POLICY: bool = true;
    TlsRoute: GATEWAY_GROUP, "TLSRoute", "tlsroutes", VERSIONS: &[&str] = &["v1", "v1alpha2", "v1alpha3"], KEEPS_STATUS: bool = true,
        MAY_DEMAND_POLICY: bool = true;
    ReferenceGrant: GATEWAY_GROUP, "ReferenceGrant", "referencegrants", VERSIONS: &[&str] = &["v1", "v1beta1"];
    Service: "", "Service", "services";
    EndpointSlice: "discovery.k8s.io", "EndpointSlice", "endpointslices", IMPACT: ChangeImpact = ChangeImpact::Endpoints;
    KubeIngress: "networking.k8s.io", "Ingress", "ingresses", KEEPS_STATUS: bool = true, KEEPS_ANNOTATIONS: bool = true,
        MAY_DEMAND_POLICY: bool = true;
    ListenerPolicy: POLICY_GROUP, "ListenerPolicy", "listenerpolicies", VERSIONS: &[&str] = &["v1alpha1"], KEEPS_STATUS: bool = true;
    RoutePolicy: POLICY_GROUP, "RoutePolicy", "routepolicies", VERSIONS: &[&str] = &["v1alpha1"], KEEPS_STATUS: bool = true;
    BackendPolicy: POLICY_GROUP, "BackendPolicy", "backendpolicies", VERSIONS: &[&str] = &["v1alpha1"], KEEPS_STATUS: bool = true;
    Namespace: "", "Namespace", "namespaces";
    Secret: "", "Secret", "secrets", IMPACT: ChangeImpact = ChangeImpact::Nothing, LABELS: Option<&str> = Some("app.kubernetes.io/managed-by=snigate");
    ForeignSecret: "", "Secret", "secrets", IMPACT: ChangeImpact = ChangeImpact::Nothing, LABELS: Option<&str> = Some("app.kubernetes.io/managed-by!=snigate"),
        FIELDS: Option<&str> = Some("type=kubernetes.io/tls");
}

/// A kind that holds the fields of one part of a manifest.
pub trait Policy: KubeKind {
    type Spec: PolicyPart;

    fn spec(&self) -> &PolicySpec;
}

macro_rules! policies {
    ($($kind:ty: $spec:ty),+) => {$(
        impl Policy for $kind {
            type Spec = $spec;

            fn spec(&self) -> &PolicySpec {
                &self.spec
            }
        }
    )+};
}

policies!(ListenerPolicy: IngressSpec, RoutePolicy: ActionSpec, BackendPolicy: Backend);
