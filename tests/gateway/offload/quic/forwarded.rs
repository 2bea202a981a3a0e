//! What the kernel forwards of a session, and what still comes to the gateway.

use std::io::IoSliceMut;

use quinn::udp::{EcnCodepoint, RecvMeta, Transmit, UdpSocketState};

use super::*;
use crate::manual::read;

/// Sends datagrams of one length as one batch, with DF.
fn send_batch(from: &Udp, to: SocketAddr, datagrams: &[Vec<u8>], ecn: Option<EcnCodepoint>) {
    let segment_size = (datagrams.len() > 1).then(|| datagrams[0].len());
    let transmit =
        Transmit { destination: to, ecn, contents: &datagrams.concat(), segment_size, src_ip: None };
    tuned(from).try_send((&from.0).into(), &transmit).unwrap();
}

/// Reads until `count` datagrams have come, however they are batched. Each has its marking.
fn receive_batch(at: &Udp, state: &UdpSocketState, count: usize) -> Vec<(Vec<u8>, Option<EcnCodepoint>)> {
    let mut datagrams = Vec::new();
    let mut buffer = vec![0; 65_536];
    while datagrams.len() < count {
        let mut meta = [RecvMeta::default()];
        state.recv((&at.0).into(), &mut [IoSliceMut::new(&mut buffer)], &mut meta).unwrap();
        let [RecvMeta { len, stride, ecn, .. }] = meta;
        datagrams.extend(buffer[..len].chunks(stride).map(|datagram| (datagram.to_vec(), ecn)));
    }
    datagrams
}

/// Has the socket take batches, and report markings.
fn tuned(udp: &Udp) -> UdpSocketState {
    let state = UdpSocketState::new((&udp.0).into()).unwrap();
    udp.0.set_nonblocking(false).unwrap();
    state
}

fn padded(id: &[u8], number: usize, len: usize) -> Vec<u8> {
    short(id, &format!("{number:width$}", width = len - 1 - id.len()))
}

fn assert_batches_pass(site: &Site) {
    let Session { client, seen, .. } = &site.session(ID);
    for (from, to, at) in [(client, site.address, &site.backend), (&site.backend, *seen, client)] {
        let state = tuned(at);
        let mut batch = Vec::from_iter((0..20).map(|number| padded(ID, number, 1200)));
        batch.push(short(ID, "the last is shorter"));
        let before = bytes(&site.gateway);
        site.gateway.process.while_stopped(|| {
            for ecn in [None, Some(EcnCodepoint::Ect0), Some(EcnCodepoint::Ect1), Some(EcnCodepoint::Ce)] {
                send_batch(from, to, &batch, ecn);
                let expected = Vec::from_iter(batch.iter().map(|datagram| (datagram.clone(), ecn)));
                assert_eq!(receive_batch(at, &state, batch.len()), expected);
            }
        });
        let counted = bytes(&site.gateway).iter().sum::<u64>() - before.iter().sum::<u64>();
        assert_eq!(counted, 4 * batch.concat().len() as u64);

        // The gateway drops an Initial that doesn't decrypt, if a client has sent it.
        let mut initial = initial(b"whatever", HOST);
        *initial.last_mut().unwrap() ^= 1;
        let mut mixed = vec![padded(ID, 1, initial.len()), initial, short(ID, "last")];
        send_batch(from, to, &mixed, None);
        if to == site.address {
            mixed.remove(1);
        }
        let mut arrived = Vec::from_iter(receive_batch(at, &state, mixed.len()).into_iter().map(|it| it.0));
        arrived.sort();
        mixed.sort();
        assert_eq!(arrived, mixed);
    }
    site.gateway.wait_for_metric(DROPPED, &[("reason", "unreadable")], 1);
}

