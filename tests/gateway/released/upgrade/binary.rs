//! An upgrade between the released binary and this one, in either direction, ends no connection and loses no count.

use serde_json::{Value, json};

use crate::hand_over::Service;
use crate::harness::*;
use crate::plain_http::{Answer, get};
use crate::quic::wire::{self, Udp};

const HOST: &str = "shop.test";
const BANNER: &str = "SSH-2.0-client\r\n";
const PROXY_HEADER: &str = "PROXY TCP4 192.0.2.7 192.0.2.1 5000 443\r\n";
const PROXY_PROBE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";
const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";
const GSS_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x30";

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    FromRelease,
    ToRelease,
}

/// Turns each `fn scenario(Direction)` into the tests `scenario::from_the_release` and `scenario::to_the_release`.
macro_rules! in_both_directions {
    ($($scenario:ident),+) => {$(
        mod $scenario {
            #[test]
            #[ignore = "needs SNIGATE_RELEASED_BINARY, a build of the release with all features"]
            fn from_the_release() {
                super::$scenario(super::Direction::FromRelease);
            }

            #[test]
            #[ignore = "needs SNIGATE_RELEASED_BINARY, a build of the release with all features"]
            fn to_the_release() {
                super::$scenario(super::Direction::ToRelease);
            }
        }
    )+};
}

in_both_directions!(
    relayed_connections,
    connections_without_a_backend,
    preambles,
    quic_sessions,
    health_and_dns
);
#[cfg(feature = "offload")]
in_both_directions!(offloaded_connections);

impl Direction {
    /// The old program, and the new one.
    fn programs(self) -> [String; 2] {
        let released = std::env::var("SNIGATE_RELEASED_BINARY").expect("SNIGATE_RELEASED_BINARY");
        match self {
            Self::FromRelease => [released, BINARY.to_owned()],
            Self::ToRelease => [BINARY.to_owned(), released],
        }
    }

    fn start(self, options: Options, manifests: String) -> Service {
        Service::start_program(&self.programs()[0], options, manifests)
    }

    /// Upgrades, and checks that the same connections are open, with the same routes.
    #[track_caller]
    fn upgrade(self, service: &mut Service) {
        let before = open_connections(&service.gateway);
        let [_, new] = self.programs();
        service.gateway.folder.link("snigate", &new);
        service.main.upgrade();
        assert!(service.gateway.process.wait().success());
        let running = std::fs::read_link(format!("/proc/{}/exe", service.main.pid().unwrap())).unwrap();
        assert_eq!(running, std::fs::canonicalize(new).unwrap());
        assert_eq!(open_connections(&service.gateway), before);
        if self == Self::FromRelease {
            assert_eq!(service.upgrades(), [1, 0]);
        }
    }
}

/// A connection that has its reply is left out, since the gateway closes it within two seconds.
fn open_connections(gateway: &Gateway) -> Vec<Value> {
    let keys = ["id", "client", "ingress", "protocol", "sni", "route", "offloaded"];
    let listed = gateway.json("/connections");
    let open = listed["connections"].as_array().unwrap().iter().filter(|open| open["sni"] != "unknown.test");
    open.map(|open| keys.map(|key| open[key].clone()).into_iter().collect()).collect()
}

/// The bytes that a route has carried from its clients, and to them.
fn bytes_of(gateway: &Gateway, route: &str) -> [usize; 2] {
    let count =
        |direction| gateway.metric("snigate_bytes_total", &[("route", route), ("direction", direction)]);
    ["in", "out"].map(|direction| count(direction) as usize)
}

/// Carries bytes both ways, and closes cleanly.
#[track_caller]
fn finish(client: Peer, server: Peer) {
    client.deliver(b"up", &server);
    server.deliver(b"down", &client);
    client.fin();
    server.expect_rest("", End::Fin);
    drop(server);
    client.expect_rest("", End::Fin);
}

