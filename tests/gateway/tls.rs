//! Real TLS clients and servers talk through the gateway as if it weren't there.

use std::process::Command;
use std::{fs, io};

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group::{SECP384R1, X25519};
use rustls::server::WebPkiClientVerifier;
use rustls::{AlertDescription, ClientConfig, HandshakeKind, ProtocolVersion};

use crate::harness::tls::{self, Authority};
use crate::harness::*;

const HOST: &str = "shop.test";

on_every_path!(a_handshake_and_a_large_response_pass_through);

fn a_handshake_and_a_large_response_pass_through(path: RelayPath) {
    let authority = Authority::generate();
    let body = noise(2 * MIB);
    let backend = tls::backend(authority.server(HOST), body.clone());
    let manifests = site("shop", HOST, backend.address);
    let gateway = Gateway::options().relay(path).start(manifests);

    let mut client = tls::connect(gateway.address, HOST, &[], authority.client()).unwrap();

    assert_same(&tls::get(&mut client).unwrap(), &body);
    let version = client.conn.protocol_version();
    assert_eq!(version, Some(ProtocolVersion::TLSv1_3));
}

#[test]
fn tls_1_2_passes_through() {
    let authority = Authority::generate();
    let backend = tls::backend(authority.server(HOST), "old");
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    let config = tls::client_builder(&[&rustls::version::TLS12])
        .with_root_certificates(authority.roots())
        .with_no_client_auth();

    let mut client = tls::connect(gateway.address, HOST, &[], config).unwrap();

    assert_eq!(tls::get(&mut client).unwrap(), b"old");
}

#[test]
fn a_hello_retry_request_passes_through() {
    let authority = Authority::generate();
    let with_groups = |kx_groups| CryptoProvider { kx_groups, ..tls::provider() };
    // The first hello has a key share for the first group only, which the server lacks.
    let client = ClientConfig::builder_with_provider(with_groups(vec![X25519, SECP384R1]).into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(authority.roots())
        .with_no_client_auth();
    let (chain, key) = authority.issue(HOST);
    let server = tls::server_builder(with_groups(vec![SECP384R1]))
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    let backend = tls::backend(server, "retried");
    let gateway = Gateway::start(site("shop", HOST, backend.address));

    let mut client = tls::connect(gateway.address, HOST, &[], client).unwrap();

    let kind = client.conn.handshake_kind();
    assert_eq!(kind, Some(HandshakeKind::FullWithHelloRetryRequest));
    assert_eq!(tls::get(&mut client).unwrap(), b"retried");
}

#[test]
fn the_backend_sees_the_clients_certificate() {
    let authority = Authority::generate();
    let verifier = WebPkiClientVerifier::builder_with_provider(authority.roots(), tls::provider().into());
    let (chain, key) = authority.issue(HOST);
    let server = tls::server_builder(tls::provider())
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(chain, key)
        .unwrap();
    let backend = tls::backend(server, "members only");
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    let (chain, key) = authority.issue("alice.test");
    let alice = tls::client_builder(rustls::DEFAULT_VERSIONS)
        .with_root_certificates(authority.roots())
        .with_client_auth_cert(chain, key)
        .unwrap();

    let mut member = tls::connect(gateway.address, HOST, &[], alice).unwrap();
    assert_eq!(tls::get(&mut member).unwrap(), b"members only");

    let mut stranger = tls::connect(gateway.address, HOST, &[], authority.client()).unwrap();
    let refusal = io::read_to_string(&mut stranger).unwrap_err();
    assert_eq!(alert(&refusal), AlertDescription::CertificateRequired);
}

#[test]
fn a_session_is_resumed() {
    let authority = Authority::generate();
    let backend = tls::backend(authority.server(HOST), "again");
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    let config = authority.client();

    for kind in [HandshakeKind::Full, HandshakeKind::Resumed] {
        let mut client = tls::connect(gateway.address, HOST, &[], config.clone()).unwrap();
        assert_eq!(tls::get(&mut client).unwrap(), b"again");
        assert_eq!(client.conn.handshake_kind(), Some(kind));
    }
}

#[test]
fn a_client_understands_why_it_has_no_route() {
    let gateway = Gateway::start(yaml![
        Manifest::route("shop", [Rule::host(HOST).alpn(&["h2"]).to("shop")]),
        Manifest::deployment("shop", [free_address()]),
    ]);
    let refusal = |host, alpn| {
        let result = tls::connect(gateway.address, host, &[alpn], tls::trusting_client());
        alert(&result.unwrap_err())
    };

    let wrong_name = refusal("other.test", "h2");
    assert_eq!(wrong_name, AlertDescription::UnrecognisedName);
    let wrong_protocol = refusal(HOST, "http/1.1");
    assert_eq!(wrong_protocol, AlertDescription::NoApplicationProtocol);
}

#[test]
#[ignore = "needs openssl"]
fn openssl_reaches_a_backend_by_name_and_alpn() {
    let authority = Authority::generate();
    let modern = tls::backend(authority.server(HOST), "from modern");
    let legacy = tls::backend(authority.server(HOST), "from legacy");
    let rules = [Rule::host(HOST).alpn(&["h2"]).to("modern"), Rule::host(HOST).to("legacy")];
    let gateway = Gateway::start(yaml![
        Manifest::route("shop", rules),
        Manifest::deployment("modern", [modern.address]),
        Manifest::deployment("legacy", [legacy.address]),
    ]);
    gateway.folder.write("ca.pem", authority.pem());
    let s_client = |flags: &str| {
        let script = format!(
            r"printf 'GET / HTTP/1.0\r\n\r\n' | openssl s_client -quiet -connect {} \
              -CAfile ca.pem -verify_return_error -verify_hostname {HOST} {flags}",
            gateway.address
        );
        let mut shell = Command::new("sh");
        shell.current_dir(gateway.folder.path(""));
        run(shell.args(["-c", &script]))
    };

    let output = s_client("-servername shop.test -alpn h2");
    output.exits(0).prints("from modern");
    let output = s_client("-servername shop.test -alpn http/1.1 -tls1_2");
    output.exits(0).prints("from legacy");
    let output = s_client("-servername other.test");
    output.exits(1).reports("unrecognized name");
}

#[test]
#[ignore = "needs curl"]
fn curl_downloads_through_the_gateway() {
    let authority = Authority::generate();
    let body = noise(2 * MIB);
    let backend = tls::backend(authority.server(HOST), body.clone());
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    gateway.folder.write("ca.pem", authority.pem());

    let mut curl = Command::new("curl");
    curl.current_dir(gateway.folder.path(""))
        .args(["--disable", "--silent", "--show-error", "--noproxy", "*"])
        .args(["--cacert", "ca.pem", "--output", "body"])
        .args(["--connect-to", &format!("::{}", gateway.address)])
        .arg(format!("https://{HOST}/"));
    run(&mut curl).exits(0);

    assert_same(&fs::read(gateway.folder.path("body")).unwrap(), &body);
}

#[track_caller]
fn alert(error: &io::Error) -> AlertDescription {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::AlertReceived(description)) => *description,
        _ => panic!("expected an alert, got {error:?}"),
    }
}
