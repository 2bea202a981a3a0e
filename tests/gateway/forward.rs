//! An ingress with `forward`: plain TCP.

mod postgres;

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::net::UnixListener;
use std::thread;

use serde_json::{Value, json};

use crate::hand_over::Service;
use crate::harness::*;
use crate::plain_http::assert_logged;

const HEADER: &str = "PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n";

fn forwarding(action: Value) -> Manifest {
    Manifest::ingress("edge").spec("forward", action)
}

fn edge() -> Manifest {
    forwarding(json!({"deploymentConfig": "db"}))
}

fn db(backend: &Backend) -> Manifest {
    Manifest::deployment("db", [backend.address])
}

/// Both ends of a connection on which nothing has been said.
#[track_caller]
fn link(gateway: &Gateway, backend: &Backend) -> (Peer, Peer) {
    (Peer::connect(gateway.address), backend.accept())
}

/// Which [`Backend::named`] greets a silent client, or `nobody`.
#[track_caller]
fn greeter(client: Peer) -> String {
    client.greeting().unwrap_or_else(|| "nobody".to_owned())
}

/// With one worker, a silent client reaches the backend before a later one that speaks, unless the kernel holds it back.
#[track_caller]
fn assert_silence_is_not_waited_out(gateway: &Gateway, backend: &Backend) {
    let silent = Peer::connect(gateway.address);
    let speaking = gateway.open("speaking");
    let [first, second] = [backend.accept(), backend.accept()];
    first.send("1");
    second.send("2");
    assert_eq!([silent.receive(1), speaking.receive(1)], [b"1", b"2"]);
}

fn either_side_speaks_first_and_half_closes(path: RelayPath) {
    let backend = Backend::manual();
    let gateway =
        Gateway::options().relay(path).args(&["--access-log", "log"]).start(yaml![edge(), db(&backend)]);
    for (index, server_is_first) in [true, false].into_iter().enumerate() {
        let (client, server) = link(&gateway, &backend);
        let [first, second] = if server_is_first { [&server, &client] } else { [&client, &server] };
        for len in [10, 1, MIB] {
            first.deliver(&noise(len), second);
            second.deliver(&noise(len), first);
        }
        first.fin();
        second.expect_rest("", End::Fin);
        second.deliver(b"bye", first);
        second.fin();
        first.expect_rest("", End::Fin);
        let bytes = |is_last| MIB + 11 + if is_last { 3 } else { 0 };
        let expected = json!({
            "protocol": "tcp", "route": "edge:forward", "sni": null, "endpoint": backend.address,
            "outcome": "closed", "bytesIn": bytes(server_is_first), "bytesOut": bytes(!server_is_first),
            "offloaded": path == RelayPath::Offload,
        });
        assert_logged(&gateway, index, expected);
    }
}

fn a_client_may_end_before_it_has_spoken(path: RelayPath) {
    let backend = Backend::manual();
    let gateway = Gateway::options().relay(path).start(yaml![edge(), db(&backend)]);
    let (client, server) = link(&gateway, &backend);
    client.fin();
    server.expect_rest("", End::Fin);
    server.deliver(&noise(MIB), &client);

    let (client, server) = link(&gateway, &backend);
    server.deliver(b"ready", &client);
    client.reset();
    server.expect_rest("", End::Reset);
}

on_every_path!(either_side_speaks_first_and_half_closes, a_client_may_end_before_it_has_spoken);

#[test]
fn whatever_the_bytes_look_like_they_pass_unchanged() {
    let backend = Backend::manual();
    let gateway = Gateway::start(yaml![edge(), db(&backend)]);
    let cancel = b"\0\0\0\x10\x04\xd2\x16\x2epid.key.";
    for first in [&Hello::to("shop.test").bytes()[..], b"\x16", HEADER.as_bytes(), cancel, &noise(48 * KIB)] {
        let client = gateway.open(first);
        client.fin();
        backend.accept().expect_rest(first, End::Fin);
    }
}

#[test]
fn a_server_on_a_unix_socket_that_speaks_and_closes_at_once_is_heard() {
    const ROUNDS: u64 = 200;
    let folder = Folder::empty();
    let listener = UnixListener::bind(folder.path("s")).unwrap();
    let endpoint = format!("unix:{}", folder.path("s").display());
    let gateway = Gateway::start(yaml![edge(), Manifest::deployment("db", [endpoint])]);
    thread::spawn(move || {
        for stream in listener.incoming().take(ROUNDS as usize) {
            stream.unwrap().write_all(b"noon").unwrap();
        }
    });
    for _ in 0..ROUNDS {
        Peer::connect(gateway.address).expect_rest("noon", End::Fin);
    }
    gateway.wait_for_outcome("closed", ROUNDS);
}

