//! A reload is all or nothing, and traffic doesn't notice it.

use std::fs::File;
use std::io::Write;

use crate::harness::*;

const HOST: &str = "shop.test";
const STALE: &str = "snigate_config_stale";

on_every_path!(fifty_reloads_refuse_no_connection_and_cut_no_stream);

fn fifty_reloads_refuse_no_connection_and_cut_no_stream(path: RelayPath) {
    let names = ["even", "odd"];
    let backends = names.map(Backend::named);
    let manifests = |round: usize| {
        let endpoint = backends[round % 2].address;
        yaml![site("shop", HOST, endpoint), site("marker", &format!("round-{round}.test"), endpoint),]
    };
    let gateway = Gateway::options().relay(path).start(manifests(0));
    let traffic = [
        Traffic::connections(gateway.address, HOST),
        Traffic::connections(gateway.address, HOST),
        Traffic::stream(gateway.address, HOST),
    ];

    let mut live = 0;
    for round in 1..=50 {
        match round % 10 {
            3 => gateway.reload_refused(manifests(round) + "broken: [\n"),
            6 => gateway.reload_refused(manifests(round).replace("sniHost", "sniHosts")),
            7 => gateway.reload_refused(""),
            _ => {
                gateway.reload(manifests(round));
                live = round;
            }
        }
        let marker = format!("round-{live}.test");
        assert_eq!(gateway.who_serves(&marker), names[live % 2]);
    }

    traffic.into_iter().for_each(Traffic::finish);
    assert_eq!((gateway.reloads("ok"), gateway.reloads("error")), (35, 15));
}

#[test]
fn an_established_connection_outlives_its_route() {
    let backend = Backend::manual();
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    let (client, server) = gateway.link(HOST, &backend);

    gateway.reload(site("blog", "blog.test", backend.address));

    assert_eq!(gateway.who_serves(HOST), "nobody");
    client.deliver(&noise(MIB), &server);
    drop((client, server));
    let labels = [("route", "shop"), ("outcome", "closed")];
    gateway.wait_for_metric("snigate_connections_total", &labels, 1);
}

#[test]
fn one_bad_file_holds_back_the_whole_change_until_it_is_mended() {
    let old = Backend::named("old");
    let new = Backend::named("new");
    let gateway = Gateway::start(site("shop", HOST, old.address));
    assert_eq!(gateway.metric(STALE, &[]), 0);

    let dangling = yaml![Manifest::route("blog", [Rule::host("b.test").to("gone")])];
    gateway.expect_reload("error", |folder| folder.write("config/bad.yaml", dangling));
    gateway.reload_refused(site("shop", HOST, new.address));

    assert_eq!(gateway.who_serves(HOST), "old");
    gateway.wait_for_metric(STALE, &[], 1);
    gateway.wait_for_log("bad.yaml:");
    gateway.wait_for_log("gone");

    gateway.expect_reload("ok", |folder| folder.remove("config/bad.yaml"));
    assert_eq!(gateway.who_serves(HOST), "new");
    gateway.wait_for_metric(STALE, &[], 0);
}

#[test]
fn undoing_a_bad_edit_ends_the_staleness() {
    let manifests = site("shop", HOST, free_address());
    let gateway = Gateway::start(&manifests);
    gateway.reload_refused("broken: [");
    gateway.wait_for_metric(STALE, &[], 1);

    gateway.folder.replace(Folder::MAIN, &manifests);

    gateway.wait_for_metric(STALE, &[], 0);
}

#[test]
fn a_file_that_became_empty_is_refused_but_may_be_removed() {
    const BLOG: &str = "config/blog.yaml";
    let backend = Backend::named("web");
    let folder = Folder::with(site("shop", HOST, backend.address));
    folder.write(BLOG, site("blog", "blog.test", backend.address));
    let gateway = Gateway::options().start_in(folder);

    gateway.expect_reload("error", |folder| folder.write(BLOG, ""));
    assert_eq!(gateway.who_serves("blog.test"), "web");

    gateway.expect_reload("ok", |folder| folder.remove(BLOG));
    assert_eq!(gateway.who_serves("blog.test"), "nobody");
}

