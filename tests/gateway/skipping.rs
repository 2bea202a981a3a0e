//! `--on-error skip`: one tenant's mistake is that tenant's alone.

use std::io::Write;

use crate::harness::*;

const STALE: &str = "snigate_config_stale";
const SKIP: [&str; 2] = ["--on-error", "skip"];

fn tenant(name: &str, backend: &Backend) -> String {
    site(name, &format!("{name}.test"), backend.address)
}

fn start(files: &[(&str, String)]) -> Gateway {
    let folder = Folder::empty();
    files.iter().for_each(|(name, text)| folder.write(&format!("config/{name}.yaml"), text));
    Gateway::options().args(&SKIP).start_in(folder)
}

#[track_caller]
fn wait_for_error(gateway: &Gateway, text: &str) {
    wait_until(text, || {
        gateway.json("/status")["config"]["error"].as_str().is_some_and(|error| error.contains(text))
    });
    assert_eq!(gateway.metric(STALE, &[]), 1);
}

#[test]
fn a_broken_file_among_5000_blocks_neither_a_start_nor_the_others_changes() {
    let [old, new] = ["old", "new"].map(Backend::named);
    let names: Vec<_> = (0..5000).map(|number| format!("t{number}")).collect();
    let template = tenant("NAME", &old);
    let mut files: Vec<_> =
        names.iter().map(|name| (name.as_str(), template.replace("NAME", name))).collect();
    files[7].1 = "kind: [".to_owned();
    let gateway = start(&files);
    wait_for_error(&gateway, "t7.yaml");
    assert_eq!(["t7.test", "t8.test"].map(|host| gateway.who_serves(host)), ["nobody", "old"]);

    gateway.folder.replace("config/t8.yaml", tenant("t8", &new).replace("sniHost", "sniHosts"));
    gateway.folder.replace("config/t9.yaml", tenant("t9", &new));
    gateway.wait_until_served_by("t9.test", "new");
    assert_eq!(gateway.who_serves("t8.test"), "old");

    ["t7", "t8"]
        .iter()
        .for_each(|name| gateway.folder.replace(&format!("config/{name}.yaml"), tenant(name, &new)));
    gateway.wait_for_metric(STALE, &[], 0);
    assert_eq!(gateway.who_serves("t7.test"), "new");
}

#[test]
fn a_newcomer_cannot_take_a_name_that_is_served() {
    let [owner, thief] = ["owner", "thief"].map(Backend::named);
    let gateway = start(&[("shop", tenant("shop", &owner))]);
    gateway.folder.replace("config/a.yaml", site("a", "shop.test", thief.address));
    wait_for_error(&gateway, "both match");
    assert_eq!(gateway.who_serves("shop.test"), "owner");
    gateway.folder.snigate(&["check", SKIP[0], SKIP[1]]).exits(1);
    let moved = Backend::named("moved");
    gateway.folder.replace("config/shop.yaml", tenant("shop", &moved));
    gateway.wait_until_served_by("shop.test", "moved");
}

#[test]
fn a_backend_that_another_file_uses_stays_until_that_lets_go() {
    let backend = Backend::named("shared");
    let route = yaml![Manifest::route("shop", [Rule::host("shop.test").to("shared")])];
    let gateway =
        start(&[("shop", route), ("shared", yaml![Manifest::deployment("shared", [backend.address])])]);
    gateway.folder.remove("config/shared.yaml");
    wait_for_error(&gateway, "would break another");
    assert_eq!(gateway.who_serves("shop.test"), "shared");
    gateway.folder.replace("config/shop.yaml", tenant("shop", &backend));
    gateway.wait_for_metric(STALE, &[], 0);
}

#[test]
fn a_file_held_open_holds_up_nobody_else() {
    let [old, new] = ["old", "new"].map(Backend::named);
    let gateway = start(&[("a", tenant("a", &old)), ("b", tenant("b", &old))]);
    let mut writer = std::fs::File::create(gateway.folder.path("config/a.yaml")).unwrap();
    writer.write_all(tenant("a", &new).as_bytes()).unwrap();
    gateway.folder.replace("config/b.yaml", tenant("b", &new));
    gateway.wait_until_served_by("b.test", "new");
    assert_eq!(gateway.who_serves("a.test"), "old");
    drop(writer);
    gateway.wait_until_served_by("a.test", "new");
}

#[test]
fn a_bad_ingress_is_never_skipped() {
    let private = Manifest::new("PrivateIngress", "office").to_string();
    for broken in [
        private.replace("spec: {}", "spec: {alow: []}"),
        private.replace("spec: {}", "spec: ["),
        private.replace("Ingress", "Ingres"),
    ] {
        let folder = Folder::with(site("shop", "shop.test", "127.0.0.1:1"));
        folder.write("config/ingress.yaml", broken);
        let listen = free_address().to_string();
        folder
            .snigate(&["run", "--admin=off", "--listen", &listen, SKIP[0], SKIP[1]])
            .exits(1)
            .reports("ingress.yaml");
    }
}

#[test]
fn the_file_that_passes_the_limit_on_manifests_is_skipped_unless_it_has_an_ingress() {
    let [old, new] = ["old", "new"].map(Backend::named);
    let gateway = start(&[("z", tenant("z", &old))]);
    // Alone, it would just fit.
    gateway.folder.replace("config/a.yaml", "--- ~\n".repeat(200_000));
    wait_for_error(&gateway, "a.yaml");
    gateway.folder.replace("config/n.yaml", tenant("n", &new));
    gateway.wait_until_served_by("n.test", "new");
    assert_eq!(gateway.who_serves("z.test"), "old");

    let ingress = Manifest::new("PrivateIngress", "inner");
    gateway.expect_reload("error", |folder| {
        folder.replace("config/a.yaml", yaml!["--- ~\n".repeat(200_000), ingress])
    });
}
