//! `snigate sidecar` by itself.

mod probes;

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::process::Command;

use proxy_header::{ParseConfig, ProxyHeader};

use crate::harness::*;

const HOST: &str = "api.test";

struct Setup {
    sidecar: Sidecar,
    workload: Backend,
    folder: Folder,
    authority: tls::Authority,
}

impl Setup {
    fn start(args: &[&str]) -> Self {
        let workload = Backend::manual();
        let folder = Folder::empty();
        let authority = tls::Authority::generate();
        write_pair(&folder, &authority);
        Self { sidecar: Sidecar::start(&folder.path(""), &workload, args), workload, folder, authority }
    }

    /// For a sidecar with a limit or an environment of its own.
    fn start_by(command: &mut Command) -> Self {
        let workload = Backend::manual();
        let folder = Folder::empty();
        let authority = tls::Authority::generate();
        write_pair(&folder, &authority);
        let address = free_address();
        command.args([
            "sidecar",
            "--listen",
            &address.to_string(),
            "--forward",
            &workload.address.to_string(),
        ]);
        let process = Process::spawn(command.arg("--cert-dir").arg(folder.path("")));
        let setup = Self { sidecar: Sidecar { process, address }, workload, folder, authority };
        setup.wait_for_log("certificate loaded");
        setup
    }

    #[track_caller]
    fn wait_for_log(&self, text: &str) {
        wait_until(text, || self.sidecar.process.stderr().contains(text));
    }

    fn connect(&self) -> std::io::Result<tls::Client> {
        tls::connect(self.sidecar.address, HOST, &[], self.authority.client())
    }

    fn sockets(&self) -> usize {
        self.sidecar.process.descriptors("socket")
    }

    /// The client's and the workload's ends of a new connection.
    fn link(&self) -> (tls::Client, Peer) {
        let mut client = tls::connect(self.sidecar.address, HOST, &[], self.authority.client()).unwrap();
        client.write_all(b"ping").unwrap();
        let server = self.workload.accept();
        server.expect("ping");
        (client, server)
    }
}

fn write_pair(folder: &Folder, authority: &tls::Authority) {
    let (certificate, key) = authority.issue_pem(HOST);
    folder.replace("tls.crt", certificate);
    folder.replace("tls.key", key);
}

/// What is still to come, and the error if it doesn't end with a close_notify.
fn rest(client: &mut tls::Client) -> (Vec<u8>, Option<ErrorKind>) {
    let mut bytes = Vec::new();
    let error = client.read_to_end(&mut bytes).err();
    (bytes, error.map(|error| error.kind()))
}

fn close(client: &mut tls::Client) {
    client.conn.send_close_notify();
    client.flush().unwrap();
}

#[test]
fn either_side_can_end_while_the_other_goes_on() {
    let setup = Setup::start(&[]);
    let (mut client, server) = setup.link();
    close(&mut client);
    server.expect_rest("", End::Fin);
    let answer = noise(MIB);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            server.send(&answer);
            server.fin();
        });
        let (received, error) = rest(&mut client);
        assert_same(&received, &answer);
        assert_eq!(error, None);
    });

    let (mut client, server) = setup.link();
    server.fin();
    assert_eq!(rest(&mut client), (Vec::new(), None));
    client.write_all(b"more").unwrap();
    close(&mut client);
    server.expect_rest("more", End::Fin);
}

#[test]
fn a_cut_is_passed_on_as_a_reset_after_the_bytes_before_it() {
    let setup = Setup::start(&[]);
    let (mut client, server) = setup.link();
    server.send("last");
    server.flush();
    server.reset();
    assert_eq!(rest(&mut client), (b"last".to_vec(), Some(ErrorKind::ConnectionReset)));

    // Without a close_notify, anyone on the path may have ended the stream.
    let (mut client, server) = setup.link();
    client.write_all(b"last").unwrap();
    client.sock.shutdown(std::net::Shutdown::Write).unwrap();
    server.expect_rest("last", End::Reset);
}

#[test]
fn an_idle_connection_is_reset() {
    let setup = Setup::start(&["--idle-timeout", "1s"]);
    let (mut client, server) = setup.link();
    server.expect_rest("", End::Reset);
    assert_eq!(rest(&mut client).1, Some(ErrorKind::ConnectionReset));
}

