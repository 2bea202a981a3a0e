//! Reads the `stream` part of an nginx configuration.

mod geo;
mod listen;
mod map;
mod server;
mod stream;
mod syntax;
mod upstream;
mod variables;

use self::stream::Stream;
use self::syntax::Directive;
use super::files::Fallible;
use super::proxy::{BEHIND_HELP, Listener};
use super::report::Report;
use super::source::{MISSING_FILE_HELP, Source};

/// The main context's directives, which are about the process.
const OF_THE_PROCESS: &str = "daemon debug_points env error_log events load_module lock_file master_process \
    pcre_jit pid quic_bpf ssl_engine ssl_object_cache_inheritable thread_pool timer_resolution user \
    worker_cpu_affinity worker_priority worker_processes worker_rlimit_core worker_rlimit_nofile \
    worker_shutdown_timeout working_directory";

/// A `server` with one of these is of `http`, where a fragment doesn't say.
const OF_HTTP: [&str; 7] =
    ["location", "root", "index", "rewrite", "add_header", "if", "client_max_body_size"];

pub fn read(source: &Source) -> Fallible<Vec<Listener>> {
    let report = &source.report;
    let top = syntax::parse(source)?;
    source.files.refuse_stray_part()?;
    let has = |name| top.iter().any(|directive| directive.name() == name);
    let is_fragment = !["stream", "http", "events"].into_iter().any(has);
    let mut inside = Vec::new();
    for directive in &top {
        match directive.name() {
            "stream" => {
                report.carry(directive.place);
                inside.extend(&directive.block);
            }
            name if OF_THE_PROCESS.split_whitespace().any(|known| known == name) => {}
            "http" | "mail" | "rtmp" => leave_block(directive, report),
            "server" if is_of_http(directive) => leave_block(directive, report),
            "include" if !is_fragment => leave_missing(directive, report),
            // A file that is put together from fragments may have a `stream` beside the contents of one.
            "server" | "map" | "upstream" | "geo" => inside.push(directive),
            _ if is_fragment => inside.push(directive),
            _ if directive.block.is_empty() && !directive.is_access() => {
                let reason = "the import doesn't know this directive; outside `stream`, it can't bear on its connections";
                report.leave(directive.place, reason, "keep it in nginx, if that goes on running");
            }
            _ => report.block_unknown(directive.place),
        }
    }
    let listeners = listen::listeners(&Stream::new(inside, is_fragment, source));
    if let Some(first) = listeners.first().filter(|_| is_fragment) {
        let reason =
            "this file is read as the inside of `stream {}`, so it inherits no `allow`, `deny` or timeout";
        report.note(
            first.place,
            reason,
            "if the main file sets any, import that, or the output of `nginx -T`",
        );
    }
    Ok(listeners)
}

fn is_of_http(server: &Directive) -> bool {
    let is_http =
        |it: &Directive| OF_HTTP.contains(&it.name()) || (it.name() == "return" && it.words.len() > 2);
    server.block.iter().any(is_http)
}

/// Reports a block of another module, by each of its servers.
fn leave_block(block: &Directive, report: &Report) {
    report.leave_all(block.places());
    let servers = block.block.iter().filter(|it| it.name() == "server");
    let places: Vec<_> = servers.map(|server| server.place).collect();
    let module = if block.name() == "server" { "http" } else { block.name() };
    for place in if places.is_empty() { vec![block.place] } else { places } {
        report.leave(
            place,
            format!("snigate doesn't serve what `{module} {{}}` does, so this stays in nginx"),
            BEHIND_HELP,
        );
    }
    block.flattened().into_iter().filter(|it| it.missing.is_some()).for_each(|it| leave_missing(it, report));
}

fn leave_missing(include: &Directive, report: &Report) {
    let cause = include.missing.as_deref().unwrap_or("it names no one file");
    let help = format!("nothing, unless it has `stream` servers. Then {MISSING_FILE_HELP}");
    report.leave(include.place, format!("this include, outside `stream`, is missing: {cause}"), help);
}
