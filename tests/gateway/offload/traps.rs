//! What could stall or kill a connection once it has been switched.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use socket2::{Domain, Protocol, Socket, Type};

use super::*;

/// Sends a bare segment with a wrong sequence number, in the name of the client at `from`.
fn forge(from: SocketAddr, to: SocketAddr, flags: u8) {
    let mut words = [from.port(), to.port(), 0x1234, 0x5678, 0, 0, 0x5000 | u16::from(flags), 1000, 0, 0];
    let pseudo = [0xc000, 0x0202, 0xc633, 0x6402, 6, 20];
    words[8] = !((words.iter().chain(&pseudo).map(|&word| u32::from(word)).sum::<u32>() % 0xffff) as u16);
    let raw = lab::within("client", || Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::TCP)).unwrap());
    raw.send_to(words.map(u16::to_be_bytes).as_flattened(), &to.into()).unwrap();
}

/// Ends `peer` as a crash of its machine would.
fn vanish(machine: &str, peer: Peer) {
    nft(machine, "filter", "output", "tcp flags rst drop");
    peer.reset();
    forget_rules(machine);
}

in_the_lab! {
    fn a_narrower_path_is_reported_to_the_sender() {
        lab::sh("router", "ip route add 192.0.2.2 dev lan mtu 1300; ip route add 2001:db8::2 dev lan mtu lock 1300");
        for addresses in FAMILIES {
            let site = Site::between(addresses);
            let link = site.link();
            assert!(link.1.socket().tcp_mss().unwrap() > 1400);
            site.assert_offloaded(&link);
            assert!(link.1.socket().tcp_mss().unwrap() < 1300);
        }
    }

    fn stray_resets_fins_and_syns_end_nothing() {
        let site = Site::new();
        let link = site.link();
        let opened = counter("backend", "TcpExtTCPSYNChallenge");
        for flags in [0x04, 0x14, 0x11, 0x02] {
            forge(link.0.stream.local_addr().unwrap(), site.address, flags);
            site.assert_offloaded(&link);
        }
        assert_eq!(counter("backend", "TcpExtTCPSYNChallenge"), opened, "a SYN was forwarded");
        assert_eq!(site.gateway.metric("snigate_connections_total", &[]), 0);
        drop(link);
        site.gateway.wait_for_outcome("closed", 1);
    }

    /// After a loss, a true reset can have a number that the programs don't expect.
    fn a_doubtful_reset_has_both_ends_probed() {
        let site = Site::new();
        let (client, server) = site.link();
        exchange(&client, &server);
        server.flush();
        let address = client.stream.local_addr().unwrap();
        vanish("client", client);
        forge(address, site.address, 0x04);
        server.expect_rest("", End::Reset);
        site.gateway.wait_for_outcome("reset", 1);
    }

    fn doubtful_resets_do_not_use_up_a_live_ends_probes() {
        let site = Site::new();
        let link = site.link();
        let address = link.0.stream.local_addr().unwrap();
        for machine in ["client", "backend"] {
            nft(machine, "filter", "input", "meta l4proto tcp drop");
        }
        for _ in 0..20 {
            forge(address, site.address, 0x04);
            // Resets that come within a few milliseconds count as one.
            thread::sleep(Duration::from_millis(10));
        }
        ["client", "backend"].into_iter().for_each(forget_rules);
        site.assert_offloaded(&link);
    }

    fn a_client_that_comes_back_on_a_live_tuple_is_routed_anew() {
        let site = Site::new();
        let (client, server) = site.link();
        exchange(&client, &server);
        let address = client.stream.local_addr().unwrap();
        vanish("client", client);

        let socket = lab::socket_for(site.address);
        socket.bind(&address.into()).unwrap();
        site.assert_offloaded(&site.link_from(Peer::connect_with(socket, site.address)));
        server.expect_rest("", End::Reset);
        site.gateway.wait_for_outcome("reset", 1);
    }

    fn a_tuple_that_lingers_can_be_used_again_at_once() {
        let site = Site::new();
        lab::sh("gateway", "echo 40000 40000 > /proc/sys/net/ipv4/ip_local_port_range");
        for _ in 0..20 {
            let socket = lab::socket_for(site.address);
            socket.set_reuse_address(true).unwrap();
            socket.bind(&SocketAddr::from(([192, 0, 2, 2], 5000)).into()).unwrap();
            let (client, server) = site.link_from(Peer::connect_with(socket, site.address));
            client.deliver(b"request", &server);
            drop(server);
            client.expect_rest("", End::Fin);
            drop(client);
            wait_until("the gateway's sockets to close", || lab::sh("gateway", "ss -Htn dst 10.0.0.5").stdout.is_empty());
        }
        lab::sh("gateway", "echo 41000 60000 > /proc/sys/net/ipv4/ip_local_port_range");
        assert_eq!(site.result("offloaded"), 20);
    }

    fn a_lost_last_acknowledgement_is_made_up_for() {
        let site = Site::new();
        let (client, server) = site.link();
        client.fin();
        server.expect_rest("", End::Fin);
        nft("backend", "filter", "input", "meta l4proto tcp drop");
        server.fin();
        site.gateway.wait_for_outcome("closed", 1);
        forget_rules("backend");
        wait_until("the backend's socket to close", || lab::sh("backend", "ss -Htn").stdout.is_empty());
        assert_eq!(counter("gateway", "TcpExtTCPAbortOnClose"), 0);
        assert!(server.socket().take_error().unwrap().is_none());
    }

    /// Else the gateway's socket would send the hello again and again, and in the end give up.
    fn a_backend_that_acknowledges_the_hello_with_its_answer() {
        let site = Site::new();
        nft("backend", "filter", "output", "tcp flags == ack ip length <= 52 drop");
        let link = site.link();
        forget_rules("backend");
        wait_until("the hello to be acknowledged", || {
            lab::sh("gateway", "ss -Htn dst 10.0.0.5").stdout.split_whitespace().nth(2) == Some("0")
        });
        site.assert_offloaded(&link);
    }

    fn a_clients_packet_that_races_the_switch_is_never_lost() {
        let site = Site::new();
        let hello = Hello::to(HOST).bytes();
        let start = Barrier::new(2);
        let pause = |micros: u64| {
            start.wait();
            let until = Instant::now() + Duration::from_micros(micros);
            while Instant::now() < until {}
        };
        for round in 0..1000 {
            let client = Peer::connect(site.address);
            client.send(&hello);
            let server = site.backend.accept();
            server.expect(&hello);
            thread::scope(|scope| {
                scope.spawn(|| (pause(round % 200), client.send("early")));
                (pause(100), server.send("answer"))
            });
            server.expect("early");
            client.expect("answer");
        }
        site.gateway.wait_for_outcome("closed", 1000);
        let switched = site.result("offloaded");
        let relayed = site.result("early_data");
        assert!(switched > 0 && relayed > 0 && switched + relayed == 1000, "{switched} and {relayed}");
    }

    /// It takes the two minutes of keepalive. The host's firewall has forgotten all but the last flow, and would forget that too.
    fn dead_peers_are_found_and_quiet_ones_are_kept() {
        firewall::raise();
        firewall::tune("timeout_established", 90);
        let site = Site::with(FAMILIES[0], &["--offload=all", "--access-log=log"], |ingress, deployment| yaml![ingress, deployment]);
        let (quiet, (rebooted, its_client), (unplugged, its_server)) = (site.link(), { let (client, server) = site.link(); (server, client) }, site.link());
        for (client, server) in [(&quiet.0, &quiet.1), (&its_client, &rebooted), (&unplugged, &its_server)] {
            exchange(client, server);
            server.flush();
        }
        firewall::forget_connections();
        let remembered = site.link();
        vanish("backend", rebooted);
        nft("router", "filter", "forward", &format!("tcp dport {} drop", unplugged.stream.local_addr().unwrap().port()));

        for survivor in [its_client, its_server] {
            survivor.stream.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
            survivor.expect_rest("", End::Reset);
        }
        let ends: Vec<_> = site.gateway.logged("log", 2).iter().map(|line| format!("{} {}", line["outcome"], line["endedBy"])).collect();
        assert_eq!(ends, [r#""reset" "backend""#, r#""reset" "client""#]);
        site.assert_offloaded(&quiet);
        site.assert_offloaded(&remembered);
        site.gateway.process.signal(Signal::KILL);
        remembered.0.expect_rest("", End::Reset);
        remembered.1.expect_rest("", End::Reset);
    }
}
