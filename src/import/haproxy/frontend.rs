//! What a frontend does with the connections to one of its sockets.

use std::cell::{Cell, LazyCell, RefCell};
use std::time::Duration;

use foldhash::HashMap;

use super::acl::Acls;
use super::backend::choose_servers;
use super::keywords::{audit_proxy, block_invalid, works_on_http};
use super::rules::{Effects, Stage, apply_rules};
use super::samples::{MAX_OPENINGS, Scope, Uses};
use super::sections::{Config, Section};
use super::syntax::parse_time;
use crate::import::logic::{Clients, Decision, Found, Key, Table};
use crate::import::proxy::{Listener, Opening, Outcome, ProxyHeader, Socket};
use crate::import::report::Place;
use crate::model::Shown;

/// How long snigate waits for a hello where HAProxy doesn't.
const DEFAULT_DELAY: Duration = Duration::from_secs(5);

const HTTP_PORTS: [u16; 2] = [80, 8080];

/// Requests below this path come from a certificate authority, whose address and headers no server needs.
const ACME_PATH: &str = "/.well-known/acme-challenge";

pub struct Frontend<'a> {
    config: &'a Config<'a>,
    section: &'a Section<'a>,
    socket: &'a Socket,
    pub uses: Uses,
    effects: RefCell<Effects>,
    /// The longest `inspect-delay` that a rule waits for.
    delay: Cell<Option<Duration>>,
    has_http_backend: Cell<bool>,
}

/// `None` stands for a backend that can't be told, and `Some(None)` for the default one.
type Choice<'a> = Option<Option<&'a str>>;

impl<'a> Frontend<'a> {
    pub fn new(config: &'a Config<'a>, section: &'a Section<'a>, socket: &'a Socket) -> Self {
        let uses = Uses::default();
        Self {
            config,
            section,
            socket,
            uses,
            effects: RefCell::default(),
            delay: Cell::default(),
            has_http_backend: Cell::default(),
        }
    }

    pub fn listener(&self, accepts_proxy: bool) -> Listener {
        let report = &self.config.source.report;
        let place = self.section.head.place;
        let mut listener = Listener::new(self.section.name().to_owned(), place, vec![self.socket.clone()]);
        let is_understood = audit_proxy(self.section, report);
        let mark = report.mark();
        let tls = (!self.section.is_http()).then(|| self.decide(&Opening::Tls));
        let passes_tls = tls.iter().flat_map(Decision::values).any(|outcome| outcome.backend().is_some());
        let is_server =
            self.section.is_http() || (self.has_http_backend.get() && !passes_tls && !self.uses.hello.get());
        let routes_by_request = self.uses.request.get() && !self.uses.hello.get();
        // Such a frontend gives all that isn't HTTP to its default backend, so only its port tells what it is for.
        let is_either = routes_by_request && passes_tls;
        self.uses.socket.update(|uses| uses || is_either);
        let is_for_http =
            is_server || (routes_by_request && (!passes_tls || HTTP_PORTS.contains(&self.socket.port())));
        listener.ways = match tls {
            Some(tls) if !is_server && !self.uses.content.get() => vec![(Opening::Unread, tls)],
            Some(tls) if !is_for_http => {
                let delay = self.delay.get().unwrap_or_else(|| {
                    let reason = "no `tcp-request content` rule waits for the first bytes with an `inspect-delay`, so HAProxy often chooses before they come";
                    report.note(place, reason, "nothing: snigate waits for them");
                    DEFAULT_DELAY
                });
                listener.hello_timeout = Some(delay);
                let others = self.ways(vec![Opening::Other, Opening::Silence(delay)]);
                [vec![(Opening::Tls, tls)], others].concat()
            }
            _ => {
                report.rewind(mark);
                if is_either {
                    let reason = "this frontend is taken for one of plain HTTP: snigate waits for a request's head, and refuses other protocols here";
                    report.note(place, reason, "give any other protocol a port of its own");
                }
                listener.http_server = is_server.then(|| self.section.places().collect());
                self.ways(vec![Opening::Request(String::new())])
            }
        };
        if self.settle(&mut listener, accepts_proxy).is_none() || !is_understood {
            listener.ways.iter_mut().for_each(|(_, way)| *way = Decision::always(Outcome::Refuse));
        }
        listener
    }

