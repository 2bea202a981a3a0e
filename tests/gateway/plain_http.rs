//! Plain HTTP on `httpListen`: the redirect, `httpPort`, and ACME through both.

mod alone;
mod paths;

use std::fs;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

const HOST: &str = "shop.test";
const HOUR: Duration = Duration::from_secs(3600);
const TOKEN: &str = "/.well-known/acme-challenge/token";
const HEADER: &str = "PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n";
/// The same addresses in version 2.
const HEADER_V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\xc0\0\x02\x02\0\x01\0\x02";

pub fn get(host: &str, target: &str) -> String {
    format!("GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n")
}

/// The one response on a connection, which then ends cleanly.
#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub body: String,
    head: String,
}

impl Answer {
    #[track_caller]
    pub fn to(client: &Peer, request: impl AsRef<[u8]>) -> Self {
        client.send(request);
        let (bytes, end) = client.rest();
        let text = String::from_utf8(bytes).unwrap();
        assert_eq!(end, End::Fin, "{text:?}");
        let Some((head, body)) = text.split_once("\r\n\r\n") else { panic!("not HTTP: {text:?}") };
        Self { status: head[9..12].parse().unwrap(), body: body.to_owned(), head: head.to_owned() }
    }

    fn header(&self, wanted: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value)
    }

    #[track_caller]
    pub fn redirects_to(&self, location: &str) {
        assert_eq!((self.status, self.header("location")), (308, Some(location)), "{self:?}");
    }
}

#[track_caller]
fn ask(address: SocketAddr, request: impl AsRef<[u8]>) -> Answer {
    Answer::to(&Peer::connect(address), request)
}

/// Waits for the line with this index in the access log called `log`, and checks the `expected` keys.
#[track_caller]
pub fn assert_logged(gateway: &Gateway, index: usize, expected: Value) {
    let read = || fs::read_to_string(gateway.folder.path("log")).unwrap_or_default();
    wait_until("a line in the log", || read().matches('\n').count() > index);
    let line: Value = serde_json::from_str(read().lines().nth(index).unwrap()).unwrap();
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&line[key], value, "{key} in {line}");
    }
}

fn edge(plain: SocketAddr) -> Manifest {
    Manifest::ingress("edge").spec("httpListen", [plain.to_string()])
}

fn shop() -> Rule {
    Rule::host(HOST).to("shop")
}

fn passing_to(port: u16) -> Rule {
    shop().action("httpPort", port)
}

/// A route of `rules`, and `shop`, at whose TLS endpoint nothing listens.
fn routed(rules: impl IntoIterator<Item = Rule>) -> String {
    yaml![Manifest::route("shop", rules), Manifest::deployment("shop", ["127.0.0.1:1"])]
}

fn start(rules: impl IntoIterator<Item = Rule>) -> (Gateway, SocketAddr) {
    let plain = free_address();
    (Gateway::options().args(&["--access-log", "log"]).start(yaml![edge(plain), routed(rules)]), plain)
}