#[test]
fn losing_the_last_manifest_is_refused() {
    let old = Backend::named("old");
    let new = Backend::named("new");
    let gateway = Gateway::start(site("shop", HOST, old.address));

    gateway.expect_reload("error", |folder| folder.remove(Folder::MAIN));
    assert_eq!(gateway.who_serves(HOST), "old");

    gateway.reload(site("shop", HOST, new.address));
    assert_eq!(gateway.who_serves(HOST), "new");
}

#[test]
fn a_half_written_file_is_not_loaded_even_on_sighup() {
    let old = Backend::named("old");
    let new = Backend::named("new");
    let gateway =
        Gateway::start(yaml![site("shop", HOST, old.address), site("blog", "blog.test", old.address),]);
    let assert_unchanged = || {
        assert_eq!(gateway.who_serves(HOST), "old");
        assert_eq!(gateway.who_serves("blog.test"), "old");
    };

    // This half is a valid configuration, without the blog.
    let mut file = File::create(gateway.folder.path(Folder::MAIN)).unwrap();
    write!(file, "{}", site("shop", HOST, new.address)).unwrap();
    gateway.process.signal(Signal::HUP);
    wait_until("the unfinished write to be reported", || {
        assert_unchanged();
        gateway.metric(STALE, &[]) == 1
    });
    gateway.process.signal(Signal::HUP);
    assert_unchanged();
    assert_eq!(gateway.reloads("ok"), 0);

    write!(file, "{}", site("blog", "blog.test", new.address)).unwrap();
    drop(file);
    gateway.wait_until_served_by("blog.test", "new");
    gateway.wait_for_metric(STALE, &[], 0);
}

#[test]
fn sighup_reloads_even_what_has_not_changed() {
    let backend = Backend::named("shop");
    let gateway = Gateway::start(site("shop", HOST, backend.address));

    for _ in 0..2 {
        gateway.expect_reload("ok", |_| gateway.process.signal(Signal::HUP));
    }

    assert_eq!(gateway.who_serves(HOST), "shop");
}

#[test]
fn counters_and_turns_carry_over() {
    let backends = ["a", "b", "c"].map(Backend::named);
    let manifests = |description: usize| {
        let route = Manifest::route("shop", [Rule::host(HOST).to("shop")]);
        yaml![
            route.spec("description", format!("edit {description}")),
            Manifest::deployment("shop", backends.iter().map(|backend| backend.address)),
        ]
    };
    let gateway = Gateway::options().workers(1).start(manifests(0));

    let mut answers = [1, 2, 3].map(|edit| {
        gateway.reload(manifests(edit));
        gateway.who_serves(HOST)
    });

    answers.sort();
    assert_eq!(answers, ["a", "b", "c"]);
    gateway.wait_for_metric("snigate_connections_total", &[("route", "shop")], 3);
}

#[test]
fn a_write_stays_unfinished_through_a_second_writer_and_a_rename() {
    let old = Backend::named("old");
    let new = Backend::named("new");
    let gateway = Gateway::start(site("shop", HOST, old.address));
    let mut writer = File::create(gateway.folder.path(Folder::MAIN)).unwrap();
    writer.write_all(site("shop", HOST, new.address).as_bytes()).unwrap();
    drop(File::options().append(true).open(gateway.folder.path(Folder::MAIN)).unwrap());
    gateway.folder.rename(Folder::MAIN, "config/moved.yaml");

    gateway.wait_for_metric(STALE, &[], 1);
    assert_eq!(gateway.who_serves(HOST), "old");
    drop(writer);
    gateway.wait_until_served_by(HOST, "new");
}

#[test]
fn a_hello_that_straddles_a_move_of_its_listener_is_routed() {
    let backend = Backend::named("shop");
    let gateway = Gateway::start(yaml![Manifest::ingress("edge"), site("shop", HOST, backend.address)]);
    let hello = Hello::to(HOST).bytes();
    let client = gateway.open(&hello[..10]);
    gateway.wait_for_metric("snigate_active_connections", &[], 1);

    gateway.reload(yaml![
        Manifest::ingress("edge").listen([free_address()]),
        site("shop", HOST, backend.address)
    ]);
    client.send(&hello[10..]);
    assert_eq!(client.greeting().as_deref(), Some("shop"));
}
