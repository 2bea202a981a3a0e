//! Which servers a backend gives a connection to.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::acl::Acls;
use super::checks::read_check;
use super::keywords::block_invalid;
use super::samples::{DESTINATION, DESTINATION_PORT, Sample, Scope};
use super::sections::Section;
use super::servers::{Address, ServerLine, read_resolvers, read_servers};
use super::syntax::parse_time;
use crate::import::logic::Decision;
use crate::import::proxy::{Backend, Dialling, Outcome, Server, endpoint};
use crate::import::report::{Place, Report};
use crate::model::{Balance, ProxyVersion, Role};

/// A server's parameters that snigate lacks, each with the difference and what to do.
const NOT_CARRIED: [(&str, &str, &str); 5] = [
    (
        "maxconn",
        "snigate has no limit for one server, and no queue",
        "write `maxConnections` in the rule's action, for all its servers together",
    ),
    ("on-marked-down", LEAVES_CONNECTIONS, CUT_HELP),
    ("on-marked-up", LEAVES_CONNECTIONS, CUT_HELP),
    (
        "resolve-prefer",
        "snigate dials a name's addresses of both families",
        "write `family` in the backend to have only one",
    ),
    (
        "slowstart",
        "a server that comes back gets its full share at once",
        "nothing, unless it needs time to warm up",
    ),
];
const LEAVES_CONNECTIONS: &str = "snigate leaves open connections alone when a check's verdict changes";
const CUT_HELP: &str = "cut them with `snigate connections --endpoint ADDRESS --cut`";

/// `acls` are the backend's.
pub fn choose_servers(acls: &Acls<'_>, frontend: &Section<'_>) -> Decision<Outcome> {
    let scope = acls.scope();
    let source = scope.config.source;
    let Some(servers) = read_servers(scope.section, scope.config) else {
        return Decision::always(Outcome::Refuse);
    };
    let by_name: HashMap<_, _> = servers.iter().enumerate().rev().map(|(at, it)| (it.name(), at)).collect();
    let balanced: Vec<_> = (0..servers.len()).filter(|at| is_balanced(&servers[*at])).collect();
    let mut rules = Vec::new();
    for line in scope.section.all(&["use-server"]) {
        source.report.carry(line.place);
        let (words, holds) = acls.rule(line);
        let named = by_name.get(line.word(1)).copied().filter(|_| words.len() == 2);
        let named =
            named.or_else(|| scope.block("a `use-server` that names no server of this backend", line.place));
        let is_enabled = named.is_none_or(|at| !servers[at].has("disabled"));
        let choice = holds
            .map(|holds| if *holds == Some(false) || !is_enabled { None } else { Some(holds.and(named)) });
        rules.push(choice.edit(|case| case.place = case.place.or(case.value.map(|_| line.place))));
    }
    let ports = scope.variable(DESTINATION_PORT);
    // If the first server that a rule names is down, HAProxy goes on through the rules.
    let first = Decision::first_of(&rules, &source.solver);
    rules.reverse();
    let last = Decision::first_of(&rules, &source.solver).edit(|case| case.place = None);
    let has_checks = servers.iter().any(|server| server.has("check"));
    // A standby for only some clients would split a rule, and make a guard of it.
    let is_by_client = has_checks && rules.len() > 1 && last.depends_on_client();
    if is_by_client {
        let reason = "when the server of a `use-server` is down, snigate turns to the backend's pool, and not to a later rule";
        source.report.note(
            scope.section.head.place,
            reason,
            "add that rule's server as a `standby` destination",
        );
    }
    let choices = if has_checks && !is_by_client {
        first.zip(&last, &source.solver)
    } else {
        first.map(|it| (*it, *it))
    };
    choices.without_hidden(&source.solver).then(&source.solver, |(choice, last)| {
        scope.variable(DESTINATION).then(&source.solver, |address| {
            ports.map(|port| {
                let report = &source.report;
                let pool =
                    Pool { scope, frontend, servers: &servers, balanced: &balanced, address, port, report };
                match choice {
                    Some(None) => Outcome::Refuse,
                    _ => pool.outcome(choice.flatten(), last.flatten()).unwrap_or(Outcome::Refuse),
                }
            })
        })
    })
}

