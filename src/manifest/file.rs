//! Reads one file: its documents, their kinds, and the manifests of ours among them.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::deployment::{self, DeploymentConfig};
use super::domain::{Domain, Route};
use super::field::{Field, Map};
use super::ingress::{self, Exposure, Ingress};
use super::metadata::Metadata;
use super::tls_route::{self, TlsRoute};
use super::yaml::{self, Document, TreeReader, Unread, Value};
use super::{Diagnostic, Location, Options, Severity};
use crate::model::ObjectName;
use crate::text::{Shown, near_miss};

pub const MAX_FILE_BYTES: u64 = 64 << 20;
pub const MAX_MANIFESTS: usize = 200_000;

const LOWOPS: &str = "lowops.manifests.v1";
const NETWORKS: &str = "networks.blanketops.dev/v1alpha1";

#[derive(Clone, Copy)]
enum Kind {
    TlsRoute,
    DeploymentConfig,
    Ingress(Exposure),
    Route,
    Domain,
}

const KINDS: [(&str, &str, Kind); 6] = [
    ("TlsRoute", LOWOPS, Kind::TlsRoute),
    ("DeploymentConfig", LOWOPS, Kind::DeploymentConfig),
    ("PublicIngress", LOWOPS, Kind::Ingress(Exposure::Public)),
    ("PrivateIngress", LOWOPS, Kind::Ingress(Exposure::Private)),
    ("Route", NETWORKS, Kind::Route),
    ("Domain", NETWORKS, Kind::Domain),
];

/// Real kinds that lie within two letters of one of ours.
const LOOKALIKE_KINDS: [&str; 4] = ["TcpRoute", "TCPRoute", "Role", "Router"];

/// Platform fields that restrict access, which someone might think that we enforce.
const ACCESS_CONTROLS: [&str; 2] = ["iapPermissions", "authorizedProjects"];

pub struct ManifestFile {
    pub path: Arc<Path>,
    pub diagnostics: Vec<Diagnostic>,
    /// Manifests of any kind and scope.
    pub count: usize,
    pub(super) routes: Vec<TlsRoute>,
    pub(super) deployments: Vec<DeploymentConfig>,
    pub(super) ingresses: Vec<Ingress>,
    pub(super) workload_routes: Vec<Route>,
    pub(super) domains: Vec<Domain>,
    /// Documents too broken to tell what they declare.
    pub(super) unread: Vec<Arc<Document>>,
}

impl ManifestFile {
    /// `room` is how many more manifests the configuration may have; `count` passes it if the file has more.
    pub fn read(path: Arc<Path>, bytes: Vec<u8>, options: &Options, room: usize) -> Self {
        let mut file = Self::empty(path.clone());
        let source = match yaml::decode(path, bytes) {
            Ok(source) => Arc::new(source),
            Err(error) => {
                file.diagnostics.push(*error);
                return file;
            }
        };
        let documents: Vec<_> = source.documents().take(room + 1).collect();
        if documents.len() > room {
            file.count = documents.len();
        }
        let mut reader = Reader { file, options, room, noted_kinds: HashSet::new() };
        let mut trees = TreeReader::default();
        let mut diagnostics = RefCell::new(Vec::new());
        for document in documents {
            if reader.file.count > room {
                break;
            }
            match trees.read(&document, diagnostics.get_mut()) {
                Ok(tree) => {
                    if reader.read_value(Field::root(&document, &tree, &diagnostics)).is_none() {
                        reader.file.unread.push(document);
                    }
                }
                Err(Unread::Syntax) => reader.file.unread.push(document),
                Err(Unread::OverLimit) => {
                    reader.file.unread.push(document);
                    break;
                }
            }
        }
        let mut file = reader.file;
        file.diagnostics = diagnostics.into_inner();
        if file.count > room {
            let help = "split it among several gateways";
            file.diagnostics.push(
                Diagnostic::error("the configuration has more than the limit of 200,000 manifests", help)
                    .in_file(&file.path),
            );
        }
        file
    }

    pub fn empty(path: Arc<Path>) -> Self {
        Self {
            path,
            diagnostics: Vec::new(),
            count: 0,
            routes: Vec::new(),
            deployments: Vec::new(),
            ingresses: Vec::new(),
            workload_routes: Vec::new(),
            domains: Vec::new(),
            unread: Vec::new(),
        }
    }

    pub fn domain_locations(&self) -> impl Iterator<Item = (ObjectName, Location)> {
        self.domains.iter().map(|domain| (domain.name.clone(), domain.metadata.name.place.locate()))
    }

    pub fn has_ingress(&self) -> bool {
        !self.ingresses.is_empty()
    }

    /// Whether it may declare more than could be read.
    pub fn is_partly_unread(&self) -> bool {
        !self.unread.is_empty() || self.count == 0
    }

    pub fn has_deployment(&self, name: &str) -> bool {
        self.deployments.iter().any(|deployment| deployment.metadata.name.value == name)
    }

    pub fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }
}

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

struct Reader<'a> {
    file: ManifestFile,
    options: &'a Options,
    room: usize,
    noted_kinds: HashSet<String>,
}

impl Reader<'_> {
    /// A manifest, or a list of them as `kubectl get` and JSON tools print. `None` if one has no identity.
    fn read_value(&mut self, field: Field<'_>) -> Option<()> {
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
        let metadata =
            manifest.require("metadata", "add it, as in `metadata: {name: shop}`").and_then(Metadata::read);
        if metadata.as_ref().is_some_and(|metadata| !metadata.scope.passes(&self.options.scope)) {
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
            Kind::Ingress(exposure) => {
                manifest.refuse_near_misses(&envelope);
                let spec = platform_spec(manifest, ingress::FIELDS);
                self.file.ingresses.push(Ingress::read(metadata?, exposure, spec, &self.options.listen));
            }
            Kind::Route => self.file.workload_routes.push(Route::read(manifest, metadata)?),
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
