//! The rules that accept, reject or redirect a connection before a backend or a server is chosen.

use super::acl::{Acls, Formula, Term, Truth, and};
use super::keywords::block_invalid;
use super::limits::Counter;
use super::samples::{DESTINATION, DESTINATION_PORT, Sample};
use super::servers::read_resolvers;
use super::syntax::{Line, calls};
use crate::import::logic::{Clients, Decision, Text};
use crate::import::proxy::{Limits, Opening, Outcome};
use crate::import::report::{Place, keyword};
use crate::model::Family;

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
    /// A limit from which an `accept` exempts some connections.
    pub partial_limit: Option<Place>,
    /// A line that changes, answers or judges each HTTP message.
    pub rewrite: Option<Place>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Verdict {
    /// The later rules of the same stage are passed over.
    Accept,
    End(Outcome),
}

/// The kinds of rule, in the order in which a connection meets them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Before any PROXY header is read.
    Connection,
    Session,
    /// From here on the first bytes are known, and a backend has rules too.
    Content,
    Request,
    Redirect,
}

impl Stage {
    const ALL: [Self; 5] = [Self::Connection, Self::Session, Self::Content, Self::Request, Self::Redirect];

    fn keywords(self) -> &'static [&'static str] {
        match self {
            Self::Connection => &["tcp-request", "connection"],
            Self::Session => &["tcp-request", "session"],
            Self::Content => &["tcp-request", "content"],
            Self::Request => &["http-request"],
            Self::Redirect => &["redirect"],
        }
    }

    fn of(line: &Line) -> Option<Self> {
        Self::ALL.into_iter().find(|stage| line.starts_with(stage.keywords()))
    }
}

/// The outcome of the connections that a section's rules end, from the stage `first` on. `None` for those that go on.
pub fn apply_rules(acls: &mut Acls<'_>, first: Stage, effects: &mut Effects) -> Decision<Option<Outcome>> {
    let solver = &acls.scope().config.source.solver;
    let section = acls.scope().section;
    let last = if section.is_http() { Stage::Redirect } else { Stage::Content };
    let mut ends = Vec::new();
    for stage in Stage::ALL.into_iter().filter(|stage| (first..=last).contains(stage)) {
        let mut rules =
            Rules { acls, effects, stage, verdicts: Vec::new(), accepts_some: false, accepts_all: false };
        section.all(stage.keywords()).for_each(|line| rules.add(line));
        let verdicts = Decision::first_of(&rules.verdicts, solver);
        let end = verdicts.map(|verdict| {
            if let Some(Verdict::End(outcome)) = verdict { Some(outcome.clone()) } else { None }
        });
        ends.push(end.simplified(solver, |_| true));
    }
    Decision::first_of(&ends, solver)
}

/// The rules of one stage so far.
struct Rules<'r, 'a> {
    acls: &'r mut Acls<'a>,
    effects: &'r mut Effects,
    stage: Stage,
    verdicts: Vec<Decision<Option<Verdict>>>,
    /// Whether one of them accepts any connection that opens in this way, and whether one accepts all.
    accepts_some: bool,
    accepts_all: bool,
}

