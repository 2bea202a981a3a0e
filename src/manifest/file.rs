//! One file, read by itself: the manifests of ours in it, and what is wrong with them.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use super::Options;
use super::deployment::DeploymentConfig;
use super::domain::{Domain, Route};
use super::field::Field;
use super::ingress::Ingress;
use super::kinds::Reader;
use super::limits::{Excess, Room};
use super::tls_route::TlsRoute;
use super::yaml::{self, Document, TreeReader, Unread};
use crate::manifest::diagnostic::{Diagnostic, Findings, Location};
use crate::model::ObjectName;

pub struct ManifestFile {
    pub path: Arc<Path>,
    pub diagnostics: Vec<Diagnostic>,
    /// Manifests of any kind and scope.
    pub count: usize,
    pub routes: Vec<TlsRoute>,
    pub deployments: Vec<DeploymentConfig>,
    pub ingresses: Vec<Ingress>,
    pub workload_routes: Vec<Route>,
    pub domains: Vec<Domain>,
    /// Documents too broken to tell what they declare.
    pub unread: Vec<Arc<Document>>,
}

impl ManifestFile {
    /// `count` passes the room for manifests if the file has more.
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
        let mut reader = Reader::new(file, options, room);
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
