//! Reads a configuration of sniproxy.

mod syntax;

use self::syntax::Statement;
use super::files::Fallible;
use super::logic::{Case, Condition, Decision, Found, Key, Table, Test, Text};
use super::proxy::{
    Backend, Dialling, Dns, Listener, Opening, Outcome, Server, endpoint, listen_address, split_port,
    unix_endpoint,
};
use super::report::{Place, Report};
use super::source::Source;
use crate::model::{Family, NamePattern, ProxyVersion, parse_nameserver, parse_port};

// Each list is in sniproxy's order, which decides what an abbreviation means.
const GLOBAL: [&str; 8] =
    ["username", "groupname", "pidfile", "resolver", "error_log", "access_log", "listener", "table"];
const OF_LISTENER: [&str; 8] =
    ["protocol", "reuseport", "ipv6_v6only", "table", "fallback", "source", "access_log", "bad_requests"];
const OF_RESOLVER: [&str; 3] = ["nameserver", "search", "mode"];

pub fn read(source: &Source) -> Fallible<Vec<Listener>> {
    let statements = syntax::parse(source)?;
    let all = |keyword| statements.iter().filter(move |it| it.keyword(&GLOBAL) == keyword);
    all("").for_each(|unknown| source.report.block_unknown(unknown.place));
    let dns =
        all("resolver").next_back().map_or(Some(Dns::default()), |it| read_resolver(it, &source.report));
    let is_whole = all("").next().is_none() && dns.is_some();
    let reader = Reader { source, tables: all("table").collect(), dns: dns.unwrap_or_default() };
    let mut listeners: Vec<_> = all("listener").filter_map(|listener| reader.listener(listener)).collect();
    listeners.iter_mut().filter(|_| !is_whole).for_each(|listener| listener.ways.clear());
    Ok(listeners)
}

struct Reader<'a> {
    source: &'a Source,
    tables: Vec<&'a Statement>,
    dns: Dns,
}

/// What a listener gives the servers that it dials.
#[derive(Clone, Copy)]
struct Defaults {
    port: u16,
    is_transparent: bool,
    is_http: bool,
}

