//! `custom` Domains against a real ACME server.

use std::fs;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use serde_json::json;

use crate::harness::*;

const HOST: &str = "app.client.test";
const HOUR: u64 = 3600;

fn pebble(lifetime_seconds: u64) -> Pebble {
    Pebble::start(Duration::from_secs(lifetime_seconds), free_address())
}

fn ordering_from(pebble: &Pebble, listen: SocketAddr) -> Options {
    Gateway::options().stateful().args(&pebble.flags()).args(&["--acme-listen", &listen.to_string()])
}

fn app() -> Domain {
    Domain::new("app", HOST)
}

/// A gateway on which `domain` is Ready, and what serves it.
fn ready(pebble: &Pebble, domain: &Domain) -> (Gateway, Sidecar, Backend) {
    let endpoint = free_address();
    let workload = plain_workload();
    let gateway = ordering_from(pebble, pebble.challenges).start(domain.at(endpoint));
    let sidecar = Sidecar::start_at(endpoint, &gateway.pair_folder("app"), &workload, &[]);
    gateway.wait_for_domain("app", "Ready", "");
    (gateway, sidecar, workload)
}

#[track_caller]
fn assert_served(gateway: &Gateway, pebble: &Pebble) {
    let client = tls::verifying_client(&pebble.issuing_root, None);
    assert_eq!(tls::fetch(gateway.address, HOST, client).unwrap(), "hello");
}

#[test]
#[ignore = "needs pebble"]
fn a_domain_goes_from_pending_to_ready_and_a_restart_orders_nothing() {
    let pebble = pebble(HOUR);
    let endpoint = free_address();
    let workload = plain_workload();
    let gateway = ordering_from(&pebble, pebble.challenges).start(app().alone().to_string());
    gateway.wait_for_domain("app", "Pending", "no Route");
    assert_eq!(pebble.orders(), 0);

    gateway.reload(app().at(endpoint));
    let status = gateway.wait_for_domain("app", "Provisioning", "have the workload serve");
    assert_eq!([&status["certIssued"], &status["domainReady"]], [true, false]);

    let _sidecar = Sidecar::start_at(endpoint, &gateway.pair_folder("app"), &workload, &[]);
    gateway.wait_for_domain("app", "Ready", "");
    assert_served(&gateway, &pebble);

    let gateway = ordering_from(&pebble, pebble.challenges).start_in(gateway.kill());
    gateway.wait_for_domain("app", "Ready", "");
    assert_eq!(pebble.orders(), 1);

    // The next order, for a workload's own key, uses the stored account.
    let key = tls::new_key();
    gateway.folder.write("state/certificates/dev/other/tls.key", key.serialize_pem());
    gateway.folder.write("state/certificates/dev/other/tls.csr", tls::request(&["other.test"], &key));
    gateway.reload(yaml![app().at(endpoint), Domain::new("other", "other.test").at(free_address())]);
    gateway.wait_for_domain("other", "Provisioning", "have the workload serve");
    assert_pair_matches(&gateway.pair_folder("other"));
    assert_eq!((pebble.orders(), pebble.accounts()), (2, 1));
}

