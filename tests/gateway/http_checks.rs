//! Health checks over HTTP and HTTPS, and at another port.

mod bodies;
mod verdicts;

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::Command;
use std::sync::{Arc, Mutex};

use rustls::ServerConnection;
use rustls::server::WebPkiClientVerifier;
use serde_json::{Value, json};

use crate::draining::{HOST, assert_only, endpoint, shop, wait_for_state};
use crate::harness::*;

/// A plain HTTP server whose answer the test sets. It leaves closing to the client.
pub struct Responder {
    backend: Backend,
    answer: Arc<Mutex<String>>,
    last_request: Arc<Mutex<Vec<String>>>,
}

impl Responder {
    pub fn start() -> Self {
        Self::at(([127, 0, 0, 1], 0).into())
    }

    pub fn at(address: SocketAddr) -> Self {
        let answer = Arc::new(Mutex::new(head(200)));
        let last_request = Arc::new(Mutex::default());
        let shared_answer = answer.clone();
        let shared_request = last_request.clone();
        let backend = Backend::scripted_at(address, move |peer| {
            let mut lines = BufReader::new(&peer.stream).lines().map_while(Result::ok);
            let request = lines.by_ref().take_while(|line| !line.is_empty()).collect();
            *shared_request.lock().unwrap() = request;
            let answer = shared_answer.lock().unwrap().clone();
            peer.try_send(answer);
            lines.next();
        });
        Self { backend, answer, last_request }
    }

    pub fn set_status(&self, status: u16) {
        self.set_answer(&head(status));
    }

    pub fn set_answer(&self, answer: &str) {
        *self.answer.lock().unwrap() = answer.to_owned();
    }

    /// The lines of the latest request's head.
    #[track_caller]
    pub fn request(&self) -> Vec<String> {
        let latest = || self.last_request.lock().unwrap().clone();
        wait_until("a request", || !latest().is_empty());
        latest()
    }
}

fn head(status: u16) -> String {
    format!("HTTP/1.1 {status} Status\r\nContent-Length: 0\r\n\r\n")
}

/// A check that follows each result at once, with `fields` added.
pub fn check(fields: Value) -> Value {
    let mut check = json!({"interval": "50ms", "healthyThreshold": 1, "unhealthyThreshold": 1});
    check.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    check
}

pub fn check_at(responder: &Responder) -> Value {
    check(json!({"protocol": "http", "port": responder.backend.address.port()}))
}

fn checked(address: SocketAddr, fields: Value) -> String {
    shop(Manifest::deployment("shop", [address]).spec("healthCheck", check(fields)))
}

#[track_caller]
fn wait_for_error(gateway: &Gateway, address: SocketAddr, text: &str) {
    wait_for(text, Ok(()), || {
        let shown = endpoint(gateway, address);
        let has_text = shown["error"].as_str().is_some_and(|error| error.contains(text));
        if has_text && shown["state"] == "unhealthy" { Ok(()) } else { Err(shown) }
    });
}

fn host_of(request: &[String]) -> Option<&str> {
    let mut headers = request.iter().filter_map(|line| line.split_once(": "));
    headers.find(|(name, _)| name.eq_ignore_ascii_case("host")).map(|(_, value)| value)
}

/// nginx in the foreground, with one `server` that has a certificate and `directives`.
pub fn nginx(mut command: Command, folder: &Folder, directives: &str) -> Process {
    let (certificate, key) = tls::Authority::generate().issue_pem("other.test");
    folder.write("tls.crt", certificate);
    folder.write("tls.key", key);
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path tmp;"));
    let config = format!(
        "daemon off; master_process off; user root; pid pid; events {{}}
         http {{ {} access_log access.log;
           server {{ root .; ssl_certificate tls.crt; ssl_certificate_key tls.key; {directives} }} }}",
        temporary.concat()
    );
    folder.write("nginx.conf", config);
    let process =
        Process::spawn(command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path("")));
    // It is written once the ports are bound.
    wait_until("nginx's pid file", || folder.path("pid").exists());
    process
}