in_the_lab! {
    fn short_headers_pass_a_stopped_gateway_and_long_ones_wait_for_it() {
        for addresses in FAMILIES {
            let site = Site::between(addresses);
            let session = site.session(ID);
            let handshake = long(2, ID, b"", 40);
            let before = [bytes_in(&site.listed(&session)), bytes(&site.gateway)];
            site.gateway.process.while_stopped(|| {
                session.client.send(&handshake);
                site.backend.send_to(session.seen, &handshake);
                (0..10).for_each(|_| session.chat(&site.backend));
            });
            site.backend.expect(&handshake);
            session.client.expect(&handshake);
            site.assert_offloaded(&session);

            let after = before.map(|before| [0, 1].map(|way| before[way] + 11 * chat_bytes()[way] + handshake.len() as u64));
            let listed = site.listed(&session);
            assert_eq!([bytes_in(&listed), bytes(&site.gateway)], after);
            assert_eq!(listed["offloaded"], true);
            assert_eq!([site.result("offloaded"), site.gateway.metric(FLOWS, &[])], [1, 1]);
        }
    }

    fn batches_keep_their_datagrams_and_their_ecn_marks() {
        FAMILIES.into_iter().for_each(|addresses| assert_batches_pass(&Site::between(addresses)));
    }

    /// Every checksum is then computed and verified, and the gateway's GRO makes batches of single datagrams.
    fn links_without_checksum_offload_and_with_gro() {
        for (machine, links) in [("client", "eth0"), ("router", "lan wan"), ("gateway", "outside inside"), ("backend", "eth0")] {
            lab::sh(machine, &format!("for link in {links}; do ethtool -K $link tx off rx off tso off tx-udp-segmentation off; done"));
        }
        for gro in ["off", "on"] {
            lab::sh("gateway", &format!("for link in outside inside; do ethtool -K $link gro {gro}; done"));
            FAMILIES.into_iter().for_each(|addresses| assert_batches_pass(&Site::between(addresses)));
        }
    }

    /// The programs then get checksums that are yet to be finished, and the gateway's own links finish them.
    fn partial_checksums_come_out_right() {
        lab::sh("gateway", "for link in outside inside; do ethtool -K $link tx off tx-udp-segmentation off; done");
        for (machine, link) in [("client", "eth0"), ("backend", "eth0"), ("router", "wan")] {
            lab::sh(machine, &format!("ethtool -K {link} rx off"));
        }
        FAMILIES.into_iter().for_each(|addresses| assert_batches_pass(&Site::between(addresses)));
    }

    fn a_datagram_that_is_too_big_for_the_way_out_is_dropped_and_counted() {
        for (addresses, headers) in FAMILIES.into_iter().zip([28, 48]) {
            let site = Site::between(addresses);
            let session = site.session(ID);
            lab::sh("gateway", "ip link set inside mtu 1400");
            let fitting = padded(ID, 0, 1400 - headers);
            let too_big = padded(ID, 0, 1401 - headers);
            site.gateway.process.while_stopped(|| {
                for count in [1, 2] {
                    send_batch(&session.client, site.address, &vec![too_big.clone(); count], None);
                    send_batch(&session.client, site.address, &vec![fitting.clone(); count], None);
                    (0..count).for_each(|_| _ = site.backend.expect(&fitting));
                }
            });
            site.gateway.wait_for_metric(DROPPED, &[("reason", "send_failed")], 3);
            site.assert_offloaded(&session);
            lab::sh("gateway", "ip link set inside mtu 1500");
        }
    }

    fn a_wildcard_bind_answers_from_the_address_that_was_asked() {
        lab::sh("gateway", "ip address add 198.51.100.3/24 dev outside");
        let site = Site::new();
        let first = site.session(ID);
        // The same client socket is another client at another of the gateway's addresses.
        let client = Udp(first.client.0.try_clone().unwrap());
        client.0.connect(("198.51.100.3", site.address.port())).unwrap();
        site.assert_offloaded(&Session::open(client, b"backend2", &site.backend));
        first.client.0.connect(site.address).unwrap();
        site.assert_offloaded(&first);
    }

    fn a_bridge_is_offloaded_and_its_port_alone_is_not() {
        lab::sh("gateway", "ip link add name docker type bridge; ip address flush dev inside; ip link set inside master docker
            ip address add 10.0.0.1/24 dev docker; ip link set docker up");
        let site = Site::new();
        site.assert_offloaded(&site.session(ID));
        let site = Site::with(FAMILIES[0], &["--offload=outside,inside"], |ingress, deployment| yaml![ingress, deployment]);
        site.assert_relayed(&site.session(ID), "unseen");
    }

    fn an_ipv4_route_by_an_ipv6_router() {
        lab::sh("gateway", "ip route replace default via inet6 2001:db8:1::1 dev outside");
        let site = Site::new();
        site.assert_offloaded(&site.session(ID));
    }

    fn transparent_dialling() {
        let page = read("docs/backends.md");
        lab::sh("gateway", page.split("```").find_map(|block| block.strip_prefix("sh\n").filter(|block| block.starts_with("nft"))).unwrap());
        for addresses in FAMILIES {
            let site = Site::with(addresses, &["--offload=all"], |ingress, deployment| yaml![ingress, deployment.spec("transparent", true)]);
            let session = site.session(ID);
            assert_eq!(session.seen.ip(), session.client.address().ip());
            site.assert_offloaded(&session);
        }
    }

    fn a_new_id_is_learnt_and_followed_to_a_new_address() {
        let site = Site::new();
        let old = Session { id: b"rotated!", ..site.session(ID) };
        old.chat(&site.backend);
        site.assert_offloaded(&old);

        let client = client_of(site.address);
        site.gateway.process.while_stopped(|| {
            client.send(&short(old.id, "from elsewhere"));
            old.chat(&site.backend);
        });
        let new = Session { seen: site.backend.expect(&short(old.id, "from elsewhere")), client, id: old.id };
        assert_ne!(new.seen, old.seen);
        // The session stays while the client goes on sending on its first path, which only the kernel sees.
        for _ in 0..3 {
            old.chat(&site.backend);
            new.chat(&site.backend);
        }
        assert_eq!(site.listed(&old)["offloaded"], true);

        new.chat(&site.backend);
        site.gateway.wait_for_metric("snigate_quic_rebindings_total", &[], 1);
        site.wait_until_offloaded(&new);
        old.chat(&site.backend);
        assert_eq!([site.result("offloaded"), site.gateway.metric(FLOWS, &[])], [1, 1]);
    }

    /// A NAT gives the port of a client that has gone quiet to another client, in the middle of that one's session.
    fn a_session_that_moves_to_an_offloaded_address_reaches_its_own_backend() {
        let site = Site::new();
        let quiet = site.session(ID);
        let moving = site.session(b"backend2");
        site.assert_offloaded(&quiet);
        let seen = quiet.client.chat(moving.id, &site.backend);
        assert!(![quiet.seen, moving.seen].contains(&seen));
        site.assert_relayed(&quiet, "shared");
    }

    fn a_backend_whose_port_closes_is_heard_of() {
        for addresses in FAMILIES {
            let site = Site::between(addresses);
            let session = site.session(ID);
            let address = site.backend.address();
            drop(site.backend);
            site.gateway.process.while_stopped(|| session.client.send(&short(ID, "anyone?")));
            site.gateway.wait_for_metric(DROPPED, &[("reason", "send_failed")], 1);
            Site { backend: socket_on("backend", address), ..site }.assert_offloaded(&session);
        }
    }
}
