//! `snigate demo`, as a newcomer meets it.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::harness::*;

struct Demo {
    process: Process,
    address: SocketAddr,
    /// Its working and temporary directory, empty at the start.
    home: Folder,
}

impl Demo {
    fn start() -> Self {
        let address = free_address();
        let home = Folder::empty();
        let mut process = Process::spawn(
            snigate()
                .args(["demo", "--listen", &address.to_string(), "--admin", "off"])
                .current_dir(home.path(""))
                .env("TMPDIR", home.path("")),
        );
        wait_until("the demo to start", || {
            assert!(process.is_running(), "the demo exited as it started");
            let stdout = process.stdout();
            stdout.contains("openssl s_client") && stdout.contains("/config") && is_listening(address)
        });
        Self { process, address, home }
    }

    /// What the backend says, or the error if there is none to say it.
    fn ask(&self, host: &str, alpn: &[&str]) -> String {
        let client = tls::connect(self.address, host, alpn, tls::trusting_client());
        match client.and_then(|mut client| tls::get(&mut client)) {
            Ok(body) => String::from_utf8(body).unwrap(),
            Err(error) => format!("error: {error}"),
        }
    }

    /// The editable copy of the configuration, from what the demo printed.
    fn config(&self) -> PathBuf {
        let stdout = self.process.stdout();
        let mut paths = stdout.split_whitespace().map(PathBuf::from);
        let config = paths.find(|path| path.starts_with(self.home.path("")) && path.is_dir());
        config.unwrap_or_else(|| panic!("no folder is named in:\n{stdout}"))
    }
}

#[test]
fn the_demo_shows_an_alpn_split_a_wildcard_and_a_canary() {
    let demo = Demo::start();

    let legacy = demo.ask("shop.example.com", &["http/1.1"]);
    assert!(legacy.contains("shop-legacy"), "{legacy}");
    let apps = demo.ask("anything.apps.example.com", &[]);
    assert!(apps.replace(".apps.", "").contains("apps"), "{apps}");
    for canary in [false, true] {
        wait_for("an answer from the canary", canary, || {
            let answer = demo.ask("shop.example.com", &["h2"]);
            assert!(answer.contains("shop") && !answer.contains("legacy"));
            answer.contains("shop-canary")
        });
    }
}

#[test]
fn the_demo_prints_commands_to_try_and_stops_cleanly() {
    let mut demo = Demo::start();

    let stdout = demo.process.stdout();
    let command = format!("-connect {} -servername shop.example.com", demo.address);
    assert!(stdout.contains(&command), "{stdout}");

    demo.process.signal(Signal::INT);
    assert_eq!(demo.process.wait().code(), Some(0));
}

#[test]
fn the_demos_routes_can_be_edited_live() {
    let demo = Demo::start();
    let ask = || demo.ask("added.test", &[]);
    assert!(ask().starts_with("error"));

    let route = Manifest::route("added", [Rule::host("added.test").to("shop-legacy")]);
    fs::write(demo.config().join("added.yaml"), route.to_string()).unwrap();

    wait_until("the new route", || ask().contains("shop-legacy"));
}

#[test]
fn the_example_configuration_has_no_warning() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/config");
    run(snigate().args(["check", "--strict", "--config", example])).exits(0);
}

#[test]
fn the_demos_domain_goes_ready_by_itself() {
    let demo = Demo::start();
    wait_until("the Domain to be Ready", || demo.process.stderr().contains("phase=Ready"));

    let client = tls::verifying_client(&demo.config().join("../state/ca/ca.crt"), None);
    assert!(tls::fetch(demo.address, "api.example.com", client).unwrap().contains("sidecar"));
}
