//! Random files for HAProxy.

use super::case::Case;
use super::proxy::Proxy;
use super::random::{DOMAINS, Dice, HOSTS, NETWORKS, SHORT_WAIT, play_seeds};

#[test]
#[ignore = "needs haproxy and a network namespace"]
fn random_files() {
    play_seeds(generate);
}

const TIMEOUTS: &str = "  timeout connect 5s\n  timeout client 1m\n  timeout server 1m\n";
const IS_TLS: &str = "{ req.ssl_hello_type 1 }";

fn generate(mut dice: Dice) -> Case {
    let ignores_case = dice.chance(0.5);
    let has_silence = dice.chance(0.2);
    let mut file = File {
        dice,
        ignores_case,
        delay: if has_silence { SHORT_WAIT } else { "5s" },
        sections: String::new(),
        lists: String::new(),
        acls: String::new(),
        listeners: Vec::new(),
        name: "req.ssl_sni",
        backends: Vec::new(),
    };
    let mut frontends = file.frontend();
    match file.dice.roll(0..=7) {
        0 => frontends += &file.plain_listen(),
        1 | 2 => frontends += &file.http_frontend(),
        _ => {}
    }
    let File { mut dice, sections, lists, .. } = file;
    let text = if dice.chance(0.25) {
        // The later `defaults` would apply to a section that didn't name the earlier.
        let named = format!("{frontends}{sections}").lines().map(from_base).collect::<String>();
        format!("defaults base\n  mode tcp\n{TIMEOUTS}defaults web\n  mode http\n{TIMEOUTS}{named}{lists}")
    } else {
        format!("defaults\n  mode tcp\n{TIMEOUTS}{frontends}{sections}{lists}")
    };
    Case::new(Proxy::Haproxy, &text).mixed_case(ignores_case).silence(has_silence)
}

fn from_base(line: &str) -> String {
    format!("{line}{}\n", if line.starts_with(' ') { "" } else { " from base" })
}

struct File {
    dice: Dice,
    ignores_case: bool,
    delay: &'static str,
    /// Backends, and second frontends.
    sections: String,
    /// Map and pattern files.
    lists: String,
    /// The `acl` lines that the next rule needs.
    acls: String,
    /// The listeners of the TLS frontend.
    listeners: Vec<String>,
    /// The fetch that gives the client's name.
    name: &'static str,
    backends: Vec<String>,
}

impl File {
    fn frontend(&mut self) -> String {
        let is_listen = self.dice.chance(0.15);
        let is_proxied = self.dice.chance(0.15);
        let mut text = format!("{} tls\n", if is_listen { "listen" } else { "frontend" });
        for _ in 0..if self.dice.chance(0.2) { 2 } else { 1 } {
            let listener = self.dice.label("l");
            text += &match is_proxied {
                true => format!("  bind <proxied {listener}> accept-proxy\n"),
                false => format!("  bind <tls {listener}>\n"),
            };
            self.listeners.push(listener);
        }
        if self.dice.chance(0.25) {
            // Rules for the connection come before the PROXY header, and would judge the balancer.
            let phase = if is_proxied { "session" } else { self.dice.pick(&["connection", "session"]) };
            text += &self.access(phase);
        }
        text += &self.inspection();
        for _ in 0..self.dice.roll(2..=5) {
            let backend = self.shared_or_new_backend();
            let condition = self.condition();
            text += &self.rule(&format!("use_backend {backend} {condition}"));
        }
        if self.dice.chance(0.3) {
            text += &self.map_rule();
        }
        if is_listen {
            text += &self.servers();
        } else if self.dice.chance(0.7) {
            text += &format!("  default_backend {}\n", self.shared_or_new_backend());
        }
        text
    }

    /// The `tcp-request content` rules.
    fn inspection(&mut self) -> String {
        let mut text = format!("  tcp-request inspect-delay {}\n", self.delay);
        self.name = self.dice.pick(&["req.ssl_sni", "req.ssl_sni", "req_ssl_sni"]);
        if self.dice.chance(0.15) {
            text += &format!("  tcp-request content set-var(sess.name) req.ssl_sni if {IS_TLS}\n");
            self.name = "var(sess.name)";
        }
        if self.dice.chance(0.2) {
            let test = self.name_test();
            let name = self.term(&test);
            text += &self.rule(&format!("tcp-request content reject if {name}"));
        }
        let ending = match self.dice.roll(0..=9) {
            0 => format!("accept if {IS_TLS}\n  tcp-request content reject"),
            1 => format!("reject unless {IS_TLS}"),
            2 => format!("accept if {IS_TLS} || HTTP || {{ payload(0,4) -m bin 5353482d }}"),
            3 => "accept if { req.len gt 0 }".into(),
            4 if self.delay == SHORT_WAIT => {
                "accept if { req.len gt 0 }\n  tcp-request content reject if WAIT_END".into()
            }
            _ => format!("accept if {IS_TLS}"),
        };
        text + &format!("  tcp-request content {ending}\n")
    }

