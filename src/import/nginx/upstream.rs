//! An `upstream` block.

use super::stream::{block_invalid, is_known};
use super::syntax::Directive;
use crate::import::proxy::{Backend, Dialling, Server, endpoint, split_port, unix_endpoint};
use crate::import::report::{Report, keyword};
use crate::model::{Balance, Role, parse_port};

/// `dialling` is the server's. Only names that nginx looks up while it runs use its resolver.
/// `None` if something in it can't be carried, which has then been reported.
pub fn read_upstream(upstream: &Directive, dialling: &Dialling, report: &Report) -> Option<Backend> {
    let mut backend =
        Backend { name: Some(upstream.argument(0).into()), ..Backend::new(upstream.place, Vec::new()) };
    let has_one_server = upstream.block.iter().filter(|it| it.name() == "server").count() == 1;
    let mut is_whole = true;
    report.carry(upstream.place);
    for directive in &upstream.block {
        match (directive.name(), directive.argument(0)) {
            ("server", _) => match read_server(directive, dialling, report) {
                Some(server) => backend.servers.push(server),
                None => is_whole = false,
            },
            ("least_conn" | "least_time", _) | ("random", "two") => {
                backend.balance = Balance::LeastConnections
            }
            ("random", _) => {}
            ("hash", "$remote_addr" | "$binary_remote_addr") => backend.balance = Balance::SourceHash,
            ("hash", _) if has_one_server => continue,
            ("hash", _) => {
                let reason = "snigate keeps a client with a server only by the client's address";
                report.block(
                    directive.place,
                    reason,
                    "hash `$remote_addr`, or remove the line, and import again",
                );
                is_whole = false;
            }
            ("zone" | "resolver_timeout", _) => continue,
            ("resolver", _) => {
                let help = "write `nameservers` in the backend, if the system's don't serve";
                report.leave(
                    directive.place,
                    "this upstream's names are looked up as the server's are",
                    help,
                );
            }
            _ => {
                if is_known(directive, report) {
                    report.block_unknown(directive.place);
                }
                is_whole = false;
            }
        }
        report.carry(directive.place);
    }
    is_whole.then_some(backend)
}

/// `host:port` or `unix:/path` as an endpoint.
pub fn parse_address(address: &str) -> Option<String> {
    if let Some(path) = address.strip_prefix("unix:") {
        return unix_endpoint(path);
    }
    let (host, port) = split_port(address);
    endpoint(host, parse_port(port?).ok()?)
}

fn read_server(directive: &Directive, dialling: &Dialling, report: &Report) -> Option<Server> {
    let address = parse_address(directive.argument(0)).or_else(|| block_invalid(directive, report))?;
    let mut server = Server::new(address, Dialling { dns: Default::default(), ..dialling.clone() });
    for parameter in &directive.arguments()[1..] {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        match name {
            "weight" => {
                server.weight = parse_port(value).ok().or_else(|| block_invalid(directive, report))?.into()
            }
            "backup" if server.role == Role::Primary => server.role = Role::Standby,
            "down" => server.role = Role::Drained,
            "resolve" => server.dialling.dns = dialling.dns.clone(),
            // snigate rests a server after one failed connect, until another succeeds.
            "backup" | "max_fails" | "fail_timeout" | "slow_start" => {}
            "max_conns" if value == "0" => {}
            "max_conns" => {
                let help = "write `maxConnections` in the rule's action, for all its servers together";
                report.note(
                    directive.place,
                    "`max_conns` is not carried: snigate has no limit for one server",
                    help,
                );
            }
            _ => {
                let reason = format!("the import doesn't know this server's parameter `{}`", keyword(name));
                report.block(directive.place, reason, "remove it, and import again");
                return None;
            }
        }
    }
    Some(server)
}
