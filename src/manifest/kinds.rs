//! Tells what kind each manifest is, and hands it to that kind's reader.

use std::collections::HashSet;

use super::deployment::{self, DeploymentConfig};
use super::domain::{Domain, Route};
use super::field::{Field, Map};
use super::ingress::{self, Exposure, Ingress};
use super::metadata::{Metadata, passes};
use super::tls_route::{self, TlsRoute};
use super::yaml::Value;
use super::{ManifestFile, Options};
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::model::Kind;
use crate::model::text::{Shown, near_miss};

const LOWOPS: &str = "lowops.manifests.v1";
const NETWORKS: &str = "networks.blanketops.dev/v1alpha1";

const KINDS: [(&str, &str, Kind); 6] = [
    ("TlsRoute", LOWOPS, Kind::TlsRoute),
    ("DeploymentConfig", LOWOPS, Kind::DeploymentConfig),
    ("PublicIngress", LOWOPS, Kind::PublicIngress),
    ("PrivateIngress", LOWOPS, Kind::PrivateIngress),
    ("Route", NETWORKS, Kind::Route),
    ("Domain", NETWORKS, Kind::Domain),
];

/// Real kinds that lie within two letters of one of ours.
const LOOKALIKE_KINDS: [&str; 4] = ["TcpRoute", "TCPRoute", "Role", "Router"];
/// Platform fields that restrict access, which someone might think that we enforce.
const ACCESS_CONTROLS: [&str; 2] = ["iapPermissions", "authorizedProjects"];

/// Whether a file that may be too broken to read seems to declare an ingress.
pub fn mentions_ingress(bytes: &[u8]) -> bool {
    // Dropping the zeros is enough to read the keywords of UTF-16.
    let text: String = bytes.iter().filter(|byte| **byte != 0).map(|&byte| char::from(byte)).collect();
    let kinds = ["PublicIngress", "PrivateIngress"];
    text.lines().filter_map(|line| line.split('#').next()).any(|line| {
        let words: Vec<_> = line
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_')
            .filter(|word| !word.is_empty())
            .collect();
        words
            .windows(2)
            .any(|pair| near_miss(pair[0], ["kind"]).is_some() && near_miss(pair[1], kinds).is_some())
    })
}

pub struct Reader<'a> {
    pub file: ManifestFile,
    options: &'a Options,
    room: usize,
    noted_kinds: HashSet<String>,
}

impl<'a> Reader<'a> {
    pub fn new(file: ManifestFile, options: &'a Options, room: usize) -> Self {
        Self { file, options, room, noted_kinds: HashSet::new() }
    }

    /// A manifest, or a list of them as `kubectl get` and JSON tools print. `None` if one has no identity.
    pub fn read_value(&mut self, field: Field<'_>) -> Option<()> {
        let items = match field.value() {
            Value::Null => return Some(()),
            Value::List(_) => field,
            Value::Map(_) => {
                let manifest = field.map()?;
                let is_list = matches!(manifest.get("kind").map(Field::value), Some(Value::Text(kind)) if kind == "List");
                match manifest.written("items") {
                    Some(items) if is_list => items,
                    _ => return self.read_manifest(manifest),
                }
            }
            _ => {
                field.error(
                    "this is not a manifest",
                    "a manifest is a map with `apiVersion`, `kind`, `metadata` and `spec`",
                );
                return None;
            }
        };
        let count = items.items().count();
        if self.file.count + count > self.room {
            self.file.count += count;
            return None;
        }
        items.items().map(|item| self.read_value(item)).fold(Some(()), Option::and)
    }

