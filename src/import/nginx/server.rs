//! What one `server` of `stream` does with a connection.

use std::cell::RefCell;
use std::time::Duration;

use foldhash::HashMap;

use super::geo::admitted_by;
use super::stream::{Stream, block_invalid, is_known};
use super::syntax::Directive;
use super::upstream::{parse_address, read_upstream};
use super::variables::{Connection, Uses, Variables};
use crate::import::logic::{Case, Clients, Condition, Decision, Found, Part, Text};
use crate::import::proxy::{Backend, Dialling, Dns, Outcome, Server, endpoint_by_name, split_port};
use crate::import::report::{Place, address};
use crate::model::{Family, ProxyVersion, parse_nameserver};

pub const ENCRYPTS: &str = "this server speaks TLS to its backend, and snigate never encrypts";

pub struct StreamServer<'a> {
    stream: &'a Stream<'a>,
    directive: &'a Directive,
    default: &'a Directive,
    admitted: Clients,
    dialling: Dialling,
    has_resolver: bool,
    connect_timeout: Duration,
    idle_timeout: Duration,
    /// By their places among the stream's, the upstreams that have been read for this server.
    upstreams: RefCell<HashMap<usize, Outcome>>,
}

impl<'a> StreamServer<'a> {
    /// `default` is the first server of its address. `None` if its connections have to be refused for something that has been reported.
    pub fn read(stream: &'a Stream<'a>, directive: &'a Directive, default: &'a Directive) -> Option<Self> {
        let report = &stream.source.report;
        let unknown = directive.block.iter().filter(|it| !is_known(it, report)).count();
        let admitted = read_admitted(stream, directive, default);
        if let Some(set) =
            directive.block.iter().find(|it| it.name() == "set" && directive.place != default.place)
        {
            let reason =
                "nginx runs only the `set` lines of an address's default server, so this one does nothing";
            report.note(set.place, reason, "nothing, unless a connection's way was meant to depend on it");
        }
        let dialling = read_dialling(stream, directive);
        let connect_timeout = stream.timeout(directive, "proxy_connect_timeout", 60);
        let idle_timeout = stream.timeout(directive, "proxy_timeout", 600);
        leave_unsupported(stream, directive);
        Some(Self {
            stream,
            directive,
            default,
            // The rest is still read, so that all that is left behind is reported at once.
            admitted: admitted.filter(|_| unknown == 0 && !stream.is_unknown).unwrap_or(Clients::NOBODY),
            dialling: dialling?,
            has_resolver: !stream.all(directive, "resolver").is_empty(),
            connect_timeout: connect_timeout?,
            idle_timeout: idle_timeout?,
            upstreams: RefCell::default(),
        })
    }

    pub fn decide(&self, connection: Connection, uses: &Uses) -> Decision<Outcome> {
        let source = self.stream.source;
        let refuse = Decision::always(Outcome::Refuse);
        if let Some(pass) = self.stream.setting(self.directive, "pass") {
            let help = "write `proxy_pass` and `proxy_protocol on`, let the other server take the header, and import again";
            source.report.block(
                pass.place,
                "snigate can't hand a connection to nginx without a socket between them",
                help,
            );
            return refuse;
        }
        // A server with one of these comes here only if it shares its address with one that is carried.
        if let Some(answer) = self.directive.answer() {
            source.report.carry(answer.place);
            let reason = "snigate sends no text of its own, and closes these connections";
            source.report.note(answer.place, reason, "nothing, unless a client reads that text");
            return refuse;
        }
        if self.stream.is_on(self.directive, "proxy_ssl") {
            source.report.block(
                self.directive.place,
                ENCRYPTS,
                "give it a port of its own, and import again",
            );
            return refuse;
        }
        let Some(pass) = self.stream.setting(self.directive, "proxy_pass") else { return refuse };
        if pass.words.len() != 2 {
            return block_invalid(pass, &source.report).unwrap_or(refuse);
        }
        let mut variables = Variables::new(self.stream, connection, uses);
        self.default.block.iter().filter(|it| it.name() == "set").for_each(|set| variables.set(set));
        let target = variables.expand(pass.argument(0), pass.place).placed(pass.place);
        let outcomes = target.then(&source.solver, |text| match text {
            Some(text) => self.outcome(text, pass),
            None => refuse.clone(),
        });
        uses.peer.update(|uses| uses || self.dialling.proxy_protocol.is_some() || self.dialling.transparent);
        if self.admitted == Clients::EVERYONE {
            return outcomes;
        }
        uses.peer.set(true);
        let guard = Case { condition: Condition::from_clients(self.admitted), value: true, place: None };
        let next = |is_admitted: &bool| if *is_admitted { outcomes.clone() } else { refuse.clone() };
        Decision::new(vec![guard], false).then(&source.solver, next)
    }