#[test]
fn a_new_pair_cuts_no_connection_and_a_bad_one_is_ignored() {
    let setup = Setup::start(&[]);
    let (mut client, server) = setup.link();

    setup.folder.replace("tls.key", tls::new_key().serialize_pem());
    wait_until("a warning", || setup.sidecar.process.stderr().contains("can't load the certificate"));
    setup.link();

    let next = tls::Authority::generate();
    write_pair(&setup.folder, &next);
    wait_until("the new pair", || tls::connect(setup.sidecar.address, HOST, &[], next.client()).is_ok());
    client.write_all(b"still here").unwrap();
    server.expect("still here");
}

#[test]
fn a_client_ca_and_a_list_of_identities_need_each_other() {
    let listen = free_address().to_string();
    let forward = free_address().to_string();
    let common = ["sidecar", "--listen", &listen, "--forward", &forward, "--cert-dir", "."];
    for (given, missing) in [(["--client-ca", "ca.crt"], "--allow"), (["--allow", "*"], "--client-ca")] {
        Folder::empty().snigate(&[&common[..], &given].concat()).exits(2).reports(missing);
    }
}

#[test]
fn a_connection_takes_two_descriptors() {
    let setup = Setup::start_by(&mut snigate());
    let at_rest = setup.sockets();
    let links: Vec<_> = (0..10).map(|_| setup.link()).collect();
    assert_eq!(setup.sockets(), at_rest + 2 * links.len());
    drop(links);
    wait_for("the sockets to close", at_rest, || setup.sockets());
}

#[test]
fn stalled_handshakes_make_room_oldest_first() {
    let setup = Setup::start_by(snigate().env("SNIGATE_MAX_CONNECTIONS", "3"));
    let (mut first, its_server) = setup.link();
    let [older, newer] = [(); 2].map(|()| Peer::connect(setup.sidecar.address));

    let second = setup.link();
    older.expect_hang_up();
    let third = tls::handshake(newer, HOST, &[], setup.authority.client()).unwrap();
    let _its_server = setup.workload.accept();

    // Those who have finished their handshake are never evicted.
    assert!(setup.connect().is_err());
    setup.wait_for_log("refusing new ones");
    first.write_all(b"still here").unwrap();
    its_server.expect("still here");
    drop((second, third));
    wait_until("room", || setup.connect().is_ok());
}

#[test]
fn the_limit_follows_the_limit_on_open_files() {
    let setup = Setup::start_by(snigate_under_ulimit("-n 64").env("SNIGATE_MAX_CONNECTIONS", "1000"));
    setup.wait_for_log("allows fewer than `--max-connections`");
    let stall = |_| {
        let peer = Peer::connect(setup.sidecar.address);
        peer.try_send([22, 3]);
        peer
    };
    let crowd: Vec<_> = (0..100).map(stall).collect();

    let _links: Vec<_> = (0..20).map(|_| setup.link()).collect();

    for peer in crowd {
        peer.expect_hang_up();
    }
    assert!(setup.connect().is_err());
    let log = setup.sidecar.process.stderr();
    assert!(log.contains("closing the oldest unfinished") && !log.contains("Too many open files"), "{log}");
}

#[test]
fn a_finished_reply_waits_for_a_client_that_reads_late() {
    let setup = Setup::start_by(&mut snigate());
    let at_rest = setup.sockets();
    let reply = noise(200 * KIB);
    let (mut client, server) = setup.link();
    close(&mut client);
    server.expect_rest("", End::Fin);
    server.send(&reply);
    server.fin();
    wait_until("the whole reply to reach the sidecar", || server.stream.peer_addr().is_err());
    assert_eq!(setup.sockets(), at_rest + 2);

    let (received, error) = rest(&mut client);
    assert_same(&received, &reply);
    assert_eq!(error, None);
    wait_for("the sockets to close", at_rest, || setup.sockets());
}

/// The v2 header that a workload's connection begins with.
fn header_at(server: &Peer) -> ProxyHeader<'static> {
    let mut bytes = server.receive(16);
    bytes.extend(server.receive(u16::from_be_bytes([bytes[14], bytes[15]]).into()));
    ProxyHeader::parse(&bytes, ParseConfig::default()).unwrap().0.into_owned()
}

fn ends(header: &ProxyHeader<'_>) -> [SocketAddr; 2] {
    let addresses = header.proxied_address().unwrap();
    [addresses.source, addresses.destination]
}

