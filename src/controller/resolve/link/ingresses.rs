//! The ingresses of a configuration, and which of them a manifest belongs to.

use std::collections::HashMap;

use super::backends::Backends;
use super::directory::Directory;
use super::report::Report;
use super::widening::{Guarded, Restricted};
use crate::manifest::diagnostic::{Diagnostic, Missing, Severity};
use crate::manifest::field::Placed;
use crate::manifest::ingress::{Exposure, Ingress};
use crate::manifest::metadata::Metadata;
use crate::manifest::yaml::Place;
use crate::manifest::{ManifestFile, Options};
use crate::model::address::ListenAddr;
use crate::model::hostname::NamePattern;
use crate::model::text::Shown;
use crate::model::{self, ObjectId};

const DEFAULT: &str = "default";

/// An address, the ingress that listens on it, and where that is written.
type Listen<'a> = (ListenAddr, &'a ObjectId, Option<&'a Place>);

pub struct Ingresses<'a> {
    pub settings: Vec<model::Ingress>,
    /// In the order of `settings`; empty where the built-in ingress serves.
    declared: Vec<&'a Ingress>,
    public: Directory<'a, usize>,
    private: Directory<'a, usize>,
    restricted: Restricted<'a>,
}

impl<'a> Ingresses<'a> {
    pub fn new(
        files: &[&'a ManifestFile],
        options: &Options,
        restricted: Restricted<'a>,
        report: &mut Report<'_>,
    ) -> Self {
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
        let mut ingresses = Self { settings, declared, public, private, restricted };
        ingresses.report_overlaps(report);
        ingresses.add_http_addresses(report);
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

    /// Reports what could come of `route` being on `ingress` without naming it, or what would come of it now.
    pub fn check_implied_parent<'n>(
        &self,
        route: &Metadata,
        names: impl Iterator<Item = &'n NamePattern>,
        ingress: usize,
        report: &mut Report<'_>,
    ) {
        let (id, now) = (&route.id, &self.settings[ingress]);
        let declared = self.declared.get(ingress).map(|_| &now.id);
        if let Some(Guarded { route: served, ingress: before }) = self.restricted.left_by(id, names, declared)
        {
            report.push_with(Severity::Error, || {
                let target = declared.map_or("the built-in public ingress".to_owned(), |id| format!("`{id}`"));
                let message = format!(
                    "`{id}` names no ingress, so it would move from `{before}`, which restricts its clients, to {target}"
                );
                let help = format!(
                    "name its parent in its `metadata`: `{}` to stay, with that ingress declared, or `{}` to move",
                    parent_key(before),
                    parent_key(&now.id)
                );
                let error = Diagnostic::error(message, help).at(route.name.place.locate());
 Diagnostic { missing: Some(Missing::Route(served.clone())), ..error }
            });
        } else if now.guards.is_restricted() {
            report.push_with(Severity::Warning, || {
                let message = format!(
                    "`{id}` names no ingress, so a start without `{}` would serve it to every client",
                    now.id
                );
                let help = format!("name its parent: add `{}` to its `metadata`", parent_key(&now.id));
                Diagnostic::warning(message, help).at(route.name.place.locate())
            });
        }
    }

    /// A route without a match for each `nonTls`. A wrong one is left out with a warning, as a wrong value is.
    pub fn non_tls_routes(
        &mut self,
        backends: &mut Backends<'a>,
        report: &mut Report<'_>,
    ) -> Vec<model::Route> {
        let mut routes = Vec::new();
        for (ingress, (declared, settings)) in self.declared.iter().zip(&mut self.settings).enumerate() {
            let Some(non_tls) = &declared.non_tls else { continue };
            let (scope, faults) = (declared.metadata.id.scope(), &mut Report::without_searches());
            let destination = backends.destination(scope, &non_tls.destination, faults);
            let faults = faults.finish();
            if let (Some(destination), []) = (destination, &faults[..]) {
                let rule = model::Rule::new([].into(), vec![destination], settings.idle_timeout);
                settings.after_silence = non_tls.after_silence;
                routes.push(model::Route::new(non_tls.id.clone(), ingress, vec![rule]));
            }
            for fault in faults {
                let message = fault.message + ", so `nonTls` is ignored";
                report.push(Diagnostic { severity: Severity::Warning, message, missing: None, ..fault });
            }
        }
        routes
    }

    /// One that overlaps another address is left out with a warning, as a wrong value is.
    fn add_http_addresses(&mut self, report: &mut Report<'_>) {
        for (at, declared) in self.declared.iter().enumerate() {
            for Placed { value: addr, place } in &declared.http_listen {
                let Some(owner) =
                    self.settings.iter().find(|other| other.addresses().any(|taken| taken.overlaps(*addr)))
                else {
                    self.settings[at].http_listen.push(*addr);
                    continue;
                };
                let message =
                    format!("`{addr}` overlaps an address of ingress `{}`, so it is ignored", owner.id);
                report.push(
                    Diagnostic::warning(message, "give plain HTTP a port or an IP of its own")
                        .at(place.locate()),
                );
            }
        }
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
        let mut by_port: HashMap<u16, Vec<Listen<'_>>> = HashMap::new();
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
                let name = &ingress.id;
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

/// What a route's `metadata` says to be served on this ingress.
fn parent_key(ingress: &ObjectId) -> String {
    let exposure = if ingress.kind() == model::Kind::PrivateIngress { "private" } else { "public" };
    format!("{exposure}-ingress: {}", Shown(ingress.name()))
}
