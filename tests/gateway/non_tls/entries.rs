//! A list of entries, each with its own signature and action.

use super::*;
use crate::hand_over::Service;

const RDP: &[u8] = b"\x03\0\0\x13\x0e\xe0\0\0\0\0\0\x01\0\x08\0\x03\0\0\0";

/// A [`Backend::named`] for each name, and their DeploymentConfigs.
pub(super) fn backends(names: &[&str]) -> (Vec<Backend>, String) {
    let backends = Vec::from_iter(names.iter().copied().map(Backend::named));
    let manifest =
        |(name, backend): (&&str, &Backend)| Manifest::deployment(name, [backend.address]).to_string();
    let manifests = names.iter().zip(&backends).map(manifest).collect();
    (backends, manifests)
}

pub(super) fn listing(entries: Value) -> Manifest {
    Manifest::ingress("edge").spec("nonTls", entries)
}

/// Which backend greets a client that has sent `bytes`, all of which it must have had.
#[track_caller]
pub(super) fn taker(client: &Peer, bytes: &[u8]) -> String {
    client.greeting().inspect(|_| client.expect(bytes)).unwrap_or_else(|| "nobody".to_owned())
}

/// OpenVPN's first packet behind its length.
fn openvpn(opcode: u8, len: u16) -> Vec<u8> {
    [&len.to_be_bytes()[..], &[opcode << 3], &vec![0x5a; usize::from(len) - 1]].concat()
}

#[test]
fn each_protocol_is_told_whole_and_a_byte_at_a_time() {
    let protocols = ["ssh", "http", "openvpn", "socks5", "rdp"];
    let (_backends, manifests) = backends(&[&protocols[..], &["xmpp", "binary", "rest"]].concat());
    let mut entries = protocols.map(|name| json!({"protocol": name, "deploymentConfig": name})).to_vec();
    entries.extend([
        json!({"startsWith": "<stream:", "deploymentConfig": "xmpp"}),
        json!({"startsWith": "hex:00 FF 01", "deploymentConfig": "binary"}),
        json!({"deploymentConfig": "rest"}),
    ]);
    let with_cookie = b"\x03\0\0\x28\x23\xe0\0\0\0\0\0Cookie: mstshash=me\r\n\x01\0\x08\0\x03\0\0\0";
    let openings: [(&str, &[u8]); 26] = [
        ("ssh", BANNER.as_bytes()),
        ("ssh", b"SSH-1.99-old\n"),
        ("http", b"GET / HTTP/1.1\r\n"),
        ("http", b"POST /a HTTP/1.0\n"),
        ("http", b"PROPFIND /a HTTP/1.1\r\n"),
        ("http", b"M-SEARCH * HTTP/1.1\r\n"),
        ("http", b"CONNECT a.test:443 HTTP/1.1\r\n"),
        ("http", b"PRI * HTTP/2.0\r\n"),
        ("openvpn", &openvpn(7, 14)),
        ("openvpn", &openvpn(7, 86)),
        ("openvpn", &openvpn(10, 353)),
        // These two begin as a PostgreSQL cancel request and as RDP do.
        ("openvpn", &openvpn(7, 16)),
        ("openvpn", &openvpn(10, 768)),
        ("socks5", b"\x05\x01\0"),
        ("socks5", b"\x05\x03\0\x01\x02"),
        ("socks5", &[5, 20].into_iter().chain(0x80..0x94).collect::<Vec<u8>>()),
        ("rdp", RDP),
        ("rdp", with_cookie),
        ("xmpp", b"<stream:stream"),
        ("binary", b"\0\xff\x01"),
        ("rest", b"SSH_2"),
        ("rest", b"OPTIONS rtsp://a.test RTSP/1.0\r\n"),
        ("rest", &openvpn(8, 14)),
        ("rest", b"\x05\0"),
        ("rest", b"\x03\0\0\x13\x0e\xd0"),
        ("rest", b"<streams"),
    ];
    for takes_postgres in [false, true] {
        let ingress =
            listing(entries.clone().into()).spec("postgres", takes_postgres).spec("helloTimeout", "1m");
        let gateway = Gateway::options().workers(1).start(yaml![ingress, manifests]);
        for (name, bytes) in openings {
            assert_eq!(taker(&gateway.open(bytes), bytes), name, "{bytes:?}");
            let client = Peer::connect(gateway.address);
            let (start, rest) = bytes.split_at(bytes.len().min(32));
            for byte in start.chunks(1) {
                client.send(byte);
                // One worker has read the byte by the time that it has served a later client.
                assert_eq!(taker(&gateway.open("?"), b"?"), "rest");
            }
            client.send(rest);
            assert_eq!(taker(&client, bytes), name, "{bytes:?}, a byte at a time");
        }
    }
}

#[test]
fn the_first_entry_that_matches_wins_and_an_unfinished_one_is_waited_for() {
    let (_backends, manifests) = backends(&["git", "ssh"]);
    let entries = json!([
        {"startsWith": "SSH-2.0-git", "deploymentConfig": "git"},
        {"protocol": "ssh", "deploymentConfig": "ssh"},
    ]);
    let ingress = listing(entries).spec("helloTimeout", "1s");
    let gateway = Gateway::options().args(&["--access-log", "log"]).start(yaml![ingress, manifests]);
    for (index, (bytes, name, rule)) in [
        ("SSH-2.0-git\r\n", "git", json!(0)),
        (BANNER, "ssh", json!(1)),
        ("SSH-2.0-g", "ssh", json!(1)),
        ("SS", "nobody", Value::Null),
        ("HELO\r\n", "nobody", Value::Null),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(taker(&gateway.open(bytes), bytes.as_bytes()), name, "{bytes}");
        let outcome = if rule.is_null() { "not_tls" } else { "closed" };
        assert_logged(&gateway, index, json!({"rule": rule, "outcome": outcome}));
    }
    let client = gateway.open("SSH-");
    client.fin();
    client.expect_rest("ssh\nSSH-", End::Fin);
}