    fn access(&mut self, phase: &str) -> String {
        let [first, second] = self.dice.several(&NETWORKS, 2..=2)[..] else { unreachable!() };
        let rule = format!("  tcp-request {phase}");
        match self.dice.roll(0..=3) {
            0 => format!("{rule} reject if {{ src {first} }}\n"),
            1 => format!("{rule} reject unless {{ src {first} {second} }}\n"),
            2 => format!("{rule} reject if !{{ src {first} }}\n"),
            _ => format!("{rule} accept if {{ src {first} }}\n{rule} reject if {{ src {second} }}\n"),
        }
    }

    /// A line, after the ACLs that it names.
    fn rule(&mut self, line: &str) -> String {
        format!("{}  {line}\n", std::mem::take(&mut self.acls))
    }

    fn condition(&mut self) -> String {
        let test = self.name_test();
        match self.dice.roll(0..=19) {
            0 | 1 => {
                let other = self.name_test();
                format!("if {} {} {}", self.term(&test), self.dice.pick(&["||", "or"]), self.term(&other))
            }
            2 => {
                // An ACL that is declared twice holds if either line does.
                let acl = self.dice.label("acl");
                let other = self.name_test();
                self.acls += &format!("  acl {acl} {test}\n  acl {acl} {other}\n");
                format!("if {acl}")
            }
            3 => {
                let exception = self.exact_name_test();
                format!("if {} !{}", self.term(&test), self.term(&exception))
            }
            4..=7 => {
                let other = self.other_test();
                format!("if {} {}{}", self.term(&test), self.dice.maybe(0.2, "!"), self.term(&other))
            }
            8 => format!("unless !{}", self.term(&test)),
            9 | 10 => {
                let protocols =
                    ["{ payload(0,7) -m bin 5353482d322e30 }", "{ req.payload(0,3) -m bin 474554 }", "HTTP"];
                format!("if {}", self.dice.pick(&protocols))
            }
            11 if self.dice.chance(0.5) => format!("unless {IS_TLS}"),
            _ => format!("if {}", self.term(&test)),
        }
    }

    /// A test as an anonymous ACL, or as a named one.
    fn term(&mut self, test: &str) -> String {
        if self.dice.chance(0.5) {
            return format!("{{ {test} }}");
        }
        let acl = self.dice.label("acl");
        self.acls += &format!("  acl {acl} {test}\n");
        acl
    }

    fn other_test(&mut self) -> String {
        match self.dice.roll(0..=3) {
            0 | 1 if self.listeners.len() > 1 => format!("dst_port <port {}>", self.listeners[1]),
            0 | 2 => format!("req.ssl_alpn {}", self.dice.pick(&["h2", "acme-tls/1", "h2 http/1.1"])),
            _ => format!("src {}", self.dice.several(&NETWORKS, 1..=2).join(" ")),
        }
    }

    fn exact_name_test(&mut self) -> String {
        format!("{} -m str {}", self.fetch(), self.dice.pick(&HOSTS))
    }

    fn name_test(&mut self) -> String {
        let fetch = self.fetch();
        let method = self.dice.pick(&["", "", "", "str", "end", "end", "beg", "sub", "dom", "reg"]);
        if self.dice.chance(0.03) {
            return format!("{} -m found", self.name);
        }
        let flag = match method {
            "" if self.name.starts_with("var") => " -m str".into(),
            "" => String::new(),
            _ => format!(" -m {method}"),
        };
        let patterns = Vec::from_iter((0..self.dice.roll(1..=2)).map(|_| self.pattern(method)));
        if self.dice.chance(0.15) {
            let list = self.dice.label("list");
            self.lists += &format!("=== {list}\n# names\n{}\n", patterns.join("\n\n"));
            return format!("{fetch}{flag} -f <dir>/{list}");
        }
        // In single quotes, a `$` or a backslash is itself.
        let quote = if method == "reg" { self.dice.maybe(0.5, "'") } else { "" };
        format!("{fetch}{flag} {quote}{}{quote}", patterns.join(&format!("{quote} {quote}")))
    }

    fn fetch(&mut self) -> String {
        let ways: &[_] = if self.ignores_case { &[" -i", " -i", ",lower"] } else { &[" -i", ",lower", ""] };
        format!("{}{}", self.name, self.dice.pick(ways))
    }

    fn pattern(&mut self, method: &str) -> String {
        match method {
            "end" => format!("{}{}", self.dice.maybe(0.7, "."), self.dice.pick(&DOMAINS)),
            "beg" => self.dice.pick(&["www.", "www.example", "api", "api-", "a.", "example.com"]).into(),
            "sub" => self.dice.pick(&["shop", "example.com", ".b.", "i-1"]).into(),
            "dom" => self.dice.pick(&["example.com", "b.example.com", "shop", "example"]).into(),
            "reg" => self.dice.pattern(),
            _ => self.dice.pick(&HOSTS).into(),
        }
    }

