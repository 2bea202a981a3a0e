//! One object of the cluster, as it is kept.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::DynamicObject;
use serde_json::Value;

use super::objects::KubeKind;
use super::policy_demand::policy_demand;
use crate::model::{Kind, ObjectId, Scope};

/// A namespace, which is empty for a kind of the cluster, and a name.
pub type ObjectKey = (String, String);
pub type KubeObjects<K> = BTreeMap<ObjectKey, Arc<KubeObject<K>>>;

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
    pub(super) fn read(
        DynamicObject { metadata, mut data, .. }: DynamicObject,
        version: &'static str,
    ) -> Arc<Self> {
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
            created: metadata
                .creation_timestamp
                .and_then(|time| Timestamp::from_second(time.0.as_second()).ok()),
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

    /// Orders the older first, and those of one second by name, as Gateway API breaks ties.
    pub fn creation_order(&self) -> (Option<Timestamp>, String) {
        (self.created, format!("{}/{}", self.namespace, self.name))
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
