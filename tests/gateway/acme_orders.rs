//! ACME orders through failures, restarts and settings, with a stand-in in front of Pebble.

use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use data_encoding::BASE64URL_NOPAD;
use serde_json::{Value, json};

use crate::harness::*;

const HOUR: Duration = Duration::from_secs(3600);
const ORDER: &str = "state/orders/dev/app/order.json";

fn pebble() -> Pebble {
    Pebble::start(HOUR, free_address())
}

fn through(stand_in: &StandIn, pebble: &Pebble) -> Options {
    let [directory, ca] = stand_in.flags();
    Gateway::options().stateful().args(&[&directory, &ca, "--acme-listen", &pebble.challenges.to_string()])
}

/// A Domain whose workload is down.
fn manifests(name: &str) -> String {
    Domain::new(name, &format!("{name}.test")).at(free_address())
}

#[track_caller]
fn wait_until_issued(gateway: &Gateway, name: &str) {
    gateway.wait_for_domain(name, "Provisioning", "have the workload serve");
    assert_pair_matches(&gateway.pair_folder(name));
}

fn end_back_off(gateway: &Gateway, name: &str) {
    fs::remove_file(gateway.pair_folder(name).join("attempts.json")).unwrap();
}

#[test]
#[ignore = "needs pebble"]
fn a_failure_at_any_step_leads_to_one_certificate() {
    let pebble = pebble();
    let failing = Arc::new(Mutex::new(None::<(&str, bool)>));
    let fault = failing.clone();
    let stand_in = StandIn::start(&pebble, move |request, pass| {
        let step = fault.lock().unwrap().take_if(|(path, _)| request.target().starts_with(*path));
        let Some((_, reaches_the_ca)) = step else { return pass() };
        if reaches_the_ca {
            pass();
        }
        Message::response(503, "<h1>Down for maintenance</h1>")
    });
    let gateway = through(&stand_in, &pebble).start(site("shop", "shop.test", free_address()));
    let steps = [
        ("/dir", false),
        ("/nonce-plz", false),
        ("/sign-me-up", false),
        ("/order-plz", false),
        ("/authZ", false),
        ("/chalZ", false),
        ("/my-order", false),
        ("/finalize-order", false),
        ("/finalize-order", true),
        ("/certZ", true),
    ];
    // The first two steps come before there is an account, which the third then fails to make.
    for (at, step) in steps.into_iter().enumerate() {
        let name = format!("step{at}");
        *failing.lock().unwrap() = Some(step);
        gateway.reload(manifests(&name));
        gateway.wait_for_domain(&name, "Failed", "the CA answered 503");
        if at < 2 {
            continue;
        }
        end_back_off(&gateway, &name);
        gateway
            .reload(Domain::new(&name, &format!("{name}.test")).with("renewBefore", "1m").at(free_address()));
        wait_until_issued(&gateway, &name);
        assert_eq!((stand_in.issued(), pebble.orders(), pebble.accounts()), (at - 1, at - 1, 1), "{step:?}");
    }
}

#[test]
#[ignore = "needs pebble"]
fn a_kill_while_the_ca_issues_loses_neither_the_order_nor_its_key() {
    let pebble = pebble();
    let killed = Arc::new(AtomicBool::new(false));
    let is_killed = killed.clone();
    let stand_in = StandIn::start(&pebble, move |request, pass| {
        let response = pass();
        if request.target().starts_with("/finalize-order") && response.target() == "200" {
            wait_until("the kill", || is_killed.load(SeqCst));
        }
        response
    });
    let gateway = through(&stand_in, &pebble).start(manifests("app"));
    wait_for("the CA to issue", 1, || stand_in.issued());
    let folder = gateway.kill();
    killed.store(true, SeqCst);
    assert_eq!(fs::metadata(folder.path(ORDER)).unwrap().mode() & 0o777, 0o600);

    folder.remove("state/certificates/dev/app/attempts.json");
    let gateway = through(&stand_in, &pebble).start_in(folder);
    wait_until_issued(&gateway, "app");
    assert_eq!((stand_in.issued(), pebble.orders()), (1, 1));
    wait_until("the order to be closed", || !gateway.folder.path(ORDER).exists());
}

