//! Random files for nginx. A server's target is a tree of maps, whose leaves are backends.

use std::collections::BTreeSet;

use super::case::Case;
use super::proxy::Proxy;
use super::random::{DOMAINS, Dice, HOSTS, NETWORKS, SHORT_WAIT, play_seeds};

#[test]
#[ignore = "needs nginx with its stream module, and a network namespace"]
fn random_files() {
    play_seeds(generate);
}

const NAME: &str = "$ssl_preread_server_name";

fn generate(mut dice: Dice) -> Case {
    let ignores_case = dice.chance(0.4);
    let has_silence = dice.chance(0.2);
    let mut file = File {
        dice,
        ignores_case,
        blocks: String::new(),
        included: String::new(),
        listeners: Vec::new(),
        sends_header: false,
        leaves: Vec::new(),
    };
    let timeout = if has_silence { format!("preread_timeout {SHORT_WAIT};\n") } else { String::new() };
    let access = if file.dice.chance(0.15) { file.access() } else { String::new() };
    file.server();
    match file.dice.roll(0..=5) {
        0 => file.server(),
        1 => file.plain_server(),
        _ => {}
    }
    let File { blocks, included, .. } = file;
    let text = format!(
        "events {{ worker_connections 1024; }}\nstream {{\nmap_hash_bucket_size 128;\n{timeout}{access}{blocks}}}\n{included}"
    );
    Case::new(Proxy::Nginx, &text).mixed_case(ignores_case).silence(has_silence)
}

struct File {
    dice: Dice,
    ignores_case: bool,
    /// The inside of `stream`.
    blocks: String,
    included: String,
    /// The listeners of the server that is being written.
    listeners: Vec<String>,
    /// Whether that server sends a PROXY header.
    sends_header: bool,
    /// That server's backends so far.
    leaves: Vec<String>,
}

impl File {
    fn server(&mut self) {
        let count = if self.dice.chance(0.25) { 2 } else { 1 };
        self.listeners = (0..count).map(|_| self.dice.label("l")).collect();
        self.sends_header = self.dice.chance(0.3);
        self.leaves.clear();
        let mut body = String::new();
        let is_proxied = self.dice.chance(0.15);
        for listener in &self.listeners {
            body += &match is_proxied {
                true => format!("  listen <proxied {listener}> proxy_protocol;\n"),
                false => format!("  listen <tls {listener}>;\n"),
            };
        }
        if is_proxied {
            body += "  set_real_ip_from 127.210.0.0/24;\n";
        }
        if self.sends_header {
            body += "  proxy_protocol on;\n";
        }
        if self.dice.chance(0.2) {
            body += &self.access();
        }
        let target = match self.dice.roll(0..=9) {
            0 | 1 => self.condition(Self::name_map),
            2 => self.pair_map(),
            _ => self.name_map(),
        };
        self.blocks += &format!("server {{\n{body}  ssl_preread on;\n  proxy_pass {target};\n}}\n");
    }

    fn plain_server(&mut self) {
        self.sends_header = self.dice.chance(0.3);
        let header = if self.sends_header { "  proxy_protocol on;\n" } else { "" };
        let listener = self.dice.label("l");
        let access = if self.dice.chance(0.4) { self.access() } else { String::new() };
        let backend = self.backend();
        let pass = match self.dice.chance(0.3) {
            true => format!("set ${listener} {backend};\n  proxy_pass ${listener}"),
            false => format!("proxy_pass {backend}"),
        };
        self.blocks += &format!("server {{\n  listen <tcp {listener}>;\n{header}{access}  {pass};\n}}\n");
    }

    fn access(&mut self) -> String {
        let mut lines = String::new();
        for network in self.dice.several(&NETWORKS, 1..=3) {
            lines += &format!("  {} {network};\n", self.dice.pick(&["allow", "allow", "deny"]));
        }
        let end = if lines.contains("allow") { self.dice.maybe(0.8, "  deny all;\n") } else { "" };
        lines + end
    }

