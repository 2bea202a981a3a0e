//! The rules that accept, reject or redirect a connection before a backend or a server is chosen.

use super::acl::{Acls, Formula, Truth, and};
use super::keywords::block_invalid;
use super::limits::take_limit;
use super::samples::Sample;
use super::servers::read_resolvers;
use super::syntax::{Line, calls};
use crate::import::logic::{Clients, Decision, Text};
use crate::import::proxy::{Limits, Opening, Outcome};
use crate::import::report::{Place, keyword};
use crate::model::Family;

/// The variables that stand for the connection's destination. No variable of HAProxy's can have these names.
pub const DESTINATION: &str = "(dst)";
pub const DESTINATION_PORT: &str = "(dst_port)";

/// The starts of the actions that only count or log.
const NO_BEARING: [&str; 9] = [
    "capture",
    "track-sc",
    "sc-",
    "set-log-level",
    "set-nice",
    "set-tos",
    "set-fc-tos",
    "set-priority-",
    "do-log",
];

/// The starts of those that change a request's headers.
const REWRITES: [&str; 5] = ["set-header", "add-header", "del-header", "replace-header", "replace-value"];

/// What rules say of the listener as a whole.
#[derive(Default)]
pub struct Effects {
    pub limits: Limits,
    /// The peers of which `expect-proxy` demands a header.
    pub senders: Option<Clients>,
    /// A rule that judges the peer's address before any PROXY header is read.
    pub judges_peer: Option<Place>,
    /// A line that changes, answers or judges each HTTP message.
    pub rewrite: Option<Place>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Verdict {
    /// The later rules of the same kind are passed over.
    Accept,
    End(Outcome),
}

/// The outcome of the connections that a section's rules end. `None` for those that go on.
pub fn apply_rules(acls: &mut Acls<'_>, is_http: bool, effects: &mut Effects) -> Decision<Option<Outcome>> {
    let kinds: [&[&str]; 5] = [
        &["tcp-request", "connection"],
        &["tcp-request", "session"],
        &["tcp-request", "content"],
        &["http-request"],
        &["redirect"],
    ];
    let solver = &acls.scope().config.source.solver;
    let section = acls.scope().section;
    let mut ends = Vec::new();
    for kind in &kinds[..if is_http { 5 } else { 3 }] {
        let mut rules = Rules { acls, effects, verdicts: Vec::new() };
        // `redirect` is its own action.
        section
            .all(kind)
            .for_each(|line| rules.add(line, if *kind == ["redirect"] { 0 } else { kind.len() }));
        let verdicts = Decision::first_of(&rules.verdicts, solver);
        let end = verdicts.map(|verdict| {
            if let Some(Verdict::End(outcome)) = verdict { Some(outcome.clone()) } else { None }
        });
        ends.push(end.simplified(solver, |_| true));
    }
    Decision::first_of(&ends, solver)
}

/// The rules of one kind so far.
struct Rules<'r, 'a> {
    acls: &'r mut Acls<'a>,
    effects: &'r mut Effects,
    verdicts: Vec<Decision<Option<Verdict>>>,
}

impl Rules<'_, '_> {
    /// The line's action comes after `skipped` words.
    fn add(&mut self, line: &Line, skipped: usize) {
        let scope = self.acls.scope();
        let source = scope.config.source;
        let Some((words, mut formula)) =
            Formula::split(line.after(skipped)).filter(|(words, _)| !words.is_empty())
        else {
            return self.end(&Truth::always(block_invalid(line, &source.report)), None, line.place);
        };
        let (action, arguments) = calls(&words[0]).swap_remove(0);
        if NO_BEARING.iter().any(|start| action.starts_with(start)) {
            return;
        }
        if REWRITES.contains(&action.as_str()) {
            self.effects.rewrite = Some(line.place);
            return;
        }
        source.report.carry(line.place);
        let rejects = ["reject", "silent-drop", "deny", "tarpit"].contains(&action.as_str());
        if rejects && !formula.is_negated && self.reaches_all_clients() {
            formula.branches.retain(|branch| !take_limit(branch, self.acls, &mut self.effects.limits));
        }
        let holds = self.acls.holds(&formula, line.place);
        if holds.depends_on_client() && line.word(1) == "connection" && action != "expect-proxy" {
            self.effects.judges_peer = Some(line.place);
        }
        // HAProxy refuses a Host in any request, whereas snigate sees only a connection's first.
        let judges_host = |truth: &Truth| truth.cases().iter().any(|case| !case.condition.tests.is_empty());
        if line.word(0) == "http-request" && (rejects || action == "allow") && judges_host(&holds) {
            self.effects.rewrite = Some(line.place);
        }

        let scope = self.acls.scope();
        let operand = || scope.sample(&calls(words.get(1).map_or("", String::as_str)), line.place);
        let argument = |at: usize| arguments.get(at).map_or("", String::as_str);
        let refuse = Some(Verdict::End(Outcome::Refuse));
        match action.as_str() {
            _ if rejects => self.end(&holds, refuse, line.place),
            "accept" | "allow" => self.end(&holds, Some(Verdict::Accept), line.place),
            "redirect" if is_to_https(&words[1..]) => {
                self.end(&holds, Some(Verdict::End(Outcome::Redirect)), line.place)
            }
            "set-var" if arguments.len() == 1 => {
                // A variable may be only for the log, so one that can't be told is reported where it is used.
                let mark = source.report.mark();
                let value = operand();
                if source.report.first_block(mark).is_some() {
                    source.report.rewind(mark);
                }
                let value = value
                    .map(|it| if *it == Sample::Unknown { Sample::Untold(line.place) } else { it.clone() });
                self.assign(argument(0), &value, &holds, line.place);
            }
            "set-var-fmt" if arguments.len() == 1 => {
                self.assign(argument(0), &Decision::always(Sample::Untold(line.place)), &holds, line.place)
            }
            "set-dst" => self.assign(DESTINATION, &operand(), &holds, line.place),
            "set-dst-port" => self.assign(DESTINATION_PORT, &operand(), &holds, line.place),
            "do-resolve" => {
                let mut dns = read_resolvers(scope.config, argument(1), line.place);
                dns.iter_mut().for_each(|dns| {
                    dns.family = [("ipv4", Family::Ipv4), ("ipv6", Family::Ipv6)]
                        .iter()
                        .find(|it| it.0 == argument(2))
                        .map(|it| it.1)
                });
                let value = operand().map(|sample| match (sample, &dns) {
                    (Sample::Text(text), Some(dns)) if text.is_name() => Sample::Resolved(dns.clone()),
                    (Sample::Absent, _) => Sample::Absent,
                    _ => Sample::Untold(line.place),
                });
                self.assign(argument(0), &value, &holds, line.place);
            }
            "expect-proxy" if let Some(senders) = self.clients_of(&holds) => {
                let before = self.effects.senders.unwrap_or(Clients::NOBODY);
                self.effects.senders = Some(source.solver.either(before, senders));
            }
            _ => {
                let what = if action == "redirect" {
                    "a redirect other than to HTTPS".to_owned()
                } else {
                    format!("the action `{}`", keyword(&action))
                };
                scope.block::<Text>(&what, line.place);
                self.end(&holds, refuse, line.place);
            }
        }
    }