    fn map_rule(&mut self) -> String {
        let method = self.dice.pick(&["", "", "str", "end", "beg", "sub", "dom", "reg"]);
        let list = self.dice.label("map");
        let mut keys = Vec::new();
        let mut entries = String::new();
        for _ in 0..self.dice.roll(2..=4) {
            let key = self.pattern(method);
            if !keys.contains(&key) {
                entries += &format!("{key} {}\n", self.shared_or_new_backend());
                keys.push(key);
            }
        }
        self.lists += &format!("=== {list}\n{entries}");
        let default = if self.dice.chance(0.3) { format!(",{}", self.backend()) } else { String::new() };
        let converter = if method.is_empty() { "map".into() } else { format!("map_{method}") };
        format!("  use_backend %[{},lower,{converter}(<dir>/{list}{default})]\n", self.name)
    }

    /// Most are new, since a backend that a guarded and an open name share is a side door.
    fn shared_or_new_backend(&mut self) -> String {
        if !self.backends.is_empty() && self.dice.chance(0.08) {
            return self.backends[self.dice.roll(0..=self.backends.len() - 1)].clone();
        }
        let backend = self.backend();
        self.backends.push(backend.clone());
        backend
    }

    fn backend(&mut self) -> String {
        let name = self.dice.label("be");
        let body = match self.dice.roll(0..=19) {
            0 => self.dice.maybe(0.5, "  tcp-request content reject\n").into(),
            1 => self.access("content") + &self.servers(),
            2 => self.second_frontend(),
            3 => {
                let tag = self.dice.label("b");
                let test = self.name_test();
                let term = self.term(&test);
                let servers = format!("  server {tag} <to {tag}> weight 0\n  server rest <to {tag}rest>\n");
                self.rule(&format!("use-server {tag} if {term}")) + &servers
            }
            _ => self.servers(),
        };
        self.sections += &format!("backend {name}\n{body}");
        name
    }

    fn servers(&mut self) -> String {
        let tag = self.dice.label("b");
        let header = self.dice.pick(&["", "", "", "", " send-proxy", " send-proxy-v2"]);
        let servers = match self.dice.roll(0..=13) {
            0 => {
                let [light, heavy] = if self.dice.chance(0.5) { [1, 3] } else { [100, 250] };
                let spare = self.dice.pick(&["disabled", "backup", "weight 0"]);
                vec![
                    format!("<to pool{tag}_1> weight {light}"),
                    format!("<to pool{tag}_2> weight {heavy}"),
                    format!("<to never{tag}> {spare}"),
                ]
            }
            1 => vec![format!("<to never{tag}> disabled"), format!("<to {tag}> backup")],
            2 => vec![format!("<ip {tag}>")],
            3 => vec![format!("{}<unix {tag}>", self.dice.maybe(0.5, "unix@"))],
            _ => vec![format!("<to {tag}>")],
        };
        let is_default = !header.is_empty() && self.dice.chance(0.4);
        let mut text = if is_default { format!("  default-server{header}\n") } else { String::new() };
        for (number, server) in servers.iter().enumerate() {
            text += &format!("  server s{number} {server}{}\n", if is_default { "" } else { header });
        }
        text
    }

    /// Writes a frontend that only the proxy itself dials, and gives the server line that leads to it.
    fn second_frontend(&mut self) -> String {
        let name = self.dice.label("inner");
        let address = if self.dice.chance(0.5) { format!("abns@{name}") } else { format!("<inner {name}>") };
        let access = if self.dice.chance(0.5) { self.access("session") } else { String::new() };
        let header = self.dice.maybe(0.5, " send-proxy");
        self.sections += &format!("listen {name}\n  bind {address} accept-proxy\n{access}");
        self.sections += &format!("  server s <to {name}b>{header}\n");
        format!("  server s {address} {}\n", self.dice.pick(&["send-proxy", "send-proxy-v2"]))
    }

    fn plain_listen(&mut self) -> String {
        let access = if self.dice.chance(0.5) { self.access("connection") } else { String::new() };
        format!("listen plain\n  bind <tcp plain>\n{access}{}", self.servers())
    }

    fn http_frontend(&mut self) -> String {
        let redirect =
            self.dice.pick(&["redirect scheme https", "http-request redirect scheme https code 301"]);
        let exception = match self.dice.roll(0..=2) {
            0 => return format!("frontend web\n  mode http\n  bind <http web>\n  {redirect}\n"),
            1 => "path_beg /.well-known/acme-challenge/".into(),
            _ => format!("hdr(host) -i {}", self.dice.pick(&HOSTS)),
        };
        self.sections += "backend passed\n  mode http\n  server s <to passed>\n";
        let rules =
            format!("  acl passed {exception}\n  {redirect} if !passed\n  use_backend passed if passed\n");
        format!("frontend web\n  mode http\n  bind <http web>\n{rules}")
    }
}
