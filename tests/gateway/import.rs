//! `snigate import`

mod differential;
mod files;
mod limits;
mod meaning;
mod pitfalls;
mod report;
mod safety;

use crate::harness::*;

/// An import, with its manifests saved where `check` and `explain` find them.
struct Imported {
    folder: Folder,
    output: Output,
}

impl Imported {
    #[track_caller]
    fn of(name: &str, source: impl AsRef<[u8]>, flags: &[&str]) -> Self {
        let folder = Folder::empty();
        folder.write(name, source);
        Self::within(folder, name, flags)
    }

    #[track_caller]
    fn within(folder: Folder, name: &str, flags: &[&str]) -> Self {
        let output = folder.snigate(&[&["import", name], flags].concat());
        folder.write(Folder::MAIN, &output.stdout);
        Self { folder, output }
    }

    #[track_caller]
    fn whole(name: &str, source: impl AsRef<[u8]>) -> Self {
        let imported = Self::of(name, source, &[]);
        imported.output.exits(0);
        imported.folder.check().exits(0);
        imported
    }

    /// For a source that must fail with `message`, and print manifests only when it is asked for the rest.
    #[track_caller]
    fn partial(name: &str, source: &str, message: &str) -> Self {
        assert_eq!(Self::of(name, source, &[]).output.exits(1).reports(message).stdout, "");
        let imported = Self::of(name, source, &["--partial"]);
        imported.output.exits(1).reports(message);
        imported.folder.check().exits(0);
        imported
    }

    /// `question` has the arguments of `explain`.
    #[track_caller]
    fn explain(&self, question: &str) -> serde_json::Value {
        self.folder
            .snigate(&Vec::from_iter(["explain", "--json"].into_iter().chain(question.split(' '))))
            .json()
    }

    /// Each question must lead to those endpoints, which are written with spaces between them. None is a refusal.
    #[track_caller]
    fn leads(&self, expected: &[(&str, &str)]) {
        for (question, endpoints) in expected {
            let answer = self.explain(question);
            let destinations = answer["destinations"].as_array().filter(|_| answer["refusal"].is_null());
            let found = destinations.into_iter().flatten().flat_map(|it| it["endpoints"].as_array().unwrap());
            let mut found: Vec<_> = found.map(|endpoint| endpoint.as_str().unwrap()).collect();
            found.dedup();
            assert_eq!(found.join(" "), *endpoints, "for {question}\n{}", self.output);
        }
    }
}

/// A `stream` with `map` as the entries of its one map, and `server` as more directives of its one server.
fn nginx(map: &str, server: &str) -> String {
    format!(
        "stream {{\nmap $ssl_preread_server_name $to {{\n{map}\n}}\n\
         server {{\nlisten 443;\nssl_preread on;\nproxy_pass $to;\n{server}\n}}\n}}\n"
    )
}

/// A frontend with these rules, and the backends `a` to `c` at 10.0.0.1 to 10.0.0.3. More lines may follow for `c`.
fn haproxy(rules: &str) -> String {
    format!(
        "frontend edge\nbind :443\ntcp-request inspect-delay 5s\n{rules}\n\
         tcp-request content accept if {{ req.ssl_hello_type 1 }}\n\
         backend a\nserver one 10.0.0.1:443\nbackend b\nserver one 10.0.0.2:443\nbackend c\nserver one 10.0.0.3:443\n"
    )
}

fn sniproxy(table: &str) -> String {
    format!("listener 443 {{\nprotocol tls\n}}\ntable {{\n{table}\n}}\n")
}

/// Each has most of what its proxy can say.
fn samples() -> [(&'static str, String); 3] {
    ["nginx.conf", "haproxy.cfg", "sniproxy.conf"]
        .map(|name| (name, crate::manual::read(format!("tests/import/{name}"))))
}