#[test]
fn a_routed_host_is_redirected_and_any_other_is_not_found() {
    let only_h2 = Rule::host("h2.test").alpn(&["h2"]).to("shop");
    let (gateway, plain) = start([shop(), Rule::host("*.apps.test").to("shop"), only_h2]);
    ask(plain, get(HOST, "/a/%0d%0a?b=c&d")).redirects_to("https://shop.test/a/%0d%0a?b=c&d");
    assert_logged(&gateway, 0, json!({"protocol": "http", "route": "shop", "outcome": "closed"}));

    let own_port = format!("{HOST}:{}", plain.port());
    for (request, location) in [
        (get("Shop.Test.", "/"), "https://shop.test/".to_owned()),
        (get("a.b.apps.test", "/"), "https://a.b.apps.test/".to_owned()),
        (get("h2.test", "/"), "https://h2.test/".to_owned()),
        (get("shop.test:80", "/"), "https://shop.test/".to_owned()),
        (get("shop.test:81", "/"), "https://shop.test/".to_owned()),
        (get(&own_port, "/"), format!("https://shop.test:{}/", gateway.address.port())),
        (get(HOST, "//other.test/"), "https://shop.test//other.test/".to_owned()),
        (get(HOST, "http://SHOP.test/a?b"), "https://shop.test/a?b".to_owned()),
        (get(HOST, TOKEN), format!("https://shop.test{TOKEN}")),
        ("HEAD / HTTP/1.0\r\nhOsT:shop.test \r\n\r\n".to_owned(), "https://shop.test/".to_owned()),
    ] {
        ask(plain, request).redirects_to(&location);
    }
    gateway.wait_for_outcome("closed", 11);

    for host in ["other.test", "apps.test", "127.0.0.1", "[::1]:80"] {
        let answer = ask(plain, get(host, "/"));
        assert_eq!(answer.status, 404, "{host}");
        assert_eq!(answer.header("content-length"), Some(answer.body.len().to_string().as_str()));
    }
    gateway.wait_for_outcome("no_route", 4);
    assert_eq!(ask(plain, "HEAD / HTTP/1.1\r\nHost: other.test\r\n\r\n").body, "");

    gateway.reload(yaml![edge(plain), routed([Rule::host("*").to("shop")])]);
    ask(plain, get("other.test", "/")).redirects_to("https://other.test/");
    ask(plain, get("[::1]:80", "/")).redirects_to("https://[::1]/");
}

#[test]
fn another_ingresss_host_is_not_found() {
    let plain = free_address();
    let _gateway = Gateway::start(yaml![
        edge(plain),
        Manifest::ingress("inner").listen([free_address()]),
        Manifest::route("shop", [shop()]).meta("public-ingress", "inner"),
        Manifest::deployment("shop", [free_address()])
    ]);
    assert_eq!(ask(plain, get(HOST, "/")).status, 404);
}

#[test]
fn a_request_that_could_be_read_in_two_ways_is_refused() {
    let backend = Backend::manual();
    let (gateway, plain) = start([Rule::host("*").to("shop").action("httpPort", backend.address.port())]);
    let requests = [
        "GET / HTTP/1.1\r\nHost: shop.test\r\nHost: other.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: shop.test\r\nhost: shop.test\r\n\r\n",
        "GET / HTTP/1.1\r\n\r\n",
        "GET / HTTP/1.0\r\nHost: shop.test\r\nHost: other.test\r\n\r\n",
        "GET http://shop.test@other.test/ HTTP/1.0\r\n\r\n",
        "G\u{e9}T / HTTP/1.1\r\nHost: shop.test\r\n\r\n",
        "GET /\u{e9}\r\u{e9} HTTP/1.1\r\nHost: shop.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost:\r\n\r\n",
        "GET / HTTP/1.1\r\nHost : shop.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: shop.test\r\n other.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: shop.test, other.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: other.test@shop.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: shop.test/path\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: shop.test:port\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: shop.test:+80\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: [127.0.0.1]\r\n\r\n",
        "GET http://other.test/ HTTP/1.1\r\nHost: shop.test\r\n\r\n",
        "GET http://shop.test@other.test/ HTTP/1.1\r\nHost: shop.test\r\n\r\n",
        "GET other.test HTTP/1.1\r\nHost: shop.test\r\n\r\n",
        "CONNECT shop.test:443 HTTP/1.1\r\nHost: shop.test:443\r\n\r\n",
        "GET /a\rb HTTP/1.1\r\nHost: shop.test\r\n\r\n",
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        "SSH-2.0-client\r\n",
    ];
    for request in requests {
        assert_eq!(ask(plain, request).status, 400, "{request:?}");
    }
    let in_pieces = Peer::connect(plain);
    in_pieces.send("GET / HTTP/1.1\r\n");
    gateway.wait_for_outcome("bad_hello", requests.len() as u64);
    gateway.wait_for_metric("snigate_active_connections", &[], 1);
    assert_eq!(Answer::to(&in_pieces, "no header\r\n").status, 400);
    // A hello has no blank line to wait for.
    assert_eq!(ask(plain, Hello::to(HOST).bytes()).status, 400);
    gateway.wait_for_outcome("bad_hello", requests.len() as u64 + 2);
    backend.assert_not_dialled();
}

