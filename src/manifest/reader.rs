//! Reads a file: tells what kind each manifest is, and hands it to that kind's reader.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::deployment::DeploymentConfig;
use super::diagnostic::{Diagnostic, Findings, Severity};
use super::domain::{Domain, Route};
use super::field::{Field, Map};
use super::file::ManifestFile;
use super::ingress::Ingress;
use super::kinds::{self, KINDS};
use super::limits::{Excess, Room};
use super::metadata::{Envelope, Exposure, Metadata};
use super::options::Options;
use super::tls_route::TlsRoute;
use super::yaml::{self, TreeReader, Unread, Value};
use crate::model::Kind;
use crate::model::text::Shown;

impl ManifestFile {
    /// If the file has more manifests than there is room for, its `count` shows that.
    pub fn read(path: Arc<Path>, bytes: Vec<u8>, options: &Options, room: Room) -> Self {
        let Room { manifests: room, findings } = room;
        let mut findings = RefCell::new(Findings::up_to(findings));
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

        for document in documents {
            if reader.file.count > room {
                break;
            }
            match trees.read(&document, findings.get_mut()) {
                Ok(tree) => {
                    if reader.read_value(Field::root(&document, &tree, &findings)).is_none() {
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
        file.diagnostics = findings.into_inner().finish(Some(&file.path));
        if file.count > room {
            file.diagnostics.push(Excess::Manifests.diagnostic().in_file(&file.path));
        }
        // A reader that gives up has said why. If one ever fails to, no manifest may be lost in silence.
        if let Some(document) = file.unread.first().filter(|_| !file.has_errors()) {
            let error =
                Diagnostic::error("this manifest can't be read", "check its keys against `snigate schema`");
            file.diagnostics.push(error.at(document.locate_offset(0)));
        }
        file
    }
}

struct Reader<'a> {
    file: ManifestFile,
    options: &'a Options,
    /// How many manifests the file may have.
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
        let envelope = Envelope::read(manifest);
        let Some(kind_field) = envelope.kind.field() else {
            kinds::ANY_MANIFEST.refuse_near_misses(manifest);
            return None;
        };
        let name = envelope.kind.value()?;
        let Some(kind) = KINDS.iter().find(|kind| kind.name == name) else {
            return self.skip_kind(kind_field, name);
        };
        let help = format!("a {name} has `apiVersion: {}`", kind.api_version);
        if let Some(field) = envelope.api_version.require(&help)
            && let Some(written) = field.text().filter(|written| written != kind.api_version)
        {
            field.error(format!("`{}` is the wrong `apiVersion` for a {name}", Shown(&written)), help);
            return None;
        }
        let metadata = envelope.metadata.map().and_then(|map| Metadata::read(map, kind.kind));
        if let Some(metadata) = &metadata {
            if !self.options.admits(metadata.id.scope()) {
                return Some(());
            }
            self.file.ignored.collect(manifest, kind, metadata);
        }
        let (file, listen) = (&mut self.file, &self.options.listen);
        match kind.kind {
            Kind::TlsRoute => file.routes.push(TlsRoute::read(manifest, metadata)?),
            Kind::DeploymentConfig => file.deployments.push(DeploymentConfig::read(manifest, metadata)?),
            Kind::PublicIngress => {
                file.ingresses.push(Ingress::read(manifest, metadata, Exposure::Public, listen)?)
            }
            Kind::PrivateIngress => {
                file.ingresses.push(Ingress::read(manifest, metadata, Exposure::Private, listen)?)
            }
            Kind::Route => file.workload_routes.push(Route::read(manifest, metadata)?),
            Kind::Domain => file.domains.push(Domain::read(manifest, metadata)?),
            // No entry of `KINDS` has any other kind.
            _ => return None,
        }
        Some(())
    }

    fn skip_kind(&mut self, field: Field<'_>, kind: String) -> Option<()> {
        if let Some(meant) = kinds::misspelt(&kind) {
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