#[test]
fn the_request_has_the_path_and_the_server_name() {
    let responder = Responder::start();
    let address = responder.backend.address;
    let gateway = Gateway::start(checked(address, json!({"protocol": "http"})));
    let request = responder.request();
    assert_eq!((&*request[0], host_of(&request)), ("GET / HTTP/1.1", Some(&*address.to_string())));

    gateway
        .reload(checked(address, json!({"protocol": "http", "path": "/readyz?verbose", "serverName": HOST})));

    wait_until("the new request", || {
        let request = responder.request();
        request[0] == "GET /readyz?verbose HTTP/1.1" && host_of(&request) == Some(HOST)
    });
}

#[test]
fn a_status_from_200_to_399_is_healthy_and_any_other_is_named() {
    let responder = Responder::start();
    let address = responder.backend.address;
    let gateway = Gateway::start(checked(address, json!({"protocol": "http"})));

    for (bad, good) in [(400, 399), (404, 302), (500, 204), (503, 200)] {
        responder.set_status(bad);
        wait_for_error(&gateway, address, &bad.to_string());
        responder.set_status(good);
        wait_for_state(&gateway, address, "healthy");
    }
}

#[test]
fn only_the_final_status_of_an_http_answer_counts() {
    let responder = Responder::start();
    let address = responder.backend.address;
    let gateway = Gateway::start(checked(address, json!({"protocol": "http", "timeout": "500ms"})));
    let hints = "HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n";
    let answers = [
        ("SSH-2.0-OpenSSH\r\n".to_owned(), "HTTP/1.0 200\r\n\r\n".to_owned()),
        (String::new(), "HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\nunfinished".to_owned()),
        (format!("{hints}{}", head(500)), format!("{hints}{}", head(200))),
        ("x".repeat(MIB), format!("HTTP/1.1 200 OK\r\n{}\r\n", "Set-Cookie: a=b\r\n".repeat(80))),
    ];

    for (bad, good) in answers {
        responder.set_answer(&bad);
        wait_for_state(&gateway, address, "unhealthy");
        responder.set_answer(&good);
        wait_for_state(&gateway, address, "healthy");
    }
}

/// HAProxy 2.6's `option httpchk` gives the same verdict on each.
#[test]
fn a_sloppy_head_passes_and_an_unfinished_one_does_not() {
    let responder = Responder::start();
    let address = responder.backend.address;
    let gateway = Gateway::start(checked(address, json!({"protocol": "http", "timeout": "500ms"})));
    for (bad, good) in [
        ("HTTP/1.1 200 OK\r\nA: b\r\n", "HTTP/1.1 200 OK\r\nA: b\r\n c\r\n\r\n"),
        ("http/1.1 200 OK\r\n\r\n", "HTTP/1.1 200 OK\r\nA: \x01\x7f\r\n\r\n"),
        ("HTTP/1.1 101 x\r\n\r\n", "HTTP/1.1  200  OK\r\n\r\n"),
        (&head(503), "HTTP/1.1\t200\tOK\r\n\r\n"),
        (&head(503), "HTTP/2.0 200 OK\r\n\r\n"),
        (&head(503), "HTTP/1.0 200 OK\n\n"),
        (&head(503), "\r\nHTTP/1.1 200 OK\r\n\r\n"),
        (&head(503), "HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"),
    ] {
        responder.set_answer(bad);
        wait_for_state(&gateway, address, "unhealthy");
        responder.set_answer(good);
        wait_for_state(&gateway, address, "healthy");
    }
}