#[test]
fn a_target_in_any_encoding_is_passed_on_as_it_is_and_redirected_in_ascii() {
    let backend = Backend::manual();
    let redirected = Rule::host("other.test").to("shop");
    let (_gateway, plain) = start([passing_to(backend.address.port()), redirected]);
    for target in [&b"/?q=\xe9"[..], b"/caf\xc3\xa9/\xff\x80", b"http://shop.test/\xe9?\xe9"] {
        let request = [b"GET ", target, b" HTTP/1.0\r\nHost: shop.test\r\nReferer: \xe9\r\n\r\n"].concat();
        let client = Peer::connect(plain);
        client.send(&request);
        backend.accept().expect(request);
    }
    ask(plain, b"GET /%20?q=\xe9 HTTP/1.0\r\nHost: other.test\r\n\r\n")
        .redirects_to("https://other.test/%20?q=%E9");
}

#[test]
fn http_1_0_without_a_host_is_routed_as_a_hello_without_a_name() {
    const NAMELESS: &str = "GET / HTTP/1.0\r\n\r\n";
    let backend = Backend::manual();
    let office = || Rule::host("office.test").at_port("shop", 2).action("allow", "192.0.2.0/24");
    let (gateway, plain) =
        start([office(), Rule::host("*").to("shop").action("httpPort", backend.address.port())]);
    for request in [NAMELESS, "OPTIONS * HTTP/1.0\r\n\r\n", "HEAD /up HTTP/1.0\nAccept: */*\n\n"] {
        let client = Peer::connect(plain);
        client.send(request);
        backend.accept().expect(request);
    }
    // A backend would take the name in the target for the Host.
    assert_eq!(ask(plain, "GET http://office.test/ HTTP/1.0\r\n\r\n").status, 403);

    gateway.reload(yaml![edge(plain), routed([passing_to(backend.address.port())])]);
    assert_eq!(ask(plain, NAMELESS).status, 404);
    gateway.reload(yaml![edge(plain), routed([Rule::host("*").to("shop")])]);
    assert_eq!(ask(plain, NAMELESS).body, "the request has no Host to be redirected to\n");
    backend.assert_not_dialled();
}

#[test]
fn a_head_is_bounded_in_size_and_time() {
    let (gateway, plain) = start([shop()]);
    let of_size = |size: usize| {
        let start = "GET / HTTP/1.1\r\nHost: shop.test\r\nCookie: ";
        format!("{start}{}\r\n\r\n", "a".repeat(size - start.len() - 4))
    };
    assert_eq!(ask(plain, of_size(64 * KIB)).status, 308);
    assert_eq!(ask(plain, of_size(64 * KIB + 1)).status, 431);
    assert_eq!(ask(plain, format!("GET /{}", "a".repeat(100 * KIB))).status, 431);
    gateway.wait_for_outcome("hello_too_large", 2);

    Peer::connect(plain).fin();
    gateway.wait_for_outcome("no_hello", 1);

    gateway.reload(yaml![edge(plain).spec("helloTimeout", "100ms"), routed([shop()])]);
    let stalled = Peer::connect(plain);
    stalled.send("GET / HTTP/1.1\r\nHost: shop.test\r\n");
    stalled.rest();
    gateway.wait_for_outcome("hello_timeout", 1);
}

#[test]
fn a_large_post_gets_to_read_its_redirect() {
    let (gateway, plain) = start([shop()]);
    let head = format!("POST /upload HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {}\r\n\r\n", 8 * MIB);
    ask(plain, [head.into_bytes(), noise(8 * MIB)].concat()).redirects_to("https://shop.test/upload");
    gateway.wait_for_outcome("closed", 1);
}

