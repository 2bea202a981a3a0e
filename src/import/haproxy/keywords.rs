//! Which of HAProxy's keywords the import knows, and what each bears on.

use super::sections::Section;
use super::syntax::Line;
use crate::import::report::{Report, keyword};

/// Those of a proxy that the import reads where it needs them.
const READ: &str = "acl balance bind default-server default_backend disabled enabled http-check http-request maxconn \
    mode redirect server server-template source stick stick-table tcp-check tcp-request timeout use-server use_backend";

/// Those of logs, queues, retries, keepalives and error pages.
const NO_BEARING: &str = "backlog bind-process capture clitcpka-cnt clitcpka-idle clitcpka-intvl declare description \
    email-alert error-log-format errorfile errorfiles errorloc errorloc302 errorloc303 external-check fullconn grace \
    guid hash-balance-factor hash-preserve-affinity hash-type http-error http-reuse id load-server-state-from-file log \
    log-format log-format-sd log-steps log-tag max-keep-alive-queue max-session-srv-conns retries retry-on \
    server-state-file-name srvtcpka-cnt srvtcpka-idle srvtcpka-intvl unique-id-format";

/// Those that work on HTTP messages, and do nothing in `mode tcp`.
const OF_HTTP: &str = "compression cookie dynamic-cookie-key force-persist http-after-response http-response \
    http-send-name-header ignore-persist monitor monitor-uri reqadd reqdel reqdeny reqidel reqideny reqirep reqrep \
    rspadd rspdel rspidel rspirep rsprep stats unique-id-header use-fcgi-app";

const OPTIONS_OF_HTTP: &str = "checkcache forwarded forwardfor originalto";

/// The options that are read where they are needed, or have no bearing.
const OPTIONS: &str = "abortonclose accept-invalid-http-request accept-invalid-http-response \
    accept-unsafe-violations-in-http-request accept-unsafe-violations-in-http-response allbackups clitcpka contstats \
    disable-h2-upgrade dontlog-normal dontlognull external-check forceclose h1-case-adjust-bogus-client \
    h1-case-adjust-bogus-server http-buffer-request http-ignore-probes http-keep-alive http-no-delay \
    http-pretend-keepalive http-restrict-req-hdr-names http-server-close http-tunnel http-use-htx \
    http-use-proxy-header httpchk httpclose httplog httpslog idle-close-on-response independent-streams ldap-check \
    log-health-checks log-separate-errors logasap mysql-check nolinger persist pgsql-check prefer-last-server redis-check \
    redispatch smtpchk socket-stats splice-auto splice-request splice-response srvtcpka ssl-hello-chk tcp-check \
    tcp-smart-accept tcp-smart-connect tcpka tcplog use-small-buffers";

/// Those of `global`, which are about the process.
const GLOBAL: &str = "busy-polling ca-base chroot close-spread-time cluster-secret cpu-map cpu-policy cpu-set crt-base \
    daemon debug description expose-deprecated-directives expose-experimental-directives external-check fd-hard-limit \
    gid grace group hard-stop-after insecure-fork-wanted insecure-setuid-wanted issuers-chain-path limited-quic \
    localpeer log log-send-hostname log-tag lua-load lua-load-per-thread lua-prepend-path master-worker \
    max-spread-checks maxcompcpuusage maxcomprate maxconn maxpipes maxsslconn maxsslrate maxzlibmem \
    mworker-max-reloads nbproc nbthread no-quic node noepoll nogetaddrinfo nopoll noreuseport nosplice pidfile \
    quiet server-state-base server-state-file set-dumpable setcap spread-checks stats strict-limits \
    thread-groups uid ulimit-n user zero-warning";

pub fn is_among(word: &str, list: &str) -> bool {
    list.split_whitespace().any(|known| known == word)
}