impl Reader<'_> {
    fn listener(&self, listener: &Statement) -> Option<Listener> {
        let report = &self.source.report;
        let all = |keyword| listener.block.iter().filter(move |it| it.keyword(&OF_LISTENER) == keyword);
        let setting = |keyword| all(keyword).next_back().inspect(|it| report.carry(it.place));
        all("").for_each(|unknown| report.block_unknown(unknown.place));
        let is_http =
            setting("protocol").is_some_and(|it| "http".starts_with(&it.argument(0).to_ascii_lowercase()));
        let is_yes = |word: &str| ["yes", "true", "on"].contains(&&*word.to_ascii_lowercase());
        let is_dual = !setting("ipv6_v6only").is_some_and(|it| is_yes(it.argument(0)));
        let (host, port) = match split_port(listener.argument(0)) {
            (port, None) if port.parse::<u16>().is_ok() => ("::", port),
            (host, port) => (host, port.unwrap_or(listener.argument(1))),
        };
        let port = if port.is_empty() { Some(if is_http { 80 } else { 443 }) } else { port.parse().ok() };
        let Some(socket) =
            port.filter(|_| !host.is_empty()).and_then(|port| listen_address(host, port, is_dual))
        else {
            report.block(
                listener.place,
                "snigate can't listen at this address",
                "write an IP address and a port",
            );
            return None;
        };
        report.carry(listener.place);
        self.source.listens_at(&socket, listener.place);

        let source = setting("source");
        let foreign_source = source.filter(|it| !it.argument(0).eq_ignore_ascii_case("client"));
        if let Some(source) = foreign_source {
            let help =
                "give the backends a route with that source address, remove the line, and import again";
            report.block(source.place, "snigate can't choose the address that it dials from", help);
        }
        let defaults = Defaults { port: socket.port(), is_transparent: source.is_some(), is_http };
        let fallback = setting("fallback")
            .map(|it| (it.place, self.target(it.place, &it.words[1..], "proxy", defaults)));
        let table = setting("table").map_or("", |it| it.argument(0));
        let (named, nameless) = self.decide(table, listener.place, fallback, defaults);

        let name = if table.is_empty() { format!("port-{}", socket.port()) } else { table.to_owned() };
        let mut result = Listener::new(name, listener.place, vec![socket]);
        result.ways = match is_http {
            _ if foreign_source.is_some() || all("").next().is_some() => Vec::new(),
            true => vec![(Opening::Request(String::new()), named)],
            false => vec![(Opening::Tls, named), (Opening::Other, nameless)],
        };
        Some(result)
    }

    /// For what has the listener's protocol, and for what doesn't.
    fn decide(
        &self,
        name: &str,
        listener: Place,
        fallback: Option<(Place, Outcome)>,
        defaults: Defaults,
    ) -> (Decision<Outcome>, Decision<Outcome>) {
        let Source { report, solver, .. } = self.source;
        let refuse = || Decision::always(Outcome::Refuse);
        let Some(table) = self.tables.iter().rfind(|table| table.argument(0) == name) else {
            report.block(listener, "this listener's table isn't in the file", "add it, and import again");
            return (refuse(), refuse());
        };
        report.carry(table.place);
        let key = |entry: &Statement| {
            report.carry(entry.place);
            if entry.is_cut_off {
                let reason = "sniproxy passes over an entry that has the table's `}` on its line";
                report.block(entry.place, reason, "move the `}` to a line of its own, or remove the entry");
                return (Key::Unknown, entry.place);
            }
            (Key::pattern(&entry.words[0], false, entry.place, report), entry.place)
        };
        let keys = Table::new(table.block.iter().take_while(|_| solver.spend(500)).map(key).collect(), false);
        let otherwise = fallback.as_ref().map_or(Outcome::Refuse, |(_, outcome)| outcome.clone());
        let outcome = |found: &Found| match found {
            Found::At(at) => {
                self.target(table.block[*at].place, &table.block[*at].words[1..], "proxy_protocol", defaults)
            }
            Found::Nothing => otherwise.clone(),
            Found::Unknown => Outcome::Refuse,
        };

        // Without a name, a client is refused unless there is a fallback. Even then the table comes first.
        let nameless = match outcome(&keys.find("", solver)) {
            Outcome::Pass(backend) if backend.is_by_name() => otherwise.clone(),
            outcome if fallback.is_some() => outcome,
            Outcome::Pass(_) if defaults.is_http => {
                let reason = "sniproxy refuses a request without a Host, and snigate then also one whose Host is an IP address";
                report.note(
                    listener,
                    reason,
                    "to pass both on, give this listener a `fallback`, and import again",
                );
                Outcome::Refuse
            }
            _ => Outcome::Refuse,
        };
        let place = fallback.as_ref().map_or(listener, |(place, _)| *place);
        let condition = Condition::of(Test::Name(NamePattern::NoSni));
        let first = Case { condition, value: nameless.clone(), place: None };
        let named = keys.look_up(&Text::name(), solver, report).map(outcome);
        let all = [first].into_iter().chain(named.cases().iter().cloned()).collect();
        (Decision::of(all).placed(place), Decision::always(nameless).placed(place))
    }

    /// `words` are an address, perhaps a port, and perhaps `flag`, which asks for a PROXY header.
    fn target(&self, place: Place, words: &[String], flag: &str, defaults: Defaults) -> Outcome {
        let report = &self.source.report;
        let (flags, words): (Vec<_>, Vec<_>) = words.iter().partition(|word| word.eq_ignore_ascii_case(flag));
        let with_port = |address: &str, word: Option<&str>| {
            let (host, port) = split_port(address);
            let port = port.or(word).map_or(Some(defaults.port), |port| parse_port(port).ok())?;
            match host {
                "*" if flag == "proxy_protocol" => Some(format!("$sni:{port}")),
                host => endpoint(host, port),
            }
        };
        let endpoint = match words[..] {
            [address] if let Some(path) = address.strip_prefix("unix:") => unix_endpoint(path),
            [address] => with_port(address, None),
            [address, port] if split_port(address).1.is_none() => with_port(address, Some(port)),
            _ => None,
        };
        let Some(endpoint) = endpoint else {
            let help = format!("write an address, then perhaps a port, then perhaps `{flag}`");
            report.block(place, "the import can't read where this leads", help);
            return Outcome::Refuse;
        };
        let proxy_protocol = flags.first().map(|_| ProxyVersion::V1);
        let dialling =
            Dialling { proxy_protocol, transparent: defaults.is_transparent, ..Dialling::default() };
        let mut server = Server::new(endpoint, dialling);
        if server.is_named() {
            server.dialling.dns = self.dns.clone();
        }
        Backend::new(place, vec![server]).into_outcome(report)
    }
}

/// `None` if it has something that can't be carried, which has then been reported.
fn read_resolver(resolver: &Statement, report: &Report) -> Option<Dns> {
    let mut dns = Dns::default();
    let mut is_whole = true;
    report.carry(resolver.place);
    for setting in &resolver.block {
        match (setting.keyword(&OF_RESOLVER), &*setting.argument(0).to_ascii_lowercase()) {
            ("nameserver", _)
                if let Ok(all) = setting.words[1..]
                    .iter()
                    .map(|it| parse_nameserver(it))
                    .collect::<Result<Vec<_>, _>>() =>
            {
                dns.nameservers.extend(all);
            }
            ("mode", "ipv4_only") => dns.family = Some(Family::Ipv4),
            ("mode", "ipv6_only") => dns.family = Some(Family::Ipv6),
            ("mode", "default" | "ipv4_first" | "ipv6_first") => continue,
            ("search", _) => {
                let reason =
                    "snigate takes search domains from /etc/resolv.conf, and uses none for a client's name";
                report.leave(setting.place, reason, "write each backend's full name");
            }
            _ => {
                report.block_unknown(setting.place);
                is_whole = false;
            }
        }
        report.carry(setting.place);
    }
    is_whole.then_some(dns)
}
