//! A server's health check.

use std::time::Duration;

use super::keywords::block_invalid;
use super::sections::Section;
use super::servers::ServerLine;
use super::syntax::{Line, parse_time};
use crate::import::proxy::Check;
use crate::import::report::{Place, Report};
use crate::model::CheckProtocol;

/// The options that choose a kind of check. The last of them in a section holds.
const KINDS: [&str; 9] = [
    "httpchk",
    "ssl-hello-chk",
    "tcp-check",
    "external-check",
    "ldap-check",
    "mysql-check",
    "pgsql-check",
    "redis-check",
    "smtpchk",
];

const MAX_THRESHOLD: u32 = 1000;

/// A check that snigate can't make, and where it is written.
struct Unsupported(Place);

/// The inner `None` is a server without a check. The outer says that it can't be carried, which has been reported.
/// `has_rivals` says whether a check can send a connection to another server.
pub fn read_check(
    server: &ServerLine<'_>,
    section: &Section<'_>,
    has_rivals: bool,
    report: &Report,
) -> Option<Option<Check>> {
    let place = server.line.place;
    if !server.has("check") && !server.has("track") && !server.has("agent-check") {
        return Some(None);
    }
    let mut check = read_timing(server, section).or_else(|| block_invalid(server.line, report))?;
    if check.rise.max(check.fall) > MAX_THRESHOLD {
        let reason =
            "snigate counts at most 1,000 results of a check in a row, and takes that for `rise` or `fall`";
        report.note(place, reason, "lengthen the check's `interval`, if the time matters");
        [check.rise, check.fall] = [check.rise, check.fall].map(|count| count.min(MAX_THRESHOLD));
    }
    let kind = section
        .all(&["option"])
        .rfind(|line| KINDS.contains(&line.word(1)) && section.option(line.word(1)).is_some());
    let read = match kind {
        _ if ["track", "agent-check", "addr"].iter().any(|it| server.has(it)) => Err(Unsupported(place)),
        Some(option) => read_kind(option, section, &mut check, report),
        None => Ok(()),
    };
    match read {
        Ok(()) => Some(Some(check)),
        Err(Unsupported(place)) if has_rivals => {
            let help = "serve a path that answers 200 to 399 only when all is well, check that with `option httpchk`, and import again";
            report.block(place, "snigate can't make this check, which decides between servers", help);
            None
        }
        Err(Unsupported(place)) => {
            let reason = "snigate can't make this check. With no other server to choose, it is dropped";
            report.leave(place, reason, "write a `healthCheck` of another kind, if you want one");
            Some(None)
        }
    }
}

fn read_timing(server: &ServerLine<'_>, section: &Section<'_>) -> Option<Check> {
    let port = server.value("port").map(str::parse).transpose().ok()?;
    let interval = server.value("inter").map_or(Some(Duration::from_secs(2)), parse_time)?;
    let timeout =
        section.last(&["timeout", "check"]).map_or(Some(interval), |line| parse_time(line.word(2)))?;
    Some(Check {
        protocol: if server.has("check-ssl") { CheckProtocol::Tls } else { CheckProtocol::Tcp },
        port,
        path: None,
        expect: None,
        server_name: server.value("check-sni").filter(|_| server.has("check-ssl")).map(str::to_owned),
        interval: interval.max(Duration::from_millis(50)),
        timeout: Some(timeout).filter(|timeout| !timeout.is_zero()),
        rise: server.value("rise").map_or(Ok(2), str::parse).ok()?,
        fall: server.value("fall").map_or(Ok(3), str::parse).ok()?,
        sends_proxy_header: port.is_none() || server.has("check-send-proxy"),
    })
}

fn read_kind(
    option: &Line,
    section: &Section<'_>,
    check: &mut Check,
    report: &Report,
) -> Result<(), Unsupported> {
    report.carry(option.place);
    match option.word(1) {
        "ssl-hello-chk" => check.protocol = CheckProtocol::Tls,
        "tcp-check" => {
            let steps: Vec<_> =
                section.all(&["tcp-check"]).filter(|line| line.word(1) != "comment").collect();
            for (at, step) in steps.iter().enumerate() {
                (at == 0 && step.word(1) == "connect").then_some(()).ok_or(Unsupported(step.place))?;
                read_connect(step, check).ok_or(Unsupported(step.place))?;
                report.carry(step.place);
            }
        }
        "httpchk" => {
            read_request(option.after(2), check).ok_or(Unsupported(option.place))?;
            for step in section.all(&["http-check"]) {
                read_http_step(step, check, report).ok_or(Unsupported(step.place))?;
                report.carry(step.place);
            }
            check.path.iter().all(|path| !has_secret(path)).then_some(()).ok_or(Unsupported(option.place))?;
            let is_tls = check.protocol == CheckProtocol::Tls;
            check.protocol = if is_tls { CheckProtocol::Https } else { CheckProtocol::Http };
        }
        "external-check" => return Err(Unsupported(option.place)),
        _ => {
            let help = "if the server can accept connections while it doesn't work, check an HTTP port of it instead";
            report.leave(
                option.place,
                "snigate doesn't speak this protocol, so its check only connects",
                help,
            );
        }
    }
    Ok(())
}