#[test]
#[ignore = "needs pebble"]
fn a_certificate_that_cannot_be_stored_is_kept_until_it_can() {
    let pebble = pebble();
    let folder = Folder::with(manifests("app"));
    let stand_in = StandIn::start(&pebble, |_, pass| pass());
    folder.write("state/certificates/dev/app/..link/obstacle", "");
    let gateway = through(&stand_in, &pebble).start_in(folder);
    gateway.wait_for_domain("app", "Failed", "can't store the certificate");

    let gateway = through(&stand_in, &pebble).start_in(gateway.kill());
    gateway.wait_for_domain("app", "Failed", "can't store the certificate");
    fs::remove_dir_all(gateway.pair_folder("app").join("..link")).unwrap();
    wait_until_issued(&gateway, "app");
    assert_eq!((stand_in.issued(), stand_in.granted("/certZ").len()), (1, 1));
}

#[test]
#[ignore = "needs pebble"]
fn a_slow_ca_is_polled_and_then_picked_up_at_the_next_try() {
    let pebble = pebble();
    let polls = AtomicUsize::new(0);
    let stand_in = StandIn::start(&pebble, move |request, pass| {
        let response = pass();
        if !request.target().starts_with("/my-order") || response.json()["status"] != "valid" {
            return response;
        }
        match polls.fetch_add(1, SeqCst) {
            0 | 1 => response.with("status", "processing"),
            2 => response.with("status", "processing").header("Retry-After: 18446744073709551615"),
            _ => response,
        }
    });
    let gateway = through(&stand_in, &pebble).start(manifests("app"));
    gateway.wait_for_domain("app", "Failed", "the same order will be picked up");

    end_back_off(&gateway, "app");
    wait_until_issued(&gateway, "app");
    assert_eq!((stand_in.issued(), pebble.orders()), (1, 1));
}

#[test]
#[ignore = "needs pebble"]
fn a_closed_account_is_replaced_and_one_that_is_refused_a_name_is_kept() {
    let pebble = pebble();
    let closed = Arc::new(Mutex::new(Vec::<(Value, Message)>::new()));
    let accounts = closed.clone();
    let stand_in = StandIn::start(&pebble, move |request, pass| {
        let account = request.signed("protected")["kid"].clone();
        let refusal = accounts.lock().unwrap().iter().find(|(id, _)| *id == account).cloned();
        match refusal {
            Some((_, refusal)) => refusal,
            None if request.signed("payload")["identifiers"][0]["value"] == "banned.test" => {
                Message::problem(403, "unauthorized")
            }
            None => pass(),
        }
    });
    let gateway = through(&stand_in, &pebble).start(manifests("app"));
    wait_until_issued(&gateway, "app");

    for (name, status, kind) in [("second", 403, "unauthorized"), ("third", 400, "accountDoesNotExist")] {
        let account = stand_in.granted("/order-plz").pop().unwrap().signed("protected")["kid"].clone();
        closed.lock().unwrap().push((account, Message::problem(status, kind)));
        gateway.reload(manifests(name));
        wait_until_issued(&gateway, name);
    }
    gateway.wait_for_log("replacing the ACME account, since the CA has closed it");

    gateway.reload(manifests("banned"));
    let status = gateway.wait_for_domain("banned", "Failed", "what the CA allows this account");
    assert!(!status["message"].as_str().unwrap().contains("DNS"), "{status}");
    assert_eq!((stand_in.issued(), pebble.accounts()), (3, 3));
}

