//! Domains before workloads that speak in their own ways.

use std::fs;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

use crate::harness::*;

const HOST: &str = "api.example.com";
const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";

/// Gives once the Domain `api` has its certificate.
fn start(ingress: Manifest, rule: Rule, domain: Domain, endpoint: SocketAddr) -> Gateway {
    let route = Manifest::route("api", [rule.to("api")]).meta("namespace", "dev");
    let gateway = Gateway::options().builtin_ca().start(yaml![
        ingress,
        route,
        Manifest::deployment("api", [endpoint]),
        domain.alone()
    ]);
    gateway.wait_for_domain("api", "Provisioning", "no TLS handshake");
    gateway
}

/// Serves the Domain's certificate to clients that `admits` once it has their hello, after `preamble`.
fn serve(
    gateway: &Gateway,
    address: SocketAddr,
    preamble: fn(&Peer) -> bool,
    admits: fn(&rustls::server::ClientHello<'_>) -> bool,
) -> Backend {
    let (chain, key) = tls::pair_in(&gateway.pair_folder("api"));
    let config = Arc::new(
        tls::server_builder(tls::provider()).with_no_client_auth().with_single_cert(chain, key).unwrap(),
    );
    Backend::scripted_at(address, move |peer| {
        let mut acceptor = rustls::server::Acceptor::default();
        let mut stream = &peer.stream;
        let mut goes_on = preamble(&peer);
        while goes_on && acceptor.read_tls(&mut stream).is_ok_and(|len| len > 0) {
            if let Some(hello) = acceptor.accept().unwrap() {
                goes_on = false;
                if admits(&hello.client_hello()) {
                    let _ = hello.into_connection(config.clone()).unwrap().complete_io(&mut stream);
                }
            }
        }
    })
}

#[test]
fn a_probe_behind_a_postgres_ingress_speaks_with_and_without_the_preamble() {
    let wants_preamble: fn(&Peer) -> bool = |peer| {
        let mut request = [0; SSL_REQUEST.len()];
        (&peer.stream).read_exact(&mut request).is_ok()
            && request == SSL_REQUEST
            && (&peer.stream).write_all(b"S").is_ok()
    };
    let wants_none: fn(&Peer) -> bool = |peer| {
        let mut first = [0];
        peer.stream.peek(&mut first).is_ok() && first != [0]
    };
    for preamble in [wants_preamble, wants_none] {
        let address = free_address();
        let ingress = Manifest::ingress("edge").spec("postgres", true);
        let gateway = start(ingress, Rule::host(HOST), Domain::new("api", HOST), address);
        let _workload = serve(&gateway, address, preamble, |_| true);
        gateway.wait_for_domain("api", "Ready", "");
    }
}

#[test]
fn a_probe_offers_the_alpn_id_that_its_rule_asks_for() {
    let address = free_address();
    let gateway =
        start(Manifest::ingress("edge"), Rule::host(HOST).alpn(&["h2"]), Domain::new("api", HOST), address);
    let _workload = serve(
        &gateway,
        address,
        |_| true,
        |hello| hello.alpn().is_some_and(|mut ids| ids.any(|id| id == b"h2")),
    );
    gateway.wait_for_domain("api", "Ready", "");
}

#[test]
#[ignore = "needs nginx"]
fn nginx_that_refuses_in_http_is_told_apart_from_one_that_serves_anybody() {
    for (verify, cause) in [
        ("on", "refuses only in HTTP (status 400)"),
        ("optional", "it asks for one, and then serves anybody"),
        ("off", "it asks for none"),
    ] {
        let address = free_address();
        let gateway =
            start(Manifest::ingress("edge"), Rule::host(HOST), Domain::new("api", HOST).enforced(), address);
        let pair = gateway.pair_folder("api");
        let folder = gateway.folder.path("");
        let pair = pair.display();
        let paths: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path .;"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
             http {{ access_log off; {paths} server {{ listen {address} ssl; return 200;
               ssl_certificate {pair}/tls.crt; ssl_certificate_key {pair}/tls.key;
               ssl_client_certificate {pair}/ca.crt; ssl_verify_client {verify}; }} }}"
        );
        fs::write(folder.join("nginx.conf"), config).unwrap();
        let _nginx =
            Process::spawn(Command::new("/usr/sbin/nginx").args(["-c", "nginx.conf", "-p"]).arg(folder));
        gateway.wait_for_domain("api", "Provisioning", cause);
        assert_eq!(gateway.who_serves(HOST), "nobody");
        gateway.wait_for_outcome("denied", 1);
    }
}

#[test]
fn a_workload_that_takes_no_proxy_header_is_given_the_sidecars_flag() {
    let address = free_address();
    let workload = plain_workload();
    let route = Manifest::route("api", [Rule::host(HOST).to("api")]).meta("namespace", "dev");
    let deployment = Manifest::deployment("api", [address]).spec("proxyProtocol", "v2");
    let gateway =
        Gateway::options().builtin_ca().start(yaml![route, deployment, Domain::new("api", HOST).alone()]);
    let _sidecar = Sidecar::start_at(address, &gateway.pair_folder("api"), &workload, &[]);
    gateway.wait_for_domain("api", "Provisioning", "--accept-proxy-protocol");
}

#[test]
fn an_endpoint_that_demands_a_certificate_only_after_the_preamble_gets_no_traffic() {
    let address = free_address();
    let ingress = Manifest::ingress("edge").spec("postgres", true);
    let gateway = start(ingress, Rule::host(HOST), Domain::new("api", HOST).enforced(), address);
    let verifier = rustls::server::WebPkiClientVerifier::builder_with_provider(
        tls::Authority::generate().roots(),
        tls::provider().into(),
    );
    let server = || tls::server_builder(tls::provider());
    let builders =
        [server().with_client_cert_verifier(verifier.build().unwrap()), server().with_no_client_auth()];
    let [strict, lax] = builders.map(|builder| {
        let (chain, key) = tls::pair_in(&gateway.pair_folder("api"));
        let mut config = builder.with_single_cert(chain, key).unwrap();
        config.alpn_protocols = vec![b"http/1.1".into()];
        Arc::new(config)
    });
    let _workload = Backend::scripted_at(address, move |peer| {
        let mut first = [1];
        let has_preamble = peer.stream.peek(&mut first).is_ok() && first == [0];
        if has_preamble {
            peer.expect(SSL_REQUEST);
            peer.send("S");
        }
        let mut connection =
            rustls::ServerConnection::new(if has_preamble { strict.clone() } else { lax.clone() }).unwrap();
        let _ = connection.complete_io(&mut &peer.stream);
    });
    gateway.wait_for_domain("api", "Provisioning", "it asks for none");
    assert_eq!(gateway.who_serves(HOST), "nobody");
}
