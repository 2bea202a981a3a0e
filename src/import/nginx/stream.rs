//! The contents of `stream {}`, and the settings that its servers inherit.

use std::time::Duration;

use foldhash::HashMap;

use super::syntax::Directive;
use crate::import::logic::{Key, Table};
use crate::import::report::Report;
use crate::import::source::{MISSING_FILE_HELP, Source};

/// Those that the import reads where it needs them, in a server or above it.
const READ: &str = "allow deny limit_conn limit_conn_dry_run limit_conn_zone listen pass preread_timeout proxy_bind \
    proxy_connect_timeout proxy_download_rate proxy_next_upstream proxy_pass proxy_protocol proxy_ssl proxy_timeout \
    proxy_upload_rate resolver return server_name set set_real_ip_from ssl_preread";

/// Those of logs, buffers and timing, and those that matter only to UDP or to a server that handles TLS itself.
const NO_BEARING: &str = "access_log error_log limit_conn_log_level log_format open_log_file_cache preread_buffer_size \
    proxy_buffer_size proxy_downstream_buffer proxy_half_close proxy_next_upstream_timeout proxy_next_upstream_tries \
    proxy_protocol_timeout proxy_requests proxy_responses proxy_socket_keepalive proxy_socket_rcvbuf \
    proxy_socket_sndbuf proxy_upstream_buffer resolver_timeout tcp_nodelay";

/// The same by their starts. The last two are of modules that count traffic.
const NO_BEARING_STARTS: [&str; 7] = [
    "ssl_",
    "proxy_ssl_",
    "map_hash_",
    "variables_hash_",
    "server_names_hash_",
    "accounting",
    "server_traffic_status",
];

/// Those that only define variables. One that a connection's way depends on is reported where it is used.
const OF_VARIABLES: [&str; 6] =
    ["split_clients", "geoip2", "geoip_country", "geoip_city", "geoip_org", "js_set"];

pub struct Stream<'a> {
    pub source: &'a Source,
    pub servers: Vec<&'a Directive>,
    /// The `map` or `geo` of each variable, by its name in lower case.
    pub variables: HashMap<String, &'a Directive>,
    pub upstreams: Vec<&'a Directive>,
    /// In the same order.
    pub upstream_names: Table,
    /// By name, without the blocks above.
    settings: HashMap<&'a str, Vec<&'a Directive>>,
    /// The `allow` and `deny` directives, in order.
    access: Vec<&'a Directive>,
    /// Whether it has a directive that may bear on any server, and that isn't understood.
    pub is_unknown: bool,
    pub is_fragment: bool,
}

impl<'a> Stream<'a> {
    pub fn new(directives: Vec<&'a Directive>, is_fragment: bool, source: &'a Source) -> Self {
        let (upstreams, directives): (Vec<_>, Vec<_>) =
            directives.into_iter().partition(|it| it.name() == "upstream");
        let names = upstreams.iter().map(|upstream| (Key::exact(upstream.argument(0)), upstream.place));
        let mut stream = Self {
            source,
            servers: Vec::new(),
            variables: HashMap::default(),
            upstream_names: Table::new(names.collect(), true),
            upstreams,
            settings: HashMap::default(),
            access: Vec::new(),
            is_unknown: false,
            is_fragment,
        };
        for directive in directives {
            match directive.name() {
                "server" => stream.servers.push(directive),
                "map" | "geo" => {
                    let name =
                        directive.words.last().map(|word| word.trim_start_matches('$').to_ascii_lowercase());
                    stream.variables.extend(name.map(|name| (name, directive)));
                }
                "allow" | "deny" => stream.access.push(directive),
                name if OF_VARIABLES.contains(&name) => {
                    source.report.leave_all(directive.places());
                    source.report.leave(
                        directive.place,
                        "snigate has no such variables",
                        "nothing, if only logs use them",
                    );
                }
                // These belong in a server.
                "listen" | "proxy_pass" | "return" | "pass" | "set" => {
                    source.report.block(
                        directive.place,
                        "this directive stands outside a `server`",
                        "import the file that includes this one",
                    );
                    stream.is_unknown = true;
                }
                name => {
                    stream.is_unknown |= !is_known(directive, &source.report);
                    stream.settings.entry(name).or_default().push(directive);
                }
            }
        }
        stream
    }

