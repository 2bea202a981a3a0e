//! The cluster's objects, and the parts of each kind that snigate reads. Absent fields take their defaults, so that
//! no object fails to parse for what we don't need.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ObjectMeta};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::manifest::action::WrittenAction;
use crate::manifest::ingress::IngressSpec;
use crate::manifest::policy::{Fields, PolicyPart};
use crate::model::{Backend, Kind, ObjectId, Scope, Shown, near_miss};

pub const GATEWAY_GROUP: &str = "gateway.networking.k8s.io";
const NETWORKS_GROUP: &str = "networks.blanketops.dev";
const POLICY_GROUP: &str = "snigate.io";
/// Gives a Domain to the installation that serves this GatewayClass.
pub const CLASS_LABEL: &str = "snigate.io/class";
/// The annotation by which an object stays closed until it has a policy.
const REQUIRES_POLICY: &str = "snigate.io/requires-policy";

/// A namespace, which is empty for a kind of the cluster, and a name.
pub type ObjectKey = (String, String);
pub type KubeObjects<K> = BTreeMap<ObjectKey, Arc<KubeObject<K>>>;
/// Why a condition of an object's status is false: the condition's reason, and a message.
pub type StatusFault = (&'static str, String);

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

    struct TlsRoute { spec: RouteSpec }
    struct TcpRoute { spec: RouteSpec }
    /// A TCPRoute has no hostnames.
    struct RouteSpec { parent_refs: Vec<ParentRef>, hostnames: Vec<String>, rules: Vec<RouteRule> }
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

    /// A cluster may have other definitions of Route and Domain, which validate less.
    struct KubeRoute { spec: ContractSpec<KubeRouteContract> }
    struct KubeDomain { spec: ContractSpec<KubeDomainContract>, status: StoredStatus }
    /// The one part of a Domain's status that bears on routing.
    struct StoredStatus { contract: StoredContract }
    struct StoredContract { claimed_host: String }

    /// Only a namespace's labels matter.
    struct Namespace {}
    struct Secret { data: BTreeMap<String, ByteString> }
    /// A TLS Secret that another program made. Its private key is never kept.
    struct ForeignSecret { data: ForeignData }
    struct ForeignData { #[serde(rename = "tls.crt")] chain: ByteString }
}

/// A `spec` has the schema of the manifest of the same kind. A test holds these types to its fields.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ContractSpec<T> {
    pub contract: T,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct KubeRouteContract {
    pub host: String,
    pub service_unit_ref: LocalRef,
    pub enabled: Option<bool>,
    pub tls_enabled: Option<bool>,
    pub path: Option<String>,
    pub runtime: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct KubeDomainContract {
    pub host: String,
    pub route_ref: LocalRef,
    pub tls_strategy: String,
    pub mtls: Option<Mtls>,
    pub renew_before: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct LocalRef {
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Mtls {
    pub enforced: Option<bool>,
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
    TcpRoute: GATEWAY_GROUP, "TCPRoute", "tcproutes", VERSIONS: &[&str] = &["v1", "v1alpha2"], KEEPS_STATUS: bool = true,
        MAY_DEMAND_POLICY: bool = true;
    ReferenceGrant: GATEWAY_GROUP, "ReferenceGrant", "referencegrants", VERSIONS: &[&str] = &["v1", "v1beta1"];
    Service: "", "Service", "services";
    EndpointSlice: "discovery.k8s.io", "EndpointSlice", "endpointslices", IMPACT: ChangeImpact = ChangeImpact::Endpoints;
    KubeIngress: "networking.k8s.io", "Ingress", "ingresses", KEEPS_STATUS: bool = true, KEEPS_ANNOTATIONS: bool = true,
        MAY_DEMAND_POLICY: bool = true;
    ListenerPolicy: POLICY_GROUP, "ListenerPolicy", "listenerpolicies", VERSIONS: &[&str] = &["v1alpha1"], KEEPS_STATUS: bool = true;
    RoutePolicy: POLICY_GROUP, "RoutePolicy", "routepolicies", VERSIONS: &[&str] = &["v1alpha1"], KEEPS_STATUS: bool = true;
    BackendPolicy: POLICY_GROUP, "BackendPolicy", "backendpolicies", VERSIONS: &[&str] = &["v1alpha1"], KEEPS_STATUS: bool = true;
    KubeRoute: NETWORKS_GROUP, "Route", "routes", VERSIONS: &[&str] = &["v1alpha1"], KEEPS_STATUS: bool = true;
    KubeDomain: NETWORKS_GROUP, "Domain", "domains", VERSIONS: &[&str] = &["v1alpha1"], KEEPS_STATUS: bool = true;
    Namespace: "", "Namespace", "namespaces";
    Secret: "", "Secret", "secrets", IMPACT: ChangeImpact = ChangeImpact::Nothing, LABELS: Option<&str> = Some("app.kubernetes.io/managed-by=snigate");
    ForeignSecret: "", "Secret", "secrets", IMPACT: ChangeImpact = ChangeImpact::Nothing, LABELS: Option<&str> = Some("app.kubernetes.io/managed-by!=snigate"),
        FIELDS: Option<&str> = Some("type=kubernetes.io/tls");
}

/// A kind of Gateway API that attaches to listeners.
pub trait GatewayRoute: KubeKind {
    /// The protocol of the listeners that take it.
    const PROTOCOL: &str;
    /// Such a listener, in words.
    const LISTENER: &str;

    fn spec(&self) -> &RouteSpec;
}

impl GatewayRoute for TlsRoute {
    const PROTOCOL: &str = "TLS";
    const LISTENER: &str = "listener in TLS Passthrough mode";

    fn spec(&self) -> &RouteSpec {
        &self.spec
    }
}

impl GatewayRoute for TcpRoute {
    const PROTOCOL: &str = "TCP";
    const LISTENER: &str = "TCP listener";

    fn spec(&self) -> &RouteSpec {
        &self.spec
    }
}

/// A kind that holds the fields of one part of a manifest.
pub trait Policy: KubeKind {
    type Spec: PolicyPart;
    /// The kinds that it attaches to. The first is the default.
    const TARGETS: &[&str];

    fn spec(&self) -> &PolicySpec;
}

macro_rules! policies {
    ($($kind:ty: $spec:ty, [$($target:ty),+];)+) => {$(
        impl Policy for $kind {
            type Spec = $spec;
            const TARGETS: &[&str] = &[$(<$target>::KIND),+];

            fn spec(&self) -> &PolicySpec {
                &self.spec
            }
        }
    )+};
}

policies! {
    ListenerPolicy: IngressSpec, [KubeGateway];
    RoutePolicy: WrittenAction, [TlsRoute, TcpRoute];
    BackendPolicy: Backend, [Service];
}

/// One object of the cluster, as it is kept.
pub struct KubeObject<K> {
    pub namespace: String,
    pub name: String,
    /// The API version that the server serves it in.
    pub version: &'static str,
    pub uid: String,
    pub resource_version: String,
    pub generation: Option<i64>,
    pub created: Option<Timestamp>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// Why it stays closed without a policy.
    pub policy_demand: Option<String>,
    pub owners: Vec<OwnerReference>,
    pub body: K,
    /// Why the body is only a default.
    pub unreadable: Option<String>,
    pub status: Value,
}

impl<K: KubeKind> KubeObject<K> {
    pub fn read(DynamicObject { metadata, mut data, .. }: DynamicObject, version: &'static str) -> Arc<Self> {
        let body = K::deserialize(&data).map_err(|error| error.to_string());
        Arc::new(Self {
            policy_demand: K::MAY_DEMAND_POLICY.then(|| policy_demand(&metadata)).flatten(),
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            version,
            annotations: metadata.annotations.filter(|_| K::KEEPS_ANNOTATIONS).unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            generation: metadata.generation,
            created: metadata.creation_timestamp.and_then(|at| Timestamp::from_second(at.0.as_second()).ok()),
            labels: metadata.labels.unwrap_or_default(),
            owners: metadata.owner_references.unwrap_or_default(),
            unreadable: body.as_ref().err().cloned(),
            body: body.unwrap_or_default(),
            status: data.get_mut("status").filter(|_| K::KEEPS_STATUS).map(Value::take).unwrap_or_default(),
        })
    }

    pub fn key(&self) -> ObjectKey {
        (self.namespace.clone(), self.name.clone())
    }

    /// What the model knows the object by.
    pub fn id(&self, kind: Kind) -> ObjectId {
        ObjectId::new(kind, Scope::of_namespace(&self.namespace), &self.name)
    }

    /// The Service that an EndpointSlice belongs to.
    pub fn service(&self) -> Option<&str> {
        self.labels.get("kubernetes.io/service-name").map(String::as_str)
    }

    pub fn as_owner(&self) -> OwnerReference {
        OwnerReference {
            api_version: K::resource(self.version).api_version,
            kind: K::KIND.to_owned(),
            name: self.name.clone(),
            uid: self.uid.clone(),
            ..Default::default()
        }
    }

    /// Whether the two would be served alike.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        (&self.uid, self.generation, &self.labels, &self.annotations, &self.body)
            == (&other.uid, other.generation, &other.labels, &other.annotations, &other.body)
            && self.policy_demand == other.policy_demand
    }
}

impl KubeObject<KubeDomain> {
    /// A Domain that can't be read counts as enforced.
    pub fn is_enforced(&self) -> bool {
        self.unreadable.is_some() || self.body.spec.contract.mtls == Some(Mtls { enforced: Some(true) })
    }
}

pub fn object_key(namespace: &str, name: &str) -> ObjectKey {
    (namespace.to_owned(), name.to_owned())
}

/// Objects that were created in the same second are ordered by name, as Gateway API says.
pub fn oldest_first<K>(objects: &KubeObjects<K>) -> Vec<&Arc<KubeObject<K>>> {
    let mut objects: Vec<_> = objects.values().collect();
    objects.sort_by_cached_key(|object| (object.created, format!("{}/{}", object.namespace, object.name)));
    objects
}

/// Why the object needs a policy, if it does. A slip in the name or the value counts as `"true"`, and so does a label.
fn policy_demand(metadata: &ObjectMeta) -> Option<String> {
    let annotations = metadata.annotations.iter().flatten().map(|entry| ("annotation", entry));
    let labels = metadata.labels.iter().flatten().map(|entry| ("label", entry));
    annotations.chain(labels).find_map(|(place, (key, value))| match (place, key.as_str(), value.as_str()) {
        ("annotation", REQUIRES_POLICY, "false") => None,
        ("annotation", REQUIRES_POLICY, "true") => Some(format!("it has the annotation {REQUIRES_POLICY}")),
        _ if resembles(key) => {
            let written = format!("its {place} `{key}: {}`", Shown(value));
            Some(format!("{written} is taken for the annotation `{REQUIRES_POLICY}: \"true\"`"))
        }
        _ => None,
    })
}

/// The same name under another program's prefix is that program's.
fn resembles(key: &str) -> bool {
    let (prefix, name) = key.rsplit_once('/').unwrap_or(("snigate", key));
    let is_ours = prefix.split('.').any(|label| near_miss(label, ["snigate"]).is_some());
    near_miss(key, [REQUIRES_POLICY]).is_some() || (is_ours && near_miss(name, ["requires-policy"]).is_some())
}
