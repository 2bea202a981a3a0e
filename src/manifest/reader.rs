//! Reads a file: tells what kind each manifest is, and hands it to that kind's reader.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::deployment::DeploymentConfig;
use super::diagnostic::{Diagnostic, Findings, Severity};
use super::domain::{DomainManifest, RouteManifest};
use super::field::{Field, Map};
use super::file::ManifestFile;
use super::guards::GUARDS;
use super::ingress::IngressManifest;
use super::kinds::{self, ANY_MANIFEST, KindInfo, LOWOPS};
use super::limits::{Excess, Room};
use super::metadata::{Envelope, Metadata};
use super::options::Options;
use super::salvage::names_in;
use super::tls_route::TlsRouteManifest;
use super::unknown::refuse_unknown_in_manifest;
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
                file.salvaged_names = None;
                return file;
            }
        };
        let documents: Vec<_> = source.documents().take(room + 1).collect();
        if documents.len() > room {
            file.count = documents.len();
        }
        let mut reader = FileReader { file, options, room, noted_kinds: HashSet::new() };
        let mut trees = TreeReader::default();

        for document in documents {
            if reader.file.count > room {
                break;
            }
            let errors = findings.get_mut().errors();
            let tree = trees.read(&document, findings.get_mut());
            // A duplicate key hides what stands under it, as a syntax error does.
            if findings.get_mut().errors() > errors {
                reader.file.salvaged_names = None;
            }
            let is_read = tree.as_ref().is_ok_and(|tree| {
                let root = Field::root(&document, tree, &findings);
                // A lone manifest that is amiss may still be ours, but one line of a list can hold several programs'.
                if is_ours(root) || list_in(root).is_some() {
                    document.set_ours(is_ours(root));
                }
                reader.read_value(root).is_some()
            });
            if !is_read {
                reader.file.unread.push(document);
            }
            if matches!(tree, Err(Unread::OverLimit)) {
                break;
            }
        }

        let mut file = reader.file;
        file.diagnostics = findings.into_inner().finish(Some(&file.path));
        if file.count > room {
            file.salvaged_names = None;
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

struct FileReader<'a> {
    file: ManifestFile,
    options: &'a Options,
    /// How many manifests the file may have.
    room: usize,
    noted_kinds: HashSet<String>,
}

