//! A Domain, and what it means for its host.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::words::word;
use crate::model::{self, Access, Claim, Routing, duration};

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Domain {
    pub name: Arc<str>,
    pub host: String,
    tls_strategy: String,
    renew_before: Option<String>,
    mtls: bool,
    /// `None` unless it is mapped.
    tls_enabled: Option<bool>,
    /// Why it isn't mapped.
    obstacle: Option<String>,
    /// No route may serve its host.
    pub closes_host: bool,
    /// These routes may not.
    pub closes_routes: Vec<Arc<str>>,
}

impl Domain {
    pub fn all<'a>(
        domains: impl IntoIterator<Item = &'a (model::Domain, Claim)>,
        routing: &Routing,
    ) -> Vec<Self> {
        let access: BTreeMap<_, _> =
            routing.hosts.iter().map(|policy| (&policy.domain, &policy.access)).collect();
        let outline = |(domain, claim): &(model::Domain, Claim)| {
            let model::Domain { name, host, strategy, renew_before, mtls } = domain;
            let (tls_enabled, obstacle) = match claim {
                Claim::Mapped { tls_enabled } => (Some(*tls_enabled), None),
                Claim::Waiting { why, .. } | Claim::Refused { why, .. } => (None, Some(why.cause.clone())),
            };
            Self {
                name: name.to_string().into(),
                host: host.to_string(),
                tls_strategy: word(strategy),
                renew_before: renew_before.map(duration::format),
                mtls: *mtls,
                tls_enabled,
                obstacle,
                closes_host: matches!(access.get(name), Some(Access::Closed)),
                closes_routes: match access.get(name) {
                    Some(Access::ClosedOn(routes)) => routes.iter().map(|id| id.label().clone()).collect(),
                    _ => Vec::new(),
                },
            }
        };
        domains.into_iter().map(outline).collect()
    }
}
