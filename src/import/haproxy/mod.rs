//! Reads a configuration of HAProxy.

mod acl;
mod backend;
mod binds;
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
use self::keywords::audit_global;
use self::sections::{Config, Section};
use super::files::Fallible;
use super::proxy::{BEHIND_HELP, Listener};
use super::source::Source;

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
        binds::record(section, source);
        if !source.solver.is_exhausted() {
            listeners.extend(read_frontend(section, &config));
        }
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
        for (socket, accepts_proxy) in binds::sockets(section, report) {
            if config.source.solver.is_exhausted() {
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
        let reason = format!(
            "this HTTP server stays in the old proxy because of {}: {reason}",
            report.describe(place)
        );
        report.leave(section.head.place, reason, BEHIND_HELP);
        listeners.clear();
    }
    if listeners.is_empty() {
        report.leave_all(section.places());
    }
    listeners
}