fn relayed_connections(direction: Direction) {
    let [shop, web, ssh] = [(); 3].map(|()| Backend::manual());
    let plain = free_address();
    let ingress = Manifest::ingress("edge")
        .spec("httpListen", [plain.to_string()])
        .spec("nonTls", json!({"deploymentConfig": "ssh"}));
    let manifests = yaml![
        ingress,
        site("shop", HOST, shop.address),
        Manifest::route("web", [Rule::host("web.test").to("web").action("httpPort", web.address.port())]),
        Manifest::deployment("web", ["127.0.0.1:1"]),
        Manifest::deployment("ssh", [ssh.address]),
    ];
    let mut service = direction.start(Gateway::options(), manifests);
    let gateway = &service.gateway;
    let (client, server) = gateway.link(HOST, &shop);
    finish(client, server);
    assert_eq!(gateway.who_serves("typo.test"), "nobody");
    let (bulk, bulk_server) = gateway.link(HOST, &shop);
    let up = bulk.fill(flood());
    let down = bulk_server.fill(&flood()[7..]);
    let (half_closed, half_closed_server) = gateway.link(HOST, &shop);
    half_closed.fin();
    half_closed_server.expect_rest("", End::Fin);
    let request = get("web.test", "/");
    let browser = Peer::connect(plain);
    browser.send(&request);
    let web_server = web.accept();
    web_server.expect(&request);
    let terminal = gateway.open(BANNER);
    let ssh_server = ssh.accept();
    ssh_server.expect(BANNER);
    service.wait_for_open(4);

    direction.upgrade(&mut service);
    assert_eq!(service.gateway.metric("snigate_endpoint_active_connections", &[]), 4);
    bulk_server.expect(up);
    bulk.expect(down);
    finish(bulk, bulk_server);
    half_closed_server.send("late");
    drop(half_closed_server);
    half_closed.expect_rest("late", End::Fin);
    finish(browser, web_server);
    finish(terminal, ssh_server);

    let gateway = &service.gateway;
    gateway.wait_for_outcome("closed", 5);
    gateway.wait_for_outcome("no_route", 1);
    assert_eq!(gateway.json("/status")["refused"][0]["sni"], "typo.test");
    let hellos = 3 * Hello::to(HOST).bytes().len();
    assert_eq!(bytes_of(gateway, "shop"), [hellos + up.len() + 2 * 2, down.len() + 3 * 4]);
    assert_eq!(bytes_of(gateway, "web"), [request.len() + 2, 4]);
    assert_eq!(bytes_of(gateway, "edge:nonTls"), [BANNER.len() + 2, 4]);
    assert_eq!(gateway.metric("snigate_upstream_connects_total", &[("result", "ok")]), 5);
    gateway.logged("log", 6);
}

fn connections_without_a_backend(direction: Direction) {
    let shop = Backend::manual();
    let [(slow, slow_filler), (ssh, ssh_filler)] = [(); 2].map(|()| Backend::unresponsive());
    let plain = free_address();
    let ingress = Manifest::ingress("edge")
        .spec("httpListen", [plain.to_string()])
        .spec("nonTls", json!({"deploymentConfig": "ssh"}))
        .spec("helloTimeout", "60s");
    let manifests = yaml![
        ingress,
        site("shop", HOST, shop.address),
        Manifest::route("slow", [Rule::host("slow.test").to("slow")]),
        Manifest::deployment("slow", [slow.address]).spec("connectTimeout", "60s"),
        Manifest::deployment("ssh", [ssh.address]).spec("connectTimeout", "60s"),
    ];
    let mut service = direction.start(Gateway::options(), manifests);
    let gateway = &service.gateway;
    let [hello, slow_hello] = [HOST, "slow.test"].map(|host| Hello::to(host).bytes());
    let request = get(HOST, "/cart");
    let half_hello = gateway.open(&hello[..20]);
    let half_request = Peer::connect(plain);
    half_request.send(&request[..20]);
    let dialing = gateway.open(&slow_hello);
    let terminal = gateway.open(BANNER);
    service.wait_for_open(4);
    let answered = Peer::connect(plain);
    assert_eq!(Answer::to(&answered, get("unknown.test", "/")).status, 404);

    direction.upgrade(&mut service);
    half_hello.send(&hello[20..]);
    let server = shop.accept();
    server.expect(&hello);
    finish(half_hello, server);
    Answer::to(&half_request, &request[20..]).redirects_to("https://shop.test/cart");
    drop((half_request, answered, slow.accept(), slow_filler, ssh.accept(), ssh_filler));
    for (client, backend, first) in [(dialing, &slow, &slow_hello[..]), (terminal, &ssh, BANNER.as_bytes())] {
        let server = backend.accept();
        server.expect(first);
        finish(client, server);
    }

    let gateway = &service.gateway;
    gateway.wait_for_outcome("closed", 4);
    gateway.wait_for_outcome("no_route", 1);
    assert_eq!(bytes_of(gateway, "edge:nonTls"), [BANNER.len() + 2, 4]);
    gateway.logged("log", 5);
}

