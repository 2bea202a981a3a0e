//! The sockets of a frontend.

use super::keywords::{block_unset, is_among};
use super::sections::Section;
use super::servers::Address;
use super::syntax::Line;
use crate::import::proxy::{BEHIND_HELP, Socket, listen_address, port_range};
use crate::import::report::{Report, keyword};
use crate::import::source::Source;

const BIND_FLAGS: &str = "accept-proxy defer-accept tfo transparent v4v6 v6only";

/// The parameters of `bind` with a value that decide nothing of where a connection goes.
const BIND_VALUED: &str =
    "alpn backlog gid group guid-prefix id maxconn mode mss name nice process shards tcp-ut thread uid user";

/// Each with whether it demands a PROXY header. Those that aren't carried have been reported.
pub fn sockets(section: &Section<'_>, report: &Report) -> Vec<(Socket, bool)> {
    if binds(section).next().is_none() && section.kind() == "frontend" {
        report.leave(section.head.place, "this frontend has no `bind`", "nothing");
    }
    binds(section).flat_map(|(line, words)| read_bind(line, words, report).unwrap_or_default()).collect()
}

/// Tells `source` of all its sockets, also of those that stay in HAProxy.
pub fn record(section: &Section<'_>, source: &Source) {
    let sockets = binds(section).filter_map(|(_, words)| addresses(words)).flatten();
    sockets
        .take_while(|_| source.solver.spend(2000))
        .for_each(|socket| source.listens_at(&socket, section.head.place));
}

/// Each line with the words from its address on.
fn binds<'a>(section: &Section<'a>) -> impl Iterator<Item = (&'a Line, &'a [String])> {
    // Before version 1.7, an address could follow the section's name.
    let in_head =
        Some(section.head).filter(|head| head.word(2).contains(':')).map(|head| (head, head.after(2)));
    in_head.into_iter().chain(section.all(&["bind"]).map(|line| (line, line.after(1))))
}

fn addresses(words: &[String]) -> Option<Vec<Socket>> {
    let is_dual = !words.iter().any(|word| word == "v6only");
    let read = |address| match Address::parse(address)? {
        Address::Local(endpoint) => Some(vec![Socket::Local(endpoint)]),
        Address::Ip(host, ports) => {
            port_range(ports?)?.map(|port| listen_address(host, port, is_dual)).collect()
        }
    };
    Some(words.first()?.split(',').map(read).collect::<Option<Vec<_>>>()?.concat())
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
    if has("maxconn") {
        let help = "write `maxConnections` on the ingress, for all its addresses together";
        report.note(line.place, "`maxconn` is not carried: snigate has no limit for one address", help);
    }
    let Some(sockets) = addresses(words) else {
        if !block_unset(line, report) {
            let help = "write an IP address and a port, or a range of up to 1,024 ports, and import again";
            report.block(line.place, "snigate can't listen at this address", help);
        }
        return None;
    };
    report.carry(line.place);
    Some(sockets.into_iter().map(|socket| (socket, has("accept-proxy"))).collect())
}