/// The words of `option httpchk`: a path, or a method, a path, and perhaps a version with headers.
fn read_request(words: &[String], check: &mut Check) -> Option<()> {
    let (method, path, rest) = match words {
        [] => return Some(()),
        [path] => ("GET", path, String::new()),
        [method, path, rest @ ..] => (&**method, path, rest.join(" ")),
    };
    check.path = Some(path.clone()).filter(|path| path.starts_with('/') && is_like_get(method));
    check.path.as_ref()?;
    for header in rest.lines().skip(1).filter(|header| !header.trim().is_empty()) {
        let (name, value) = header.split_once(':')?;
        read_header(name, value.trim(), check)?;
    }
    Some(())
}

fn read_http_step(step: &Line, check: &mut Check, report: &Report) -> Option<()> {
    let words: Vec<_> = step.after(1).iter().map(String::as_str).collect();
    match words[..] {
        ["comment" | "send-state", ..] => {}
        ["connect", ..] => read_connect(step, check)?,
        ["send", ..] => {
            let mut words = words[1..].iter().copied();
            while let Some(word) = words.next() {
                match (word, words.next()?) {
                    ("meth", method) if is_like_get(method) => {}
                    ("ver" | "comment", _) => {}
                    ("uri", path)
                        if path.starts_with('/') && check.path.as_ref().is_none_or(|it| it == path) =>
                    {
                        check.path = Some(path.to_owned())
                    }
                    ("hdr", name) => read_header(name, words.next()?, check)?,
                    _ => return None,
                }
            }
        }
        ["expect", "string", text] if check.expect.is_none() => check.expect = Some(text.to_owned()),
        ["expect", "status", codes] if codes.split([',', '-']).all(|code| code.starts_with(['2', '3'])) => {
            let reason = "snigate's check passes on any status from 200 to 399";
            report.note(step.place, reason, "make sure that a server which isn't well gives none of those");
        }
        [
            "expect",
            "rstatus",
            "^2" | "^2.." | "(2|3)[0-9][0-9]" | "^[23]" | "^(2|3)" | "2.." | "^2[0-9][0-9]",
        ] => {}
        _ => return None,
    }
    Some(())
}

fn read_connect(step: &Line, check: &mut Check) -> Option<()> {
    let mut words = step.after(2).iter().map(String::as_str);
    // Without `default`, a connect leaves the server's settings aside.
    if step.word(2) != "default" {
        check.protocol = CheckProtocol::Tcp;
        check.sends_proxy_header = false;
    }
    while let Some(word) = words.next() {
        match word {
            "default" | "linger" => {}
            "ssl" => check.protocol = CheckProtocol::Tls,
            "send-proxy" => check.sends_proxy_header = true,
            "port" => check.port = Some(words.next()?.parse().ok()?),
            "sni" => check.server_name = Some(words.next()?.to_owned()),
            "alpn" | "comment" => drop(words.next()),
            _ => return None,
        }
    }
    Some(())
}

/// Any other header than these may be what lets the check in.
fn read_header(name: &str, value: &str, check: &mut Check) -> Option<()> {
    match &*name.to_ascii_lowercase() {
        "host" => check.server_name = value.split(':').next().map(str::to_owned),
        "accept" | "connection" | "user-agent" => {}
        _ => return None,
    }
    Some(())
}

/// A query may have a token, which must not be printed. Its name or its length gives it away.
fn has_secret(path: &str) -> bool {
    let query = path.split_once('?').map_or(String::new(), |(_, query)| query.to_ascii_lowercase());
    ["auth", "code", "key", "pass", "pw", "secret", "sig", "token"].iter().any(|word| query.contains(word))
        || query.split('&').any(|pair| pair.rsplit('=').next().is_some_and(|value| value.len() > 8))
}

fn is_like_get(method: &str) -> bool {
    ["GET", "HEAD", "OPTIONS"].contains(&method)
}