    /// Writes a map, and gives its variable.
    fn map(&mut self, source: &str, entries: &str) -> String {
        let variable = self.dice.label("$v");
        self.blocks += &format!("map {source} {variable} {{\n{entries}}}\n");
        variable
    }

    fn name_map(&mut self) -> String {
        self.name_map_to(|file| match file.dice.roll(0..=19) {
            0 | 1 => file.condition(Self::leaf),
            2 => file.name_map_to(Self::leaf),
            _ => file.leaf(),
        })
    }

    fn name_map_to(&mut self, value: fn(&mut Self) -> String) -> String {
        let has_wildcards = self.dice.chance(0.6);
        let mut taken = BTreeSet::new();
        let mut lines = Vec::new();
        for _ in 0..self.dice.roll(2..=6) {
            let key = self.name_key(has_wildcards);
            // nginx refuses a key twice, and `.d` counts as both `d` and `*.d`.
            let claims =
                key.strip_prefix('.').map_or(vec![key.clone()], |bare| vec![bare.into(), format!("*{key}")]);
            if claims.iter().all(|claim| !taken.contains(claim)) {
                taken.extend(claims);
                lines.push(format!("  {key} {};\n", value(self)));
            }
        }
        if self.dice.chance(0.7) {
            let at = self.dice.roll(0..=lines.len());
            lines.insert(at, format!("  default {};\n", value(self)));
        }
        if self.dice.chance(0.25) {
            // A glob's files are read in the order of their names, whatever the order in which they were made.
            let folder = self.dice.label("lists");
            for name in ["b", "a"] {
                let at = self.dice.roll(lines.len() / 2..=lines.len());
                self.included += &format!("=== {folder}/{name}.map\n{}", lines.split_off(at).concat());
            }
            lines.push(format!("  include {}{folder}/*.map;\n", self.dice.maybe(0.5, "<dir>/")));
        }
        self.map(NAME, &format!("{}{}", if has_wildcards { "  hostnames;\n" } else { "" }, lines.concat()))
    }

    fn name_key(&mut self, has_wildcards: bool) -> String {
        match self.dice.roll(0..=11) {
            0..=2 if has_wildcards => format!("{}.{}", self.dice.pick(&["*", ""]), self.dice.pick(&DOMAINS)),
            3 if has_wildcards => {
                self.dice.pick(&["www.*", "www.example.*", "example.*", "a.example.*"]).into()
            }
            4..=6 => {
                let operator = if self.ignores_case { "~*" } else { self.dice.pick(&["~", "~*"]) };
                let quote = self.dice.pick(&["", "", "\"", "'"]);
                format!("{quote}{operator}{}{quote}", self.dice.pattern())
            }
            7 if self.dice.chance(0.5) => r#""""#.into(),
            _ => self.dice.pick(&HOSTS).into(),
        }
    }

    /// Chooses by something other than the name between a backend and a value of `main`.
    fn condition(&mut self, main: fn(&mut Self) -> String) -> String {
        let main = main(self);
        let other = self.leaf();
        let (source, entries) = match self.dice.roll(0..=5) {
            0 => ("$ssl_preread_protocol".into(), format!("  \"\" {other};\n  default {main};\n")),
            1 => {
                let key = self.dice.pick(&[r"~\bh2\b", r"~\bacme-tls/1\b"]);
                ("$ssl_preread_alpn_protocols".into(), format!("  {key} {other};\n  default {main};\n"))
            }
            2 if self.listeners.len() > 1 => (
                "$server_port".into(),
                format!("  <port {}> {other};\n  default {main};\n", self.listeners[1]),
            ),
            3 => {
                let key = self.dice.pick(&["127.200.1.5", "127.201.0.9"]);
                ("$remote_addr".into(), format!("  {key} {other};\n  default {main};\n"))
            }
            _ => (self.geo(), format!("  1 {main};\n  {} {other};\n", self.dice.pick(&["0", "default"]))),
        };
        self.map(&source, &entries)
    }