#[test]
#[ignore = "needs openssl"]
fn https_takes_certificates_and_keys_that_ring_cannot_verify() {
    let folder = Folder::empty();
    let script = "
        new() { name=$1; shift; openssl req -x509 -nodes -subj /CN=x -keyout $name.key -out $name.crt -newkey \"$@\"; }
        new small rsa:1024
        new critical rsa:2048 -addext 1.2.3.4=critical,DER:05:00
        new p521 ec -pkeyopt ec_paramgen_curve:P-521
        new pss rsa-pss
        cp critical.key v1.key
        openssl req -new -key v1.key -subj /CN=x | openssl x509 -req -signkey v1.key > v1.crt";
    run(Command::new("sh").args(["-ec", script]).current_dir(folder.path(""))).exits(0);
    let old = ["v1", "small", "critical"].map(|name| (name, "-tls1_2"));
    let new = ["v1", "small", "critical", "p521", "pss"].map(|name| (name, "-tls1_3"));
    let serve = |(name, version)| {
        let address = free_address();
        let arguments = format!(
            "s_server -www -accept {address} -cert {name}.crt -key {name}.key -cipher ALL:@SECLEVEL=0 {version}"
        );
        (
            address,
            Process::spawn(Command::new("openssl").args(arguments.split(' ')).current_dir(folder.path(""))),
        )
    };
    let servers: Vec<_> = old.into_iter().chain(new).map(serve).collect();

    let deployment = Manifest::deployment("shop", servers.iter().map(|(address, _)| address));
    let check = check(json!({"protocol": "https", "interval": "500ms"}));
    let gateway = Gateway::start(shop(deployment.spec("healthCheck", check)));

    for (address, _) in &servers {
        wait_for("a pass", json!(["healthy", null]), || {
            let shown = endpoint(&gateway, *address);
            json!([shown["state"], shown["error"]])
        });
    }
}

#[test]
fn https_verifies_no_certificate_but_wants_a_good_status() {
    let address = free_address();
    let authority = tls::Authority::generate();
    let serve = |head| tls::backend_at(address, authority.server("other.test"), head, "");
    let failing = serve("503 Unavailable");
    let gateway = Gateway::start(checked(address, json!({"protocol": "https", "serverName": HOST})));
    wait_for_error(&gateway, address, "503");

    drop(failing);
    let working = serve("200 OK");
    wait_for_state(&gateway, address, "healthy");

    drop(working);
    let verifier = WebPkiClientVerifier::builder_with_provider(authority.roots(), tls::provider().into());
    let demanding = tls::server_builder(tls::provider()).with_client_cert_verifier(verifier.build().unwrap());
    let (chain, key) = authority.issue(HOST);
    let config = Arc::new(demanding.with_single_cert(chain, key).unwrap());
    let _demanding = Backend::scripted_at(address, move |peer| {
        let _ = ServerConnection::new(config.clone()).unwrap().complete_io(&mut &peer.stream);
        peer.rest();
    });
    wait_for_error(&gateway, address, "CertificateRequired");
}

#[test]
fn a_check_at_another_port_has_the_proxy_header_and_leaves_the_endpoint_alone() {
    let backend = Backend::manual();
    let responder = Responder::start();
    let deployment = Manifest::deployment("shop", [backend.address]).spec("proxyProtocol", "v1");
    let gateway = Gateway::start(shop(deployment.spec("healthCheck", check_at(&responder))));

    let request = responder.request();
    assert!(request[0].starts_with("PROXY TCP4 127.0.0.1 127.0.0.1 "), "{request:?}");
    assert!(request[0].ends_with(&format!(" {}", responder.backend.address.port())), "{request:?}");
    assert_eq!(request[1], "GET / HTTP/1.1");
    responder.set_status(500);
    wait_for_error(&gateway, backend.address, "500");
    backend.assert_not_dialled();
}

#[test]
fn a_check_can_do_without_the_proxy_header_that_clients_get() {
    let backend = Backend::manual();
    let responder = Responder::start();
    let mut check = check_at(&responder);
    check["proxyProtocol"] = false.into();
    let deployment = Manifest::deployment("shop", [backend.address]).spec("proxyProtocol", "v1");
    let gateway = Gateway::start(shop(deployment.spec("healthCheck", check)));

    assert_eq!(responder.request()[0], "GET / HTTP/1.1");
    wait_for_state(&gateway, backend.address, "healthy");
    let _client = gateway.open(Hello::to(HOST).bytes());
    backend.accept().expect("PROXY TCP4 ");
}

#[test]
fn a_tcp_check_takes_a_port_too() {
    let backend = Backend::named_at(free_address(), "shop");
    let port = free_address();
    let gateway = Gateway::start(checked(backend.address, json!({"port": port.port()})));
    wait_for_state(&gateway, backend.address, "unhealthy");

    let _listener = Backend::named_at(port, "check");

    wait_for_state(&gateway, backend.address, "healthy");
}

#[test]
fn a_pass_at_another_port_does_not_end_a_rest() {
    let dead = free_address();
    let responder = Responder::at(free_address());
    let deployment = Manifest::deployment("shop", [dead]).spec("healthCheck", check_at(&responder));
    let gateway = Gateway::start(shop(deployment));
    assert_eq!(gateway.who_serves(HOST), "nobody");

    // Checks run one after the other, so the first has been judged when the second arrives.
    for _ in 0..2 {
        responder.last_request.lock().unwrap().clear();
        responder.request();
    }

    assert_eq!(endpoint(&gateway, dead)["state"], "resting");
}

#[test]
fn a_field_that_cannot_be_used_is_reported() {
    let cases = [
        (json!({"protocol": "http", "path": "readyz"}), "path"),
        (json!({"protocol": "http", "path": "/a b"}), "path"),
        (json!({"protocol": "http", "path": "/a\r\nCookie: b"}), "path"),
        (json!({"protocol": "http", "path": ""}), "path"),
        (json!({"protocol": "tls", "path": "/readyz"}), "path"),
        (json!({"path": "/readyz"}), "path"),
        (json!({"port": 0}), "port"),
        (json!({"proxyProtocol": true}), "this backend has none"),
        (json!({"proxyProtocol": "v2"}), "true or false"),
        (json!({"lastResort": "maybe"}), "true or false"),
        (json!({"port": 65536}), "port"),
    ];
    for (fields, word) in cases {
        Folder::with(checked(free_address(), fields)).snigate(&["check", "--strict"]).exits(1).says(word);
    }
}

#[test]
#[ignore = "needs nginx"]
fn nginx_leaves_when_its_readyz_turns_to_500_and_comes_back() {
    for (protocol, header) in
        [("https", ""), ("http", ""), ("https", "proxy_protocol"), ("http", "proxy_protocol")]
    {
        let secure = free_address();
        let plain = free_address();
        let folder = Folder::empty();
        let directives = format!(
            "listen {secure} ssl {header}; listen {plain} {header};
             location = /readyz {{
               if ($host != {HOST}) {{ return 421; }}
               if (-f $document_root/stopping) {{ return 500; }}
               return 200;
             }}
             location / {{ return 200 nginx; }}"
        );
        let _nginx = nginx(Command::new("nginx"), &folder, &directives);
        let mut fields = json!({"protocol": protocol, "path": "/readyz", "serverName": HOST});
        if protocol == "http" {
            fields["port"] = plain.port().into();
        }
        let mut main = Manifest::deployment("main", [secure]).spec("healthCheck", check(fields));
        if !header.is_empty() {
            main = main.spec("proxyProtocol", "v2");
        }
        let spare = Backend::named("spare");
        let gateway = Gateway::start(yaml![
            Manifest::route("shop", [Rule::host(HOST).to("main").to("spare").marked("standby")]),
            main,
            Manifest::deployment("spare", [spare.address]),
        ]);
        wait_for_state(&gateway, secure, "healthy");
        let fetch = || tls::fetch(gateway.address, HOST, tls::trusting_client());
        assert_eq!(fetch().unwrap(), "nginx");

        folder.write("stopping", "");
        wait_for_error(&gateway, secure, "500");
        assert_only(&gateway, "spare");

        folder.remove("stopping");
        wait_for_state(&gateway, secure, "healthy");
        assert_eq!(fetch().unwrap(), "nginx");
    }
}
