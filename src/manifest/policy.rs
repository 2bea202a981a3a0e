//! The fields of Kubernetes policies. Each kind has those of one part of a file, and is read as that part.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::diagnostic::{Diagnostic, Severity};
use super::field::suggestion;
use super::file::ManifestFile;
use super::guards::GUARDS;
use super::limits::{MAX_FINDINGS, Room};
use super::options::Options;
use super::table::{Dialect, Table};
use super::{deployment, ingress, tls_route};
use crate::model::address::ListenAddr;
use crate::model::text::Shown;

pub type Fields = Map<String, Value>;

/// Where traffic comes from and goes is for the target to say. A TLSRoute can't match by ALPN.
const WITHHELD: [&str; 5] = ["listen", "endpoints", "ports", "destinations", "extraAlpn"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Ingress,
    Action,
    Backend,
}

impl Part {
    pub fn schema(self) -> Value {
        let mut schema = self.table().schema(Dialect::Crd);
        if let Some(properties) = schema["properties"].as_object_mut() {
            properties.retain(|key, _| !WITHHELD.contains(&key.as_str()));
        }
        schema
    }

    /// A file of this part alone, with its warnings, or else the first error.
    pub fn read(self, fields: &Fields) -> Result<(ManifestFile, Vec<String>), String> {
        if let Some(key) = fields.keys().find(|key| !self.keys().any(|known| known == *key)) {
            return Err(format!(
                "a policy of this kind has no field `{}`; {}",
                Shown(key),
                suggestion(key, self.keys())
            ));
        }
        let (kind, spec) = match self {
            Self::Ingress => ("PublicIngress", json!(fields)),
            Self::Backend => ("DeploymentConfig", json!(fields)),
            Self::Action => {
                let mut action = json!(fields);
                action["destinations"] = json!([{"deploymentConfig": "target"}]);
                ("TlsRoute", json!({"rules": [{"matches": [{"sniHost": ["*"]}], "action": action}]}))
            }
        };
        let manifest = json!({"apiVersion": "lowops.manifests.v1", "kind": kind, "metadata": {"name": "policy"}, "spec": spec});
        let options = Options { listen: vec![ListenAddr::Every(443)], ..Options::default() };
        let room = Room { manifests: 1, findings: MAX_FINDINGS };
        let file =
            ManifestFile::read(Path::new("policy").into(), manifest.to_string().into(), &options, room);
        let in_words = |found: &Diagnostic| format!("{}; {}", found.message, found.help);
        let warnings = file.diagnostics.iter().filter(|found| found.severity == Severity::Warning);
        let warnings: Vec<_> = warnings.map(in_words).collect();
        // A file is lenient with these two, for the sake of older files.
        let has_slip = file.ingresses.iter().any(|ingress| ingress.rate_mistake.is_some())
            || file.deployments.iter().any(|backend| backend.drain_mistake.is_some());
        match file.diagnostics.iter().find(|found| found.is_error()) {
            Some(error) => Err(in_words(error)),
            None if has_slip => Err(warnings.join("; ")),
            None => Ok((file, warnings)),
        }
    }

    /// Those that keep clients out. An unknown field may have been meant as one.
    pub fn guards(self, fields: &Fields) -> impl Iterator<Item = (&String, &Value)> {
        fields.iter().filter(move |(key, value)| {
            let is_guard = GUARDS.keys().chain(["maxRatePerClient"]).any(|guard| guard == *key);
            !value.is_null()
                && (is_guard || (self != Self::Backend && !self.keys().any(|known| known == *key)))
        })
    }

    fn keys(self) -> impl Iterator<Item = &'static str> + Clone {
        self.table().keys().filter(|key| !WITHHELD.contains(key))
    }

    fn table(self) -> &'static Table {
        match self {
            Self::Ingress => &ingress::SPEC,
            Self::Action => &tls_route::ACTION,
            Self::Backend => &deployment::SPEC,
        }
    }
}