impl FileReader<'_> {
    /// A manifest, or a list of them. `None` if one has no identity.
    fn read_value(&mut self, field: Field<'_>) -> Option<()> {
        let Some(items) = list_in(field) else {
            if let Some(manifest) = field.as_map() {
                return self.read_manifest(manifest);
            }
            if !field.is_null() {
                field.error(
                    "this is not a manifest",
                    "a manifest is a map with `apiVersion`, `kind`, `metadata` and `spec`",
                );
                self.file.salvaged_names = None;
            }
            return field.is_null().then_some(());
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
        let Some(name) = envelope.kind.value() else {
            let mut is_like_ours =
                manifest.fields().any(|field| ANY_MANIFEST.keys().any(|key| key == field.key));
            for field in ANY_MANIFEST.unknown_fields(manifest) {
                if let Some(meant) = ANY_MANIFEST.near_miss(field.key) {
                    field.unknown(|| format!("did you mean `{meant}`?"));
                    is_like_ours = true;
                }
            }
            if is_like_ours {
                self.salvage(manifest);
            }
            return None;
        };
        let kind_field = envelope.kind.written()?;
        let Some(kind) = kinds::meant(&name) else { return self.skip_kind(manifest, kind_field, name) };
        let read = if kind.name == name {
            self.read_kind(manifest, kind)
        } else {
            kind_field
                .error(format!("unknown kind `{}`", Shown(&name)), format!("did you mean `{}`?", kind.name));
            None
        };
        if kind.has_parent() && read != Some(Reading::OutOfScope) && manifest.field.follows_error() {
            self.salvage(manifest);
        }
        read.map(drop)
    }

    fn read_kind(&mut self, manifest: Map<'_>, kind: &KindInfo) -> Option<Reading> {
        let envelope = Envelope::read(manifest);
        let help = format!("a {} has `apiVersion: {}`", kind.name, kind.api_version);
        if let Some(field) = envelope.api_version.require(&help)
            && let Some(written) = field.text().filter(|written| written != kind.api_version)
        {
            field.error(format!("`{}` is the wrong `apiVersion` for a {}", Shown(&written), kind.name), help);
            return None;
        }

        let file = &mut self.file;
        let is_ingress = matches!(kind.kind, Kind::PublicIngress | Kind::PrivateIngress);
        let map = envelope.metadata.map();
        let metadata = map.and_then(|map| Metadata::read(map, kind.kind));
        if let Some((metadata, map)) = metadata.as_ref().zip(map) {
            if !self.options.admits(metadata.id.scope()) {
                file.has_other_ingress |= is_ingress;
                return Some(Reading::OutOfScope);
            }
            // On an ingress, a label such as `ingress: office` only says what the manifest is.
            if !is_ingress {
                metadata.find_parent_labels(map, &mut file.parent_labels);
            }
        }
        refuse_unknown_in_manifest(manifest, kind);
        match kind.kind {
            Kind::TlsRoute => file.routes.push(TlsRouteManifest::read(manifest, metadata)?),
            Kind::DeploymentConfig => file.deployments.push(DeploymentConfig::read(manifest, metadata)?),
            Kind::Route => file.workload_routes.push(RouteManifest::read(manifest, metadata)?),
            Kind::Domain => file.domains.push(DomainManifest::read(manifest, metadata)?),
            _ => file.ingresses.push(IngressManifest::read(manifest, metadata, &self.options.listen)?),
        }
        Some(Reading::Read)
    }

    fn skip_kind(&mut self, manifest: Map<'_>, field: Field<'_>, kind: String) -> Option<()> {
        // To skip a misnamed ingress would leave its routes to the built-in one, and a misnamed route its names to a wildcard.
        let has_our_version = text_at(manifest.field, "apiVersion") == Some(LOWOPS);
        let has_our_fields = manifest
            .map_at("spec")
            .is_some_and(|spec| GUARDS.keys().chain(["listen"]).any(|key| spec.written(key).is_some()));
        let has_names = names_in(manifest).is_some_and(|names| !names.is_empty());
        if has_our_version && (has_our_fields || has_names) {
            let help = "its fields are ours, so write `TlsRoute`, `PublicIngress` or `PrivateIngress`";
            field.error(format!("unknown kind `{}`", Shown(&kind)), help);
            self.salvage(manifest);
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

    fn salvage(&mut self, manifest: Map<'_>) {
        self.file.salvaged_names =
            self.file.salvaged_names.take().zip(names_in(manifest)).map(|(mut all, names)| {
                all.extend(names);
                all
            });
    }
}

/// What became of a manifest of one of our kinds.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    Read,
    OutOfScope,
}

/// The manifests of a list, as `kubectl get` and JSON tools print one.
fn list_in(field: Field<'_>) -> Option<Field<'_>> {
    match field.value() {
        Value::List(_) => Some(field),
        _ => field.as_map()?.written("items").filter(|_| text_at(field, "kind") == Some("List")),
    }
}

/// Whether a value holds only manifests of our kinds, each under its kind's `apiVersion`.
fn is_ours(field: Field<'_>) -> bool {
    match list_in(field) {
        Some(list) => list.items().all(is_ours),
        None => text_at(field, "kind")
            .and_then(kinds::meant)
            .is_some_and(|kind| text_at(field, "apiVersion") == Some(kind.api_version)),
    }
}

fn text_at<'a>(field: Field<'a>, key: &str) -> Option<&'a str> {
    if let Value::Text(text) = field.as_map()?.get(key)?.value() { Some(text) } else { None }
}