#[test]
fn a_client_that_stays_after_its_answer_is_let_go() {
    let plain = free_address();
    let gateway = Gateway::start(yaml![edge(plain).spec("helloTimeout", "2s"), routed([shop()])]);
    let client = Peer::connect(plain);
    assert_eq!(Answer::to(&client, get(HOST, "/")).status, 308);
    gateway.wait_for_outcome("closed", 1);
}

#[test]
fn the_guards_of_the_rule_and_of_the_ingress_apply() {
    let backend = Backend::manual();
    let plain = free_address();
    let limited = passing_to(backend.address.port()).action("maxConnections", 1);
    let office = Rule::host("office.test").at_port("shop", 2).action("allow", "127.0.8.0/24");
    let gateway = Gateway::start(yaml![edge(plain).spec("deny", "127.0.8.9"), routed([limited, office])]);
    let from = |source| Peer::connect_from(source, plain);

    let held = from([127, 0, 9, 1]);
    held.send(get(HOST, "/"));
    let _server = backend.accept();
    assert_eq!(ask(plain, get(HOST, "/")).status, 429);
    gateway.wait_for_outcome("over_limit", 1);

    assert_eq!(Answer::to(&from([127, 0, 8, 1]), get("office.test", "/")).status, 308);
    assert_eq!(Answer::to(&from([127, 0, 9, 1]), get("office.test", "/")).status, 403);
    from([127, 0, 8, 9]).expect_hang_up();
    gateway.wait_for_outcome("denied", 2);
}

#[test]
fn http_port_passes_every_byte_by_the_first_host() {
    let backend = Backend::manual();
    let (gateway, plain) = start([passing_to(backend.address.port())]);
    let head = format!("POST {TOKEN} HTTP/1.1\r\nX-Odd:  kept \r\nhOST: Shop.Test:80\r\n\r\n");
    let (client, (most, last)) = (Peer::connect(plain), head.split_at(head.len() - 1));
    for byte in most.as_bytes().chunks(1) {
        client.send(byte);
    }
    client.send(format!("{last}early"));
    let server = backend.accept();
    server.expect(format!("{head}early"));

    let second = get("other.test", "/");
    client.deliver(&noise(MIB), &server);
    client.deliver(second.as_bytes(), &server);
    client.fin();
    server.expect_rest("", End::Fin);
    server.deliver(&noise(MIB), &client);
    server.fin();
    client.expect_rest("", End::Fin);

    let expected = json!({
        "protocol": "http", "route": "shop", "deploymentConfig": "shop", "endpoint": backend.address,
        "outcome": "closed", "bytesIn": head.len() + "early".len() + MIB + second.len(), "bytesOut": MIB,
    });
    assert_logged(&gateway, 0, expected);
    assert_eq!(gateway.who_serves(HOST), "nobody");
    assert_logged(&gateway, 1, json!({"protocol": "tls", "outcome": "connect_failed"}));
    backend.assert_not_dialled();
}

#[test]
fn a_request_is_never_sent_twice() {
    let [plain, secure, http] = [(); 3].map(|()| free_address());
    let endpoints = [secure, beside(secure)];
    let port = http.port();
    let (seen, requests) = mpsc::channel();
    let _backends = endpoints.map(|endpoint| {
        let seen = seen.clone();
        Backend::scripted_at((endpoint.ip(), port).into(), move |peer| {
            if peer.greeting().is_some_and(|line| line.starts_with("DELETE")) {
                seen.send(()).unwrap();
            }
        })
    });
    let gateway = Gateway::start(yaml![
        edge(plain),
        Manifest::route("shop", [passing_to(port)]),
        Manifest::deployment("shop", endpoints)
    ]);
    let client = Peer::connect(plain);
    client.send("DELETE / HTTP/1.1\r\nHost: shop.test\r\n\r\n");
    client.expect_hang_up();
    drop(client);
    gateway.wait_for_metric("snigate_connections_total", &[], 1);
    assert_eq!(requests.try_iter().count(), 1);
}

