//! The `server` lines of a backend, with what `default-server` gives them.

use foldhash::HashMap;

use super::keywords::{block_invalid, is_among};
use super::sections::{Config, Section};
use super::syntax::Line;
use crate::import::proxy::{Dns, unix_endpoint};
use crate::import::report::{Place, keyword};
use crate::model::parse_nameserver;

/// The parameters that stand alone. Each can be turned off with `no-`.
const FLAGS: &str = "agent-check allow-0rtt backup check check-reuse-pool check-send-proxy check-ssl disabled enabled \
    force-sslv3 force-tlsv10 force-tlsv11 force-tlsv12 force-tlsv13 non-stick send-proxy send-proxy-v2 \
    send-proxy-v2-ssl send-proxy-v2-ssl-cn ssl ssl-reuse sslv3 stick tfo tls-tickets tlsv10 tlsv11 tlsv12 tlsv13";

/// The parameters with a value that are read where they are needed, or have no bearing.
const VALUED: &str = "addr agent-addr agent-inter agent-port agent-send alpn ca-file check-alpn check-proto check-sni \
    ciphers ciphersuites cookie crl-file crt downinter error-limit fall fastinter guid hash-key id init-addr init-state \
    inter log-proto max-reuse maxconn maxqueue minconn npn observe on-error on-marked-down on-marked-up pool-low-conn \
    pool-max-conn pool-purge-delay port proto proxy-v2-options resolve-net resolve-opts resolve-prefer resolvers rise \
    slowstart sni source ssl-max-ver ssl-min-ver tcp-ut track usesrc verify verifyhost weight ws";

pub struct ServerLine<'a> {
    pub line: &'a Line,
    pub address: &'a str,
    /// A flag's value is empty.
    parameters: HashMap<&'a str, &'a str>,
}

impl<'a> ServerLine<'a> {
    pub fn name(&self) -> &'a str {
        self.line.word(1)
    }

    pub fn has(&self, parameter: &str) -> bool {
        self.parameters.contains_key(parameter)
    }

    pub fn value(&self, parameter: &str) -> Option<&'a str> {
        self.parameters.get(parameter).copied()
    }
}

/// `None` if a line can't be read, which has then been reported.
pub fn read_servers<'a>(section: &Section<'a>, config: &Config<'_>) -> Option<Vec<ServerLine<'a>>> {
    let report = &config.source.report;
    let mut defaults = HashMap::default();
    let mut servers = Vec::new();
    let mut is_whole = true;
    for &line in &section.lines {
        let skipped = match line.word(0) {
            "default-server" => 1,
            "server" => 3,
            "server-template" => 4,
            _ => continue,
        };
        report.carry(line.place);
        let mut parameters = defaults.clone();
        let mut words = line.after(skipped).iter().map(String::as_str);
        while let Some(word) = words.next() {
            match word.strip_prefix("no-") {
                Some(flag) if flag.starts_with("send-proxy") => {
                    parameters.retain(|name: &&str, _| !name.starts_with("send-proxy"))
                }
                Some(flag) if is_among(flag, FLAGS) => parameters.retain(|name, _| *name != flag),
                _ if word == "enabled" => parameters.retain(|name, _| *name != "disabled"),
                _ if is_among(word, FLAGS) => parameters.extend([(word, "")]),
                _ if is_among(word, VALUED)
                    && let Some(value) = words.next() =>
                {
                    parameters.extend([(word, value)])
                }
                _ => {
                    let reason =
                        format!("the import doesn't know this server's parameter `{}`", keyword(word));
                    report.block(line.place, reason, "remove it, and import again");
                    is_whole = false;
                    break;
                }
            }
        }
        match skipped {
            1 => defaults = parameters,
            _ => servers.push(ServerLine { line, address: line.word(skipped - 1), parameters }),
        }
    }
    is_whole.then_some(servers)
}

/// An address as `bind` and `server` take it.
pub enum Address<'a> {
    /// A host, which may be empty, and what follows its colon.
    Ip(&'a str, Option<&'a str>),
    /// `unix:/path` or `abns@name`.
    Local(String),
}

impl<'a> Address<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (family, rest) = text.split_once('@').filter(|_| !text.starts_with('/')).unwrap_or(("", text));
        match family {
            "abns" | "abnsz" => Some(Self::Local(format!("abns@{rest}"))),
            "" | "unix" | "uxst" if rest.starts_with('/') => unix_endpoint(rest).map(Self::Local),
            "" | "ip" | "ipv4" | "ipv6" | "tcp" | "tcp4" | "tcp6" => {
                // The last colon comes before the port even in an IPv6 address without brackets.
                let split = rest.rsplit_once(':').filter(|_| !rest.ends_with(']'));
                let (host, port) =
                    split.map_or((rest, None), |(host, port)| (host, Some(port).filter(|it| !it.is_empty())));
                Some(Self::Ip(
                    if ["", "*"].contains(&host) && family.ends_with('6') { "::" } else { host },
                    port,
                ))
            }
            _ => None,
        }
    }
}

/// The nameservers of a `resolvers` section. `None` if they can't be had, which has then been reported.
pub fn read_resolvers(config: &Config<'_>, name: &str, place: Place) -> Option<Dns> {
    let report = &config.source.report;
    let Some(section) = config.section("resolvers", name) else {
        // HAProxy makes this one from /etc/resolv.conf.
        if name != "default" {
            report.block(
                place,
                "the `resolvers` that this names aren't in the file",
                "add them, and import again",
            );
        }
        return (name == "default").then(Dns::default);
    };
    report.carry(section.head.place);
    let mut dns = Dns::default();
    for line in section.own {
        match line.word(0) {
            "nameserver" => {
                let address = line.word(2).rsplit('@').next().unwrap_or_default();
                dns.nameservers.push(parse_nameserver(address).ok().or_else(|| block_invalid(line, report))?);
                report.carry(line.place);
            }
            "parse-resolv-conf" => report.carry(line.place),
            "accepted_payload_size" | "hold" | "resolution_pool_size" | "resolve_retries" | "timeout" => {}
            _ => {
                report.block_unknown(line.place);
                return None;
            }
        }
    }
    Some(dns)
}