fn is_balanced(server: &ServerLine<'_>) -> bool {
    server.value("weight") != Some("0") && !server.has("disabled")
}

/// A backend's servers, for a connection with this destination.
struct Pool<'a> {
    scope: &'a Scope<'a>,
    frontend: &'a Section<'a>,
    servers: &'a [ServerLine<'a>],
    /// The places among `servers` of those that get a share of the connections.
    balanced: &'a [usize],
    address: &'a Sample,
    port: &'a Sample,
    report: &'a Report,
}

impl Pool<'_> {
    /// `chosen` and `last` are the servers of the first and the last `use-server` that holds.
    /// `None` if something can't be carried, which has been reported.
    fn outcome(&self, chosen: Option<usize>, last: Option<usize>) -> Option<Outcome> {
        let section = self.scope.section;
        let next = last.filter(|_| last != chosen && chosen.is_some_and(|at| self.servers[at].has("check")));
        let members =
            next.map_or_else(|| self.members(chosen), |next| chosen.into_iter().chain([next]).collect());
        let mut lines: Vec<_> = members.into_iter().map(|at| (at, &self.servers[at])).collect();
        if next.is_some() {
            let reason = "where several `use-server` rules hold, snigate has only the last one's server stand by for the first";
            self.report.note(section.head.place, reason, "add any other as a `standby` destination");
        }
        self.scope.config.source.solver.spend(50 * lines.len());
        if section.option("allbackups").inspect(|line| self.report.carry(line.place)).is_none() {
            self.keep_first_backup(&mut lines, chosen)?;
        }
        let has_rivals = lines
            .iter()
            .filter(|(at, line)| [chosen, next].contains(&Some(*at)) || is_balanced(line))
            .count()
            > 1;
        let mut servers = Vec::new();
        for (at, line) in lines {
            let mark = self.report.mark();
            let mut server = match self.server(line, has_rivals) {
                Ok(server) => server,
                // It gets no connection, so nothing is lost with it.
                Err(_) if line.has("disabled") => {
                    self.report.rewind(mark);
                    continue;
                }
                Err(outcome) => return Some(outcome),
            };
            match chosen {
                Some(chosen) if chosen == at => server = Server::new(server.endpoint, server.dialling),
                Some(_) if next == Some(at) || server.role == Role::Primary => server.role = Role::Standby,
                _ => {}
            }
            servers.push(server);
        }

        let is_always_up = |server: &Server| server.role == Role::Primary && server.dialling.check.is_none();
        if servers.iter().any(is_always_up) && servers.iter().any(|server| server.role == Role::Standby) {
            let reason = "HAProxy never turns to a backup while a server has no `check`, whereas snigate does when connects fail";
            self.report.note(section.head.place, reason, "remove the standby, if it must get no connection");
        }

        let name = chosen.map_or(section.name().to_owned(), |at| {
            format!("{}-{}", section.name(), self.servers[at].name())
        });
        let client = self.timeout(self.frontend, "client")?;
        let server = self.timeout(section, "server")?;
        let idle = self.timeout(section, "tunnel")?.or(client.into_iter().chain(server).min());
        let backend = Backend {
            name: Some(name.into()),
            balance: if has_rivals { self.balance()? } else { Balance::RoundRobin },
            connect_timeout: self.timeout(section, "connect")?,
            idle_timeout: idle.unwrap_or_default(),
            ..Backend::new(section.head.place, servers)
        };
        Some(backend.into_outcome(self.report))
    }

    /// The places of the servers that a connection may come to, or that are drained.
    fn members(&self, chosen: Option<usize>) -> BTreeSet<usize> {
        match chosen {
            // A chosen server that fails its check leaves the connection to the others.
            Some(at) if self.servers[at].has("check") => self.balanced.iter().copied().chain([at]).collect(),
            Some(at) => [at].into(),
            // A server that only `use-server` leads to is no part of the pool.
            None => {
                let named: HashSet<_> =
                    self.scope.section.all(&["use-server"]).map(|it| it.word(1)).collect();
                let unnamed = (0..self.servers.len()).filter(|at| !named.contains(self.servers[*at].name()));
                self.balanced.iter().copied().chain(unnamed).collect()
            }
        }
    }

    /// HAProxy turns to a later backup only when the first fails its check. `None` if it may, which has then been reported.
    fn keep_first_backup(
        &self,
        lines: &mut Vec<(usize, &ServerLine<'_>)>,
        chosen: Option<usize>,
    ) -> Option<()> {
        let is_backup = |(at, line): &(usize, &ServerLine<'_>)| {
            chosen != Some(*at) && line.has("backup") && is_balanced(line)
        };
        let backups: Vec<_> = lines.iter().copied().filter(is_backup).collect();
        let [(kept, first), (_, second), ..] = backups[..] else { return Some(()) };
        if first.has("check") || first.has("track") {
            let reason = "HAProxy tries its backups in order, and snigate shares the load among them";
            self.report.block(
                second.line.place,
                reason,
                "add `option allbackups`, or keep one backup, and import again",
            );
            return None;
        }
        let reason = "HAProxy never turns to this backup or a later one, since the first has no check, so they are left out";
        self.report.note(
            second.line.place,
            reason,
            "add `option allbackups` to have them all, and import again",
        );
        lines.retain(|entry| entry.0 == kept || !is_backup(entry));
        Some(())
    }

    /// The error is the outcome for the whole backend.
    fn server(&self, line: &ServerLine<'_>, has_rivals: bool) -> Result<Server, Outcome> {
        let place = line.line.place;
        let invalid = || block_invalid(line.line, self.report).unwrap_or(Outcome::Refuse);
        let mut dialling = self.dialling(line, has_rivals).ok_or(Outcome::Refuse)?;
        let address = match Address::parse(line.address).ok_or_else(invalid)? {
            Address::Local(path) => self.as_seen_outside(path),
            Address::Ip(host, port) if ["", "*", "0.0.0.0", "::", "[::]"].contains(&host) => {
                let Sample::Resolved(dns) = self.address else {
                    return Err(match self.address {
                        Sample::Absent if self.scope.variables.contains_key(DESTINATION) => Outcome::Refuse,
                        Sample::Unknown => Outcome::Refuse,
                        _ => Outcome::Gap(
                            place,
                            "this server stands for the connection's destination, which snigate can take only from the client's name",
                        ),
                    });
                };
                dialling = Dialling { dns: dns.clone(), check: None, ..dialling };
                format!("$sni:{}", self.port(port, place).ok_or_else(invalid)?)
            }
            Address::Ip(host, _) if host.starts_with('_') => {
                return Err(Outcome::Gap(place, "snigate doesn't look up SRV records"));
            }
            Address::Ip(host, port) => {
                self.port(port, place).and_then(|port| endpoint(host, port)).ok_or_else(invalid)?
            }
        };
        let mut server = Server::new(address, dialling);
        if let Some(name) =
            line.value("resolvers").filter(|_| server.is_named() && !server.endpoint.contains('$'))
        {
            server.dialling.dns = read_resolvers(self.scope.config, name, place).ok_or(Outcome::Refuse)?;
        }
        let is_looked_up =
            line.has("resolvers") || line.value("init-addr").is_none_or(|it| it.contains("libc"));
        if server.is_named() && !server.endpoint.contains('$') && !is_looked_up {
            return Err(Outcome::Gap(
                place,
                "with this `init-addr` and no `resolvers`, HAProxy never looks this name up, and snigate would",
            ));
        }
        let weight: u16 = line.value("weight").map_or(Ok(1), str::parse).map_err(|_| invalid())?;
        server.weight = weight.max(1).into();
        if line.has("disabled") || weight == 0 {
            server.role = Role::Drained;
        } else if line.has("backup") {
            server.role = Role::Standby;
        }
        Ok(server)
    }

    /// Without a port, or with `+N` or `-N`, a server is dialled by the port that the client came to.
    fn port(&self, written: Option<&str>, place: Place) -> Option<u16> {
        let written = written.unwrap_or("0");
        if !written.starts_with(['+', '-']) && written != "0" {
            return written.parse().ok();
        }
        let base = match self.port {
            Sample::Absent => self.scope.socket(place).port().into(),
            Sample::Number(port) => *port,
            _ => return None,
        };
        u16::try_from(base.checked_add(written.parse().ok()?)?).ok().filter(|port| *port != 0)
    }

    /// HAProxy connects to a Unix socket from within its `chroot`.
    fn as_seen_outside(&self, endpoint: String) -> String {
        let root = self.scope.config.chroot;
        match (endpoint.strip_prefix("unix:"), root) {
            (Some(path), Some(root)) => format!("unix:{}{path}", root.word(1).trim_end_matches('/')),
            _ => endpoint,
        }
    }

    fn dialling(&self, line: &ServerLine<'_>, has_rivals: bool) -> Option<Dialling> {
        let place = line.line.place;
        if line.has("ssl") {
            let help = "if the client's own TLS is meant to pass, remove `ssl` and import again";
            self.report.block(
                place,
                "this server is spoken to over a TLS of HAProxy's own, and snigate never encrypts",
                help,
            );
            return None;
        }
        for (parameter, difference, help) in NOT_CARRIED.into_iter().filter(|(name, ..)| line.has(name)) {
            self.report.note(place, format!("`{parameter}` is not carried: {difference}"), help);
        }
        let inherited = self.scope.section.last(&["source"]).map(|it| (it.word(1), it.word(3), it.place));
        let own =
            line.value("source").map(|address| (address, line.value("usesrc").unwrap_or_default(), place));
        let transparent = match own.or(inherited).inspect(|(.., place)| self.report.carry(*place)) {
            None | Some(("0.0.0.0", "", _)) => false,
            Some((_, "client" | "clientip", _)) => true,
            Some((.., place)) => {
                let help = "give the backends a route with that source address, remove it, and import again";
                self.report.block(place, "snigate can't choose the address that it dials from", help);
                return None;
            }
        };
        let is_v2 =
            ["send-proxy-v2", "send-proxy-v2-ssl", "send-proxy-v2-ssl-cn"].iter().any(|it| line.has(it));
        let proxy_protocol =
            if is_v2 { Some(ProxyVersion::V2) } else { line.has("send-proxy").then_some(ProxyVersion::V1) };
        let check = read_check(line, self.scope.section, has_rivals, self.report)?.map(Into::into);
        Some(Dialling { proxy_protocol, transparent, check, ..Dialling::default() })
    }

    fn balance(&self) -> Option<Balance> {
        let section = self.scope.section;
        let line = section.last(&["balance"]).inspect(|line| self.report.carry(line.place));
        let mut balance = match line.map(|line| (line.word(1), line.word(2))) {
            None | Some(("" | "roundrobin" | "static-rr", _)) => Balance::RoundRobin,
            Some((name, _)) if name.starts_with("random") => Balance::RoundRobin,
            Some(("leastconn", _)) => Balance::LeastConnections,
            Some(("source", _) | ("hash", "src")) => Balance::SourceHash,
            Some(_) => {
                let help = "write `roundrobin`, `leastconn` or `source`, and import again";
                self.report.block(line?.place, "snigate doesn't balance in this way", help);
                return None;
            }
        };
        for stick in section.all(&["stick"]) {
            if stick.word(2) == "src"
                && stick.words.len() <= 5
                && !stick.words.iter().any(|it| it == "if" || it == "unless")
            {
                balance = Balance::SourceHash;
                let reason =
                    "snigate keeps a client with a server by a hash of its address, and not in a table";
                self.report.note(
                    stick.place,
                    reason,
                    "nothing, unless a client must stay away from a server that has come back",
                );
                self.report.carry(stick.place);
            } else if stick.word(2).contains("payload_lv(43,1)") {
                let reason = "snigate doesn't keep a TLS session id with a server, so a client may need a whole handshake";
                self.report.leave(
                    stick.place,
                    reason,
                    "`balance: sourceHash` keeps a client with one server",
                );
            } else {
                let help = "remove it, or write `balance source`, and import again";
                self.report.block(
                    stick.place,
                    "snigate keeps a client with a server only by the client's address",
                    help,
                );
                return None;
            }
        }
        Some(balance)
    }

    /// The inner `None` is no timeout. The outer says that it can't be read, which has been reported.
    fn timeout(&self, section: &Section<'_>, name: &str) -> Option<Option<Duration>> {
        let Some(line) = section.last(&["timeout", name]) else { return Some(None) };
        self.report.carry(line.place);
        let time = parse_time(line.word(2)).or_else(|| block_invalid(line, self.report))?;
        Some(Some(time).filter(|time| !time.is_zero()))
    }
}