#[test]
fn behind_a_gateway_the_workload_learns_the_clients_address_and_identity() {
    let endpoint = free_address();
    let workload = Backend::manual();
    let host = "api.dev.test";
    let route = serde_json::json!({"host": host, "serviceUnitRef": {"name": "api"}});
    let gateway = Gateway::options().builtin_ca().start(yaml![
        Domain::new("api", host).enforced().alone(),
        Manifest::contract("Route", "api", route).meta("namespace", "dev"),
        Manifest::deployment("api", [endpoint]).meta("namespace", "dev").spec("proxyProtocol", "v2"),
    ]);
    let root = gateway.builtin_root();
    let checks = ["--client-ca", root.to_str().unwrap(), "--allow", "spiffe://cluster.local/ns/dev/*"];
    let proxy = ["--accept-proxy-protocol", "127.0.0.0/8", "--send-proxy-protocol", "--alpn", "h2"];
    let _sidecar =
        Sidecar::start_at(endpoint, &gateway.pair_folder("api"), &workload, &[&checks[..], &proxy].concat());
    gateway.wait_for_domain("api", "Ready", "");

    // This id is too long for a certificate's common name.
    let name = "billing".repeat(8);
    gateway
        .folder
        .snigate(&["identity", &format!("dev/{name}"), "--state-dir", "state", "--out", "id"])
        .exits(0);
    let config = tls::verifying_client(&root, Some(&gateway.folder.path("id")));
    let peer = Peer::connect_from([127, 0, 0, 7], gateway.address);
    let mut client = tls::handshake(peer, host, &["h2"], config).unwrap();
    client.write_all(b"ping").unwrap();

    let server = workload.accept();
    let header = header_at(&server);
    server.expect("ping");
    assert_eq!(ends(&header), [client.sock.local_addr().unwrap(), gateway.address]);
    assert_eq!((header.authority(), header.alpn()), (Some(host), Some(&b"h2"[..])));
    let ssl = header.ssl().unwrap();
    assert_eq!(ssl.cn(), Some(&*format!("spiffe://cluster.local/ns/dev/sa/{name}")));
    assert_eq!((ssl.client_cert_conn(), ssl.verify(), ssl.version()), (true, 0, Some("TLSv1.3")));
}

#[test]
fn only_the_listed_peers_may_name_a_client() {
    const HEADER: &str = "PROXY TCP4 192.0.2.1 192.0.2.2 1000 443\r\n";
    let settings =
        [("SNIGATE_ACCEPT_PROXY_PROTOCOL", "::1,::ffff:127.0.0.7"), ("SNIGATE_SEND_PROXY_PROTOCOL", "true")];
    let setup = Setup::start_by(snigate().envs(settings));
    let from = |last| Peer::connect_from([127, 0, 0, last], setup.sidecar.address);
    let handshake = |peer| tls::handshake(peer, HOST, &[], setup.authority.client());

    // A header may come in pieces, be long, or name nobody.
    let long_local = [&b"\r\n\r\n\0\r\nQUIT\n\x20\0\x08\0"[..], &[0; 2048]].concat();
    for (header, named) in [(HEADER.as_bytes(), Some("192.0.2.1:1000")), (&long_local, None)] {
        let proxy = from(7);
        let expected = named.map_or(proxy.stream.local_addr().unwrap(), |named| named.parse().unwrap());
        proxy.send(&header[..3]);
        proxy.flush();
        proxy.send(&header[3..]);
        let _client = handshake(proxy).unwrap();
        assert_eq!(ends(&header_at(&setup.workload.accept()))[0], expected);
    }

    let direct = handshake(from(8)).unwrap();
    let header = header_at(&setup.workload.accept());
    assert_eq!(ends(&header), [direct.sock.local_addr().unwrap(), setup.sidecar.address]);
    let ssl = header.ssl().unwrap();
    assert_eq!((ssl.client_ssl(), ssl.client_cert_conn(), ssl.verify(), ssl.cn()), (true, false, 1, None));

    let stranger = from(8);
    stranger.send(HEADER);
    stranger.expect_hang_up();
    setup.wait_for_log("add `--accept-proxy-protocol 127.0.0.8`");
    assert!(handshake(from(7)).is_err());
    setup.wait_for_log("sent no PROXY header");
    setup.workload.assert_not_dialled();
}

#[test]
fn a_wrong_network_or_limit_is_refused() {
    let listen = free_address().to_string();
    let forward = free_address().to_string();
    let common = ["sidecar", "--listen", &listen, "--forward", &forward, "--cert-dir", "."];
    for (given, advice) in [
        (["--accept-proxy-protocol", "gateway"], "an IP address or a CIDR"),
        (["--accept-proxy-protocol", "10.0.0.1/8"], "all of 10.0.0.0/8"),
        (["--max-connections", "0"], "zero"),
    ] {
        Folder::empty().snigate(&[&common[..], &given].concat()).exits(2).reports(advice);
    }
}