impl Rules<'_, '_> {
    fn add(&mut self, line: &Line) {
        // `redirect` is its own action.
        let skipped = if self.stage == Stage::Redirect { 0 } else { self.stage.keywords().len() };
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
        if rejects && !formula.is_negated {
            formula.branches.retain(|branch| self.take_limit(branch, line).is_none());
        }
        let holds = self.holds(&formula, line);
        let keeps_peer =
            action.starts_with("set-var") && words.iter().skip(1).any(|word| word.contains("src"));
        if self.stage == Stage::Connection
            && action != "expect-proxy"
            && (holds.depends_on_client() || keeps_peer)
        {
            self.effects.judges_peer = Some(line.place);
        }
        if rejects && holds.cases().len() > 1 {
            self.note_if_unreached(line.place);
        }
        // HAProxy refuses a Host in any request, whereas snigate sees only a connection's first.
        let judges_host = |truth: &Truth| truth.cases().iter().any(|case| !case.condition.tests.is_empty());
        if self.stage == Stage::Request && (rejects || action == "allow") && judges_host(&holds) {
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
                let value = value.map(|it| {
                    if *it == Sample::Unknown || it.is_offer() {
                        Sample::Untold(line.place)
                    } else {
                        it.clone()
                    }
                });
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

    fn holds(&self, formula: &Formula<'_>, line: &Line) -> Truth {
        let scope = self.acls.scope();
        let has_read = scope.uses.content.replace(false);
        let holds = self.acls.holds(formula, line.place);
        let reads = scope.uses.content.get();
        scope.uses.content.set(has_read || reads);
        if reads && self.stage < Stage::Content {
            let reason = "HAProxy has read nothing of a connection when it comes to this rule, so its condition can't work";
            scope.config.source.report.block(
                line.place,
                reason,
                "make it a `tcp-request content` rule, and import again",
            );
            return Truth::always(None);
        }
        holds
    }

    /// If a branch of a rule that rejects is just a limit on clients, makes it one of the listener's.
    fn take_limit(&mut self, branch: &[Term<'_>], rule: &Line) -> Option<()> {
        let scope = self.acls.scope();
        let counter = Counter::read(branch, self.acls, rule.place)?;
        let tracker = counter.tracker;
        let stage = Stage::of(tracker)?;
        counter.limit(&mut self.effects.limits, (stage, tracker.place) < (self.stage, rule.place))?;
        counter.lines.iter().for_each(|line| scope.config.source.report.carry(line.place));
        if stage == Stage::Connection {
            self.effects.judges_peer = Some(tracker.place);
        }
        let is_untracked = || {
            let mut earlier =
                scope.section.all(stage.keywords()).take_while(|line| line.place < tracker.place);
            earlier.any(|line| line.word(2) == "accept")
        };
        if self.accepts_some || is_untracked() {
            self.effects.partial_limit = Some(rule.place);
        }
        Some(())
    }

    fn note_if_unreached(&self, place: Place) {
        let scope = self.acls.scope();
        if self.accepts_all && *scope.opening == Opening::Tls {
            let reason = "an earlier rule accepts every hello, so HAProxy never comes to this one, and it does nothing for TLS here either";
            scope.config.source.report.note(
                place,
                reason,
                "if it is meant to, move the `accept` below it, and import again",
            );
        }
    }

    /// A connection of which it can't be told whether the rule applies is refused.
    fn end(&mut self, holds: &Truth, verdict: Option<Verdict>, place: Place) {
        let verdicts = holds.map(|holds| match holds {
            Some(true) => verdict.clone(),
            Some(false) => None,
            None => Some(Verdict::End(Outcome::Refuse)),
        });
        let accepts = |verdict: &Option<Verdict>| *verdict == Some(Verdict::Accept);
        self.accepts_some |= verdicts.values().any(accepts);
        self.accepts_all |= verdicts.values().all(accepts);
        let ends = |verdict: &Option<Verdict>| matches!(verdict, Some(Verdict::End(_)));
        self.verdicts
            .push(verdicts.edit(|case| case.place = case.place.or(ends(&case.value).then_some(place))));
    }

    /// Sets a variable for the connections that come as far as this rule, and meet its condition.
    fn assign(&mut self, name: &str, value: &Decision<Sample>, holds: &Truth, place: Place) {
        let solver = &self.acls.scope().config.source.solver;
        let old = self.acls.scope().variable(name);
        // What has been rejected has no use for the variable, so only an accept keeps the old value.
        let is_reached =
            Decision::first_of(&self.verdicts, solver).map(|it| Some(*it != Some(Verdict::Accept)));
        if name == DESTINATION {
            self.note_if_unreached(place);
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

    /// The clients for which a condition holds, if it depends on nothing else.
    fn clients_of(&self, holds: &Truth) -> Option<Clients> {
        let solver = &self.acls.scope().config.source.solver;
        (!self.accepts_some).then_some(())?;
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
