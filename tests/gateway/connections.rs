//! `snigate connections`, and its cut.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::hand_over::Service;
use crate::harness::*;

fn hold(gateway: &Gateway, source: [u8; 4], host: &str) -> Peer {
    let client = Peer::connect_from(source, gateway.address);
    let hello = Hello::to(host).bytes();
    client.send(&hello);
    client.greeting().unwrap();
    client.expect(hello);
    client
}

#[test]
fn filters_select_and_top_counts_by_client() {
    let shop = Backend::named("shop");
    let blog = Backend::named("blog");
    let gateway = Gateway::start(yaml![
        site("shop", "*.shop.test", shop.address),
        site("blog", "blog.test", blog.address)
    ]);
    let _held = [(2, "a.shop.test"), (3, "b.shop.test"), (3, "blog.test")]
        .map(|(last, host)| hold(&gateway, [127, 0, 0, last], host));
    for (filters, count) in [
        ("", 3),
        ("--client=127.0.0.3", 2),
        ("--client=127.0.0.0/8 --route=shop", 2),
        ("--sni=A.shop.test", 1),
        ("--sni=*.shop.test", 2),
        (&format!("--endpoint={}", blog.address), 1),
        ("--endpoint=127.0.0.1", 3),
        ("--route=blog --client=127.0.0.2", 0),
    ] {
        let args: Vec<_> = ["connections", "--json"].into_iter().chain(filters.split_whitespace()).collect();
        let listed = gateway.ask(&args).exits(0).json();
        assert_eq!(
            (listed["connections"].as_array().unwrap().len(), &listed["total"]),
            (count, &json!(count)),
            "{filters}"
        );
    }
    gateway.ask(&["connections"]).prints("open connections: 3").prints("b.shop.test");
    gateway.ask(&["connections", "--top"]).prints("127.0.0.3  2\n127.0.0.2  1\n");
    assert_eq!(
        gateway.json("/connections?top&limit=1&after=1")["clients"],
        json!([{"client": "127.0.0.2", "connections": 1}])
    );
    assert_eq!(gateway.metric("snigate_route_active_connections", &[("route", "shop")]), 2);
    assert_eq!(
        gateway.metric("snigate_endpoint_active_connections", &[("endpoint", &blog.address.to_string())]),
        1
    );

    for query in [
        "clinet=127.0.0.2",
        "client=",
        "client=127.0.0.2/8",
        "route=a&route=b",
        "endpoint=name:1",
        "top=maybe",
    ] {
        assert_eq!(gateway.status_of(&format!("/connections?{query}")), 400, "{query}");
    }
}

#[test]
fn a_filter_must_name_a_route_or_an_endpoint_past_or_present() {
    let old = free_address();
    let gateway =
        Gateway::options().args(&["--control=control"]).start(site("first", "first.test", free_address()));
    gateway.reload(site("old", "old.test", old));
    // No command asks about either before both are gone.
    gateway.reload(site("new", "new.test", free_address()));

    for filter in ["route=old".to_owned(), "route=new".to_owned(), format!("endpoint={old}")] {
        gateway.ask(&["connections", &format!("--{filter}")]).exits(0).prints("open connections: 0");
    }
    let unused = format!("endpoint={}", free_address());
    for filter in ["route=nwe", "endpoint=192.0.2.1", "endpoint=new.test", &unused] {
        for mode in ["--json", "--top", "--cut"] {
            let output = gateway.ask(&["connections", "--control=control", mode, &format!("--{filter}")]);
            assert_eq!(output.exits(1).says("the gateway knows no").stdout, "");
        }
        assert_eq!(gateway.status_of(&format!("/connections?{filter}")), 400, "{filter}");
    }
}

#[test]
fn a_removed_route_and_endpoint_are_known_by_their_connections_after_an_upgrade() {
    let backend = Backend::named("old");
    let mut service = Service::start(Gateway::options(), site("old", "old.test", backend.address));
    let client = hold(&service.gateway, [127, 0, 0, 2], "old.test");
    service.gateway.reload(site("new", "new.test", free_address()));
    service.upgrade();

    let path = format!("/connections?route=old&endpoint={}", backend.address);
    assert_eq!(service.gateway.json(&path)["total"], 1);
    drop(client);
    wait_for("the connection to end", json!(0), || service.gateway.json(&path)["total"].take());
}

#[test]
fn a_cut_goes_through_the_control_socket_alone_and_still_works_after_an_upgrade() {
    let backend = Backend::named("shop");
    let args = ["--control=control", "--access-log=log", "--pid-file=pid"];
    let mut gateway = Gateway::options().args(&args).start(site("shop", "shop.test", backend.address));
    let main = Main(gateway.folder.path("pid"));
    let [abuser, customer] = [2, 3].map(|last| hold(&gateway, [127, 0, 0, last], "shop.test"));
    main.upgrade();
    gateway.process.wait();
    assert_eq!(gateway.folder.path("control").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    gateway.ask(&["connections", "--cut", "--control=control"]).exits(2);
    gateway.ask(&["connections", "--cut", "--control=control", "--route="]).exits(2);
    gateway.ask(&["connections", "--cut", "--route=shop"]).exits(1).says("control socket");
    assert_eq!(http(gateway.admin, "POST", "/cut?route=shop").unwrap().status, 405);
    gateway
        .ask(&["connections", "--cut", "--control=control", "--client=127.0.0.2"])
        .exits(0)
        .prints("cut: 1");
    abuser.expect_rest("", End::Reset);
    customer.deliver(b"untouched", &customer);
    let line = &gateway.logged("log", 1)[0];
    assert_eq!([&line["outcome"], &line["endedBy"]], ["cut", "gateway"]);

    let second = |control| {
        gateway.folder.snigate(&[
            "run",
            "--admin=off",
            "--listen",
            &free_address().to_string(),
            "--control",
            control,
        ])
    };
    second("control").exits(1).says("another process listens there");
    second(Folder::MAIN).exits(1).says("other than a socket");
    drop(customer);
    main.signal(Signal::TERM);
    wait_until("the socket to go", || !gateway.folder.path("control").exists());
}

#[test]
fn help_starts_with_the_flags_that_matter() {
    for (command, first, later) in [
        ("check", "--strict", "--workers"),
        ("explain", "--live", "--scope"),
        ("diff", "--against", "--scope"),
    ] {
        let help = Folder::empty().snigate(&[command, "--help"]).stdout;
        let at = |flag| help.find(&format!("  {flag}")).unwrap();
        assert!(at(first) < at(later), "{help}");
    }
}