#[test]
fn the_proxy_protocol_works_in_both_directions() {
    let backend = Backend::manual();
    let plain = free_address();
    let gateway = Gateway::start(yaml![
        edge(plain).spec("acceptProxyProtocol", "127.0.0.1"),
        Manifest::route("shop", [passing_to(backend.address.port()).action("deny", "192.0.2.9")]),
        Manifest::deployment("shop", ["127.0.0.1:1"]).spec("proxyProtocol", "v1")
    ]);
    let request = get(HOST, "/");
    for header in [HEADER.as_bytes(), HEADER_V2] {
        let client = Peer::connect(plain);
        client.send([header, request.as_bytes()].concat());
        backend.accept().expect(format!("{HEADER}{request}"));
    }
    assert_eq!(ask(plain, format!("PROXY TCP4 192.0.2.9 192.0.2.2 1 2\r\n{request}")).status, 403);

    let stranger = Peer::connect_from([127, 0, 0, 9], plain);
    assert_eq!(Answer::to(&stranger, format!("{HEADER}{request}")).status, 400);
    let headless = Peer::connect(plain);
    headless.send(request);
    gateway.wait_for_outcome("bad_proxy_header", 1);
    backend.assert_not_dialled();
}

/// The same port on another loopback address that is this process's alone.
fn beside(address: SocketAddr) -> SocketAddr {
    let SocketAddr::V4(address) = address else { panic!("{address} is not IPv4") };
    let [_, high, middle, low] = address.ip().octets();
    ([127, high + 100, middle, low], address.port()).into()
}

#[test]
fn http_port_follows_the_health_and_the_drain_of_the_tls_endpoint() {
    let [plain, secure, http] = [(); 3].map(|()| free_address());
    let [_secure_a, secure_b] = [secure, beside(secure)].map(|address| Backend::named_at(address, "tls"));
    let _plain = [Backend::named_at(http, "a"), Backend::named_at(beside(http), "b")];
    let deployment = Manifest::deployment("shop", [secure, beside(secure)])
        .spec("healthCheck", json!({"interval": "50ms", "unhealthyThreshold": 1}));
    let front = yaml![edge(plain), Manifest::route("shop", [passing_to(http.port())])];
    let gateway = Gateway::start(yaml![front, deployment]);
    let who_answers = || {
        let client = Peer::connect(plain);
        client.send(get(HOST, "/"));
        client.greeting().unwrap()
    };
    for name in ["a", "b"] {
        wait_until(name, || who_answers() == name);
    }

    gateway.reload(yaml![front, deployment.clone().spec("drain", [secure.to_string()])]);
    assert_eq!([(); 8].map(|()| who_answers()), ["b"; 8]);

    gateway.reload(yaml![front, deployment]);
    drop(secure_b);
    wait_until("the check to fail", || gateway.metric("snigate_endpoints", &[("state", "unhealthy")]) > 0);
    assert_eq!([(); 8].map(|()| who_answers()), ["a"; 8]);
}

#[test]
fn a_closed_http_port_does_not_rest_the_tls_endpoint() {
    let [plain, secure, closed] = [(); 3].map(|()| free_address());
    let _backends = [Backend::named_at(secure, "a"), Backend::named_at(beside(secure), "b")];
    let _only_b = Backend::named_at(beside(closed), "b");
    let gateway = Gateway::start(yaml![
        edge(plain),
        Manifest::route("shop", [passing_to(closed.port())]),
        Manifest::deployment("shop", [secure, beside(secure)])
    ]);
    for _ in 0..4 {
        let client = Peer::connect(plain);
        client.send(get(HOST, "/"));
        assert_eq!(client.greeting().as_deref(), Some("b"));
    }
    assert!([(); 8].map(|()| gateway.who_serves(HOST)).contains(&"a".to_owned()));
}

