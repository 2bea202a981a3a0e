//! Refuses files in which a guard can be got round.

use std::cell::LazyCell;

use foldhash::{HashMap, HashSet};

use super::directory::Report;
use crate::controller::resolve::access::{ListedName, Shadow, Ways, has_guards, servers, side_doors};
use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::{Diagnostic, Location, Severity};
use crate::manifest::yaml::Place;
use crate::model::{Condition, Declared, Endpoints, NamePattern, ObjectId, Routing};
use crate::route::Choice;

pub fn refuse_bypassed_guards(declared: &mut Declared, files: &[&ManifestFile], report: &mut Report<'_>) {
    let own_routes = declared.routes.len();
    let mut routing = declared.take_as_written();
    if files.iter().any(|file| may_hide_rules(file)) || has_guards(&routing) {
        let ways = Ways::new(&routing);
        let places = LazyCell::new(|| RulePlaces::new(files));
        let locate = |Choice { route, rule }| {
            let route = &routing.routes[route];
            let rule = &route.rules[rule];
            places.locate(&routing, &route.id, route.ingress, rule.number, &rule.condition)
        };
        report_shadowed_rules(&ways, &locate, report);
        refuse_bypassed_entries(&ways, &declared.endpoints, &locate, report);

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

/// Whether it has a pattern, or a `nonTls` with several entries.
fn may_hide_rules(file: &ManifestFile) -> bool {
    file.has_patterns || file.ingresses.iter().any(|ingress| ingress.spec.rules.len() > 1)
}

type Locate<'a> = dyn Fn(Choice) -> Option<Location> + 'a;

/// A rule that loses names to another gets an error if those get round its guards. Otherwise it gets a warning, where
/// the checks within one route can't see the loss.
fn report_shadowed_rules<'a>(ways: &Ways<'a>, locate: &Locate<'_>, report: &mut Report<'_>) {
    let has_pattern = |way| ways.listings(way).any(|listing| matches!(listing.name, NamePattern::Regex(_)));
    // The last route in which a rule has had a pattern.
    let mut with_pattern = None;
    for way in ways.all().filter(|way| !matches!(ways.rule(*way).condition, Condition::Request(..))) {
        let rule = ways.rule(way);
        with_pattern = has_pattern(way).then_some(way.route).or(with_pattern);
        let is_other_protocol = matches!(rule.condition, Condition::OtherProtocol(_));
        if !rule.is_guarded() && with_pattern != Some(way.route) && !is_other_protocol {
            continue;
        }
        let shadows = ways.shadows(way);
        let is_wider = |shadow: &&Shadow<'a>| {
            let guarded = ways.audience_by(way, shadow.listing).admitted();
            rule.is_guarded() && ways.audience(shadow.taker).first_outside(&guarded).is_some()
        };
        let is_unreported = |shadow: &&Shadow<'_>| {
            let is_by_wider_name = |listing: ListedName<'_>| {
                let wider: Vec<_> = listing.name.with_wider().collect();
                ways.listings(shadow.taker).any(|theirs| wider.contains(theirs.name))
            };
            shadow.taker.route != way.route || !shadow.listing.is_some_and(is_by_wider_name)
        };
        let (severity, shadow) = match shadows.iter().find(is_wider) {
            Some(shadow) => (Severity::Error, shadow),
            None if shadows.is_empty() || ways.is_taken(way) => continue,
            None if let Some(shadow) = shadows.iter().find(is_unreported) => (Severity::Warning, shadow),
            None => continue,
        };
        report.findings.push_with(severity, || {
            let (message, help) = describe_shadow(ways, way, shadow, severity);
            let finding = Diagnostic::new(severity, message, help);
            Diagnostic { location: locate(way), related: locate(shadow.taker), ..finding }
        });
    }
}

