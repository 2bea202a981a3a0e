//! The ingresses of a configuration, and which of them a manifest belongs to.

use std::collections::HashMap;

use super::Report;
use super::directory::Directory;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::ingress::{Exposure, Ingress};
use crate::manifest::metadata::Metadata;
use crate::manifest::yaml::Place;
use crate::manifest::{ManifestFile, Options};
use crate::model::address::ListenAddr;
use crate::model::text::Shown;
use crate::model::{self, ObjectId};

const DEFAULT: &str = "default";

/// An address, the ingress that listens on it, and where that is written.
type Claim<'a> = (ListenAddr, &'a ObjectId, Option<&'a Place>);

pub struct Ingresses<'a> {
    pub settings: Vec<model::Ingress>,
    /// In the order of `settings`; empty where the built-in ingress serves.
    declared: Vec<&'a Ingress>,
    public: Directory<'a, usize>,
    private: Directory<'a, usize>,
}

impl<'a> Ingresses<'a> {
    pub fn new(files: &[&'a ManifestFile], options: &Options, report: &mut Report<'_>) -> Self {
        let mut declared: Vec<&Ingress> = files.iter().flat_map(|file| &file.ingresses).collect();
        declared.sort_by_key(|ingress| &ingress.settings.id);
        let mut directory = |kind, exposure| {
            let of_kind = declared.iter().enumerate().filter(|(_, ingress)| ingress.exposure == exposure);
            Directory::new(kind, of_kind.map(|(at, ingress)| (&ingress.metadata, at)), report)
        };
        let public = directory("PublicIngress", Exposure::Public);
        let private = directory("PrivateIngress", Exposure::Private);
        let mut settings: Vec<_> = declared.iter().map(|ingress| ingress.settings.clone()).collect();
        if declared.is_empty() {
            settings.push(model::Ingress::public(
                ObjectId::unscoped(model::Kind::PublicIngress, DEFAULT),
                options.listen.clone(),
            ));
        }
        let ingresses = Self { settings, declared, public, private };
        ingresses.report_overlaps(report);
        ingresses
    }

    pub fn extra_alpn(&self, ingress: usize) -> &[String] {
        self.declared.get(ingress).map_or(&[], |ingress| &ingress.extra_alpn)
    }

    pub fn parent_of(&self, child: &Metadata, report: &mut Report<'_>) -> Option<usize> {
        let Some((exposure, name)) = &child.parent else {
            return self.default_for(child, report);
        };
        if self.declared.is_empty() && *exposure == Exposure::Public && name.value == DEFAULT {
            return Some(0);
        }
        let (wanted, other, other_key) = match exposure {
            Exposure::Public => (&self.public, &self.private, "private-ingress"),
            Exposure::Private => (&self.private, &self.public, "public-ingress"),
        };
        if wanted.narrowest(child.id.scope(), &name.value).is_empty()
            && !other.narrowest(child.id.scope(), &name.value).is_empty()
        {
            let message = format!("`{}` is not a {exposure}", Shown(&name.value));
            report.push(
                Diagnostic::error(message, format!("did you mean `{other_key}`?")).at(name.place.locate()),
            );
            return None;
        }
        wanted.resolve(child.id.scope(), name, report)
    }

    fn default_for(&self, child: &Metadata, report: &mut Report<'_>) -> Option<usize> {
        if self.settings.len() == 1 {
            return Some(0);
        }
        let mut defaults =
            [&self.public, &self.private].map(|kind| kind.narrowest(child.id.scope(), DEFAULT)).concat();
        let narrowest = defaults.iter().map(|(metadata, _)| metadata.id.scope().key_count()).max();
        defaults.retain(|(metadata, _)| Some(metadata.id.scope().key_count()) == narrowest);
        let cause = match defaults[..] {
            [(_, ingress)] => return Some(ingress),
            [] => "none of the ingresses in its scope is named `default`",
            _ => "several ingresses are named `default`",
        };
        let error = Diagnostic::error(
            format!("`{}` names no ingress, and {cause}", &child.id),
            "add `public-ingress: NAME` or `private-ingress: NAME` to its `metadata`",
        );
        report.push(error.at(child.name.place.locate()));
        None
    }

    fn report_overlaps(&self, report: &mut Report<'_>) {
        let mut by_port: HashMap<u16, Vec<Claim<'_>>> = HashMap::new();
        for (at, ingress) in self.settings.iter().enumerate() {
            for (nth, &addr) in ingress.listen.iter().enumerate() {
                let place = self.declared.get(at).and_then(|declared| declared.listen_places.get(nth));
                let earlier = by_port.entry(addr.port()).or_default();
                let Some((other, owner, other_place)) =
                    earlier.iter().find(|(other, ..)| other.overlaps(addr))
                else {
                    earlier.push((addr, &ingress.id, place));
                    continue;
                };
                let (name, owner) = (&ingress.id, owner);
                report.push(Diagnostic {
                    location: place.map(Place::locate),
                    related: other_place.map(Place::locate),
                    ..Diagnostic::error(
                        format!("the listen address `{addr}` of ingress `{name}` overlaps `{other}` of ingress `{owner}`"),
                        "give each a port or an IP of its own; an ingress without `listen` uses `--listen`",
                    )
                });
            }
        }
    }
}
