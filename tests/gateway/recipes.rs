//! The recipes, and the README's first commands, run as they are written and without a second try.

mod beyond_tls;
mod by_name;

use std::time::Duration;

use crate::harness::tls::Authority;
use crate::harness::*;
use crate::manual::{read, shell};

/// The reader's terminal, with the two TLS servers that the recipes assume.
pub struct Reader {
    pub folder: Folder,
    /// Stands in for a part of the text.
    substitute: Option<(&'static str, String)>,
    background: Vec<Process>,
    _backends: [Backend; 2],
}

impl Reader {
    pub fn new() -> Self {
        let authority = Authority::generate();
        let backend = |(port, name)| {
            tls::backend_at(
                ([127, 0, 0, 1], port).into(),
                authority.server("shop.example.com"),
                "200 OK",
                name,
            )
        };
        let _backends = [(9441, "blue\n"), (9442, "green\n")].map(backend);
        Self { folder: Folder::empty(), substitute: None, background: Vec::new(), _backends }
    }

    /// Saves each file, runs each command, and finds each line of output in what the commands before it printed.
    pub fn follow(&mut self, text: &str) -> String {
        let text = self.substitute.as_ref().map_or(text.to_owned(), |(from, to)| text.replace(from, to));
        let mut printed = String::new();
        for (language, block) in
            text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
        {
            match language {
                "sh" => printed = block.replace("\\\n", "").lines().map(|line| self.run(line)).collect(),
                "text" => {
                    block.lines().for_each(|line| assert!(printed.contains(line), "{line:?} in:\n{printed}"))
                }
                _ => self.folder.replace(block.lines().next().unwrap().trim_start_matches("# "), block),
            }
        }
        printed
    }

    fn follow_recipe(&mut self, title: &str) {
        let page = read("docs/recipes.md");
        for title in ["The setup", title] {
            self.follow(page.split("\n## ").find(|section| section.starts_with(title)).expect(title));
        }
    }

    fn run(&mut self, line: &str) -> String {
        match line.strip_suffix(" &") {
            _ if line.starts_with("cargo install") => {}
            Some(line) => {
                self.background.push(Process::spawn(&mut shell(&self.folder, &format!("exec {line}"))))
            }
            None => return run(&mut shell(&self.folder, line)).exits(0).stdout.clone(),
        }
        String::new()
    }
}

/// The setup, which every recipe starts with, and the recipes whose tests need root.
const TESTED_APART: [&str; 5] =
    ["The setup", "Offload", by_name::EGRESS, by_name::BROKERS, beyond_tls::ONE_PORT];

/// A title may be followed by a function that sets up more, or checks more, around the recipe.
macro_rules! recipes {
    ($($name:ident $title:literal $(=> $play:expr)?;)+) => {
        $(
            #[test]
            #[ignore = "needs curl, Pebble, Caddy and a network namespace"]
            fn $name() {
                if is_isolated() {
                    let plays: &[fn(&mut Reader, &str)] = &[$($play,)? Reader::follow_recipe];
                    plays[0](&mut Reader::new(), $title);
                }
            }
        )+

        #[test]
        fn every_recipe_has_its_test() {
            let page = read("docs/recipes.md");
            let mut titles: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("## ")).collect();
            titles.retain(|title| !TESTED_APART.contains(title));
            assert_eq!(titles, [$($title),+]);
        }
    };
}

recipes! {
    canary "A canary, and a rollback";
    draining "Draining a host";
    office "One name for the office only";
    standby "A standby";
    deploy_script "A deploy script";
    failing_client "Why a client fails";
    port_80 "Port 80";
    load_balancer "Behind a cloud load balancer";
    lets_encrypt "Let's Encrypt" => with_pebble;
    mtls "mTLS" => with_workload;
    http_3 "HTTP/3" => then_over_quic;
    upgrading "Upgrading" => with_new_process;
}

fn with_pebble(reader: &mut Reader, title: &str) {
    let pebble = Pebble::start(Duration::from_secs(3600), ([127, 0, 0, 1], 80).into());
    reader.substitute = Some(("--acme-directory letsencrypt", pebble.flags().join(" ")));
    reader.follow_recipe(title);
    assert_eq!(pebble.orders(), 1);
}

fn with_workload(reader: &mut Reader, title: &str) {
    let _workload = plain_workload_at(([127, 0, 0, 1], 8080).into());
    reader.follow_recipe(title);
}

fn then_over_quic(reader: &mut Reader, title: &str) {
    reader.follow_recipe(title);
    crate::quic::with_quinn::shake_hands(([127, 0, 0, 1], 8443).into(), "shop.example.com");
}

fn with_new_process(reader: &mut Reader, title: &str) {
    let _main = Main(reader.folder.path("snigate.pid"));
    reader.follow_recipe(title);
    assert!(reader.background[0].wait().success());
}

#[test]
#[cfg(feature = "offload")]
#[ignore = "needs curl and root"]
fn offload() {
    if namespace::is_isolated_as_root() {
        Reader::new().follow_recipe("Offload");
    }
}

#[test]
#[ignore = "needs curl and a network namespace"]
fn the_readme_routes_a_name() {
    if is_isolated() {
        assert!(Reader::new().follow(&read("README.md")).ends_with("blue\n"));
    }
}