/// A client chooses its first bytes and when to send them. So any entry of a `nonTls` can lead it to a server with the
/// protocol of another.
fn refuse_bypassed_entries(
    ways: &Ways<'_>,
    endpoints: &Endpoints,
    locate: &Locate<'_>,
    report: &mut Report<'_>,
) {
    let is_entry = |way: &Choice| matches!(ways.rule(*way).condition, Condition::OtherProtocol(_));
    let entries: Vec<_> = ways.all().filter(is_entry).filter(|way| ways.is_live(*way)).collect();
    let servers_of = |way| {
        let unchecked = ways.open_destinations(way).filter(|to| !to.backend.checks_client);
        unchecked.flat_map(|to| servers(to, endpoints)).collect::<HashSet<_>>()
    };
    for list in entries.chunk_by(|a, b| a.route == b.route) {
        let all: Vec<_> = list.iter().map(|way| (*way, servers_of(*way))).collect();
        // An entry without guards of its own is guarded too, if an earlier one refuses some of its clients.
        for (guarded, own) in &all {
            let admitted = ways.audience(*guarded).admitted();
            let mut wider =
                all.iter().filter(|(open, _)| ways.audience(*open).first_outside(&admitted).is_some());
            let Some((open, server)) =
                wider.find_map(|(open, theirs)| Some((*open, own.intersection(theirs).min()?)))
            else {
                continue;
            };
            let message = format!(
                "a client who is kept from {} can still reach {server}: entry {} leads there too, and admits more clients",
                ways.describe(*guarded),
                ways.rule(open).number
            );
            let help = "give both entries the same guards, or another backend port, or set `checksClient: true` on the backend if it judges clients itself";
            let error = Diagnostic::error(message, help);
            report.findings.push(Diagnostic { location: locate(open), related: locate(*guarded), ..error });
        }
    }
}

fn describe_shadow(
    ways: &Ways<'_>,
    way: Choice,
    shadow: &Shadow<'_>,
    severity: Severity,
) -> (String, &'static str) {
    let Shadow { listing, taker, is_total } = *shadow;
    let own = ways.describe(way);
    let is_elsewhere = taker.route != way.route;
    let other = match listing {
        _ if is_elsewhere => ways.describe(taker),
        Some(_) => format!("rule {}", ways.rule(taker).number),
        None => format!("entry {}", ways.rule(taker).number),
    };
    let message = match (severity, listing.map(|listing| listing.name)) {
        (Severity::Error, Some(name)) if is_total => {
            format!("{own} guards `{name}`, but {other} always takes that name, and admits more clients")
        }
        (Severity::Error, Some(name)) => {
            format!(
                "{own} guards `{name}`, but {other} may take some of those names, and admits more clients"
            )
        }
        (Severity::Error, None) => {
            format!("{own} has guards, but {other} always takes its clients, and admits more")
        }
        _ => format!("{own} can never win: {other} takes all that it matches"),
    };
    let help = match (is_elsewhere, severity) {
        (true, _) => {
            "a pattern ranks below every wildcard and alike with other patterns, so put both rules in one route, with this one first"
        }
        (false, Severity::Error) => {
            "the first rule that holds wins, so move the guarded rule above the other"
        }
        (false, _) if listing.is_some() => {
            "the first rule that holds wins, so move it above the wider one, or remove it"
        }
        (false, _) => {
            "the first entry that takes a client wins, so move it above the wider one, or remove it"
        }
    };
    (message, help)
}

/// Where the files have each rule.
pub struct RulePlaces<'a> {
    /// By route and number: the rule, and its `httpPort` or `http`.
    rules: HashMap<(&'a ObjectId, usize), (&'a Place, Option<&'a Place>)>,
    /// By ingress and number: the entries of `nonTls`, and `forward`.
    of_ingresses: HashMap<(&'a ObjectId, usize), &'a Place>,
}

impl<'a> RulePlaces<'a> {
    pub fn new(files: &[&'a ManifestFile]) -> Self {
        let mut places = Self { rules: HashMap::default(), of_ingresses: HashMap::default() };
        for file in files {
            for route in &file.routes {
                let rules = route
                    .rules
                    .iter()
                    .map(|rule| (&rule.place, rule.action.http.as_ref().map(|http| &http.place)));
                places.rules.extend((0..).map(|number| (&route.metadata.id, number)).zip(rules));
            }
            for route in &file.workload_routes {
                places.rules.insert((&route.metadata.id, 0), (&route.workload.place, None));
            }
            for ingress in &file.ingresses {
                let rules = ingress.spec.rules.iter().map(|rule| &rule.place);
                places.of_ingresses.extend((0..).map(|number| (&ingress.metadata.id, number)).zip(rules));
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
            Condition::Request(..) => self.rules.get(&(route, number))?.1?,
            Condition::OtherProtocol(_) | Condition::Always => {
                self.of_ingresses.get(&(&routing.ingresses[ingress].id, number))?
            }
        };
        Some(place.locate())
    }
}
