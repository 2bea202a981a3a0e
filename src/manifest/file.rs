//! Reads one file by itself: tells what kind each manifest is, and hands it to that kind's reader.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use smallvec::SmallVec;

use super::compressed::Compressed;
use super::deployment::DeploymentConfig;
use super::diagnostic::{Diagnostic, Findings, Severity};
use super::domain::{DomainManifest, RouteManifest};
use super::field::{Field, Map};
use super::guards::GUARDS;
use super::host_map::{self, HostEntry};
use super::ingress::IngressManifest;
use super::kinds::{self, ANY_MANIFEST, KindInfo, LOWOPS};
use super::limits::{Excess, MAX_PATTERNS};
use super::metadata::{Envelope, Metadata, ParentLabel, ScopeFilter};
use super::tls_route::{MATCH, RuleSpec, TlsRouteManifest};
use super::unknown::refuse_unknown_in_manifest;
use super::yaml::{self, Document, NodeBudget, Value};
use crate::model::{Kind, ListenAddr, NamePattern, NameRegex, Shown};

/// What the command line says about reading manifests.
#[derive(Clone, Default)]
pub struct Options {
    /// The addresses of ingresses that name none.
    pub listen: Vec<ListenAddr>,
    pub scope: Vec<ScopeFilter>,
    /// What `--route` stands for.
    pub routes: Option<Arc<ManifestFile>>,
}

/// The manifests of ours in one file, and what is wrong with them.
pub struct ManifestFile {
    pub path: Arc<Path>,
    pub diagnostics: Vec<Diagnostic>,
    /// How many manifests it has, of any kind and scope. A HostMap counts once for each name.
    pub count: usize,
    pub routes: Vec<TlsRouteManifest>,
    pub deployments: SmallVec<[Arc<DeploymentConfig>; 2]>,
    pub ingresses: Vec<IngressManifest>,
    /// Their entries are among `routes` and `deployments`.
    pub host_maps: Vec<Arc<Metadata>>,
    pub workload_routes: Vec<RouteManifest>,
    pub domains: Vec<DomainManifest>,
    /// Documents too broken to tell what they declare.
    pub unread: Vec<Document>,
    pub parent_labels: Vec<ParentLabel>,
    /// Whether it declares an ingress that `--scope` leaves out.
    pub has_other_ingress: bool,
    /// Whether any of `routes` has an `sniRegex`.
    pub has_patterns: bool,
    /// The names of manifests that have errors, and so may have lost some. `None` if there are names that can't be read.
    salvaged_names: Option<Vec<NamePattern>>,
}

impl ManifestFile {
    pub fn empty(path: Arc<Path>) -> Self {
        Self {
            path,
            diagnostics: Vec::new(),
            count: 0,
            routes: Vec::new(),
            deployments: SmallVec::new(),
            ingresses: Vec::new(),
            host_maps: Vec::new(),
            workload_routes: Vec::new(),
            domains: Vec::new(),
            unread: Vec::new(),
            parent_labels: Vec::new(),
            has_other_ingress: false,
            has_patterns: false,
            salvaged_names: Some(Vec::new()),
        }
    }

    pub(super) fn add_host(&mut self, HostEntry { route, deployment }: HostEntry) {
        self.routes.push(route);
        self.deployments.extend(deployment.map(Arc::new));
    }

    /// Whether it may declare more than could be read.
    pub fn is_partly_unread(&self) -> bool {
        !self.unread.is_empty() || self.count == 0
    }

    pub fn has_deployment(&self, name: &str) -> bool {
        self.deployments.iter().any(|deployment| deployment.metadata.id.name() == name)
    }

