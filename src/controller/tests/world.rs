//! A folder of manifests that is edited at random, with a plain account of what is in it.

use std::collections::HashMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::path::Path;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::json;

use crate::model::{Kind, ObjectId, Scope};

pub const HOSTS: [&str; 2] = ["p.test", "q.test"];
const PATTERNS: [&str; 6] = ["p.test", "q.test", "p.test", "q.test", "*.test", "*"];
/// An environment and a namespace. With `NAMES`, several full names read `a/x`.
const SCOPES: [(&str, &str); 6] = [("", ""), ("", "a"), ("", "a"), ("", "b"), ("a", ""), ("prod", "a")];
const NAMES: [&str; 3] = ["x", "y", "a/x"];
const FILES: usize = 6;

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Object {
    pub kind: Kind,
    pub scope: (&'static str, &'static str),
    pub name: &'static str,
    /// A TlsRoute's pattern, or the host of a Route or a Domain.
    pub host: &'static str,
    /// A route's DeploymentConfig, or a Domain's owner.
    pub refers_to: &'static str,
    /// A Domain is enforced, a Route is enabled, or a TlsRoute takes every ALPN id.
    pub is_on: bool,
    pub names_office: bool,
    /// A DeploymentConfig's endpoint, or an ingress's port, is made from this.
    number: u16,
    file: usize,
}

impl Object {
    fn random(kind: Kind, rng: &mut StdRng) -> Self {
        let mut object = Self {
            kind,
            scope: *SCOPES.choose(rng).unwrap(),
            name: NAMES.choose(rng).unwrap(),
            host: PATTERNS.choose(rng).unwrap(),
            refers_to: NAMES.choose(rng).unwrap(),
            is_on: rng.random_bool(0.75),
            names_office: rng.random_bool(0.1),
            number: rng.random_range(1024..u16::MAX),
            file: rng.random_range(1..FILES),
        };
        match kind {
            Kind::Route | Kind::Domain => {
                object.name = NAMES[..2].choose(rng).unwrap();
                object.host = HOSTS.choose(rng).unwrap();
                object.refers_to = NAMES[..2].choose(rng).unwrap();
            }
            Kind::PublicIngress => return Self { name: "default", scope: ("", ""), file: 0, ..object },
            Kind::PrivateIngress => return Self { name: "office", scope: ("", ""), file: 0, ..object },
            _ => {}
        }
        object
    }

    pub fn id(&self) -> ObjectId {
        let (environment, namespace) = self.scope;
        ObjectId::new(
            self.kind,
            Scope::new([None, None, Some(environment), None, Some(namespace)]),
            self.name,
        )
    }

    pub fn endpoint(&self) -> SocketAddr {
        ([192, 0, 2, 1], self.number).into()
    }

    fn manifest(&self) -> String {
        let Self { kind, host, refers_to, is_on, .. } = *self;
        let mut metadata = json!({"name": self.name, "environment": self.scope.0});
        if !self.scope.1.is_empty() {
            metadata["namespace"] = self.scope.1.into();
        }
        if self.names_office && matches!(kind, Kind::TlsRoute | Kind::Route) {
            metadata["private-ingress"] = "office".into();
        }
        let spec = match kind {
            Kind::TlsRoute => {
                let condition =
                    if is_on { json!({"sniHost": host}) } else { json!({"sniHost": host, "alpn": "h2"}) };
                json!({"rules": {"matches": condition, "action": {"destinations": {"deploymentConfig": refers_to}}}})
            }
            Kind::DeploymentConfig => json!({"endpoints": self.endpoint()}),
            Kind::Route => {
                json!({"contract": {"host": host, "serviceUnitRef": {"name": refers_to}, "enabled": is_on}})
            }
            Kind::Domain => json!({"contract": {
                "host": host, "routeRef": {"name": refers_to}, "tlsStrategy": "custom", "mtls": {"enforced": is_on},
            }}),
            _ => json!({"listen": format!("127.0.0.1:{}", self.number)}),
        };
        let lacks_contract = spec["contract"].is_null();
        let version = if lacks_contract { "lowops.manifests.v1" } else { "networks.blanketops.dev/v1alpha1" };
        let manifest =
            json!({"apiVersion": version, "kind": kind.to_string(), "metadata": metadata, "spec": spec});
        format!("---\n{manifest}\n")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Damage {
    #[default]
    None,
    /// A syntax error follows the manifests.
    Appended,
    /// Nothing of the manifests can be read.
    Garbled,
}

#[derive(Clone, Debug)]
pub struct World {
    pub objects: Vec<Object>,
    damage: [Damage; FILES],
}

impl World {
    /// Every name leads to some DeploymentConfig, so that most edits load.
    pub fn new(rng: &mut StdRng) -> Self {
        let fallback = |name| Object { name, scope: ("", ""), ..Object::random(Kind::DeploymentConfig, rng) };
        Self { objects: NAMES.map(fallback).into(), damage: Default::default() }
    }

    pub fn edit(&mut self, rng: &mut StdRng) {
        use Kind::*;
        let kinds = [
            TlsRoute,
            TlsRoute,
            TlsRoute,
            DeploymentConfig,
            Domain,
            Domain,
            Route,
            PublicIngress,
            PrivateIngress,
        ];
        let new = Object::random(*kinds.choose(rng).unwrap(), rng);
        let edit = rng.random_range(0..14);
        let at = rng.random_range(0..self.objects.len().max(1));
        let Some(object) = self.objects.get_mut(at).filter(|_| edit > 3) else {
            return self.objects.push(new);
        };
        let other = Object::random(object.kind, rng);
        match edit {
            4 => drop(self.objects.remove(at)),
            5 => object.name = other.name,
            6 => object.scope = other.scope,
            7 => object.is_on = !object.is_on,
            8 => object.file = other.file,
            9 => {
                object.host = other.host;
                object.refers_to = other.refers_to;
                object.names_office = other.names_office;
            }
            10 => object.number = other.number,
            11 => self.damage[object.file] = *[Damage::Appended, Damage::Garbled].choose(rng).unwrap(),
            12 => {
                object.file = other.file;
                self.damage[other.file] = Damage::Garbled;
            }
            _ => self.damage = Default::default(),
        }
    }

    /// Saves the files that have changed, and notes in `contents` which objects each text stands for.
    pub fn save(&self, folder: &Path, contents: &mut HashMap<Vec<u8>, Vec<Object>>) {
        for (file, damage) in self.damage.iter().enumerate() {
            let objects: Vec<_> = self.objects.iter().filter(|object| object.file == file).cloned().collect();
            let manifests: String = objects.iter().map(Object::manifest).collect();
            let text = match damage {
                Damage::None => manifests,
                Damage::Appended => manifests + "---\nbroken: [\n",
                Damage::Garbled => {
                    let mut digest = DefaultHasher::new();
                    objects.hash(&mut digest);
                    format!("kind: [{}\n", digest.finish())
                }
            };
            let path = folder.join(format!("{file}.yaml"));
            if text.is_empty() {
                let _ = fs::remove_file(path);
            } else if !fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
                fs::write(folder.join(".draft"), &text).unwrap();
                fs::rename(folder.join(".draft"), path).unwrap();
            }
            contents.insert(text.into(), objects);
        }
    }
}