    fn read_manifest(&mut self, manifest: Map<'_>) -> Option<()> {
        self.file.count += 1;
        let envelope = ["apiVersion", "kind", "metadata", "spec"];
        let Some(kind_field) = manifest.written("kind") else {
            manifest.refuse_near_misses(&envelope);
            manifest.require(
                "kind",
                "add one such as `kind: TlsRoute`; if this is no manifest, move the file out of the folder",
            );
            return None;
        };
        let name = kind_field.name()?;
        let Some(&(_, api_version, kind)) = KINDS.iter().find(|(known, ..)| *known == name) else {
            return self.skip_kind(kind_field, name);
        };
        let help = format!("a {name} has `apiVersion: {api_version}`");
        if let Some(field) = manifest.require("apiVersion", &help)
            && let Some(written) = field.text().filter(|written| written != api_version)
        {
            field.error(format!("`{}` is the wrong `apiVersion` for a {name}", Shown(&written)), help);
            return None;
        }
        let metadata = manifest
            .require("metadata", "add it, as in `metadata: {name: shop}`")
            .and_then(|field| Metadata::read(field, kind));
        if metadata.as_ref().is_some_and(|metadata| !passes(metadata.id.scope(), &self.options.scope)) {
            return Some(());
        }
        match kind {
            Kind::TlsRoute => {
                let rules = tls_route::read_rules(manifest).unwrap_or_default();
                self.file.routes.push(TlsRoute { metadata: metadata?, rules });
            }
            Kind::DeploymentConfig => {
                manifest.refuse_near_misses(&envelope);
                let spec = platform_spec(manifest, deployment::FIELDS);
                self.file.deployments.push(DeploymentConfig::read(metadata?, spec));
            }
            Kind::PublicIngress | Kind::PrivateIngress => {
                let exposure = if kind == Kind::PublicIngress { Exposure::Public } else { Exposure::Private };
                manifest.refuse_near_misses(&envelope);
                let spec = platform_spec(manifest, ingress::FIELDS);
                self.file.ingresses.push(Ingress::read(metadata?, exposure, spec, &self.options.listen));
            }
            Kind::Route => self.file.workload_routes.push(Route::read(manifest, metadata)?),
            Kind::GatewayRoute | Kind::GatewayPort | Kind::Service => return None,
            Kind::Domain => self.file.domains.push(Domain::read(manifest, metadata)?),
        }
        Some(())
    }

    fn skip_kind(&mut self, field: Field<'_>, kind: String) -> Option<()> {
        let meant = near_miss(&kind, KINDS.map(|(name, ..)| name))
            .filter(|_| !LOOKALIKE_KINDS.contains(&kind.as_str()));
        if let Some(meant) = meant {
            field.error(format!("unknown kind `{}`", Shown(&kind)), format!("did you mean `{meant}`?"));
            return None;
        }
        let message = format!("manifests of kind `{}` are skipped", Shown(&kind));
        if self.noted_kinds.insert(kind) {
            field.report(Diagnostic::new(
                Severity::Note,
                message,
                "snigate doesn't read this kind; nothing needs changing",
            ));
        }
        Some(())
    }
}

/// The `spec` of a kind that shares its manifest with a platform, whose own fields are ignored.
fn platform_spec<'a>(manifest: Map<'a>, ours: &[&str]) -> Option<Map<'a>> {
    let metadata =
        manifest.get("metadata").filter(|field| matches!(field.value(), Value::Map(_))).and_then(Field::map);
    // A label's value is text, so a list or a map there is one of our fields gone astray.
    let labels = metadata
        .into_iter()
        .flat_map(Map::fields)
        .filter(|field| matches!(field.value(), Value::List(_) | Value::Map(_)));
    for field in manifest.fields().chain(labels) {
        if let Some(meant) = near_miss(field.key, ours.iter().copied()) {
            field.unknown(format!("`{meant}` belongs under `spec`; check the indentation"));
        }
    }
    let spec = manifest.get("spec")?.map()?;
    spec.refuse_near_misses(ours);
    for field in spec.fields().filter(|field| ACCESS_CONTROLS.contains(&field.key)) {
        let message = format!("`{}` is not enforced: snigate never sees inside a connection", field.key);
        field.report_key(Diagnostic::warning(
            message,
            "restrict clients at the backend, or by address on the ingress",
        ));
    }
    Some(spec)
}