#[test]
fn silence_goes_to_the_entry_that_waits_least() {
    let (_backends, manifests) = backends(&["ssh", "smtp", "rest"]);
    let entries = json!([
        {"protocol": "ssh", "afterSilence": "5s", "deploymentConfig": "ssh"},
        {"startsWith": "EHLO", "afterSilence": "50ms", "deploymentConfig": "smtp"},
        {"deploymentConfig": "rest"},
    ]);
    let gateway = Gateway::start(yaml![listing(entries), manifests]);
    assert_eq!(taker(&Peer::connect(gateway.address), b""), "smtp");
}

#[test]
fn a_client_that_an_entry_refuses_goes_to_no_later_one() {
    let (_backends, manifests) = backends(&["ssh", "rest"]);
    let entries = json!([
        {"protocol": "ssh", "deploymentConfig": "ssh", "allow": "127.0.7.0/24", "afterSilence": "500ms"},
        {"protocol": "rdp", "refuse": true},
        {"deploymentConfig": "rest"},
    ]);
    let gateway = Gateway::start(yaml![listing(entries), manifests]);
    let from = |network, bytes: &[u8]| {
        let client = Peer::connect_from([127, 0, network, 1], gateway.address);
        client.send(bytes);
        taker(&client, bytes)
    };
    let banner = BANNER.as_bytes();
    assert_eq!([from(7, banner), from(7, b""), from(8, b"?")], ["ssh", "ssh", "rest"]);
    assert_eq!([from(8, banner), from(8, b""), from(7, RDP)], ["nobody"; 3]);
    gateway.wait_for_outcome("denied", 3);
}

#[test]
fn an_entry_has_destinations_with_standby_and_drain() {
    let (mut running, manifests) = backends(&["drained", "spare", "main"]);
    let destinations = json!([
        {"deploymentConfig": "drained", "drain": true},
        {"deploymentConfig": "spare", "standby": true},
        {"deploymentConfig": "main", "weight": 1},
    ]);
    let gateway =
        Gateway::start(yaml![listing(json!([{"protocol": "rdp", "destinations": destinations}])), manifests]);
    for name in ["main", "spare", "nobody"] {
        assert_eq!([(); 5].map(|()| taker(&gateway.open(RDP), RDP)), [name; 5]);
        running.pop();
    }
}

#[test]
fn postgresql_is_routed_by_name_beside_openvpn() {
    let (_backends, manifests) = backends(&["vpn"]);
    let database = Backend::manual();
    let ingress = listing(json!([{"protocol": "openvpn", "deploymentConfig": "vpn"}])).spec("postgres", true);
    let gateway = Gateway::start(yaml![ingress, manifests, site("db", HOST, database.address)]);
    assert_eq!(taker(&gateway.open(openvpn(7, 14)), &openvpn(7, 14)), "vpn");
    let client = gateway.open(SSL_REQUEST);
    client.expect("S");
    client.send(Hello::to(HOST).bytes());
    database.accept().expect(SSL_REQUEST);
    let (answer, _) = gateway.open(b"\0\0\0\x12\0\x03\0\0user\0me\0\0").rest();
    assert!(String::from_utf8_lossy(&answer).contains("sslmode=require"));
}

#[test]
fn an_unfinished_signature_moves_through_an_upgrade_and_can_be_evicted() {
    let (_backends, manifests) = backends(&["rdp", "rest"]);
    let entries = json!([{"protocol": "rdp", "deploymentConfig": "rdp"}, {"deploymentConfig": "rest"}]);
    let ingress = listing(entries).spec("helloTimeout", "1m").spec("maxConnections", 2);
    let mut service = Service::start(Gateway::options(), yaml![ingress, manifests]);
    let [finishing, stalling] = [(); 2].map(|()| service.gateway.open(&RDP[..4]));
    service.wait_for_open(2);
    service.upgrade();
    finishing.send(&RDP[4..]);
    assert_eq!(taker(&finishing, RDP), "rdp");

    let newcomer = service.gateway.open("?");
    assert_eq!(taker(&newcomer, b"?"), "rest");
    stalling.expect_hang_up();
    finishing.deliver(b"echo", &finishing);
}

#[test]
fn a_wrong_entry_is_an_error() {
    for (mut entry, cause) in [
        (json!({"protocol": "telnet"}), "openvpn"),
        (json!({"protocol": "ssh", "startsWith": "SSH-"}), "not both"),
        (json!({"startsWith": ""}), "at least one byte"),
        (json!({"startsWith": "hex:0"}), "two digits"),
        (json!({"startsWith": "hex:zz"}), "two digits"),
        (json!({"startsWith": 5}), "quote it"),
        (json!({"startsWith": "x".repeat(257)}), "256"),
        (json!({"startsWith": "hex:1603"}), "taken for TLS"),
        (json!({"startsWith": "PROXY "}), "PROXY header"),
        (json!({"refuse": true}), "refuse"),
        (json!({"httpPort": 80}), "httpPort"),
    ] {
        entry["deploymentConfig"] = "ssh".into();
        let manifests = yaml![listing(json!([entry])), Manifest::deployment("ssh", ["127.0.0.1:22"])];
        Folder::with(manifests).check().exits(1).says(cause);
    }
}
