//! Listeners: what they serve, how they refuse, and how they come, go and move.

use std::net::SocketAddr;
use std::process::Command;

use crate::harness::*;

const HOST: &str = "shop.test";

#[track_caller]
fn who_serves_at(address: SocketAddr) -> String {
    Gateway::who_answers(address, &Hello::to(HOST))
}

/// A route to `backend` on the ingress `parent`, which is of the kind that `key` names.
fn site_on(key: &str, parent: &str, backend: &Backend) -> String {
    yaml![
        Manifest::route(parent, [Rule::host(HOST).to(parent)]).meta(key, parent),
        Manifest::deployment(parent, [backend.address]),
    ]
}

/// One ingress on `addresses`, with a route to `backend`.
fn listening_on(addresses: &[impl ToString], backend: &Backend) -> String {
    yaml![
        Manifest::ingress("edge").listen(addresses.iter().map(ToString::to_string)),
        site("shop", HOST, backend.address),
    ]
}

#[test]
fn a_route_is_served_on_its_parent_alone() {
    let [public, private, bare] = [(); 3].map(|()| free_address());
    let outer = Backend::named("outer");
    let inner = Backend::named("inner");
    let gateway = Gateway::start(yaml![
        Manifest::ingress("edge").listen([public]),
        Manifest::new("PrivateIngress", "office").listen([private]),
        Manifest::ingress("bare").listen([bare]),
        site_on("public-ingress", "edge", &outer),
        site_on("private-ingress", "office", &inner),
    ]);

    assert_eq!(who_serves_at(public), "outer");
    assert_eq!(who_serves_at(private), "inner");
    assert_eq!(who_serves_at(bare), "nobody");
    assert!(!is_listening(gateway.address), "no ingress uses --listen");
    let choice = |ingress| gateway.folder.choice(&[HOST, "--ingress", ingress]);
    assert_eq!(choice("office"), "office#0");
    assert_eq!(choice("bare"), "none");
}

#[test]
fn a_route_without_a_parent_belongs_to_default() {
    let other = free_address();
    let backend = Backend::named("shop");
    let gateway = Gateway::start(yaml![
        Manifest::ingress("another").listen([other]),
        Manifest::ingress("default"),
        site("shop", HOST, backend.address),
    ]);

    assert_eq!(gateway.who_serves(HOST), "shop");
    assert_eq!(who_serves_at(other), "nobody");
}

#[test]
fn listen_may_be_given_twice() {
    let second = free_address();
    let backend = Backend::named("shop");
    let gateway = Gateway::options().args(&["--listen", &second.to_string()]).start(site(
        "shop",
        HOST,
        backend.address,
    ));

    assert_eq!(gateway.who_serves(HOST), "shop");
    assert_eq!(who_serves_at(second), "shop");
}

/// A client with a public address takes a network namespace, so the test runs itself again in one.
#[test]
#[ignore = "needs unshare and ip, and the right to make a network namespace"]
fn a_private_ingress_denies_public_addresses() {
    if !is_isolated() {
        return;
    }
    for address in ["203.0.113.1/32", "10.0.0.1/32"] {
        run(Command::new("ip").args(["address", "add", address, "dev", "lo"])).exits(0);
    }

    let backend = Backend::named("shop");
    let gateway = Gateway::start(yaml![
        Manifest::ingress("edge").listen([":8443"]),
        Manifest::new("PrivateIngress", "office").listen([":9443"]),
        site_on("public-ingress", "edge", &backend),
        site_on("private-ingress", "office", &backend),
    ]);
    // A connection to one of the host's own addresses also comes from that address.
    let from = |address: &str| who_serves_at(address.parse().unwrap());

    assert_eq!(from("203.0.113.1:8443"), "shop");
    assert_eq!(from("203.0.113.1:9443"), "nobody");
    assert_eq!(from("10.0.0.1:9443"), "shop");
    assert_eq!(from("127.0.0.1:9443"), "shop");
    gateway.wait_for_outcome("denied", 1);
}

fn with_on_no_match(value: &str) -> Gateway {
    Gateway::start(yaml![
        Manifest::ingress("edge").spec("onNoMatch", value),
        Manifest::route("shop", [Rule::host(HOST).alpn(&["h2"]).to("shop")]),
        Manifest::deployment("shop", [free_address()]),
    ])
}