/// Reports each line of a proxy that the import can't carry, and says whether there is none that bears on traffic.
pub fn audit_proxy(section: &Section<'_>, report: &Report) -> bool {
    section.lines.iter().filter(|line| !audit_line(line, report)).count() == 0
}

/// Whether the line changes or answers HTTP messages.
pub fn works_on_http(line: &Line, section: &Section<'_>) -> bool {
    is_among(line.word(0), OF_HTTP)
        || (line.word(0) == "option"
            && is_among(line.word(1), OPTIONS_OF_HTTP)
            && section.option(line.word(1)).is_some())
}

/// The same for `global`, in which little can bear on traffic.
pub fn audit_global(section: &Section<'_>, report: &Report) -> bool {
    let mut is_whole = true;
    for line in section.own {
        match line.word(0) {
            "setenv" | "presetenv" => note_default(line, report),
            "default-path" if ["config", "current"].contains(&line.word(1)) => {}
            "unix-bind" if !line.words.iter().any(|word| word == "prefix") => {}
            name if is_among(name, GLOBAL)
                || ["tune.", "ssl-", "h1-", "h2-"].iter().any(|it| name.starts_with(it)) => {}
            "maxconnrate" | "maxsessrate" => report.leave(line.place, TOTAL_RATE, TOTAL_RATE_HELP),
            name if name.starts_with('.')
                || ["default-path", "unix-bind"].contains(&name)
                || is_among(name, READ) =>
            {
                report.block_unknown(line.place);
                is_whole = false;
            }
            _ => {
                let reason = "the import doesn't know this directive; in `global`, it routes no connection";
                report.leave(line.place, reason, "keep it in HAProxy, if that goes on running");
            }
        }
    }
    is_whole
}

const TOTAL_RATE: &str = "snigate has no limit on the rate of all clients together";
const TOTAL_RATE_HELP: &str = "write `maxConnections` or `maxRatePerClient` on the ingress";

fn audit_line(line: &Line, report: &Report) -> bool {
    let words = if line.word(0) == "no" { line.after(1) } else { &line.words };
    match Vec::from_iter(words.iter().take(3).map(String::as_str))[..] {
        [name, ..] if is_among(name, NO_BEARING) || is_among(name, OF_HTTP) => {}
        ["option", name, ..] if is_among(name, OPTIONS) || is_among(name, OPTIONS_OF_HTTP) => {}
        ["tcp-response", "inspect-delay", _] | ["tcp-response", "content", "accept" | "set-log-level"] => {}
        ["rate-limit", "sessions", _] => report.leave(line.place, TOTAL_RATE, TOTAL_RATE_HELP),
        _ if block_unset(line, report) => return false,
        ["mode", "tcp" | "http"]
        | ["tcp-request", "connection" | "session" | "content" | "inspect-delay", _] => {}
        [name, ..]
            if is_among(name, READ) && !["mode", "tcp-request"].contains(&name) && line.word(0) != "no" => {}
        _ => {
            report.block_unknown(line.place);
            return false;
        }
    }
    if is_among(line.word(0), READ) {
        note_default(line, report);
    }
    true
}

fn note_default(line: &Line, report: &Report) {
    if let Some(name) = &line.defaulted {
        let reason =
            format!("the environment variable `{}` isn't set, so its default is carried", keyword(name));
        report.note(line.place, reason, "if HAProxy runs with it, set it and import again");
    }
}

/// Reports a variable that the line needs and that has no value, and says whether there is one.
pub fn block_unset(line: &Line, report: &Report) -> bool {
    let Some(name) = &line.unset else { return false };
    let reason = format!("the environment variable `{}` has no value", keyword(name));
    report.block(line.place, reason, "set it as HAProxy has it, and import again");
    true
}

pub fn block_invalid<T>(line: &Line, report: &Report) -> Option<T> {
    if !block_unset(line, report) {
        let help = "check it with `haproxy -c`. If the file is a template, import what it is filled in to";
        report.block(line.place, "the import can't read this directive's arguments", help);
    }
    None
}
