//! Reads a configuration of HAProxy.

mod acl;
mod backend;
mod checks;
mod frontend;
mod keywords;
mod limits;
mod lists;
mod rules;
mod samples;
mod sections;
mod servers;
mod syntax;

use self::frontend::Frontend;
use self::keywords::{audit_global, is_among};
use self::sections::{Config, Section};
use self::servers::Address;
use self::syntax::Line;
use super::files::Fallible;
use super::proxy::{BEHIND_HELP, Listener, Socket, listen_address, port_range};
use super::report::{Report, keyword};
use super::source::Source;

const BIND_FLAGS: &str = "accept-proxy defer-accept tfo transparent v4v6 v6only";

/// The parameters of `bind` with a value that have no bearing.
const BIND_VALUED: &str =
    "alpn backlog gid group guid-prefix id maxconn mode mss name nice process shards tcp-ut thread uid user";

pub fn read(source: &Source, environment: &dyn Fn(&str) -> Option<String>) -> Fallible<Vec<Listener>> {
    let report = &source.report;
    let lines = syntax::parse(source, environment)?;
    if let Some(line) = lines.iter().find(|line| [".if", ".elif", ".else"].contains(&line.word(0))) {
        let help = "take out the branches that don't hold for your HAProxy, and import that";
        return Err(source.files.main.error(line.number, "the import doesn't evaluate `.if`", help));
    }
    let config = Config::new(&lines, source)?;
    let is_understood =
        config.of_kinds(&["global"]).filter(|global| !audit_global(global, report)).count() == 0;
    let mut listeners = Vec::new();
    for section in config.of_kinds(&["frontend", "listen"]).filter(|section| !section.is_disabled()) {
        listeners.extend(read_frontend(section, &config));
    }
    listeners.iter_mut().filter(|_| !is_understood).for_each(|listener| listener.ways.clear());

    let carried = report.carried();
    for section in config.sections.iter().filter(|section| !carried.contains(&section.head.place)) {
        let holds_only_a_table = section.own.iter().all(|line| line.word(0) == "stick-table");
        let reason = match section.kind() {
            "backend" if !holds_only_a_table => "nothing that is carried leads to this backend",
            "peers" => "snigate shares no state, so each gateway counts its limits by itself",
            "global" | "defaults" | "backend" | "frontend" | "listen" => continue,
            _ => "nothing that is carried uses this section",
        };
        report.leave(section.head.place, reason, "keep it in HAProxy, if what stays there needs it");
        report.leave_all(section.places());
    }
    Ok(listeners)
}

fn read_frontend(section: &Section<'_>, config: &Config<'_>) -> Vec<Listener> {
    let report = &config.source.report;
    let mark = report.mark();
    let mut listeners: Vec<Listener> = Vec::new();
    let is_stats = section.is_http()
        && section
            .own
            .iter()
            .any(|line| line.word(0) == "stats" || line.starts_with(&["http-request", "use-service"]))
        && !section
            .own
            .iter()
            .any(|line| ["server", "use_backend", "default_backend"].contains(&line.word(0)));
    if is_stats {
        let help = "snigate has a page and metrics of its own, at `--admin`";
        report.leave(section.head.place, "this is HAProxy's own page of statistics", help);
    } else {
        // The last listener serves the next socket too, unless it has depended on its own.
        let mut reusable = None;
        for (socket, accepts_proxy) in sockets(section, report) {
            if !config.source.solver.spend(2000) {
                break;
            }
            if let Some(last) = listeners.last_mut().filter(|_| reusable == Some(accepts_proxy)) {
                last.sockets.push(socket);
                continue;
            }
            let frontend = Frontend::new(config, section, &socket);
            listeners.push(frontend.listener(accepts_proxy));
            reusable = (!frontend.uses.socket.get()).then_some(accepts_proxy);
        }
    }
    let is_server = section.is_http() || listeners.iter().any(|listener| listener.http_server.is_some());
    if let Some((place, reason)) = report.first_block(mark).filter(|_| is_server) {
        report.rewind(mark);
        let reason =
            format!("this HTTP server stays in the old proxy, since at {} {reason}", report.locate(place));
        report.leave(section.head.place, reason, BEHIND_HELP);
        listeners.clear();
    }
    if listeners.is_empty() {
        report.leave_all(section.places());
    }
    listeners
}

/// Each with whether it demands a PROXY header. Those that aren't carried have been reported.
fn sockets(section: &Section<'_>, report: &Report) -> Vec<(Socket, bool)> {
    // Before version 1.7, an address could follow the section's name.
    let in_head =
        Some(section.head).filter(|head| head.word(2).contains(':')).map(|head| (head, head.after(2)));
    let binds: Vec<_> =
        in_head.into_iter().chain(section.all(&["bind"]).map(|line| (line, line.after(1)))).collect();
    if binds.is_empty() && section.kind() == "frontend" {
        report.leave(section.head.place, "this frontend has no `bind`", "nothing");
    }
    binds.into_iter().flat_map(|(line, words)| read_bind(line, words, report).unwrap_or_default()).collect()
}

fn read_bind(line: &Line, words: &[String], report: &Report) -> Option<Vec<(Socket, bool)>> {
    let has = |parameter: &str| words.iter().skip(1).any(|word| word == parameter);
    if has("ssl") {
        report.leave(
            line.place,
            "this ends TLS, and snigate never decrypts, so it stays in HAProxy",
            BEHIND_HELP,
        );
        return None;
    }
    let mut parameters = words.iter().skip(1).map(String::as_str);
    while let Some(parameter) = parameters.next() {
        let is_known = is_among(parameter, BIND_FLAGS)
            || (is_among(parameter, BIND_VALUED) && parameters.next().is_some());
        if !is_known {
            let reason = format!("the import can't carry the parameter `{}`", keyword(parameter));
            report.block(
                line.place,
                reason,
                "bind to an address in its place, or remove it, and import again",
            );
            return None;
        }
    }
    if has("transparent") {
        let help = "for an address that moves between machines, set the sysctl `net.ipv4.ip_nonlocal_bind`";
        report.note(
            line.place,
            "`transparent` is not carried: snigate takes only connections to its own addresses",
            help,
        );
    }
    let read = |address| match Address::parse(address)? {
        Address::Local(endpoint) => Some(vec![Socket::Local(endpoint)]),
        Address::Ip(host, ports) => {
            port_range(ports?)?.map(|port| listen_address(host, port, !has("v6only"))).collect()
        }
    };
    let addresses = words.first().map_or("", String::as_str).split(',');
    let Some(sockets) = addresses.map(read).collect::<Option<Vec<Vec<_>>>>() else {
        let help = "write an IP address and a port, or a range of up to 1,024 ports, and import again";
        match &line.unset {
            Some(name) => report.block(
                line.place,
                format!("the environment variable `{}` has no value", keyword(name)),
                "set it as HAProxy has it, and import again",
            ),
            None => report.block(line.place, "snigate can't listen at this address", help),
        }
        return None;
    };
    report.carry(line.place);
    Some(sockets.concat().into_iter().map(|socket| (socket, has("accept-proxy"))).collect())
}