#[test]
fn weights_standby_and_drain_choose_the_backend() {
    let [blue, green, spare] = ["blue", "green", "spare"].map(Backend::named);
    let manifests = |drains: bool| {
        let destinations = json!([
            {"deploymentConfig": "blue", "weight": 50, "drain": drains},
            {"deploymentConfig": "green", "weight": 50},
            {"deploymentConfig": "spare", "standby": true},
        ]);
        let backends = [("blue", blue.address), ("green", green.address), ("spare", spare.address)];
        let backends = backends.map(|(name, address)| Manifest::deployment(name, [address]).to_string());
        yaml![forwarding(json!({"destinations": destinations})), backends.concat()]
    };
    let [shared, drained] = [false, true].map(manifests);
    let gateway = Gateway::start(shared);
    let greeters =
        || Vec::from_iter(BTreeSet::from_iter((0..40).map(|_| greeter(Peer::connect(gateway.address)))));
    assert_eq!(greeters(), ["blue", "green"]);
    gateway.reload(drained);
    assert_eq!(greeters(), ["green"]);
    drop(green);
    assert_eq!(greeters(), ["spare"]);
    drop(spare);
    assert_eq!(greeter(Peer::connect(gateway.address)), "nobody");
}

#[test]
fn guards_and_refuse_keep_clients_from_the_backend() {
    let backend = Backend::manual();
    let action = json!({"deploymentConfig": "db", "allow": "127.0.7.0/24", "maxConnectionsPerClient": 1});
    let gateway = Gateway::start(yaml![forwarding(action).spec("deny", "127.0.7.9"), db(&backend)]);
    let client = Peer::connect_from([127, 0, 7, 1], gateway.address);
    let server = backend.accept();
    for source in [[127, 0, 8, 1], [127, 0, 7, 9], [127, 0, 7, 1]] {
        Peer::connect_from(source, gateway.address).expect_hang_up();
    }
    gateway.wait_for_outcome("denied", 2);
    gateway.wait_for_outcome("over_limit", 1);

    gateway.reload(forwarding(json!({"refuse": true})).to_string());
    Peer::connect_from([127, 0, 7, 2], gateway.address).expect_hang_up();
    gateway.wait_for_outcome("denied", 3);
    backend.assert_not_dialled();
    server.deliver(b"still open", &client);
}

#[test]
fn a_silent_connection_is_neither_timed_out_nor_evicted_as_a_missing_hello() {
    let backend = Backend::manual();
    let ingress = edge().spec("maxConnections", 2).spec("acceptProxyProtocol", "127.0.0.1");
    let gateway = Gateway::start(yaml![ingress.clone().spec("helloTimeout", "1s"), db(&backend)]);
    let first = (gateway.open(HEADER), backend.accept());
    Peer::connect(gateway.address).expect_hang_up();
    gateway.wait_for_outcome("hello_timeout", 1);

    gateway.reload(yaml![ingress.spec("helloTimeout", "1m"), db(&backend)]);
    let without_header = Peer::connect(gateway.address);
    gateway.wait_for_metric("snigate_active_connections", &[], 2);
    let second = (gateway.open(HEADER), backend.accept());
    without_header.expect_hang_up();
    let refused = Peer::connect(gateway.address);
    refused.try_send(HEADER);
    refused.expect_hang_up();
    for (client, server) in [first, second] {
        server.deliver(b"ready", &client);
    }
}

#[test]
fn its_idle_timeout_counts_from_the_connect() {
    let backend = Backend::manual();
    let action = json!({"deploymentConfig": "db", "idleTimeout": "200ms"});
    let gateway = Gateway::start(yaml![forwarding(action), db(&backend)]);
    let (client, server) = link(&gateway, &backend);
    client.expect_rest("", End::Reset);
    server.expect_rest("", End::Reset);
    gateway.wait_for_outcome("idle_timeout", 1);
}