    /// A connection of which it can't be told whether the rule applies is refused.
    fn end(&mut self, holds: &Truth, verdict: Option<Verdict>, place: Place) {
        let verdicts = holds.map(|holds| match holds {
            Some(true) => verdict.clone(),
            Some(false) => None,
            None => Some(Verdict::End(Outcome::Refuse)),
        });
        self.verdicts
            .push(verdicts.edit(|case| case.place = case.place.or(case.value.as_ref().map(|_| place))));
    }

    /// Sets a variable for the connections that come as far as this rule, and meet its condition.
    fn assign(&mut self, name: &str, value: &Decision<Sample>, holds: &Truth, place: Place) {
        let solver = &self.acls.scope().config.source.solver;
        let old = self.acls.scope().variable(name);
        // What has been rejected has no use for the variable, so only an accept keeps the old value.
        let is_reached =
            Decision::first_of(&self.verdicts, solver).map(|it| Some(*it != Some(Verdict::Accept)));
        if name == DESTINATION
            && *self.acls.scope().opening == Opening::Tls
            && is_reached.values().all(|it| *it == Some(false))
        {
            let reason =
                "an earlier rule accepts every hello, so HAProxy never comes to this one, and passes none on";
            self.acls.scope().config.source.report.note(
                place,
                reason,
                "move the `accept` below it, and import again",
            );
        }
        let new = and(&is_reached, holds, solver).then(solver, |holds| match holds {
            Some(true) => value.then(solver, |it| {
                if *it == Sample::Absent { old.clone() } else { Decision::always(it.clone()) }
            }),
            Some(false) => old.clone(),
            None => Decision::always(Sample::Unknown),
        });
        self.acls.set_variable(name, new.without_hidden(solver));
    }

    /// Whether no earlier rule of this kind accepts some clients or names, which would be exempt from a limit.
    fn reaches_all_clients(&self) -> bool {
        self.verdicts.iter().flat_map(Decision::values).all(|verdict| *verdict != Some(Verdict::Accept))
    }

    /// The clients for which a condition holds, if it depends on nothing else.
    fn clients_of(&self, holds: &Truth) -> Option<Clients> {
        let solver = &self.acls.scope().config.source.solver;
        self.reaches_all_clients().then_some(())?;
        holds.cases().iter().rev().try_fold(Clients::NOBODY, |later, case| {
            case.condition.tests.is_empty().then_some(())?;
            let own = case.condition.clients;
            Some(if case.value? { solver.either(later, own) } else { solver.without(later, own) })
        })
    }
}

/// Whether a redirect leads to the same host and path, over HTTPS.
fn is_to_https(words: &[String]) -> bool {
    let [kind, target, rest @ ..] = words else { return false };
    let target = target.to_ascii_lowercase().replace("req.hdr", "hdr");
    let is_same = match kind.as_str() {
        "scheme" => target == "https",
        "prefix" => target == "https://%[hdr(host)]",
        "location" => ["capture.req.uri", "url", "pathq"]
            .iter()
            .any(|it| target == format!("https://%[hdr(host)]%[{it}]")),
        _ => false,
    };
    is_same && (rest.is_empty() || (rest.len() == 2 && rest[0] == "code"))
}