    /// A variable that is 1 for some clients and 0 for the rest. The longest prefix wins, whatever the order.
    fn geo(&mut self) -> String {
        let variable = self.dice.label("$g");
        let mut entries = String::new();
        for (network, value) in self.dice.several(&NETWORKS, 1..=3).into_iter().zip([1, 0, 1]) {
            entries += &format!("  {network} {value};\n");
        }
        self.blocks += &format!("geo {variable} {{\n  default 0;\n{entries}}}\n");
        variable
    }

    /// A map on the name and one more variable together.
    fn pair_map(&mut self) -> String {
        let (second, values) = match &self.listeners[..] {
            [first, second] => ("$server_port".into(), [first, second].map(|name| format!("<port {name}>"))),
            _ => (self.geo(), ["1".into(), "0".into()]),
        };
        let mut entries = String::new();
        for host in self.dice.several(&HOSTS, 2..=4) {
            for value in &values[..self.dice.roll(1..=2)] {
                entries += &format!("  \"{host}:{value}\" {};\n", self.leaf());
            }
        }
        if self.dice.chance(0.6) {
            entries += &format!("  default {};\n", self.leaf());
        }
        self.map(&format!("\"{NAME}:{second}\""), &entries)
    }

    /// Most leaves are new backends, since one that a guarded and an open name share is a side door.
    fn leaf(&mut self) -> String {
        let leaf = match self.dice.roll(0..=19) {
            0 | 1 => return self.dice.pick(&[r#""""#, "127.0.0.1:1", "127.0.0.1:9"]).into(),
            2 if !self.leaves.is_empty() => {
                return self.leaves[self.dice.roll(0..=self.leaves.len() - 1)].clone();
            }
            3 | 4 => self.second_server(),
            _ => self.backend(),
        };
        self.leaves.push(leaf.clone());
        leaf
    }

    fn backend(&mut self) -> String {
        let tag = self.dice.label("b");
        let servers = match self.dice.roll(0..=15) {
            0 => return format!("unix:<unix {tag}>"),
            1 => {
                let [light, heavy] = if self.dice.chance(0.5) { [1, 3] } else { [150, 400] };
                let spare = self.dice.pick(&["down", "backup"]);
                vec![
                    format!("<to pool{tag}_1> weight={light}"),
                    format!("<to pool{tag}_2> weight={heavy}"),
                    format!("<to never{tag}> {spare}"),
                ]
            }
            2 => vec![format!("<to never{tag}> down"), format!("<to {tag}> backup")],
            3 => vec!["127.0.0.1:9".into(), format!("<to {tag}>{}", self.dice.maybe(0.5, " backup"))],
            4 => vec![format!("unix:<unix {tag}>")],
            5..=9 => vec![format!("<to {tag}>")],
            _ => return format!("<to {tag}>"),
        };
        let servers: String = servers.iter().map(|server| format!("  server {server};\n")).collect();
        self.blocks += &format!("upstream {tag} {{\n{servers}}}\n");
        tag
    }

    /// A server on loopback that adds or strips a PROXY header, or guards what is sent to it.
    fn second_server(&mut self) -> String {
        let address = format!("<inner {}>", self.dice.label("i"));
        // Without a list of its own it would inherit that of `stream`, and judge 127.0.0.1 by it.
        let open = "  allow all;\n";
        let body = if !self.sends_header {
            format!("  listen {address};\n  proxy_protocol on;\n{open}")
        } else if self.dice.chance(0.5) {
            format!("  listen {address} proxy_protocol;\n{open}")
        } else {
            let header = self.dice.maybe(0.5, "  proxy_protocol on;\n");
            let access = self.access();
            format!("  listen {address} proxy_protocol;\n  set_real_ip_from 127.0.0.1;\n{header}{access}")
        };
        let backend = self.backend();
        self.blocks += &format!("server {{\n{body}  proxy_pass {backend};\n}}\n");
        address
    }
}