#[test]
fn proxy_headers_work_in_both_directions_and_a_probe_is_not_passed_on() {
    let backend = Backend::manual();
    let ingress = edge().spec("acceptProxyProtocol", "127.0.0.1").spec("deny", "192.0.2.9");
    let gateway = Gateway::start(yaml![ingress, db(&backend).spec("proxyProtocol", "v1")]);
    for unserved in
        [&b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0"[..], b"no header", b"PROXY TCP4 192.0.2.9 192.0.2.2 1 2\r\n"]
    {
        let client = gateway.open(unserved);
        let _ = client.stream.shutdown(std::net::Shutdown::Write);
        client.expect_hang_up();
        backend.assert_not_dialled();
    }
    for first in ["", "EHLO\r\n"] {
        let client = gateway.open(format!("{HEADER}{first}"));
        let server = backend.accept();
        server.expect(format!("{HEADER}{first}"));
        server.deliver(b"220 ready\r\n", &client);
        client.deliver(b"QUIT\r\n", &server);
    }
}

#[test]
fn a_reload_turns_an_ingress_into_it_and_back() {
    let backend = Backend::manual();
    let tls = yaml![Manifest::ingress("edge"), site("db", "db.test", backend.address)];
    let gateway = Gateway::options().workers(1).start(&tls);
    let by_name = gateway.link("db.test", &backend);

    gateway.reload(yaml![edge(), db(&backend)]);
    assert_silence_is_not_waited_out(&gateway, &backend);
    let forwarded = link(&gateway, &backend);

    gateway.reload(&tls);
    gateway.open("plain").expect_hang_up();
    gateway.wait_for_outcome("not_tls", 1);
    for (client, server) in [by_name, forwarded, gateway.link("db.test", &backend)] {
        client.deliver(b"ping", &server);
        server.deliver(b"pong", &client);
    }
}

#[test]
fn no_upgrade_makes_silent_clients_wait_whether_it_fails_or_works() {
    let backend = Backend::manual();
    let manifests = yaml![edge(), db(&backend)];
    let mut service = Service::start(Gateway::options().workers(1), &manifests);
    service.gateway.reload_refused(edge().to_string());
    service.main.signal(Signal::USR2);
    wait_for("the upgrade to fail", [0, 1], || service.upgrades());
    assert_silence_is_not_waited_out(&service.gateway, &backend);

    service.gateway.reload(&manifests);
    service.upgrade();
    assert_silence_is_not_waited_out(&service.gateway, &backend);
}

#[test]
fn a_connection_moves_through_an_upgrade_at_every_stage() {
    let backend = Backend::manual();
    let (slow, filler) = Backend::unresponsive();
    let slow_address = free_address();
    let slow_ingress = Manifest::ingress("slow").listen([slow_address]);
    let manifests = yaml![
        edge().spec("acceptProxyProtocol", "127.0.0.1"),
        db(&backend),
        slow_ingress.spec("forward", json!({"deploymentConfig": "slow"})),
        Manifest::deployment("slow", [slow.address]).spec("connectTimeout", "20s")
    ];
    let mut service = Service::start(Gateway::options(), manifests);
    let gateway = &service.gateway;
    let [silent, greeted, half_closed] = [(); 3].map(|()| (gateway.open(HEADER), backend.accept()));
    greeted.1.deliver(b"ready", &greeted.0);
    half_closed.0.fin();
    half_closed.1.expect_rest("", End::Fin);
    let in_header = gateway.open(&HEADER[..9]);
    let dialing = Peer::connect(slow_address);
    service.wait_for_open(5);

    service.upgrade();
    half_closed.1.deliver(b"late", &half_closed.0);
    in_header.send(&HEADER[9..]);
    drop((slow.accept(), filler));
    for (client, server) in [silent, greeted, (in_header, backend.accept()), (dialing, slow.accept())] {
        server.deliver(b"ping", &client);
        client.deliver(b"pong", &server);
    }
}

#[test]
fn what_it_cannot_honour_is_an_error() {
    let endpoint = || Manifest::deployment("db", ["127.0.0.1:5432"]);
    Folder::with(yaml![edge(), endpoint()]).snigate(&["check", "--strict"]).exits(0);
    let both = json!({"deploymentConfig": "db", "destinations": [{"deploymentConfig": "db"}]});
    let route = Manifest::route("db", [Rule::host("db.test").to("db")]);
    for (manifests, cause) in [
        (yaml![edge().spec("nonTls", json!({"deploymentConfig": "db"})), endpoint()], "`nonTls` can't apply"),
        (yaml![edge().spec("postgres", true), endpoint()], "`postgres` can't apply"),
        (yaml![edge().spec("quic", true), endpoint()], "`quic` can't apply"),
        (yaml![edge().spec("httpListen", ":80"), endpoint()], "`httpListen` can't apply"),
        (yaml![forwarding(json!({})), endpoint()], "deploymentConfig"),
        (
            yaml![forwarding(json!({"deploymentConfig": "db", "proxyProtocol": "v2"})), endpoint()],
            "in the DeploymentConfig",
        ),
        (yaml![forwarding(both), endpoint()], "beside `destinations`"),
        (yaml![forwarding(json!({"deploymentConfig": "db", "httpPort": 80})), endpoint()], "httpPort"),
        (yaml![forwarding(json!({"deploymentConfig": "db", "refuse": true})), endpoint()], "refuse"),
        (yaml![edge(), endpoint(), route.clone().meta("public-ingress", "edge")], "takes no routes"),
        (yaml![edge(), endpoint(), route], "forward"),
        (yaml![edge(), Manifest::deployment("db", ["$sni:443"])], "name"),
    ] {
        Folder::with(manifests).check().exits(1).says(cause);
    }
}

#[test]
fn a_backend_without_a_port_is_pointed_out() {
    let check = |ingress: Manifest| {
        Folder::with(yaml![ingress, Manifest::deployment("db", ["db.inner"])]).snigate(&["check", "--strict"])
    };
    check(edge().spec("listen", ":3306")).exits(1).says("is dialled at 443");
    check(edge().spec("listen", ":443")).exits(0);
    check(forwarding(json!({"deploymentConfig": "db", "port": 3306})).spec("listen", ":3306")).exits(0);
    let ssh = json!({"protocol": "ssh", "deploymentConfig": "db"});
    check(Manifest::ingress("edge").spec("nonTls", ssh)).exits(1).says("is dialled at 443");
}