#[test]
#[ignore = "needs pebble"]
fn renewal_comes_at_renew_before_and_fails_no_connection() {
    // By default this lifetime would be renewed after 40 s, longer than the test waits.
    let pebble = pebble(60);
    let (gateway, _sidecar, _workload) = ready(&pebble, &app().with("renewBefore", "54s"));
    let expiry = || gateway.domain("app")["expiresAt"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let address = gateway.address;
    let client = tls::verifying_client(&pebble.issuing_root, None);
    let connect = || tls::connect(address, HOST, &[], client.clone()).unwrap();
    let served = || connect().conn.peer_certificates().unwrap()[0].clone();
    let first = served();
    let first_expiry = expiry();
    let mut held = connect();
    let config = client.clone();
    let traffic =
        Traffic::repeat(move || assert_eq!(tls::fetch(address, HOST, config.clone()).unwrap(), "hello"));

    wait_until("a new certificate to be served", || {
        assert_eq!(gateway.domain("app")["phase"], "Ready");
        served() != first
    });

    traffic.finish();
    assert_eq!(tls::get(&mut held).unwrap(), b"hello");
    assert!(expiry().duration_since(first_expiry).as_secs() >= 5, "it was renewed too early");
}

#[test]
#[ignore = "needs pebble"]
fn an_unanswerable_challenge_fails_backs_off_across_a_restart_and_recovers() {
    let pebble = pebble(HOUR);
    let endpoint = free_address();
    let workload = plain_workload();
    let gateway = ordering_from(&pebble, free_address()).start(app().at(endpoint));
    let _sidecar = Sidecar::start_at(endpoint, &gateway.pair_folder("app"), &workload, &[]);
    let failed = gateway.wait_for_domain("app", "Failed", "port 80 reaches `--acme-listen`");
    assert_eq!(failed["tlsStatus"], "Failed");
    assert!(!gateway.folder.path("state/orders/dev/app/order.json").exists());

    let gateway = ordering_from(&pebble, pebble.challenges).start_in(gateway.kill());
    assert_eq!(gateway.wait_for_domain("app", "Failed", "the next try")["message"], failed["message"]);
    assert_eq!(pebble.orders(), 1);

    gateway.wait_for_domain("app", "Ready", "");
    assert_served(&gateway, &pebble);
    assert_eq!(pebble.orders(), 2);
}

#[test]
#[ignore = "needs pebble"]
fn an_expired_certificate_fails_the_domain_until_it_is_renewed() {
    let pebble = pebble(9);
    let (gateway, _sidecar, _workload) = ready(&pebble, &app());

    let status = pebble.process.while_stopped(|| gateway.wait_for_domain("app", "Failed", "expired at"));
    assert_eq!((&status["tlsStatus"], &status["certIssued"]), (&json!("Failed"), &json!(false)));

    gateway.wait_for_domain("app", "Ready", "");
    assert_served(&gateway, &pebble);
}

#[test]
#[ignore = "needs pebble"]
fn a_workload_that_keeps_an_expired_certificate_fails_the_domain() {
    let pebble = pebble(8);
    let endpoint = free_address();
    let workload = plain_workload();
    let gateway =
        ordering_from(&pebble, pebble.challenges).start(app().with("renewBefore", "5s").at(endpoint));
    gateway.wait_for_domain("app", "Provisioning", "have the workload serve");
    let first = fs::read_link(gateway.pair_folder("app").join("..data")).unwrap();
    for name in ["tls.crt", "tls.key"] {
        let content = fs::read(gateway.pair_folder("app").join(&first).join(name)).unwrap();
        gateway.folder.write(&format!("copy/{name}"), content);
    }
    gateway.folder.link("served", "copy");
    let _sidecar = Sidecar::start_at(endpoint, &gateway.folder.path("served"), &workload, &[]);

    gateway.wait_for_domain("app", "Ready", "still serves an earlier one");
    gateway.wait_for_domain("app", "Failed", "serves a certificate that expired");
    gateway.folder.link("served", "state/certificates/dev/app");
    gateway.wait_for_domain("app", "Ready", "");
}

#[test]
#[ignore = "needs pebble"]
fn kills_in_mid_write_leave_a_matching_pair() {
    let pebble = pebble(20);
    let (mut gateway, _sidecar, _workload) = ready(&pebble, &app().with("renewBefore", "17s"));
    let pair = gateway.pair_folder("app");
    for files in 0..=3 {
        kill_in_mid_write(&mut gateway.process, &pair, files);
        assert_pair_matches(&pair);
        // Spares the test the back-off that follows an order cut short.
        let _ = fs::remove_file(pair.join("attempts.json"));
        gateway = ordering_from(&pebble, pebble.challenges).start_in(gateway.kill());
    }
    gateway.wait_for_domain("app", "Ready", "");
    assert_served(&gateway, &pebble);
}

#[test]
#[ignore = "needs pebble"]
fn mapping_and_renewal_end_with_the_route() {
    let pebble = pebble(30);
    let domain = app().with("renewBefore", "26s");
    let (gateway, _sidecar, _workload) = ready(&pebble, &domain);

    let clock = Domain::new("clock", "clock.test").with("renewBefore", "26s");
    gateway.reload(yaml![domain.alone(), clock.at(free_address())]);
    assert_eq!(gateway.wait_for_domain("app", "Pending", "no Route")["domainMappingRef"], json!(null));
    assert!(tls::fetch(gateway.address, HOST, tls::trusting_client()).is_err());
    gateway.wait_for_outcome("no_route", 1);

    // A younger certificate with the same window is renewed, so this one's time has passed.
    let last = gateway.certificate("app");
    for _ in ["issued", "renewed"] {
        let before = gateway.certificate("clock");
        wait_until("another Domain's certificate", || gateway.certificate("clock") != before);
    }
    assert_eq!(gateway.certificate("app"), last);
}

#[test]
fn no_more_than_four_orders_are_under_way() {
    let silent = Backend::manual();
    let names = ["a", "b", "c", "d", "e", "f", "g"];
    let domains = names.map(|name| Domain::new(name, &format!("{name}.test")).at(free_address()));
    let folder = Folder::with(domains.concat());
    folder.write("ca.crt", tls::Authority::generate().pem());
    let gateway = Gateway::options()
        .stateful()
        .args(&["--acme-directory", &format!("https://{}/dir", silent.address), "--acme-ca", "ca.crt"])
        .args(&["--acme-listen", &free_address().to_string()])
        .start_in(folder);
    // An order is recorded before it is placed.
    let begun =
        || names.iter().filter(|name| gateway.pair_folder(name).join("attempts.json").exists()).count();

    // Each failure makes room for one more.
    for count in 4..=names.len() {
        let order = silent.accept();
        wait_for("orders", count, begun);
        drop(order);
    }
}

#[test]
fn the_challenge_listener_opens_only_for_acme_and_redirects_known_hosts() {
    let listen = free_address();
    let options = || Gateway::options().stateful().args(&["--acme-listen", &listen.to_string()]);
    let without = options().start(app().at(free_address()));
    assert!(!is_listening(listen));

    let nowhere = format!("https://{}/dir", free_address());
    let gateway = options().args(&["--acme-directory", &nowhere]).start_in(without.kill());
    let ask = |host: &str, path: &str| {
        let mut stream = Peer::connect(listen).stream;
        let mut answer = String::new();
        write!(stream, "GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer
    };
    let answer = ask(&format!("{HOST}:80"), "/a?b=c");
    assert!(answer.contains(" 308 ") && answer.contains(&format!("https://{HOST}/a?b=c\r\n")), "{answer}");
    assert!(ask("unknown.test", "/").contains(" 404 "));
    assert!(ask(HOST, "/.well-known/acme-challenge/unknown").contains(" 404 "));
    gateway.wait_for_domain("app", "Failed", "`--acme-ca`");
}

#[test]
fn a_refusals_retry_after_is_honoured() {
    let authority = tls::Authority::generate();
    let folder = Folder::with(app().at(free_address()));
    let problem = json!({"type": "urn:ietf:params:acme:error:rateLimited", "status": 429}).to_string();
    let head = "429 Too Many Requests\r\nRetry-After: 7200";
    let server = tls::backend_with_head(authority.server("127.0.0.1"), head, problem);
    folder.write("ca.crt", authority.pem());
    let gateway = Gateway::options()
        .stateful()
        .args(&["--acme-directory", &format!("https://{}/dir", server.address), "--acme-ca", "ca.crt"])
        .args(&["--acme-listen", &free_address().to_string()])
        .start_in(folder);

    let status = gateway.wait_for_domain("app", "Failed", "the next try is at");
    let next: jiff::Timestamp =
        status["message"].as_str().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    assert!(next.duration_since(jiff::Timestamp::now()).as_secs() > 7000, "{status}");
}