#[test]
#[ignore = "needs pebble"]
fn an_external_account_binding_is_asked_for_and_new_settings_end_the_back_off() {
    let key = BASE64URL_NOPAD.encode(&[0xfb; 32]);
    let config = json!({
        "externalAccountBindingRequired": true,
        "externalAccountMACKeys": {"customer": key, "other": key},
    });
    let pebble = Pebble::start_with(HOUR, free_address(), config);
    // Every refusal starts a back-off that no test would wait out.
    let stand_in = StandIn::start(&pebble, |_, pass| match pass() {
        response if response.target().starts_with('4') => response.header("Retry-After: 7200"),
        response => response,
    });
    let gateway = through(&stand_in, &pebble).start(manifests("app"));
    gateway.wait_for_domain("app", "Failed", "give the CA's credentials as `--acme-eab-kid`");

    let bound =
        |kid| through(&stand_in, &pebble).args(&["--acme-eab-kid", kid, "--acme-eab-hmac-file", "hmac"]);
    gateway.folder.write("hmac", "d3Jvbmc\n");
    let gateway = bound("customer").start_in(gateway.kill());
    gateway.wait_for_domain("app", "Failed", "and any `--acme-eab-kid`");

    gateway.folder.write("hmac", format!("\u{feff}{}=\r\n", key.replace('-', "+").replace('_', "/")));
    let mut gateway = bound("customer").start_in(gateway.kill());
    wait_until_issued(&gateway, "app");

    for (kid, accounts) in [("customer", 1), ("other", 2)] {
        gateway = bound(kid).start_in(gateway.kill());
        gateway.reload(manifests(kid));
        wait_until_issued(&gateway, kid);
        assert_eq!(pebble.accounts(), accounts);
    }
}

#[test]
#[ignore = "needs pebble"]
fn a_profile_is_ordered_if_the_ca_offers_it() {
    let pebble = pebble();
    let stand_in = StandIn::start(&pebble, |request, pass| match request.target() {
        "/dir" => pass().with("meta", json!({"profiles": {"classic": "", "shortlived": ""}})),
        _ => pass(),
    });
    let gateway = through(&stand_in, &pebble).args(&["--acme-profile", "short"]).start(manifests("app"));
    gateway.wait_for_domain("app", "Failed", "it offers [classic, shortlived]");

    let gateway =
        through(&stand_in, &pebble).args(&["--acme-profile", "shortlived"]).start_in(gateway.kill());
    wait_until_issued(&gateway, "app");
    let profiles =
        stand_in.granted("/order-plz").into_iter().map(|order| order.signed("payload")["profile"].clone());
    assert_eq!(Vec::from_iter(profiles), ["shortlived"]);
}

#[test]
#[ignore = "needs pebble"]
fn the_cas_window_brings_renewal_forward_and_the_order_names_what_it_replaces() {
    let pebble = Pebble::start(HOUR / 3, free_address());
    let asked = Arc::new(Mutex::new(Vec::new()));
    let ids = asked.clone();
    let stand_in = StandIn::start(&pebble, move |request, pass| {
        let replaces = request.signed("payload")["replaces"].clone();
        if let Some(id) = request.target().strip_prefix("/renewal/") {
            let mut ids = ids.lock().unwrap();
            ids.push(id.to_owned());
            let year = if ids.len() <= 2 { 2020 } else { 2999 };
            let [start, end] = ["01", "02"].map(|day| format!("{year}-01-{day}T00:00:00Z"));
            return Message::response(200, json!({"suggestedWindow": {"start": start, "end": end}}));
        }
        match request.target() {
            "/dir" => pass().with("renewalInfo", format!("https://{}/renewal", request.host())),
            _ if replaces.is_null() => pass(),
            _ if replaces == ids.lock().unwrap()[0] => pass().with("replaces", replaces.clone()),
            _ => Message::problem(409, "alreadyReplaced"),
        }
    });
    let gateway = through(&stand_in, &pebble).start(manifests("app"));
    wait_for("questions", 3, || asked.lock().unwrap().len());

    let asked = asked.lock().unwrap().clone();
    let replaced =
        stand_in.granted("/order-plz").into_iter().map(|order| order.signed("payload")["replaces"].clone());
    assert_eq!(Vec::from_iter(replaced), [Value::Null, json!(asked[0]), Value::Null]);
    let (chain, _) = tls::pair_in(&gateway.pair_folder("app"));
    let [leaf, issuer] = [0, 1].map(|at| x509_parser::parse_x509_certificate(&chain[at]).unwrap().1);
    let (key_id, serial) = asked[2].split_once('.').unwrap();
    assert_eq!(BASE64URL_NOPAD.decode(serial.as_bytes()).unwrap(), leaf.raw_serial());
    let own_id = issuer.get_extension_unique(&x509_parser::oid_registry::OID_X509_EXT_SUBJECT_KEY_IDENTIFIER);
    assert_eq!(BASE64URL_NOPAD.decode(key_id.as_bytes()).unwrap(), own_id.unwrap().unwrap().value[2..]);
}