fn preambles(direction: Direction) {
    let backend = Backend::manual();
    let ingress = Manifest::ingress("edge")
        .spec("acceptProxyProtocol", ["127.0.0.0/8"])
        .spec("postgres", true)
        .spec("helloTimeout", "60s");
    let mut service =
        direction.start(Gateway::options(), yaml![ingress, site("shop", HOST, backend.address)]);
    let gateway = &service.gateway;
    let header = PROXY_HEADER.as_bytes();
    let half_header = gateway.open(&header[..10]);
    let probe = gateway.open(PROXY_PROBE);
    let declined = gateway.open([header, GSS_REQUEST].concat());
    declined.expect("N");
    let agreed = gateway.open([header, SSL_REQUEST].concat());
    agreed.expect("S");
    service.wait_for_open(4);

    direction.upgrade(&mut service);
    half_header.send([&header[10..], SSL_REQUEST].concat());
    half_header.expect("S");
    declined.send(SSL_REQUEST);
    declined.expect("S");
    assert_eq!(service.gateway.json("/connections?client=192.0.2.7")["total"], 3);
    let hello = Hello::to(HOST).bytes();
    for client in [half_header, declined, agreed] {
        client.send(&hello);
        let server = backend.accept();
        server.expect(SSL_REQUEST);
        server.send("S");
        server.expect(&hello);
        finish(client, server);
    }
    drop(probe);
    service.gateway.wait_for_outcome("closed", 3);
    service.gateway.wait_for_outcome("no_hello", 1);
}

fn quic_sessions(direction: Direction) {
    let backend = Udp::backend();
    let mut service = direction.start(Gateway::options(), wire::shop(wire::ingress(), backend.address()));
    let [established, moved, answered, unanswered] =
        [(); 4].map(|()| Udp::client(1, service.gateway.address));
    let first_path = established.establish(HOST, b"backend1", &backend);
    let second_path = moved.chat(b"backend1", &backend);
    let answered_path = answered.begin(HOST, b"backend2", &backend);
    unanswered.send(&wire::initial(b"12345678", HOST));
    let (_, unanswered_path) = backend.receive();
    Udp::client(1, service.gateway.address).send(&wire::short(b"stranger", "for no session"));
    service.gateway.wait_for_metric(wire::DROPPED, &[], 1);
    let bytes = bytes_of(&service.gateway, "shop");

    direction.upgrade(&mut service);
    let carried = bytes_of(&service.gateway, "shop");
    assert!(carried[0] >= bytes[0] && carried[1] >= bytes[1] && bytes[1] > 0, "{bytes:?} {carried:?}");
    backend.send_to(unanswered_path, &wire::long(2, b"", b"backend3", 30));
    unanswered.receive();
    assert_eq!(established.chat(b"backend1", &backend), first_path);
    assert_eq!(moved.chat(b"backend1", &backend), second_path);
    assert_eq!(answered.chat(b"backend2", &backend), answered_path);
    assert_eq!(unanswered.chat(b"backend3", &backend), unanswered_path);
    let counters = ["snigate_active_connections", "snigate_connections_total", wire::DROPPED];
    assert_eq!(counters.map(|name| service.gateway.metric(name, &[])), [3, 0, 1]);
}