#[test]
fn no_match_gets_a_fatal_alert_that_says_what_missed() {
    const UNRECOGNIZED_NAME: u8 = 112;
    const NO_APPLICATION_PROTOCOL: u8 = 120;
    let gateway = with_on_no_match("alert");

    for (hello, description) in [
        (Hello::to("other.test").alpn(&["h2"]), UNRECOGNIZED_NAME),
        (Hello::nameless(), UNRECOGNIZED_NAME),
        (Hello::to(HOST).alpn(&["http/1.1"]), NO_APPLICATION_PROTOCOL),
        (Hello::to(HOST), NO_APPLICATION_PROTOCOL),
    ] {
        let (reply, _) = gateway.open(hello.bytes()).rest();
        let is_alert = matches!(reply[..], [21, 3, _, 0, 2, 2, sent] if sent == description);
        assert!(is_alert, "expected alert {description}, got {reply:?}");
    }
    gateway.wait_for_outcome("no_route", 4);
}

#[test]
fn no_match_can_be_a_plain_close() {
    let gateway = with_on_no_match("close");

    let client = gateway.open(Hello::to("other.test").bytes());

    client.expect_hang_up();
    gateway.wait_for_outcome("no_route", 1);
}

#[test]
fn a_reload_adds_and_removes_listeners() {
    let kept = free_address();
    let passing = free_address();
    let backend = Backend::named("shop");
    let gateway = Gateway::start(listening_on(&[kept], &backend));
    let on_kept = Traffic::connections(kept, HOST);

    gateway.reload(listening_on(&[kept, passing], &backend));
    let on_passing = Traffic::stream(passing, HOST);
    gateway.reload(listening_on(&[kept], &backend));

    wait_until("the listener to close", || !is_listening(passing));
    on_passing.finish();
    on_kept.finish();
}

#[test]
fn an_address_passes_from_one_ingress_to_another() {
    let backend = Backend::named("shop");
    let shop = site("shop", HOST, backend.address);
    let gateway = Gateway::start(&shop);
    let traffic = Traffic::connections(gateway.address, HOST);

    gateway.reload(yaml![Manifest::ingress("renamed"), shop]);

    traffic.finish();
    let renamed = || gateway.metric("snigate_connections_total", &[("ingress", "renamed")]);
    wait_until("a connection under the new name", || renamed() > 0);
}

#[test]
fn a_listener_moves_between_overlapping_addresses() {
    let one = free_address();
    let every = format!(":{}", one.port());
    let another = SocketAddr::from(([127, 0, 0, 1], one.port()));
    let backend = Backend::named("shop");
    let gateway = Gateway::start(listening_on(&[&every], &backend));
    let traffic = [Traffic::connections(one, HOST), Traffic::stream(one, HOST)];

    for _ in 0..2 {
        assert_eq!(who_serves_at(another), "shop");
        gateway.reload(listening_on(&[one], &backend));
        wait_until("the wildcard to close", || !is_listening(another));
        gateway.reload(listening_on(&[&every], &backend));
    }

    traffic.into_iter().for_each(Traffic::finish);
}

/// Closing a listening socket resets its queue, even if another socket shares the port.
#[test]
fn connections_waiting_to_be_accepted_survive_a_reload() {
    let address = free_address();
    let added = free_address();
    let every = format!(":{}", address.port());
    let backend = Backend::named("shop");
    let gateway = Gateway::start(listening_on(&[address], &backend));

    for manifests in [
        listening_on(&[address, added], &backend),
        listening_on(&[every], &backend),
        listening_on(&[address], &backend),
    ] {
        // Until they send something, the kernel may keep these from the gateway.
        let clients: Vec<_> = (0..50).map(|_| Peer::connect(address)).collect();
        gateway.reload(manifests);
        for client in clients {
            client.send(Hello::to(HOST).bytes());
            assert_eq!(client.greeting().as_deref(), Some("shop"));
        }
    }
}

#[test]
fn a_listener_that_cannot_bind_fails_the_whole_reload() {
    let first = free_address();
    let second = free_address();
    let old = Backend::named("old");
    let new = Backend::named("new");
    let occupant = Backend::manual();
    let gateway = Gateway::start(listening_on(&[first], &old));

    gateway.reload_refused(listening_on(&[second, occupant.address], &new));

    assert_eq!(who_serves_at(first), "old");
    assert!(!is_listening(second), "half of the reload took effect");
    gateway.wait_for_log(&occupant.address.to_string());
}