    /// Every name that it routes, or means to. `None` if it is too broken to tell.
    pub fn names(&self) -> Option<impl Iterator<Item = NamePattern>> {
        let matches = self.routes.iter().flat_map(|route| &route.rules).flat_map(|rule| rule.matches.iter());
        let hosts = self.workload_routes.iter().map(|route| &route.contract.host);
        let hosts =
            hosts.chain(self.domains.iter().map(|domain| &domain.host)).cloned().map(NamePattern::Exact);
        let salvaged = self.salvaged_names.as_ref()?;
        Some(matches.flat_map(|condition| &condition.names).chain(salvaged).cloned().chain(hosts))
    }

    pub fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }

    /// `room` is for manifests. If the file has more than that, its `count` shows that.
    pub fn read(
        path: Arc<Path>,
        bytes: &Compressed,
        options: &Options,
        room: usize,
        findings: Findings,
    ) -> Self {
        let mut findings = RefCell::new(findings);
        let mut file = Self::empty(path.clone());
        let documents = match yaml::documents(path, bytes, room + 1) {
            Ok(documents) => documents,
            Err(error) => return Self { diagnostics: vec![*error], salvaged_names: None, ..file },
        };
        if documents.len() > room {
            file.count = documents.len();
        }
        let mut reader = FileReader { file, options, room, patterns: 0, noted_kinds: HashSet::new() };
        let mut budget = NodeBudget::default();

        for document in documents {
            if reader.file.count > room || budget.excess.is_some() {
                break;
            }
            let errors = findings.get_mut().errors();
            let tree = yaml::read_tree(&document, &mut budget, findings.get_mut());
            let tree = tree.map_err(|error| findings.get_mut().push(*error));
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
        }

        let mut file = reader.file;
        let rules = file.routes.iter().flat_map(|route| &route.rules);
        file.has_patterns =
            rules.flat_map(RuleSpec::names).any(|(name, _)| matches!(name, NamePattern::Regex(_)));
        file.routes.shrink_to_fit();
        file.workload_routes.shrink_to_fit();
        file.domains.shrink_to_fit();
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
    /// How many patterns it has so far.
    patterns: usize,
    noted_kinds: HashSet<String>,
}