#[test]
#[ignore = "needs pebble"]
fn orders_go_through_https_proxy_unless_no_proxy_names_the_server() {
    let pebble = pebble();
    let tunnels = Arc::new(Mutex::new(Vec::new()));
    let api = pebble.api;
    let heads = tunnels.clone();
    let proxy = Backend::scripted(move |client| {
        let lines = BufReader::new(&client.stream).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
        heads.lock().unwrap().push(head);
        let server = Peer::connect(api);
        client.send("HTTP/1.1 200 OK\r\n\r\n");
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &server.stream, &mut &client.stream));
            let _ = io::copy(&mut &client.stream, &mut &server.stream);
            let _ = server.stream.shutdown(std::net::Shutdown::Both);
        });
    });
    let start = |variables: &[(&str, &str)]| {
        let mut command = snigate();
        command.envs(variables.iter().copied());
        let options = Gateway::options().command(command).stateful().args(&pebble.flags());
        options.args(&["--acme-listen", &pebble.challenges.to_string()]).start(manifests("app"))
    };
    let working = format!("http://me:p%40ss@{}", proxy.address);
    let dead = free_address().to_string();

    wait_until_issued(&start(&[("https_proxy", &working), ("NO_PROXY", "other.test")]), "app");
    let heads = tunnels.lock().unwrap().clone();
    let is_right =
        |head: &String| head.starts_with(&format!("CONNECT {api} ")) && head.contains("Basic bWU6cEBzcw==");
    assert!(heads.len() > 5 && heads.iter().all(is_right), "{heads:?}");

    wait_until_issued(&start(&[("HTTPS_PROXY", &dead), ("no_proxy", "a.test, 127.0.0.0/8")]), "app");
    let gateway = start(&[("HTTPS_PROXY", &format!("http://me:secret@{dead}"))]);
    let status = gateway.wait_for_domain("app", "Failed", &format!("through the proxy http://{dead}"));
    assert!(!status.to_string().contains("secret"), "{status}");
}

#[test]
fn acme_settings_that_cannot_work_are_reported() {
    let folder = Folder::with(manifests("app"));
    folder.write("hmac", "key: secret");
    let fail = |proxy: &str, args: &[&str]| {
        let mut command = snigate();
        command.current_dir(folder.path("")).env("HTTPS_PROXY", proxy).args(["run", "--admin", "off"]);
        command.args(["--listen", &free_address().to_string(), "--acme-listen", &free_address().to_string()]);
        run(command.args(["--acme-directory", &format!("https://{}/dir", free_address())]).args(args))
    };
    fail("", &["--acme-eab-kid", "a"]).exits(2).reports("--acme-eab-hmac-file");
    fail("", &["--acme-eab-kid", "a", "--acme-eab-hmac-file", "hmac"]).exits(1).says("no key in base64");
    fail(&format!("socks5://{}", free_address()), &[]).exits(1).says("not the URL of an HTTP proxy");

    let gateway = Gateway::options().builtin_ca().args(&["--acme-profile", "classic"]).start_in(folder);
    gateway.wait_for_log("`--acme-profile` has no effect without `--acme-directory`");
    assert_eq!(gateway.process.stderr().matches("has no effect").count(), 1);
}
