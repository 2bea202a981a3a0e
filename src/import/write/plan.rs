//! Decides which ingresses the listeners become, and what each holds.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::http::{self, Answer};
use super::rules::{Action, among, by_clients, rules_of, shared_guard};
use crate::import::logic::{Case, Clients, Decision};
use crate::import::proxy::{Backend, Limits, Listener, Opening, Outcome, Socket};
use crate::import::report::Place;
use crate::import::source::Source;
use crate::model::{ListenAddr, NamePattern, any_like};

pub struct Ingress {
    pub name: String,
    pub place: Place,
    pub listen: Vec<ListenAddr>,
    pub http_listen: Vec<ListenAddr>,
    pub proxy_senders: Option<Clients>,
    pub hello_timeout: Option<Duration>,
    pub limits: Limits,
    pub admits: Clients,
    pub forward: Option<Case<Action>>,
    pub non_tls: Vec<NonTls>,
    pub rules: Vec<Case<Action>>,
}

pub struct NonTls {
    pub opening: Opening,
    pub after_silence: Option<Duration>,
    /// Its condition has only clients.
    pub case: Case<Action>,
}

impl Ingress {
    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        let others = self.non_tls.iter().map(|entry| &entry.case);
        self.rules.iter().chain(others).chain(&self.forward).map(|case| &case.value)
    }

    /// The one that most of its rules have.
    pub fn idle_timeout(&self) -> Option<Duration> {
        let mut counts = HashMap::<_, usize>::default();
        self.actions()
            .flat_map(|action| &action.to)
            .for_each(|to| *counts.entry(to.idle_timeout).or_default() += 1);
        counts.into_iter().max_by_key(|(timeout, count)| (*count, *timeout)).map(|(timeout, _)| timeout)
    }
}

/// What comes from the places in `closed` is refused.
pub fn plan(listeners: &[Listener], closed: &HashSet<Place>, source: &Source) -> Vec<Ingress> {
    let planner = Planner { closed, source };
    let (mut plain, others): (Vec<_>, Vec<_>) = listeners.iter().partition(|listener| listener.is_for_http());
    let mut drafts: Vec<_> = others.into_iter().map(|listener| planner.draft(listener)).collect();
    plain.sort_by_key(|listener| !listener.sockets.iter().any(|socket| socket.port() == 80));
    for listener in plain {
        let alone = planner.add_http(listener, &mut drafts);
        drafts.extend(alone);
    }
    let limiting = drafts
        .iter()
        .map(|draft| draft.listener)
        .filter(|it| it.limits.per_client.is_some() || it.limits.rate.is_some());
    for listener in limiting.skip(1) {
        let reason = "each ingress counts a client's connections by itself, where the source may have one count for several listeners";
        source.report.note(listener.place, reason, "lower the limits, if their sum matters");
    }
    drafts.into_iter().map(|draft| planner.finish(draft)).collect()
}

/// An ingress whose decisions aren't rules yet.
struct Draft<'a> {
    listener: &'a Listener,
    http: Option<&'a Listener>,
    /// Whether a listener for plain HTTP has been tried with it.
    has_partner: bool,
    ways: Vec<(Opening, Decision<Action>)>,
}

struct Planner<'a> {
    closed: &'a HashSet<Place>,
    source: &'a Source,
}

