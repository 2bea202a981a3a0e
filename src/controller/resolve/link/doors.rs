//! Refuses files in which a guard can be got round.

use std::cell::LazyCell;

use foldhash::HashMap;

use super::directory::Report;
use crate::controller::resolve::access::{Ways, has_guards, side_doors};
use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::{Diagnostic, Location, Severity};
use crate::manifest::yaml::Place;
use crate::model::{Condition, Declared, ObjectId, Routing};
use crate::route::Choice;

pub fn refuse_bypassed_guards(declared: &mut Declared, files: &[&ManifestFile], report: &mut Report<'_>) {
    let own_routes = declared.routes.len();
    let mut routing = declared.take_as_written();
    if has_guards(&routing) {
        let ways = Ways::new(&routing);
        let places = LazyCell::new(|| RulePlaces::new(files));
        let locate = |Choice { route, rule }| {
            let route = &routing.routes[route];
            let rule = &route.rules[rule];
            places.locate(&routing, &route.id, route.ingress, rule.number, &rule.condition)
        };
        refuse_shadowed_guards(&ways, &locate, report);

        let mut doors = side_doors(&ways, &declared.endpoints);
        doors.dedup_by_key(|door| (door.open.route, ways.rule(door.open).number));
        for door in doors {
            // The open way comes first, so that it is the one to be left out where files are skipped.
            report.findings.push_with(Severity::Error, || {
                let reason = door.reason(&ways);
                let error = Diagnostic::error(reason.cause, reason.help);
                Diagnostic { location: locate(door.open), related: locate(door.guarded.way), ..error }
            });
        }
    }
    routing.routes.truncate(own_routes);
    declared.ingresses = routing.ingresses;
    declared.routes = routing.routes;
}

fn refuse_shadowed_guards(
    ways: &Ways<'_>,
    locate: &dyn Fn(Choice) -> Option<Location>,
    report: &mut Report<'_>,
) {
    let has_own_guards =
        |way: &Choice| ways.rule(*way).action.guards.as_ref().is_some_and(|guards| guards.is_restricted());
    for way in ways.all().filter(has_own_guards) {
        let guarded = ways.audience(way);
        let is_wider = |taker: &Choice| {
            *taker != way && ways.audience(*taker).first_outside(&guarded.admitted()).is_some()
        };
        let wider_taker = |listing| Some((listing, ways.taker(ways.ingress(way), listing).filter(is_wider)?));
        let Some((listing, taker)) = ways.listings(way).find_map(wider_taker) else { continue };
        report.findings.push_with(Severity::Error, || {
            let message = format!(
                "rule {} of `{}` guards `{}`, but rule {} always takes that name, and admits more clients",
                ways.rule(way).number,
                ways.routing.routes[way.route].id,
                listing.name,
                ways.rule(taker).number
            );
            let help = "the first rule that holds wins, so move the guarded rule above the other";
            Diagnostic { location: locate(way), related: locate(taker), ..Diagnostic::error(message, help) }
        });
    }
}

/// Where the files have each rule.
pub struct RulePlaces<'a> {
    /// By route and number: the rule, and its `httpPort`.
    rules: HashMap<(&'a ObjectId, usize), (&'a Place, Option<&'a Place>)>,
    /// By ingress.
    non_tls: HashMap<&'a ObjectId, &'a Place>,
}

impl<'a> RulePlaces<'a> {
    pub fn new(files: &[&'a ManifestFile]) -> Self {
        let mut places = Self { rules: HashMap::default(), non_tls: HashMap::default() };
        for file in files {
            for route in &file.routes {
                let rules = route.rules.iter().map(|rule| (&rule.place, rule.http_place.as_ref()));
                places.rules.extend((0..).map(|number| (&route.metadata.id, number)).zip(rules));
            }
            for route in &file.workload_routes {
                places.rules.insert((&route.metadata.id, 0), (&route.workload.place, None));
            }
            for ingress in &file.ingresses {
                let written = ingress.spec.non_tls.as_ref().map(|non_tls| &non_tls.destination);
                places.non_tls.extend(written.map(|to| (&ingress.metadata.id, &to.deployment.place)));
            }
        }
        places
    }

    /// `None` for a rule that is in no file.
    pub fn locate(
        &self,
        routing: &Routing,
        route: &ObjectId,
        ingress: usize,
        number: usize,
        condition: &Condition,
    ) -> Option<Location> {
        let place = match condition {
            Condition::Hello(_) => self.rules.get(&(route, number))?.0,
            Condition::Request(_) => self.rules.get(&(route, number))?.1?,
            Condition::OtherProtocol => self.non_tls.get(&routing.ingresses[ingress].id)?,
        };
        Some(place.locate())
    }
}
