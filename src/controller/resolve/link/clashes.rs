//! Finds matches that get in each other's way.

use foldhash::HashMap;
use ipnet::IpNet;
use smallvec::SmallVec;

use super::directory::Report;
use crate::controller::resolve::fingerprint::Fingerprint;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::tls_route::{RuleSpec, TlsRouteManifest, WrittenCondition};
use crate::manifest::yaml::Place;
use crate::model::{NamePattern, Route, Shown};

/// The place of an ingress, a name, and an ALPN id or none.
type MatchKey<'a> = (usize, &'a NamePattern, Option<&'a str>);

/// A route, and where it lists a name.
type Listing<'a> = (&'a TlsRouteManifest, &'a Place);

/// Refuses two routes that would take the same hello with the same rank.
#[derive(Default)]
pub struct Clashes<'a> {
    for_everyone: HashMap<MatchKey<'a>, Listing<'a>>,
    /// The matches with `client`. Their networks are compared once all are known.
    for_some: HashMap<MatchKey<'a>, Vec<(&'a [IpNet], Listing<'a>)>>,
}

impl<'a> Clashes<'a> {
    /// For a route on the ingress at the place `at`.
    pub fn add(&mut self, route: &'a TlsRouteManifest, at: usize, report: &mut Report<'_>) {
        for WrittenCondition { name, alpn, clients, place } in
            route.rules.iter().flat_map(RuleSpec::conditions)
        {
            let key = (at, name, alpn);
            let listing = (route, place);
            match clients {
                Some(clients) => self.for_some.entry(key).or_default().push((clients.as_slice(), listing)),
                None => {
                    refuse_clash(key, None, *self.for_everyone.entry(key).or_insert(listing), listing, report)
                }
            }
        }
    }

    pub fn finish(self, report: &mut Report<'_>) {
        for (key, matches) in self.for_some.into_iter().filter(|(_, matches)| matches.len() > 1) {
            let each =
                matches.iter().flat_map(|(networks, listing)| networks.iter().map(|it| (*it, *listing)));
            let mut networks: Vec<_> = each.collect();
            networks.sort_by_key(|(network, _)| *network);
            // Two networks that overlap lie one within the other, and the outer one sorts first.
            let mut outer = networks[0];
            for (network, listing) in networks {
                match outer.0.contains(&network) {
                    true => refuse_clash(key, Some(network), outer.1, listing, report),
                    false => outer = (network, listing),
                }
            }
        }
    }
}

/// One for each name that a route has on its ingress. Two routes can clash only if they share one.
pub fn fingerprints(route: &Route) -> SmallVec<[Fingerprint; 4]> {
    let mut names: SmallVec<_> = route.names().map(|name| Fingerprint::of((route.ingress, name))).collect();
    names.sort_unstable();
    names.dedup();
    names
}

/// Of two that clash, the error stands at the one with fewer guards, which `--on-error skip` then leaves out.
fn refuse_clash(
    (_, name, alpn): MatchKey<'_>,
    clients: Option<IpNet>,
    (first, first_place): Listing<'_>,
    (second, second_place): Listing<'_>,
    report: &mut Report<'_>,
) {
    if std::ptr::eq(first, second) {
        return;
    }
    report.findings.push_with(Severity::Error, || {
        let mut message =
            format!("the routes `{}` and `{}` both match `{name}`", first.metadata.id, second.metadata.id);
        message.extend(alpn.map(|id| format!(" with ALPN `{}`", Shown(id))));
        message.extend(clients.map(|clients| format!(" for clients in {clients}")));
        let help = match clients {
            Some(_) => "put both rules in one route, where the first that holds wins",
            None => "remove it from one of them; to split its traffic, give one rule several destinations",
        };
        let has_more_guards = guard_count(second) > guard_count(first);
        let (blamed, other) =
            if has_more_guards { (first_place, second_place) } else { (second_place, first_place) };
        Diagnostic::error(message, help).at(blamed.locate()).against(other.locate())
    });
}

/// A parent counts as one, since it may have guards.
pub fn guard_count(route: &TlsRouteManifest) -> usize {
    route.rules.iter().filter(|rule| rule.has_guards()).count() + usize::from(route.metadata.parent.is_some())
}

pub fn warn_of_shadowed_rules(route: &TlsRouteManifest, report: &mut Report<'_>) {
    if route.rules.len() < 2 {
        return;
    }
    let mut earlier = HashMap::default();
    for (at, rule) in route.rules.iter().enumerate() {
        let shadows = rule.conditions().map(|WrittenCondition { name, alpn, clients, .. }| {
            let offers = name.with_wider().flat_map(|wider| [(wider.clone(), None), (wider, alpn)]);
            let mut wider = offers.flat_map(|offer| [(offer.clone(), None), (offer, clients)]);
            wider.find_map(|condition| earlier.get(&condition).copied())
        });
        if let Some([shadow, ..]) = shadows.collect::<Option<Vec<&Place>>>().as_deref() {
            let id = &route.metadata.id;
            let warning = Diagnostic::warning(
                format!("rule {at} of `{id}` can never win: earlier rules take all that it matches"),
                "the first rule that holds wins, so move it above the wider one, or remove it",
            );
            report.findings.push(warning.at(rule.place.locate()).against(shadow.locate()));
        }
        for WrittenCondition { name, alpn, clients, place } in rule.conditions() {
            earlier.entry(((name.clone(), alpn), clients)).or_insert(place);
        }
    }
}