impl Planner<'_> {
    fn draft<'l>(&self, listener: &'l Listener) -> Draft<'l> {
        let solver = &self.source.solver;
        let action = |outcome: &Outcome| Action::to(outcome.backend().cloned());
        let mut ways: Vec<_> = self
            .settled(listener)
            .ways
            .iter()
            .map(|(opening, way)| (opening.clone(), way.map(action)))
            .collect();
        // A listener that reads, but treats all alike, is a plain forward.
        if let [(_, first), rest @ ..] = &ways[..]
            && first.cases().iter().all(|case| case.condition.tests.is_empty())
            && by_clients(first, solver).len() == 1
            && !rest.is_empty()
            && rest.iter().all(|(_, way)| way.is_like(first))
        {
            ways = vec![(Opening::Unread, first.clone())];
        }
        Draft { listener, http: None, has_partner: false, ways }
    }

    /// The listener with refusals in place of what is closed, and of what can't be carried.
    fn settled(&self, listener: &Listener) -> Listener {
        let Source { report, solver, .. } = self.source;
        let is_spoofable = listener.proxy_header.is_some_and(|header| header.believed == Clients::NOBODY)
            && heeds_client(listener);
        if is_spoofable {
            let reason = "nginx passes over this listener's PROXY header, whereas snigate would take the client's address from it";
            report.block(
                listener.place,
                reason,
                "add `set_real_ip_from` with your balancer's address, and import again",
            );
        }
        let settle = |case: &mut Case<Outcome>| {
            if let Outcome::Gap(place, reason) = case.value {
                report.block(place, reason, "write these connections' rules by hand, after `--partial`");
            }
            let origin = case.value.backend().map(|backend| backend.origin.0);
            case.place = case.place.or(origin);
            let is_closed = [case.place, origin, Some(listener.place)]
                .iter()
                .flatten()
                .any(|it| self.closed.contains(it));
            if is_closed || is_spoofable || matches!(case.value, Outcome::Gap(..)) {
                case.value = Outcome::Refuse;
            }
        };
        let ways = listener.ways.iter().map(|(opening, way)| {
            (
                opening.clone(),
                way.simplified(solver, |case| matches!(case.value, Outcome::Gap(..))).edit(settle),
            )
        });
        Listener { ways: ways.collect(), ..listener.clone() }
    }

    /// Gives plain HTTP to the rules of an ingress for TLS if it can. Otherwise it may need an ingress of its own.
    fn add_http<'l>(&self, listener: &'l Listener, drafts: &mut [Draft<'l>]) -> Option<Draft<'l>> {
        let Source { report, solver, .. } = self.source;
        let mark = report.mark();
        let answers = http::answers(&self.settled(listener), solver);
        let give_up = |reason: &str| {
            match listener.http_server {
                Some(_) => {
                    let reason = report.first_block(mark).map_or(reason.to_owned(), |(_, reason)| reason);
                    report.rewind(mark);
                    listener.leave(&reason, report);
                }
                None => report.block(
                    listener.place,
                    reason,
                    "pass each Host to one server that does this, and import again",
                ),
            }
            None
        };
        let Some(answers) =
            answers.filter(|_| listener.http_server.is_none() || report.first_block(mark).is_none())
        else {
            return give_up("snigate doesn't choose between backends by a request's path");
        };
        let is_address = |name: &NamePattern| matches!(name, NamePattern::Exact(it) if it.as_str().parse::<IpAddr>().is_ok());
        if answers.cases().iter().any(|case| is_address(case.condition.name())) {
            return give_up("snigate doesn't route plain HTTP by a Host that is an IP address");
        }
        let has_paths = answers.values().any(|it| matches!(it, Answer::Pass(http) if !http.paths.is_empty()));
        let rest = listener.way(&Opening::Request(String::new())).simplified(solver, |_| true);
        if has_paths && rest.depends_on_client() && rest.values().any(|outcome| outcome.backend().is_some()) {
            return give_up(
                "it lets some clients have all of a server and others only some paths, which snigate takes for a side door",
            );
        }

        let ips = |listener: &Listener| {
            HashSet::from_iter(listener.sockets.iter().map(|it| it.tcp().and_then(ListenAddr::ip)))
        };
        let is_on_loopback =
            |listener: &Listener| ips(listener).iter().all(|ip| ip.is_some_and(|ip| ip.is_loopback()));
        let is_free = |draft: &&mut Draft<'_>| {
            !draft.has_partner
                && draft.ways.first().is_some_and(|(opening, _)| *opening == Opening::Tls)
                && is_on_loopback(draft.listener) == is_on_loopback(listener)
        };
        let closeness = |tls: &Listener| {
            Reverse((ips(tls) == ips(listener), tls.sockets.iter().any(|it| it.port() == 443)))
        };
        solver.spend(100 * drafts.len());
        let partner = drafts.iter_mut().filter(is_free).min_by_key(|draft| closeness(draft.listener));
        let mut both = None;
        match partner {
            None if listener.http_server.is_some() => {
                return give_up(
                    "snigate serves port 80 for the names that it routes over TLS, and no listener here routes by name",
                );
            }
            None => {}
            Some(partner) => {
                partner.has_partner = true;
                let tls = partner.listener;
                let per_client = |limits: Limits| (limits.per_client, limits.rate);
                let is_alike = tls.proxy_header == listener.proxy_header
                    && per_client(tls.limits) == per_client(listener.limits);
                both = http::merged(&partner.ways[0].1, &answers, solver);
                if let Some(both) = both.take_if(|_| is_alike) {
                    partner.ways[0].1 = both;
                    partner.http = Some(listener);
                    self.note_http(listener, &answers);
                    return None;
                }
            }
        }
        // A rule that redirects needs destinations too, so it takes those of its TLS.
        let Some(way) = http::alone(&answers).or(both) else {
            return give_up(
                "it redirects some names, and passes on others for which some clients have no TLS, which snigate can't do on one port",
            );
        };
        self.note_http(listener, &answers);
        Some(Draft {
            listener,
            http: Some(listener),
            has_partner: true,
            ways: vec![(Opening::Request(String::new()), way)],
        })
    }

    fn note_http(&self, listener: &Listener, answers: &Decision<Answer>) {
        let report = &self.source.report;
        if answers.values().any(Answer::redirects) {
            let reason =
                "snigate redirects with the status 308, and only for the names that it serves over TLS";
            report.note(listener.place, reason, "nothing, unless a client needs another status");
        }
        if listener.http_server.is_some()
            && answers.values().any(|it| matches!(it, Answer::Pass(http) if http.paths.is_empty()))
        {
            let reason = "snigate routes plain HTTP by a connection's first request, and its later ones go to the same server";
            report.note(
                listener.place,
                reason,
                "make sure that each server answers only for the names that may be public",
            );
        }
    }

    fn finish(&self, Draft { listener, http, ways, .. }: Draft<'_>) -> Ingress {
        let Source { report, solver, .. } = self.source;
        let admits = shared_guard(ways.iter().map(|(_, way)| way), solver);
        let ways: Vec<_> =
            ways.into_iter().map(|(opening, way)| (opening, among(&way, admits, solver))).collect();
        let mut ingress = Ingress {
            name: listener.name.clone(),
            place: listener.place,
            listen: if listener.is_for_http() { Vec::new() } else { addresses(&listener.sockets) },
            http_listen: http.map_or(Vec::new(), |http| addresses(&http.sockets)),
            proxy_senders: self.proxy_senders(listener),
            hello_timeout: listener.hello_timeout,
            limits: listener.limits,
            admits,
            forward: None,
            non_tls: Vec::new(),
            rules: Vec::new(),
        };
        match &ways[..] {
            [(Opening::Unread, way)] => {
                let mut passing = by_clients(way, solver);
                if passing.len() > 1 {
                    let reason = "this listener reads nothing and chooses a backend by the client, which `forward` can't";
                    report.block(
                        listener.place,
                        reason,
                        "give each backend a port of its own, and import again",
                    );
                    passing.clear();
                }
                ingress.forward = Some(passing.pop().map_or_else(refusal, with_guard));
                ingress.hello_timeout = None;
            }
            [(_, way), others @ ..] => {
                ingress.rules = rules_of(way, listener.place, self.source);
                ingress.non_tls = self.non_tls(others);
            }
            [] => {}
        }
        if report.is_whole() && ingress.actions().all(|action| action.to.is_none()) {
            report.note(
                listener.place,
                "as the import reads it, this listener passes no connection on",
                "if it does in the source, write its rules by hand",
            );
        }
        ingress
    }

    fn proxy_senders(&self, listener: &Listener) -> Option<Clients> {
        let header = listener.proxy_header?;
        if header.believed == Clients::NOBODY {
            let reason = "nginx passes over this listener's PROXY header, whereas snigate takes the client's address from it, whoever the peer is";
            let help =
                "put only your balancer in `acceptProxyProtocol`, before you add a guard or trust the log";
            self.source.report.note(listener.place, reason, help);
            return Some(header.senders);
        }
        if header.believed != header.senders {
            let reason = "nginx demands a PROXY header of every peer, and snigate only of those in `set_real_ip_from`. Others connect without one";
            self.source.report.note(
                listener.place,
                reason,
                "keep other peers from this port with a firewall, if only your balancer may connect",
            );
        }
        Some(header.believed)
    }

    fn non_tls(&self, ways: &[(Opening, Decision<Action>)]) -> Vec<NonTls> {
        let solver = &self.source.solver;
        let is_same = |a: &[Case<Action>], b: &[Case<Action>]| {
            a.len() == b.len()
                && a.iter().zip(b).all(|(a, b)| a.condition == b.condition && a.value == b.value)
        };
        let mut ways: Vec<_> =
            ways.iter().map(|(opening, way)| (opening.clone(), by_clients(way, solver), None)).collect();
        ways.sort_by_key(|(opening, ..)| match opening {
            Opening::StartsWith(start) => (0, Reverse(start.len())),
            Opening::Http => (1, Reverse(0)),
            Opening::Other => (2, Reverse(0)),
            _ => (3, Reverse(0)),
        });
        let silence = ways.pop_if(|(opening, ..)| matches!(opening, Opening::Silence(_)));
        // An entry is needless if all later ones would do the same.
        while let [.., (_, before, _), (_, last, _)] = &ways[..]
            && is_same(before, last)
        {
            ways.remove(ways.len() - 2);
        }
        if let Some((Opening::Silence(delay), passing, _)) =
            silence.filter(|(_, passing, _)| !passing.is_empty())
        {
            match ways.iter_mut().rfind(|(_, own, _)| is_same(own, &passing)) {
                Some((.., after_silence)) => *after_silence = Some(delay),
                None => ways.push((Opening::Other, passing, Some(delay))),
            }
        }
        while ways.pop_if(|(_, passing, _)| passing.is_empty()).is_some() {}

        let mut entries = Vec::new();
        for (opening, mut passing, after_silence) in ways {
            // The last takes all other clients, and its guard refuses those whom the source does.
            let mut last = passing.pop().unwrap_or_else(refusal);
            let taken = passing
                .iter()
                .fold(last.condition.clients, |all, it| solver.either(all, it.condition.clients));
            last.condition.clients = if taken == Clients::EVERYONE { taken } else { last.condition.clients };
            let cases = passing.into_iter().chain([with_guard(last)]);
            entries.extend(cases.map(|case| NonTls { opening: opening.clone(), after_silence, case }));
        }
        entries
    }
}