    /// Where `proxy_pass` leads with this value.
    fn outcome(&self, text: &Text, pass: &Directive) -> Decision<Outcome> {
        let source = self.stream.source;
        let is_computed = pass.argument(0).contains('$');
        let has_port = text.parts().iter().any(|part| matches!(part, Part::Literal(it) if it.contains(':')));
        let outcome = match text.as_literal() {
            Some("") => Outcome::Refuse,
            Some(text) if let Some(endpoint) = parse_address(text) => {
                self.direct(endpoint, is_computed, pass.place)
            }
            Some(name) if let Found::At(at) = self.stream.upstream_names.find(name, &source.solver) => {
                self.upstream(at)
            }
            Some(name)
                if !is_computed
                    || (self.stream.is_fragment && !has_port && !is_refusal(name))
                    || name.contains(['{', '%', '<']) =>
            {
                let reason = format!(
                    "`{}` is neither an address with a port nor an upstream of this file",
                    address(name)
                );
                source.report.block(
                    pass.place,
                    reason,
                    "import the file that has the upstream too, or fill the template in",
                );
                Outcome::Refuse
            }
            // A hello without a name leaves only the port.
            Some(rest) if rest.starts_with([':', '.']) => Outcome::Refuse,
            Some(name) => {
                let reason = format!(
                    "`{}` is neither an address with a port nor an upstream, so nginx refuses what leads to it",
                    address(name)
                );
                source.report.note(pass.place, reason, "nothing, if that is meant");
                Outcome::Refuse
            }
            None if has_port => self.by_name(text, pass.place),
            None if text.has_name() => {
                let found = self.stream.upstream_names.look_up(text, &source.solver, &source.report);
                return found.map(|found| {
                    if let Found::At(at) = found { self.upstream(*at) } else { Outcome::Refuse }
                });
            }
            None => Outcome::Gap(
                pass.place,
                "snigate can't choose an upstream by a pattern's group, the ALPN offer or the client's address",
            ),
        };
        Decision::always(outcome)
    }

    fn upstream(&self, at: usize) -> Outcome {
        let read = || {
            self.stream.source.solver.spend(50 * self.stream.upstreams[at].block.len()).then_some(())?;
            read_upstream(self.stream.upstreams[at], &self.dialling, &self.stream.source.report)
        };
        let outcome = || read().map_or(Outcome::Refuse, |backend| self.finish(backend));
        self.upstreams.borrow_mut().entry(at).or_insert_with(outcome).clone()
    }

    /// nginx looks a name up by its resolver if a variable gave it, and otherwise once, as the system does.
    fn direct(&self, endpoint: String, is_computed: bool, place: Place) -> Outcome {
        let mut server = Server::new(endpoint, self.dialling.clone());
        if !is_computed || !server.is_named() {
            server.dialling.dns = Dns::default();
        } else if !self.has_resolver && !self.stream.is_fragment {
            let reason = "without a `resolver`, nginx fails on the host names that this leads to, whereas snigate looks them up";
            self.stream.source.report.note(
                place,
                reason,
                "write `refuse: true` for any name that is meant to fail",
            );
        }
        self.finish(Backend::new(place, vec![server]))
    }

    fn by_name(&self, text: &Text, place: Place) -> Outcome {
        match endpoint_by_name(text) {
            None => Outcome::Gap(
                place,
                "snigate can make an address only from the name, a pattern's groups and a fixed port",
            ),
            Some(_) if !self.has_resolver && !self.stream.is_fragment => Outcome::Gap(
                place,
                "without a `resolver` nginx dials no name that a client gives, and the import would let it",
            ),
            Some((endpoint, groups_of)) => {
                let servers = vec![Server::new(endpoint, self.dialling.clone())];
                self.finish(Backend { groups_of, ..Backend::new(place, servers) })
            }
        }
    }