impl FileReader<'_> {
    /// A manifest, or a list of them. `None` if one has no identity.
    fn read_value(&mut self, field: Field<'_>) -> Option<()> {
        let Some(items) = list_in(field) else {
            if let Some(manifest) = field.as_map() {
                return self.read_manifest(manifest);
            }
            if field.is_null() {
                return Some(());
            }
            self.file.salvaged_names = None;
            let help = "a manifest is a map with `apiVersion`, `kind`, `metadata` and `spec`";
            return field.refuse("this is not a manifest", help);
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
                self.salvage(manifest, true);
            }
            return None;
        };
        let kind_field = envelope.kind.written()?;
        let Some(kind) = kinds::meant(&name) else { return self.skip_kind(manifest, kind_field, name) };
        let mut read = None;
        if kind.name != name {
            let help = format!("did you mean `{}`?", kind.name);
            kind_field.error(format!("unknown kind `{}`", Shown(&name)), help);
        } else if check_api_version(&envelope, kind).is_some() {
            let map = envelope.metadata.map();
            let metadata = map.and_then(|map| Metadata::read(map, kind.kind));
            if let Some((metadata, map)) = metadata.as_ref().zip(map) {
                if !ScopeFilter::admit(&self.options.scope, metadata.id.scope()) {
                    self.file.has_other_ingress |= kind.is_ingress();
                    return Some(());
                }
                // On an ingress, a label such as `ingress: office` only says what the manifest is.
                if !kind.is_ingress() {
                    metadata.find_parent_labels(map, &mut self.file.parent_labels);
                }
            }
            if !self.has_room_for(manifest, kind) {
                self.file.salvaged_names = None;
                return None;
            }
            read = self.read_spec(manifest, kind, metadata);
        }
        if manifest.field.follows_error() {
            self.salvage(manifest, kind.has_parent());
        }
        read
    }

    /// Counts what is costly to read before it is read. Too many manifests are reported for the whole file.
    fn has_room_for(&mut self, manifest: Map<'_>, kind: &KindInfo) -> bool {
        let Some(spec) = manifest.map_at("spec") else { return true };
        if kind.kind == Kind::HostMap {
            self.file.count += spec.map_at("hosts").map_or(0, |hosts| hosts.fields().skip(1).count());
        }
        let rules = items(spec, "rules").into_iter().flatten();
        let matches = rules.filter_map(|rule| items(rule.as_map()?, "matches")).flatten();
        for pattern in matches.filter_map(|each| items(each.as_map()?, "sniRegex")).flatten() {
            self.patterns += 1;
            if self.patterns > MAX_PATTERNS {
                let Diagnostic { message, help, .. } = Excess::Patterns.diagnostic();
                return pattern.refuse(message, help).unwrap_or(false);
            }
        }
        self.file.count <= self.room
    }

    fn read_spec(&mut self, manifest: Map<'_>, kind: &KindInfo, metadata: Option<Metadata>) -> Option<()> {
        refuse_unknown_in_manifest(manifest, kind);
        let spec = kind.table.entries.iter().find_map(|entry| entry.key.field(manifest)?.map());
        let spec_or_empty = spec.unwrap_or(manifest.emptied());
        let file = &mut self.file;
        match kind.kind {
            Kind::TlsRoute => file.routes.push(TlsRouteManifest::read(spec, metadata)?),
            Kind::DeploymentConfig => {
                file.deployments.push(DeploymentConfig::read(spec_or_empty, metadata?).into())
            }
            Kind::HostMap => {
                let metadata = Arc::new(metadata?);
                host_map::read(spec?, &metadata).into_iter().for_each(|entry| file.add_host(entry));
                file.host_maps.push(metadata);
            }
            Kind::Route => file.workload_routes.push(RouteManifest::read(manifest, spec, metadata)?),
            Kind::Domain => file.domains.push(DomainManifest::read(manifest, spec, metadata)?),
            _ => file.ingresses.push(IngressManifest::read(spec_or_empty, metadata?, &self.options.listen)),
        }
        Some(())
    }

    fn skip_kind(&mut self, manifest: Map<'_>, field: Field<'_>, kind: String) -> Option<()> {
        // To skip a misnamed ingress would leave its routes to the built-in one, and a misnamed route its names to a wildcard.
        let version = text_at(manifest.field, "apiVersion").unwrap_or_default();
        let has_key = |key| manifest.map_at("spec").is_some_and(|spec| spec.written(key).is_some());
        let has_our_fields =
            GUARDS.keys().chain(["listen"]).any(has_key) || has_readable_names(manifest).is_some();
        if version == LOWOPS && has_our_fields {
            let help =
                "its fields are ours, so write `TlsRoute`, `HostMap`, `PublicIngress` or `PrivateIngress`";
            self.salvage(manifest, true);
            return field.refuse(format!("unknown kind `{}`", Shown(&kind)), help);
        }
        if version.starts_with("snigate.io/") && has_key("hosts") {
            self.salvage(manifest, true);
            return field.refuse(format!("unknown kind `{}`", Shown(&kind)), "did you mean `HostMap`?");
        }
        if version.starts_with("snigate.io/") {
            let help = "apply a policy to the cluster; in a file, write its fields in a rule's `action`, an ingress or a DeploymentConfig";
            return field.refuse(format!("a file can't hold a `{}`", Shown(&kind)), help);
        }
        let message = format!("manifests of kind `{}` are skipped", Shown(&kind));
        if self.noted_kinds.insert(kind) {
            field.report(Severity::Note, message, "snigate doesn't read this kind; nothing needs changing");
        }
        Some(())
    }

    /// Keeps the names of a manifest that has errors. They stay closed while `--on-error skip` leaves its file out.
    fn salvage(&mut self, manifest: Map<'_>, must_have_names: bool) {
        match &mut self.file.salvaged_names {
            Some(names) if !must_have_names || has_readable_names(manifest).is_some() => {
                find_names(manifest.field, names)
            }
            names => *names = None,
        }
    }
}