#[test]
fn a_backend_of_an_enforced_host_gets_no_plain_http() {
    let backend = Backend::manual();
    let plain = free_address();
    let port = backend.address.port();
    let side_door = Rule::host("side.test").to("shop").action("httpPort", port);
    let gateway = Gateway::options().stateful().start(yaml![
        edge(plain),
        Domain::new("shop", HOST).enforced().alone(),
        Manifest::route("shop", [passing_to(port)]).meta("namespace", "dev"),
        Manifest::route("side", [side_door]),
        Manifest::deployment("shop", ["127.0.0.1:1"])
    ]);
    for host in [HOST, "side.test"] {
        ask(plain, get(host, "/")).redirects_to(&format!("https://{host}/"));
    }
    backend.assert_not_dialled();
    gateway.folder.check().exits(0).says("httpPort").says("enforced");
}

#[test]
fn check_reports_an_http_port_that_is_idle_or_gets_round_a_guard() {
    let strictly = |manifests: String| Folder::with(manifests).snigate(&["check", "--strict"]);
    strictly(yaml![edge(free_address()), routed([passing_to(80)])]).exits(0);
    Folder::with(routed([passing_to(80)])).check().exits(0).says("httpListen");

    let office = |rule: Rule| rule.action("allow", "10.0.0.0/8");
    let guarded = || office(Rule::host("office.test").to("shop"));
    let shared = yaml![edge(free_address()), routed([passing_to(80), guarded()])];
    Folder::with(shared.replace("endpoints:", "checksHost: true\n  endpoints:"))
        .check()
        .exits(1)
        .says("`httpPort` of rule 0");
    strictly(yaml![edge(free_address()), routed([office(passing_to(80)), guarded()])]).exits(0);

    for port in [json!(0), json!(65536), json!("http")] {
        Folder::with(routed([shop().action("httpPort", port)])).check().exits(1).says("httpPort");
    }
}

#[test]
fn a_wrong_http_listen_is_an_error() {
    let secure = free_address();
    let overlap = (json!([secure]), "overlaps");
    for (wrong, cause) in
        [overlap, (json!(["no address"]), "no address"), (json!({"port": 80}), "httpListen")]
    {
        let ingress = Manifest::ingress("edge").listen([secure]).spec("httpListen", wrong);
        Folder::with(yaml![ingress]).check().exits(1).reports(cause);
    }
}

#[test]
fn a_reload_opens_and_closes_it_and_changes_what_an_address_speaks() {
    let ([one, other], backend) = ([(); 2].map(|()| free_address()), Backend::named("shop"));
    let with = |ingress: Manifest| yaml![ingress, site("shop", HOST, backend.address)];
    let gateway = Gateway::start(with(Manifest::ingress("edge").listen([one])));
    for (secure, plain) in [(one, other), (other, one)] {
        gateway.reload(with(edge(plain).listen([secure])));
        assert_eq!(ask(plain, get(HOST, "/")).status, 308);
        assert_eq!(Gateway::who_answers(secure, &Hello::to(HOST)), "shop");
    }
    gateway.reload(with(Manifest::ingress("edge").listen([other])));
    wait_until("the address to close", || !is_listening(one));
}

/// With an ACME server that isn't there, which is enough to open `--acme-listen`.
fn answering_challenges(listen: SocketAddr) -> Options {
    let nowhere = format!("https://{}/dir", free_address());
    Gateway::options().stateful().args(&["--acme-directory", &nowhere, "--acme-listen", &listen.to_string()])
}

#[test]
fn acme_listen_and_http_listen_share_an_address_across_reloads() {
    let backend = plain_workload();
    let plain = free_address();
    let with = |ingress: Manifest| yaml![ingress, routed([passing_to(backend.address.port())])];
    for begins_shared in [true, false] {
        let ingress = |is_shared| if is_shared { edge(plain) } else { Manifest::ingress("edge") };
        let gateway = answering_challenges(plain).start(with(ingress(begins_shared)));
        for is_shared in [begins_shared, !begins_shared, begins_shared] {
            gateway.reload(yaml![with(ingress(is_shared)), format!("# {}\n", gateway.reloads("ok"))]);
            // Only `httpListen` passes on a token that isn't the gateway's.
            wait_for("a token's answer", if is_shared { 200 } else { 404 }, || {
                ask(plain, get(HOST, TOKEN)).status
            });
            assert_eq!(ask(plain, get(HOST, "/")).status, if is_shared { 200 } else { 308 });
        }
    }
}