    /// The directives of this name that hold for a server: its own, or if it has none, those of `stream`.
    pub fn all(&self, server: &'a Directive, name: &str) -> Vec<&'a Directive> {
        let own: Vec<_> = server.block.iter().filter(|directive| directive.name() == name).collect();
        if own.is_empty() { self.settings.get(name).cloned().unwrap_or_default() } else { own }
    }

    /// The same for `allow` and `deny` together.
    pub fn access_of(&self, server: &'a Directive) -> Vec<&'a Directive> {
        let own: Vec<_> = server.block.iter().filter(|it| it.is_access()).collect();
        self.source.solver.spend(10 * own.len().max(self.access.len()));
        if own.is_empty() { self.access.clone() } else { own }
    }

    /// The one of this name that holds for a server, which counts as carried.
    pub fn setting(&self, server: &'a Directive, name: &str) -> Option<&'a Directive> {
        self.all(server, name).pop().inspect(|directive| self.source.report.carry(directive.place))
    }

    pub fn is_on(&self, server: &'a Directive, name: &str) -> bool {
        self.setting(server, name).is_some_and(|flag| !flag.argument(0).eq_ignore_ascii_case("off"))
    }

    /// `None` if it can't be read, which has then been reported.
    pub fn timeout(&self, server: &'a Directive, name: &str, default: u64) -> Option<Duration> {
        let Some(directive) = self.setting(server, name) else { return Some(Duration::from_secs(default)) };
        let time =
            parse_time(directive.argument(0)).filter(|time| !time.is_zero() && directive.words.len() == 2);
        time.or_else(|| block_invalid(directive, &self.source.report))
    }
}

/// Reports it if it isn't.
pub fn is_known(directive: &Directive, report: &Report) -> bool {
    let name = directive.name();
    if let Some(cause) = &directive.missing {
        report.block(directive.place, format!("this include is missing: {cause}"), MISSING_FILE_HELP);
        return false;
    }
    let is_known = READ.split_whitespace().chain(NO_BEARING.split_whitespace()).any(|known| known == name)
        || NO_BEARING_STARTS.iter().any(|start| name.starts_with(start));
    // Without its `;`, a directive takes in the next, which may be a guard.
    let has_swallowed = directive.arguments().iter().any(|word| ["allow", "deny"].contains(&word.as_str()));
    match (is_known, has_swallowed && !["proxy_pass", "set", "server_name"].contains(&name)) {
        (true, false) => return true,
        (true, true) => drop(block_invalid::<()>(directive, report)),
        (false, _) => report.block_unknown(directive.place),
    }
    false
}

pub fn block_invalid<T>(directive: &Directive, report: &Report) -> Option<T> {
    let help = "check it with `nginx -t`, and look for a missing `;`. If the file is a template, import what it is filled in to";
    report.block(directive.place, "the import can't read this directive's arguments", help);
    None
}

/// A time such as `90`, `500ms` or `1h 30m`.
fn parse_time(text: &str) -> Option<Duration> {
    let mut rest = text.trim();
    let mut millis = 0_u64;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        let (unit, after) =
            after.split_at(after.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(after.len()));
        let unit = match unit {
            "ms" => 1,
            "" | "s" => 1000,
            "m" => 60_000,
            "h" => 3_600_000,
            "d" => 86_400_000,
            "w" => 7 * 86_400_000,
            "M" => 30 * 86_400_000,
            "y" => 365 * 86_400_000,
            _ => return None,
        };
        millis = millis.checked_add(number.parse::<u64>().ok()?.checked_mul(unit)?)?;
        rest = after.trim_start();
    }
    Some(Duration::from_millis(millis))
}