/// Gives `None` if `apiVersion` isn't the kind's. One that is missing is reported, and reading goes on.
fn check_api_version(envelope: &Envelope<'_>, kind: &KindInfo) -> Option<()> {
    let help = format!("a {} has `apiVersion: {}`", kind.name, kind.api_version());
    if let Some(field) = envelope.api_version.require(&help)
        && let Some(written) = field.text().filter(|written| written != kind.api_version())
    {
        let message = format!("`{}` is the wrong `apiVersion` for a {}", Shown(&written), kind.name);
        return field.refuse(message, help);
    }
    Some(())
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
            .is_some_and(|kind| text_at(field, "apiVersion") == Some(kind.api_version())),
    }
}

fn text_at<'a>(field: Field<'a>, key: &str) -> Option<&'a str> {
    field.as_map()?.get(key)?.as_str()
}

/// Whether a TlsRoute, a HostMap, a Route or a Domain has names wherever it should, and all of them can be read. Nothing is reported.
fn has_readable_names(manifest: Map<'_>) -> Option<()> {
    let spec = manifest.map_at("spec")?;
    let are_names = |map, key| items(map, key)?.try_for_each(|item| pattern(item).map(drop));
    if let Some(contract) = spec.map_at("contract") {
        return are_names(contract, "host");
    }
    if let Some(hosts) = spec.map_at("hosts") {
        hosts.fields().next()?;
        return hosts.fields().try_for_each(|entry| NamePattern::parse(entry.key.trim()).ok().map(drop));
    }
    for rule in items(spec, "rules")? {
        for condition in items(rule.as_map()?, "matches")? {
            let condition = condition.as_map()?;
            if condition.written("sniRegex").is_some() {
                items(condition, "sniRegex")?.try_for_each(|item| regex(item).map(drop))?;
            }
            // An unknown key may be a misspelt `sniHost`.
            let has_unknown = MATCH.unknown_fields(condition).next().is_some();
            if condition.written("sniHost").is_some()
                || (has_unknown && condition.written("sniRegex").is_none())
            {
                are_names(condition, "sniHost")?;
            }
        }
    }
    Some(())
}

/// Adds the names under every key that may be meant to hold some, wherever a slip has put it.
fn find_names(field: Field<'_>, names: &mut Vec<NamePattern>) {
    for child in field.items().flat_map(Field::children) {
        match child.key {
            "noSni" => names.push(NamePattern::NoSni),
            "sniRegex" => names.extend(child.items().take(MAX_PATTERNS).filter_map(regex)),
            "hosts" if child.as_map().is_some() => {
                names.extend(child.children().filter_map(|entry| NamePattern::parse(entry.key.trim()).ok()));
                child.children().for_each(|entry| find_names(entry, names));
            }
            // A HostMap's line may be indented too far, or too little.
            key if key.contains(['.', '*'])
                && let Ok(name) = NamePattern::parse(key.trim()) =>
            {
                names.push(name);
                find_names(child, names);
            }
            key if ["sniHost", "host"].contains(&key) || MATCH.meant_by(key) == Some("sniHost") => {
                names.extend(child.items().filter_map(pattern))
            }
            _ => find_names(child, names),
        }
    }
}

fn items<'a>(map: Map<'a>, key: &str) -> Option<impl Iterator<Item = Field<'a>>> {
    map.written(key).filter(|list| list.items().next().is_some()).map(Field::items)
}

fn pattern(item: Field<'_>) -> Option<NamePattern> {
    NamePattern::parse(item.as_str()?.trim()).ok()
}

fn regex(item: Field<'_>) -> Option<NamePattern> {
    NameRegex::parse(item.as_str()?.trim()).ok().map(NamePattern::Regex)
}
