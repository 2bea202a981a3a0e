//! `snigate wait`

use std::io::Write;

use crate::harness::*;

const HOST: &str = "shop.test";

#[test]
fn it_returns_with_the_verdict_on_the_files_as_they_are() {
    let backends = ["a", "b"].map(|name| (name, Backend::named(name)));
    let gateway = Gateway::start(site("shop", HOST, backends[0].1.address));
    for (name, backend) in backends.iter().cycle().skip(1).take(10) {
        gateway.folder.write(Folder::MAIN, site("shop", HOST, backend.address));
        assert_eq!(gateway.json("/wait")["live"], true);
        assert_eq!(gateway.who_serves(HOST), *name);
    }

    let same = site("shop", HOST, backends[0].1.address);
    gateway.folder.write(Folder::MAIN, &same);
    gateway.ask(&["wait"]).exits(0).prints("live: generation 11");

    for _ in 0..2 {
        gateway.folder.write(Folder::MAIN, same.replace("TlsRoute", "TlsRout"));
        gateway.ask(&["wait"]).exits(1).reports("TlsRout").reports("generation 11 is served");
    }
    assert_eq!(gateway.ask(&["wait", "--json"]).exits(1).json()["live"], false);
    gateway.folder.write(Folder::MAIN, &same);
    gateway.ask(&["wait"]).exits(0);
}

#[test]
fn a_skipped_file_is_not_live() {
    let gateway = Gateway::options().args(&["--on-error=skip"]).start(site("shop", HOST, "127.0.0.1:1"));
    gateway.folder.write("config/tenant.yaml", "kind: [");
    gateway.ask(&["wait"]).exits(1).reports("tenant.yaml");
}

#[test]
fn it_gives_up_on_an_open_file_and_on_a_missing_gateway() {
    let gateway = Gateway::start(site("shop", HOST, "127.0.0.1:1"));
    let mut file = std::fs::File::create(gateway.folder.path("config/new.yaml")).unwrap();
    file.write_all(site("new", "new.test", "127.0.0.1:1").as_bytes()).unwrap();
    gateway.ask(&["wait"]).exits(1).reports("still being written");
    drop(file);
    gateway.ask(&["wait"]).exits(0);
    assert_eq!(gateway.json("/status")["routeCount"], 2);

    let admin = free_address().to_string();
    gateway.folder.snigate(&["wait", "--timeout=200ms", "--admin", &admin]).exits(1).says("no verdict");
}

#[test]
fn across_an_upgrade_the_new_process_answers() {
    let gateway = Gateway::options().args(&["--pid-file=pid"]).start(site("shop", HOST, "127.0.0.1:1"));
    let main = Main(gateway.folder.path("pid"));
    for _ in 0..3 {
        let old = gateway.json("/wait")["pid"].clone();
        main.signal(Signal::USR2);
        assert_ne!(gateway.ask(&["wait", "--json"]).exits(0).json()["pid"], old);
    }
}
