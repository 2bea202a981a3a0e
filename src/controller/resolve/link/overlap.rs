//! Finds matches that get in each other's way: across routes an error, within one a warning.

use foldhash::{HashMap, HashMapExt};

use super::report::Report;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::field::Placed;
use crate::manifest::tls_route::{RuleSpec, TlsRouteManifest};
use crate::manifest::yaml::Place;
use crate::model::hostname::NamePattern;
use crate::model::text::Shown;

/// The route that has each name and ALPN id on each ingress.
pub struct Matches<'a>(HashMap<(usize, &'a NamePattern, Option<&'a str>), (&'a TlsRouteManifest, &'a Place)>);

impl<'a> Matches<'a> {
    pub fn with_capacity(routes: usize) -> Self {
        Self(HashMap::with_capacity(routes))
    }

    pub fn add(&mut self, route: &'a TlsRouteManifest, ingress: usize, report: &mut Report<'_>) {
        for (name, alpn) in route.rules.iter().flat_map(conditions) {
            let (owner, place) = *self.0.entry((ingress, &name.value, alpn)).or_insert((route, &name.place));
            if !std::ptr::eq(owner, route) {
                let alpn = alpn.map(|id| format!(" with ALPN `{}`", Shown(id))).unwrap_or_default();
                let first = &owner.metadata.id;
                let second = &route.metadata.id;
                let error = Diagnostic::error(
                    format!("the routes `{first}` and `{second}` both match `{}`{alpn}", name.value),
                    "remove it from one of them; to split its traffic, give one rule several destinations",
                );
                report.push(error.at(name.place.locate()).against(place.locate()));
            }
        }
    }
}

pub fn warn_of_shadowed_rules(route: &TlsRouteManifest, report: &mut Report<'_>) {
    if route.rules.len() < 2 {
        return;
    }
    let mut earlier: HashMap<(NamePattern, Option<&str>), &Place> = HashMap::new();
    for (at, rule) in route.rules.iter().enumerate() {
        let shadows = conditions(rule).map(|(name, alpn)| {
            let mut wider = name.value.with_wider().flat_map(|wider| [(wider.clone(), None), (wider, alpn)]);
            wider.find_map(|condition| earlier.get(&condition).copied())
        });
        if let Some([shadow, ..]) = shadows.collect::<Option<Vec<_>>>().as_deref() {
            let warning = Diagnostic::warning(
                format!(
                    "rule {at} of `{}` can never win: earlier rules take all that it matches",
                    &route.metadata.id
                ),
                "the first rule that holds wins, so move it above the wider one, or remove it",
            );
            report.push(warning.at(rule.place.locate()).against(shadow.locate()));
        }
        for (name, alpn) in conditions(rule) {
            earlier.entry((name.value.clone(), alpn)).or_insert(&name.place);
        }
    }
}

/// Each pair of a name and an ALPN id (or none) that makes the rule hold.
fn conditions(rule: &RuleSpec) -> impl Iterator<Item = (&Placed<NamePattern>, Option<&str>)> {
    rule.matches.iter().flat_map(|condition| {
        let ids =
            condition.alpn.iter().map(|id| Some(&*id.value)).chain(condition.alpn.is_empty().then_some(None));
        ids.flat_map(|id| condition.names.iter().map(move |name| (name, id)))
    })
}