fn refusal() -> Case<Action> {
    Decision::always(Action::to(None)).cases()[0].clone()
}

/// Makes a guard of a condition on the client.
fn with_guard(mut case: Case<Action>) -> Case<Action> {
    case.value.admits = std::mem::replace(&mut case.condition.clients, Clients::EVERYONE);
    case
}

/// Whether anything that a listener does depends on the client's address.
fn heeds_client(listener: &Listener) -> bool {
    let tells = |backend: &Rc<Backend>| {
        backend.servers.iter().any(|it| it.dialling.proxy_protocol.is_some() || it.dialling.transparent)
    };
    listener.limits.per_client.is_some()
        || listener.ways.iter().any(|(_, way)| way.depends_on_client())
        || listener.backends().any(tells)
}

/// The fewest addresses that cover these sockets.
fn addresses(sockets: &[Socket]) -> Vec<ListenAddr> {
    let all: HashSet<_> = sockets.iter().filter_map(Socket::tcp).collect();
    let wildcard =
        |address: SocketAddr| ListenAddr::One(SocketAddr::new(any_like(address).ip(), address.port()));
    let widest = |address: ListenAddr| {
        let port = address.port();
        let both = [SocketAddr::from(([0; 4], port)), SocketAddr::from(([0; 16], port))];
        match address {
            _ if all.contains(&ListenAddr::Every(port))
                || both.iter().all(|it| all.contains(&ListenAddr::One(*it))) =>
            {
                ListenAddr::Every(port)
            }
            ListenAddr::One(own) if all.contains(&wildcard(own)) => wildcard(own),
            _ => address,
        }
    };
    let mut seen = HashSet::default();
    sockets.iter().filter_map(Socket::tcp).map(widest).filter(|address| seen.insert(*address)).collect()
}