#[test]
fn admin_and_acme_listen_take_an_optional_header_from_trusted_peers() {
    let challenges = free_address();
    let trusting = answering_challenges(challenges).args(&["--admin-proxy-protocol", "127.0.7.0/24"]);
    let gateway = trusting.start(routed([shop()]));
    let request = get(HOST, "/healthz");
    for (address, status) in [(gateway.admin, 200), (challenges, 308)] {
        for header in [b"", HEADER.as_bytes(), HEADER_V2, b"PROXY UNKNOWN\r\n"] {
            let trusted = || Peer::connect_from([127, 0, 7, 1], address);
            assert_eq!(Answer::to(&trusted(), [header, request.as_bytes()].concat()).status, status);
            let split = trusted();
            for byte in header.chunks(1) {
                split.send(byte);
            }
            assert_eq!(Answer::to(&split, &request).status, status);
        }
        let stranger = Peer::connect_from([127, 0, 9, 1], address);
        assert_eq!(Answer::to(&stranger, format!("{HEADER}{request}")).status, 400);
    }
    // This method begins as a header does.
    let trusted = Peer::connect_from([127, 0, 7, 1], gateway.admin);
    assert_eq!(Answer::to(&trusted, "PROPFIND / HTTP/1.1\r\nHost: a\r\n\r\n").status, 405);
}

#[test]
#[ignore = "needs pebble and lego"]
fn a_backend_gets_its_own_certificate_through_http_port() {
    let [plain, secure, solver] = [(); 3].map(|()| free_address());
    let pebble = Pebble::start(HOUR, plain);
    let folder = Folder::empty();
    // The gateway answers challenges at the same address, and must pass on those that aren't its own.
    let options = Gateway::options().stateful().args(&pebble.flags());
    let gateway = options.args(&["--acme-listen", &plain.to_string()]).start(yaml![
        edge(plain),
        Manifest::route("shop", [passing_to(solver.port())]),
        Manifest::deployment("shop", [secure])
    ]);

    run(Command::new("lego")
        .current_dir(folder.path(""))
        .env("LEGO_CA_CERTIFICATES", &pebble.ca_file)
        .args(["--server", &pebble.directory, "--accept-tos", "--email", "owner@shop.test", "--path", "."])
        .args(["--domains", HOST, "--http", "--http.port", &solver.to_string(), "run"]))
    .exits(0);

    folder.rename("certificates/shop.test.crt", "tls.crt");
    folder.rename("certificates/shop.test.key", "tls.key");
    let workload = plain_workload();
    let _server = Sidecar::start_at(secure, &folder.path(""), &workload, &[]);
    let client = tls::verifying_client(&pebble.issuing_root, None);
    assert_eq!(tls::fetch(gateway.address, HOST, client).unwrap(), "hello");
}

#[test]
#[ignore = "needs pebble"]
fn the_gateways_own_tokens_come_before_http_port_and_the_rules_guards() {
    let backend = Backend::manual();
    let plain = free_address();
    let pebble = Pebble::start(HOUR, plain);
    let office = Rule::host("office.test").to("office").action("allow", "10.0.0.0/8");
    let options = Gateway::options().stateful().args(&pebble.flags());
    let gateway = options.args(&["--acme-listen", &plain.to_string()]).start(yaml![
        edge(plain),
        Domain::new("shop", HOST).alone(),
        Domain::new("office", "office.test").alone(),
        Manifest::route("shop", [passing_to(backend.address.port())]).meta("namespace", "dev"),
        Manifest::route("office", [office]).meta("namespace", "dev"),
        Manifest::deployment("shop", ["127.0.0.1:1"]),
        Manifest::deployment("office", [free_address()])
    ]);
    for name in ["shop", "office"] {
        gateway.wait_for_domain(name, "Provisioning", "have the workload serve");
        assert_pair_matches(&gateway.pair_folder(name));
    }
    backend.assert_not_dialled();
}
