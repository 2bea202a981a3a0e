//! One tenant's names, files and size are no other tenant's trouble.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::harness::*;

const SKIP: [&str; 2] = ["--on-error", "skip"];

#[test]
fn objects_whose_full_names_read_alike_share_nothing() {
    let backends = ["first", "second", "third"].map(Backend::named);
    let tenant = |at: usize, key, scope, name| {
        let route = Manifest::route(name, [Rule::host(&format!("{at}.test")).to(name)]);
        yaml![route.meta(key, scope), Manifest::deployment(name, [backends[at].address]).meta(key, scope)]
    };
    let gateway = Gateway::options().args(&SKIP).start(tenant(0, "namespace", "a", "b/c"));
    let newcomers = yaml![tenant(1, "namespace", "a/b", "c"), tenant(2, "environment", "a", "b/c")];
    gateway.expect_reload("ok", |folder| folder.replace("config/newcomers.yaml", newcomers));

    assert_eq!(
        ["0.test", "1.test", "2.test"].map(|host| gateway.who_serves(host)),
        ["first", "second", "third"]
    );
    let status = gateway.json("/status");
    for (rows, key, metric, label) in [
        ("routes", "name", "snigate_connections_total", "route"),
        ("endpoints", "deploymentConfig", "snigate_upstream_connects_total", "deployment_config"),
    ] {
        let rows = status[rows].as_array().unwrap();
        assert_eq!(rows.len(), 3);
        for name in rows.iter().map(|row| row[key].as_str().unwrap()) {
            assert!(name.starts_with("a/b/c ("), "{name}");
            gateway.wait_for_metric(metric, &[(label, name)], 1);
        }
    }
}

#[test]
fn ports_do_not_multiply_endpoints_without_a_limit() {
    let endpoints = (0..3000).map(|number| format!("127.1.{}.{}", number / 250, number % 250 + 1));
    let rule = (1..=3000).fold(Rule::host("big.test"), |rule, port| rule.at_port("big", port));
    let backend = Backend::named("shop");
    let folder = Folder::with(site("shop", "shop.test", backend.address));
    folder.write(
        "config/big.yaml",
        yaml![Manifest::route("big", [rule]), Manifest::deployment("big", endpoints)],
    );
    folder.check().exits(1).says("3000 endpoints of `big` at 3000 ports").says("limit of 500,000");

    let gateway = Gateway::options().args(&SKIP).start_in(folder);
    assert_eq!(gateway.who_serves("shop.test"), "shop");
}

/// Saves a file in place, over and over, until it is dropped.
struct Rewriter(Arc<AtomicBool>);

impl Rewriter {
    fn start(path: std::path::PathBuf, text: String) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        std::thread::spawn(move || {
            while !stopped.load(Relaxed) && std::fs::write(&path, &text).is_ok() {
                // The pace of the tenant's tool, and not a wait for anything.
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
        });
        Self(stop)
    }
}

impl Drop for Rewriter {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_file_that_is_saved_over_and_over_holds_up_neither_a_start_nor_the_others() {
    let [old, new] = ["old", "new"].map(Backend::named);
    let folder = Folder::with(site("shop", "shop.test", old.address));
    let rewriter = Rewriter::start(folder.path("config/busy.yaml"), site("busy", "busy.test", old.address));
    let gateway = Gateway::options().args(&SKIP).start_in(folder);

    gateway.folder.replace(Folder::MAIN, site("shop", "shop.test", new.address));
    gateway.wait_until_served_by("shop.test", "new");

    drop(rewriter);
    gateway.wait_until_served_by("busy.test", "old");
    gateway.wait_for_metric("snigate_config_stale", &[], 0);
}

#[test]
fn without_skipping_such_a_file_is_named_if_it_holds_up_a_change() {
    let [old, new] = ["old", "new"].map(Backend::named);
    let gateway = Gateway::start(site("shop", "shop.test", old.address));
    let _rewriter =
        Rewriter::start(gateway.folder.path("config/busy.yaml"), site("busy", "busy.test", old.address));

    gateway.folder.replace(Folder::MAIN, site("shop", "shop.test", new.address));

    wait_until("the change to load, or the cause to be named", || {
        let error = gateway.json("/status")["config"]["error"].to_string();
        gateway.who_serves("shop.test") == "new" || error.contains("busy.yaml")
    });
}
