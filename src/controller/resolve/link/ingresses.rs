//! The ingresses of a configuration, and which of them a manifest belongs to.

use std::collections::HashMap;
use std::sync::Arc;

use super::backends::Backends;
use super::directory::{Directory, Report};
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::ingress::IngressManifest;
use crate::manifest::metadata::{Exposure, Metadata, Parent, ParentLabel};
use crate::manifest::non_tls::OwnRule;
use crate::manifest::yaml::Place;
use crate::manifest::{ManifestFile, Options};
use crate::model::{
    Ingress, Kind, ListenAddr, ListenProtocol, ObjectId, Route, RouteBuilder, Shown, Signature,
};

const DEFAULT: &str = "default";
const STANDARD_ALPN: [&str; 2] = ["h2", "http/1.1"];
pub const QUIC_ALPN: &str = "h3";

/// An address, the ingress that listens on it, and where that is written.
type Listen<'a> = (ListenAddr, &'a ObjectId, Option<&'a Place>);

pub struct Ingresses<'a> {
    pub settings: Vec<Ingress>,
    /// With their files, in the order of `settings`. It is empty where the built-in ingress serves.
    declared: Vec<(&'a IngressManifest, &'a ManifestFile)>,
    /// The places of those that a route without a parent may belong to.
    for_routes: Vec<usize>,
    public: Directory<'a, usize>,
    private: Directory<'a, usize>,
}