    /// Adds what holds for all of a listener's ways. `None` if that can't be carried, which has then been reported.
    fn settle(&self, listener: &mut Listener, accepts_proxy: bool) -> Option<()> {
        let report = &self.config.source.report;
        let effects = self.effects.borrow();
        listener.limits = effects.limits;
        if let Some(line) = self.section.last(&["maxconn"]) {
            report.carry(line.place);
            let most: u32 = line.word(1).parse().ok().or_else(|| block_invalid(line, report))?;
            listener.limits.connections = Some(most).filter(|most| *most > 0);
        }
        let senders = if accepts_proxy { Some(Clients::EVERYONE) } else { effects.senders };
        listener.proxy_header =
            senders.map(|senders| ProxyHeader { senders, believed: senders, is_always_judged: true });
        let passes_more_than_acme = listener.ways.iter().any(|(opening, way)| {
            matches!(opening, Opening::Request(path) if !path.starts_with(ACME_PATH))
                && way.values().any(|it| it.backend().is_some())
        });
        let faults = [
            (
                effects.judges_peer.filter(|_| senders.is_some()),
                "this rule judges the peer, and snigate's guards judge the client that a PROXY header names",
                "keep other peers out with a firewall, or make it a `tcp-request session` rule, and import again",
            ),
            (
                self.uses.destination.get().filter(|_| senders.is_some()),
                "this depends on the destination that a PROXY header names, which snigate doesn't route by",
                "write each server's port, and give each destination a frontend of its own",
            ),
            (
                effects.partial_limit,
                "an earlier `accept` exempts some connections from this limit, and snigate's limits hold for all",
                "put the limit and its `track-sc` above that `accept`, or remove them, and import again",
            ),
            (
                self.uses.resolved.get().filter(|_| !listener.backends().any(|backend| backend.is_by_name())),
                "this lets a client's name lead only to private addresses, which the import doesn't put within reach",
                "remove the rule, import again, and list its networks in the backend's `reach`",
            ),
            (
                effects.rewrite.filter(|_| passes_more_than_acme),
                "snigate can't change or judge each HTTP message, since it passes a connection on unread after its first head",
                "let the backends do that, remove the line, and import again",
            ),
            (
                Some(listener.place).filter(|_| self.uses.openings.borrow().len() > MAX_OPENINGS),
                "this tells more than the limit of 60 paths or protocols apart",
                "tell fewer apart",
            ),
        ];
        let found = faults
            .into_iter()
            .filter_map(|(place, reason, help)| place.map(|it| report.block(it, reason, help)));
        (found.count() == 0).then_some(())
    }

    /// The ways for `openings`, and for all others of their sort that conditions turn out to tell apart.
    fn ways(&self, mut openings: Vec<Opening>) -> Vec<(Opening, Decision<Outcome>)> {
        let is_request = |opening: &Opening| matches!(opening, Opening::Request(_));
        let mut ways = Vec::new();
        while let Some(opening) = openings.get(ways.len()).cloned() {
            let way = self.decide(&opening);
            let told_apart = self.uses.openings.borrow();
            let new = told_apart
                .iter()
                .filter(|it| is_request(it) == is_request(&opening) && !openings.contains(it));
            openings.extend(Vec::from_iter(new.cloned()));
            ways.push((opening, way));
        }
        ways
    }

    fn decide(&self, opening: &Opening) -> Decision<Outcome> {
        let solver = &self.config.source.solver;
        let Self { config, section, socket, uses, .. } = self;
        let mut acls =
            Acls::new(Scope { config, section, socket, opening, uses, variables: HashMap::default() });
        let ends = self.enter(&mut acls, Stage::Connection);
        let default = section.last(&["default_backend"]);
        let outcomes = self.choose_backend(&acls).then(solver, |choice| match (choice, default) {
            (None, _) => Decision::always(Outcome::Refuse),
            (Some(Some(name)), _) => self.through_backend(name, &acls, section.head.place),
            (Some(None), Some(line)) => {
                config.source.report.carry(line.place);
                self.through_backend(line.word(1), &acls, line.place).placed(line.place)
            }
            (Some(None), None) if section.kind() == "listen" => choose_servers(&acls, section),
            (Some(None), None) => Decision::always(Outcome::Refuse),
        });
        after(&ends, &outcomes, self.config)
    }

    /// Applies a section's rules.
    fn enter(&self, acls: &mut Acls<'_>, first: Stage) -> Decision<Option<Outcome>> {
        let report = &self.config.source.report;
        let section = acls.scope().section;
        report.carry(section.head.place);
        section.last(&["mode"]).inspect(|mode| report.carry(mode.place));
        if let Some(line) = section
            .last(&["tcp-request", "inspect-delay"])
            .filter(|_| section.last(&["tcp-request", "content"]).is_some())
        {
            report.carry(line.place);
            let delay = parse_time(line.word(2)).or_else(|| block_invalid(line, report));
            self.delay.update(|longest| longest.max(delay.filter(|delay| !delay.is_zero())));
        }
        let mut effects = self.effects.borrow_mut();
        if section.is_http() {
            effects.rewrite = section
                .lines
                .iter()
                .find(|line| works_on_http(line, section))
                .map(|line| line.place)
                .or(effects.rewrite);
        }
        apply_rules(acls, first, &mut effects)
    }

