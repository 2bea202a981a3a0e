//! Connections that are dialled before their client has spoken: those of `forward` and of `afterSilence`.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use super::*;
use crate::hand_over::Service;
use crate::plain_http::get;

fn forwarding(addresses: (IpAddr, IpAddr), proxy_protocol: &str) -> Site {
    let site = Site::with(addresses, &["--offload=all", "--access-log=log"], |ingress, deployment| {
        yaml![ingress, deployment]
    });
    let ingress = Manifest::ingress("edge").listen([format!(":{}", site.address.port())]);
    site.gateway.reload(yaml![
        ingress.spec("forward", json!({"deploymentConfig": "shop"})),
        Manifest::deployment("shop", [site.backend.address]).spec("proxyProtocol", proxy_protocol)
    ]);
    site
}

fn connect(site: &Site) -> (Peer, Peer) {
    (Peer::connect(site.address), site.backend.accept())
}

/// The server's greeting, if any, the client's first words, and the answer at which the kernel takes over.
#[track_caller]
fn converse(greeting: &[u8], (client, server): (Peer, Peer)) -> (Peer, Peer) {
    server.deliver(greeting, &client);
    client.deliver(b"login", &server);
    server.deliver(b"welcome", &client);
    (client, server)
}

in_the_lab! {
    fn whichever_side_speaks_first_and_behind_a_proxy_header() {
        for addresses in FAMILIES {
            for version in ["none", "v2"] {
                let site = forwarding(addresses, version);
                for greeting in [&b""[..], b"220 ready\r\n", &noise(8 * KIB)] {
                    let link = connect(&site);
                    if version == "v2" {
                        let head = link.1.receive(16);
                        link.1.receive(head[15].into());
                    }
                    site.assert_offloaded(&converse(greeting, link));
                }
                site.gateway.wait_for_outcome("closed", 3);
                assert_eq!([site.result("offloaded"), site.gateway.metric("snigate_offload_total", &[])], [3, 3]);
            }
        }
    }

    fn a_client_that_has_spoken_before_the_dial() {
        let site = forwarding(FAMILIES[0], "none");
        let client = site.gateway.process.while_stopped(|| {
            let client = Peer::connect(site.address);
            client.send("login");
            client.flush();
            client
        });
        let server = site.backend.accept();
        server.expect("login");
        server.deliver(b"welcome", &client);
        site.assert_offloaded(&(client, server));
    }

    fn a_client_that_was_routed_for_its_silence() {
        let entry = json!({"deploymentConfig": "shop", "afterSilence": "50ms"});
        let site = Site::with(FAMILIES[0], &["--offload=all"], |ingress, deployment| yaml![ingress.spec("nonTls", entry.clone()), deployment]);
        site.assert_offloaded(&converse(b"220 ready\r\n", connect(&site)));
    }

    /// The sockets see no packet after the switch, so their own keepalive would end a live flow.
    fn a_client_that_speaks_once_the_relay_has_turned_keepalive_on() {
        let site = forwarding(FAMILIES[0], "none");
        let link = connect(&site);
        let keepalives = || lab::sh("gateway", "ss -Htno").stdout.matches("keepalive").count();
        wait_for("keepalive", 2, keepalives);
        let link = converse(b"220 ready\r\n", link);
        site.assert_offloaded(&link);
        assert_eq!(keepalives(), 0);
    }

    fn a_long_greeting_and_words_that_cross_are_relayed_and_counted_whole() {
        let site = forwarding(FAMILIES[0], "none");
        site.assert_relayed(&converse(&noise(17 * KIB), connect(&site)), "early_data");

        let site = forwarding(FAMILIES[0], "none");
        let (client, server) = connect(&site);
        server.deliver(b"ready", &client);
        client.deliver(b"one", &server);
        client.deliver(b"two", &server);
        server.deliver(b"answer", &client);
        drop((client, server));
        let line = &site.gateway.logged("log", 1)[0];
        assert_eq!(json!([line["offloaded"], line["bytesIn"], line["bytesOut"]]), json!([false, 6, 11]));
        drop(connect(&site));
        site.gateway.wait_for_outcome("closed", 2);
        assert_eq!([site.result("early_data"), site.result("unanswered")], [1, 1]);
    }

    /// Both ends of SSH greet without waiting for the other.
    fn greetings_that_race_are_never_lost() {
        const ROUNDS: u64 = 600;
        let site = forwarding(FAMILIES[0], "none");
        let start = Barrier::new(2);
        let greet = |peer: &Peer, micros: u64| {
            start.wait();
            let until = Instant::now() + Duration::from_micros(micros);
            while Instant::now() < until {}
            peer.send("banner");
            peer.expect("banner");
            peer.send("keys");
            peer.expect("keys");
        };
        for round in 0..ROUNDS {
            let (client, server) = connect(&site);
            thread::scope(|scope| {
                scope.spawn(|| greet(&client, round));
                greet(&server, ROUNDS / 2);
            });
        }
        for line in site.gateway.logged("log", ROUNDS as usize) {
            assert_eq!(json!([line["outcome"], line["bytesIn"], line["bytesOut"]]), json!(["closed", 10, 10]));
        }
        let switched = site.result("offloaded");
        assert!(switched > 0 && switched < ROUNDS, "{switched}");
        assert_eq!(site.gateway.metric("snigate_offload_total", &[]), ROUNDS);
    }

    fn an_upgrade_keeps_a_switched_flow_and_leaves_the_others_to_the_relay() {
        let backend = Backend::manual();
        let ingress = Manifest::ingress("edge").spec("forward", json!({"deploymentConfig": "db"}));
        let manifests = yaml![ingress, Manifest::deployment("db", [backend.address])];
        let mut service = Service::start(Gateway::options().relay(RelayPath::Offload), manifests);
        let [switched, armed, offered] = [(); 3].map(|()| (Peer::connect(service.gateway.address), backend.accept()));
        let switched = converse(b"ready", switched);
        for (client, server) in [&armed, &offered] {
            server.deliver(b"ready", client);
        }
        armed.0.deliver(b"login", &armed.1);

        service.upgrade();
        armed.1.deliver(b"welcome", &armed.0);
        for (index, (client, server)) in [switched, armed, converse(b"", offered)].into_iter().enumerate() {
            client.deliver(b"query", &server);
            server.deliver(b"rows", &client);
            drop((client, server));
            let line = &service.gateway.logged("log", index + 1)[index];
            assert_eq!(json!([line["offloaded"], line["bytesIn"], line["bytesOut"]]), json!([index == 0, 10, 16]));
        }
        assert_eq!(service.gateway.metric("snigate_offload_total", &[("result", "upgrade")]), 2);
    }

    fn a_request_below_paths_is_never_offloaded() {
        let site = Site::new();
        let plain = SocketAddr::new(site.address.ip(), free_address().port());
        let http = json!({"destinations": [{"deploymentConfig": "shop"}], "paths": ["/open"]});
        site.gateway.reload(yaml![
            Manifest::ingress("edge").spec("httpListen", plain.to_string()),
            Manifest::route("shop", [Rule::host(HOST).to("shop").action("http", http)]),
            Manifest::deployment("shop", [site.backend.address])
        ]);
        let client = Peer::connect(plain);
        client.send(get(HOST, "/open"));
        let server = site.backend.accept();
        server.expect(format!("GET /open HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n\r\n"));
        server.deliver(b"HTTP/1.1 204 No Content\r\n\r\n", &client);
        client.send(get(HOST, "/admin"));
        server.expect_rest("", End::Fin);
        assert_eq!(site.result("offloaded"), 0);
    }
}