impl<'a> Ingresses<'a> {
    pub fn new(files: &[&'a ManifestFile], options: &Options, report: &mut Report<'_>) -> Self {
        let with_file = |&file: &&'a ManifestFile| file.ingresses.iter().map(move |ingress| (ingress, file));
        let mut declared: Vec<_> = files.iter().flat_map(with_file).collect();
        declared.sort_by_key(|(ingress, _)| &ingress.metadata.id);
        let mut directory = |name, kind| {
            let all = declared.iter().map(|(ingress, _)| &ingress.metadata).zip(0..);
            Directory::new(name, all.filter(|(metadata, _)| metadata.id.kind() == kind), report)
        };
        let public = directory("PublicIngress", Kind::PublicIngress);
        let private = directory("PrivateIngress", Kind::PrivateIngress);

        let mut settings: Vec<_> = declared.iter().map(|(ingress, _)| with_listeners(ingress)).collect();
        if declared.is_empty() {
            let id = ObjectId::unscoped(Kind::PublicIngress, DEFAULT);
            settings.push(Ingress::public(id, options.listen.clone()));
        }
        let for_routes = Ingress::implied_among(&settings);
        let ingresses = Self { settings, declared, for_routes, public, private };
        ingresses.refuse_overlaps(report);
        ingresses.refuse_parent_labels(files, report);
        ingresses
    }

    /// The ALPN ids that the routes of an ingress may match.
    pub fn allowed_alpn(&self, ingress: usize) -> Vec<&str> {
        let quic = self.settings[ingress].takes(ListenProtocol::Quic).then_some(QUIC_ALPN);
        let extra = self.declared.get(ingress).into_iter().flat_map(|(found, _)| &found.spec.extra_alpn);
        STANDARD_ALPN.into_iter().chain(quic).chain(extra.map(String::as_str)).collect()
    }

    /// The place of the ingress that serves `child`. A named one is always declared, and never the built-in one.
    pub fn parent_of(&self, child: &Metadata, report: &mut Report<'_>) -> Option<usize> {
        let at = self.find_parent(child, report)?;
        let Ingress { id, forwards, .. } = &self.settings[at];
        if *forwards {
            let place = child.parent.as_ref().map_or(&child.place, |parent| &parent.name.place);
            let help = "declare an ingress for TLS at another address, or remove `forward`";
            report.error(place, format!("the ingress `{id}` has `forward`, so it takes no routes"), help);
        }
        (!forwards).then_some(at)
    }

    fn find_parent(&self, child: &Metadata, report: &mut Report<'_>) -> Option<usize> {
        let Some(Parent { exposure, name }) = child.parent.as_deref() else {
            return self.default_for(child, report);
        };
        let (wanted, other, other_key) = match exposure {
            Exposure::Public => (&self.public, &self.private, "private-ingress"),
            Exposure::Private => (&self.private, &self.public, "public-ingress"),
        };
        let is_among =
            |kind: &Directory<'_, usize>| !kind.narrowest(child.id.scope(), &name.value).is_empty();
        if is_among(other) && !is_among(wanted) {
            let message = format!("`{}` is not a {exposure}", Shown(&name.value));
            report.error(&name.place, message, format!("did you mean `{other_key}`?"));
        } else if self.declared.is_empty() && name.value == DEFAULT && !report.may_be_unread(DEFAULT) {
            let help = format!(
                "put its file back, or declare it; for the built-in ingress, which admits everyone, remove `{}`",
                exposure.parent_key()
            );
            report.error(&name.place, format!("there is no {exposure} named `default`"), help);
        } else {
            return wanted.resolve(child.id.scope(), name, report);
        }
        None
    }

    /// For a route in `file` that is on `ingress` without naming it. It is refused if the coming or going of another
    /// file could take it out from behind a guard.
    pub fn check_implied_parent(
        &self,
        route: &Metadata,
        file: &ManifestFile,
        ingress: usize,
        report: &mut Report<'_>,
    ) {
        if self.declared.get(ingress).is_some_and(|(_, home)| std::ptr::eq(*home, file)) {
            return;
        }
        let Ingress { id: parent, guards, .. } = &self.settings[ingress];
        let mut neighbours = file.ingresses.iter().map(|neighbour| &neighbour.spec.settings);
        let (cause, help) = if guards.is_restricted() {
            let key = parent_key(parent);
            let help = match route.place.locate().excerpt {
                Some(_) => format!("add `{key}` to its `metadata`, or move it into that ingress's file"),
                None => format!(
                    "write a TlsRoute or a HostMap with `{key}` in its `metadata`, in place of `--route`"
                ),
            };
            (format!("without the file of `{parent}` it would be served to every client"), help)
        } else if let Some(Ingress { id, .. }) =
            neighbours.find(|other| other.guards.is_restricted() && !other.forwards)
        {
            let help = format!("add `{}` or `{}` to its `metadata`", parent_key(id), parent_key(parent));
            (format!("it would be served on `{parent}`, and not on `{id}` of its own file"), help)
        } else if file.has_other_ingress && self.declared.is_empty() {
            let cause =
                "it would be served to every client, since `--scope` leaves out the ingress of its own file";
            let help = "give it the scope of that ingress, or declare an ingress in this scope";
            (cause.to_owned(), help.to_owned())
        } else {
            return;
        };
        report.error(&route.place, format!("`{}` names no ingress, so {cause}", route.id), help);
    }

    /// The rules that ingresses have themselves.
    pub fn own_routes(&self, backends: &mut Backends<'a>, report: &mut Report<'_>) -> Vec<Arc<Route>> {
        let route = |(at, (declared, _)): (usize, &(&'a IngressManifest, _))| {
            let mut builder = RouteBuilder::of_ingress(&self.settings, at);
            for OwnRule { place, opening, action } in &declared.spec.rules {
                let [destinations, _] = backends.of_action(declared.metadata.id.scope(), action, report);
                if let Some(to) = destinations.iter().find(|to| to.backend.by_name.is_some()) {
                    let message = format!(
                        "`{}` dials the client's name, and these connections have none",
                        to.backend.id
                    );
                    report.error(place, message, "lead them to a backend with endpoints of its own");
                }
                // What takes all the rest may well be another proxy, which listens at 443.
                let is_not_tls = match opening {
                    Some(opening) => opening.signature != Signature::Rest,
                    None => self.settings[at].tcp_addresses().any(|addr| addr.port() != 443),
                };
                if let Some(to) = destinations.iter().find(|to| is_not_tls && backends.lacks_port(to)) {
                    let message =
                        format!("nothing names a port of `{}`, so it is dialled at 443", to.backend.id);
                    report.warn(place, message, "write the port in its endpoints, or as `port` here");
                }
                builder = match opening {
                    Some(opening) => builder.other_protocol(opening.clone(), destinations, &action.spec),
                    None => builder.forward(destinations, &action.spec),
                };
            }
            Some(builder.finish()).filter(|route| !route.rules.is_empty())
        };
        self.declared.iter().enumerate().filter_map(route).collect()
    }

    fn default_for(&self, child: &Metadata, report: &mut Report<'_>) -> Option<usize> {
        if let [at] = self.for_routes[..] {
            return Some(at);
        }
        if self.for_routes.is_empty() {
            return Some(0);
        }
        let mut defaults =
            [&self.public, &self.private].map(|kind| kind.narrowest(child.id.scope(), DEFAULT)).concat();
        let narrowest = defaults.iter().map(|(metadata, _)| metadata.id.scope().key_count()).max();
        defaults.retain(|(metadata, _)| Some(metadata.id.scope().key_count()) == narrowest);
        let cause = match defaults[..] {
            [(_, at)] if self.settings[at].is_http_only() && !self.for_routes.contains(&at) => {
                "the one named `default` serves only plain HTTP"
            }
            [(_, ingress)] => return Some(ingress),
            [] => "none of the ingresses in its scope is named `default`",
            _ => "several ingresses are named `default`",
        };
        let help = "add `public-ingress: NAME` or `private-ingress: NAME` to its `metadata`";
        report.error(&child.place, format!("`{}` names no ingress, and {cause}", child.id), help);
        None
    }

    fn refuse_overlaps(&self, report: &mut Report<'_>) {
        let mut by_port: HashMap<u16, Vec<Listen<'_>>> = HashMap::new();
        for (at, ingress) in self.settings.iter().enumerate() {
            for (nth, addr) in ingress.tcp_addresses().enumerate() {
                let place = self.declared.get(at).map(|(declared, _)| &declared.spec.listeners[nth].place);
                let earlier = by_port.entry(addr.port()).or_default();
                let Some((other, owner, other_place)) =
                    earlier.iter().find(|(other, ..)| other.overlaps(addr))
                else {
                    earlier.push((addr, &ingress.id, place));
                    continue;
                };
                let name = &ingress.id;
                report.findings.push(Diagnostic {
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

    /// Refuses labels such as `ingress: office`, where `office` is an ingress.
    fn refuse_parent_labels(&self, files: &[&ManifestFile], report: &mut Report<'_>) {
        let ids = self.declared.iter().map(|(ingress, _)| &ingress.metadata.id);
        let by_name: HashMap<_, _> = ids.map(|id| (id.name(), id)).collect();
        for ParentLabel { key, value, on } in files.iter().flat_map(|file| &file.parent_labels) {
            // A full name has the scope's values before the last slash.
            let named = by_name.get(value.as_str()).or_else(|| by_name.get(value.rsplit_once('/')?.1));
            let Some(ingress) = named else { continue };
            let label = &key.value;
            let message = format!("`{label}` is only a label, and puts nothing on the ingress `{ingress}`");
            let owner = if *on == Kind::DeploymentConfig { "the route's " } else { "" };
            let help = format!(
                "write `{}` directly under {owner}`metadata`; if it is meant as a label, write `x-{label}`",
                parent_key(ingress)
            );
            report.error(&key.place, message, help);
        }
    }
}

fn with_listeners(IngressManifest { spec, .. }: &IngressManifest) -> Ingress {
    let mut ingress = spec.settings.clone();
    ingress.listeners.extend(spec.listeners.iter().map(|listener| listener.value));
    if spec.quic {
        ingress.add_quic();
    }
    ingress
}

/// What a route's `metadata` says to be served on this ingress.
fn parent_key(ingress: &ObjectId) -> String {
    format!("{}: {}", Exposure::of(ingress).parent_key(), Shown(ingress.name()))
}
