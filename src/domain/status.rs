//! A Domain's status, as its schema has it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Hostname, ObjectName};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "kubernetes", derive(schemars::JsonSchema))]
pub enum Phase {
    #[default]
    Pending,
    Provisioning,
    Ready,
    Failed,
}

impl Phase {
    pub const ALL: [Self; 4] = [Self::Pending, Self::Provisioning, Self::Ready, Self::Failed];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "kubernetes", derive(schemars::JsonSchema))]
pub enum TlsStatus {
    Disabled,
    #[default]
    Provisioning,
    Active,
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "kubernetes", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    pub phase: Phase,
    pub message: String,
    pub cert_issued: bool,
    pub tls_status: TlsStatus,
    pub domain_ready: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate_ref: Option<Reference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain_mapping_ref: Option<Reference>,
    pub conditions: Vec<StatusCondition>,
    /// snigate's own: when the stored certificate expires.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "kubernetes", schemars(with = "Option<String>"))]
    pub expires_at: Option<Timestamp>,
    /// snigate's own: the host that has been granted to the Domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claimed_host: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "kubernetes", derive(schemars::JsonSchema))]
pub struct Reference {
    pub name: String,
    pub namespace: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "kubernetes", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct StatusCondition {
    pub r#type: String,
    /// `True` or `False`.
    pub status: String,
    pub reason: String,
    pub message: String,
    #[cfg_attr(feature = "kubernetes", schemars(with = "String"))]
    pub last_transition_time: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

impl StatusCondition {
    pub fn new(kind: &str, holds: bool, reason: &str, message: &str, now: Timestamp) -> Self {
        Self {
            r#type: kind.to_owned(),
            status: if holds { "True" } else { "False" }.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            last_transition_time: Timestamp::from_second(now.as_second()).unwrap_or(now),
            observed_generation: None,
        }
    }

    /// A condition whose truth hasn't changed keeps its time.
    pub fn keep_times(conditions: &mut [Self], before: &[Self]) {
        for condition in conditions {
            if let Some(old) =
                before.iter().find(|old| old.r#type == condition.r#type && old.status == condition.status)
            {
                condition.last_transition_time = old.last_transition_time;
            }
        }
    }
}

/// A Domain as `/status` lists it.
#[derive(Clone, Debug, Serialize)]
pub struct DomainReport {
    pub metadata: ObjectName,
    pub host: Hostname,
    pub status: Status,
}