    fn choose_backend(&self, acls: &Acls<'a>) -> Decision<Choice<'a>> {
        let source = self.config.source;
        let names = LazyCell::new(|| Vec::from_iter(self.config.of_kinds(&["backend", "listen"])));
        let table = LazyCell::new(|| {
            source.solver.spend(20 * names.len());
            Table::new(names.iter().map(|it| (Key::exact(it.name()), it.head.place)).collect(), false)
        });
        let mut rules = Vec::new();
        for line in self.section.all(&["use_backend"]) {
            source.report.carry(line.place);
            let (words, holds) = acls.rule(line);
            let name = line.word(1);
            let choice = match self.backend(name, line.place) {
                _ if words.len() != 2 => Decision::always(block_invalid(line, &source.report)),
                // A computed name that is no backend's leaves the connection to the default one.
                _ if name.contains('%') => {
                    acls.scope().format(name, line.place).then(&source.solver, |text| {
                        let Some(text) = text else { return Decision::always(None) };
                        table.look_up(text, &source.solver, &source.report).map(|found| match found {
                            Found::At(at) => Some(Some(names[*at].name())),
                            Found::Nothing => Some(None),
                            Found::Unknown => None,
                        })
                    })
                }
                backend => Decision::always(backend.map(|backend| Some(backend.name()))),
            };
            let choice = choice.map(|choice| Some(*choice)).placed(line.place);
            rules.push(holds.then(&source.solver, |holds| match holds {
                Some(true) => choice.clone(),
                Some(false) => Decision::always(None),
                None => Decision::always(Some(None)).placed(line.place),
            }));
        }
        Decision::first_of(&rules, &source.solver).map(|choice| choice.unwrap_or(Some(None)))
    }

    /// Reports a fixed name that is no backend's.
    fn backend(&self, name: &str, place: Place) -> Option<&'a Section<'a>> {
        let backend = self.config.section("backend", name);
        if backend.is_none() && !name.contains('%') {
            let help = "if HAProxy reads several files, join them with `cat` and import that";
            self.config.source.report.block(
                place,
                format!("the backend `{}` isn't in the file", Shown(name)),
                help,
            );
        }
        backend
    }

    fn through_backend(&self, name: &str, acls: &Acls<'a>, place: Place) -> Decision<Outcome> {
        let report = &self.config.source.report;
        let refuse = Decision::always(Outcome::Refuse);
        let Some(section) = self.backend(name, place).filter(|it| !it.is_disabled()) else { return refuse };
        if std::ptr::eq(section, self.section) {
            return choose_servers(acls, section);
        }
        let scope = Scope { section, ..acls.scope().clone() };
        if section.is_http() && !self.section.is_http() {
            self.has_http_backend.set(true);
            if !scope.is_http() {
                let reason =
                    "this backend is in `mode http`, so HAProxy refuses the TLS that is passed to it";
                report.note(
                    section.head.place,
                    reason,
                    "if it is meant to pass TLS, write `mode tcp` there and import again",
                );
                return refuse;
            }
        }
        let is_understood = audit_proxy(section, report);
        let is_request = matches!(scope.opening, Opening::Request(_));
        let mut acls = Acls::new(scope);
        let limits = self.effects.borrow().limits;
        let ends = self.enter(&mut acls, Stage::Content);
        let outcomes = after(&ends, &choose_servers(&acls, self.section), self.config);
        let mut effects = self.effects.borrow_mut();
        if std::mem::replace(&mut effects.limits, limits) != limits {
            let help = "remove it, import again, and write the limit in the actions of this backend's rules";
            report.block(
                section.head.place,
                "the import carries a limit on clients only from a frontend",
                help,
            );
            return refuse;
        }
        if !is_request
            && section.is_http()
            && (effects.rewrite.is_some() || outcomes.values().any(|it| *it == Outcome::Redirect))
        {
            return Decision::always(Outcome::Gap(
                section.head.place,
                "this backend works on HTTP that comes to a port for TLS, where snigate only passes it on",
            ));
        }
        if is_understood { outcomes } else { refuse }
    }
}

/// `outcomes`, for the connections that no rule has ended.
fn after(
    ends: &Decision<Option<Outcome>>,
    outcomes: &Decision<Outcome>,
    config: &Config<'_>,
) -> Decision<Outcome> {
    ends.then(&config.source.solver, |end| end.clone().map_or_else(|| outcomes.clone(), Decision::always))
}