    fn finish(&self, backend: Backend) -> Outcome {
        let backend = Backend {
            connect_timeout: Some(self.connect_timeout),
            idle_timeout: self.idle_timeout,
            ..backend
        };
        backend.into_outcome(&self.stream.source.report)
    }
}

/// nginx judges a client before it reads the hello, and so by the default server's rules.
fn read_admitted<'a>(stream: &Stream<'a>, server: &'a Directive, default: &'a Directive) -> Option<Clients> {
    let admitted = admitted_by(&stream.access_of(default), stream.source)?;
    let own = server.block.iter().find(|it| it.is_access()).filter(|_| server.place != default.place);
    if let Some(rule) = own
        && admitted_by(&stream.access_of(server), stream.source)? != admitted
    {
        let reason = "the source has a hole or a mistake: nginx judges clients only by the rules of an address's default server, and passes these over";
        stream.source.report.block(
            rule.place,
            reason,
            "remove them, import again, and write `allow` in this name's action",
        );
        return None;
    }
    Some(admitted)
}

/// Whether a value that names no upstream is meant to.
fn is_refusal(name: &str) -> bool {
    ["deny", "reject", "block", "drop", "blackhole", "none", "null", "0", "-"].contains(&name)
}

fn read_dialling<'a>(stream: &Stream<'a>, server: &'a Directive) -> Option<Dialling> {
    let report = &stream.source.report;
    let mut dialling = Dialling::default();
    if let Some(header) = stream.setting(server, "proxy_protocol") {
        dialling.proxy_protocol = match header.arguments() {
            [word] if word.eq_ignore_ascii_case("on") => Some(ProxyVersion::V1),
            [word] if word.eq_ignore_ascii_case("off") => None,
            [word] if word == "v2" => Some(ProxyVersion::V2),
            _ => return block_invalid(header, report),
        };
    }
    if let Some(bind) = stream.setting(server, "proxy_bind").filter(|bind| bind.argument(0) != "off") {
        if !bind.argument(0).starts_with("$remote_addr") || bind.argument(1) != "transparent" {
            let help =
                "give the backends a route with that source address, remove the line, and import again";
            report.block(bind.place, "snigate can't choose the address that it dials from", help);
            return None;
        }
        dialling.transparent = true;
    }
    if let Some(resolver) = stream.setting(server, "resolver") {
        for word in resolver.arguments() {
            match word.split_once('=') {
                Some(("ipv6", "off")) => dialling.dns.family = Some(Family::Ipv4),
                Some(("ipv4", "off")) => dialling.dns.family = Some(Family::Ipv6),
                Some(("ipv4" | "ipv6" | "valid" | "status_zone" | "local", _)) => {}
                _ if let Ok(address) = parse_nameserver(&word.replace("localhost", "127.0.0.1")) => {
                    dialling.dns.nameservers.push(address);
                }
                _ if split_port(word).0.ends_with(".cluster.local") => {
                    let reason = "this nameserver is taken to be the cluster's, which a Pod's own /etc/resolv.conf names";
                    report.note(
                        resolver.place,
                        reason,
                        "if it is another, write its address in `nameservers`",
                    );
                }
                _ => {
                    let help = "write the nameserver's IP address, and import again";
                    report.block(resolver.place, "snigate takes a nameserver only by its address", help);
                    return None;
                }
            }
        }
    }
    Some(dialling)
}

fn leave_unsupported<'a>(stream: &Stream<'a>, server: &'a Directive) {
    let report = &stream.source.report;
    let rates =
        ["proxy_download_rate", "proxy_upload_rate"].into_iter().flat_map(|name| stream.all(server, name));
    for rate in rates.filter(|rate| rate.argument(0) != "0") {
        report.leave(
            rate.place,
            "snigate doesn't limit a connection's bandwidth",
            "shape the traffic with `tc`",
        );
    }
    let retries = ["proxy_next_upstream", "proxy_next_upstream_tries"]
        .into_iter()
        .flat_map(|name| stream.all(server, name));
    for next in retries.filter(|it| ["off", "1"].contains(&it.argument(0))) {
        report.leave(
            next.place,
            "snigate always tries another server if a connect fails",
            "nothing, for servers that are alike",
        );
    }
}