fn health_and_dns(direction: Direction) {
    let backend = Backend::named("shop");
    let nameserver = Nameserver::start();
    nameserver.answer("shop.internal", &[[127, 0, 0, 1]]);
    let check = json!({"interval": "1h", "unhealthyThreshold": 1});
    let manifests = yaml![
        site("shop", HOST, format!("shop.internal:{}", backend.address.port())),
        Manifest::route("sick", [Rule::host("sick.test").to("sick")]),
        Manifest::deployment("sick", [free_address()]).spec("healthCheck", check),
    ];
    let options = Gateway::options().args(&["--nameserver", &nameserver.address.to_string()]);
    let mut service = direction.start(options, manifests);
    let state = |gateway: &Gateway| gateway.json("/status?q=sick")["endpoints"][0]["state"].clone();
    service.gateway.wait_until_served_by(HOST, "shop");
    wait_for("the check", json!("unhealthy"), || state(&service.gateway));
    assert_eq!(service.gateway.who_serves("sick.test"), "nobody");
    service.wait_for_open(0);
    nameserver.fail();

    direction.upgrade(&mut service);
    assert_eq!(service.gateway.who_serves(HOST), "shop");
    wait_for("the verdict", json!("unhealthy"), || state(&service.gateway));
    assert_eq!(service.gateway.json("/status")["refused"][0]["sni"], "sick.test");
}

#[test]
#[ignore = "needs SNIGATE_RELEASED_BINARY, a build of the release with all features"]
fn an_endpoint_that_the_release_serves_while_it_is_unhealthy_is_judged_anew() {
    let backend = Backend::named_at(free_address(), "shop");
    let checked = free_address();
    let check = json!({"port": checked.port(), "interval": "1h", "unhealthyThreshold": 1});
    let manifests = yaml![
        Manifest::route("shop", [Rule::host(HOST).to("shop")]),
        Manifest::deployment("shop", [backend.address]).spec("healthCheck", check),
    ];
    let mut service = Direction::FromRelease.start(Gateway::options(), manifests);
    wait_for("the check", json!("unhealthy"), || {
        service.gateway.json("/status")["endpoints"][0]["state"].clone()
    });
    assert_eq!(service.gateway.who_serves(HOST), "shop");
    service.wait_for_open(0);
    let _passing = Backend::named_at(checked, "check");
    Direction::FromRelease.upgrade(&mut service);
    assert_eq!(service.gateway.who_serves(HOST), "shop");
}

#[cfg(feature = "offload")]
fn offloaded_connections(direction: Direction) {
    if !lab::enter() {
        return;
    }
    let backend = Backend::manual();
    let mut service =
        direction.start(Gateway::options().relay(RelayPath::Offload), site("shop", HOST, backend.address));
    let (client, server) = service.gateway.link(HOST, &backend);
    client.deliver(&noise(MIB), &server);
    let down = server.fill(flood());
    let (half_closed, half_closed_server) = service.gateway.link(HOST, &backend);
    half_closed.fin();
    half_closed_server.expect_rest("", End::Fin);

    direction.upgrade(&mut service);
    // No byte can pass a stopped process, unless the kernel forwards it.
    service.main.signal(Signal::STOP);
    client.expect(down);
    client.deliver(&noise(MIB), &server);
    service.main.signal(Signal::CONT);
    finish(client, server);
    half_closed_server.send("late");
    drop(half_closed_server);
    half_closed.expect_rest("late", End::Fin);

    let gateway = &service.gateway;
    gateway.wait_for_outcome("closed", 2);
    let hellos = 2 * Hello::to(HOST).bytes().len();
    assert_eq!(
        bytes_of(gateway, "shop"),
        [hellos + 2 * MIB + 2, 2 * lab::greeting().len() + down.len() + 2 * 4]
    );
    assert_eq!(gateway.metric("snigate_offload_total", &[("result", "offloaded")]), 2);
}
