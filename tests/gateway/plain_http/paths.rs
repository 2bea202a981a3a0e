//! `action.http`: destinations of its own, `paths` and `proxyProtocol`.

use std::fmt::Display;

use super::*;
use crate::hand_over::Service;

const PREFIX: &str = "/.well-known/acme-challenge/";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

fn manifests(plain: SocketAddr, endpoint: impl Display) -> String {
    let http = json!({"destinations": [{"deploymentConfig": "web"}], "paths": [PREFIX, "/open"]});
    yaml![
        edge(plain),
        routed([shop().action("http", http)]),
        Manifest::deployment("web", [endpoint]).spec("connectTimeout", "20s")
    ]
}

/// A gateway that passes two prefixes to a backend.
struct Site {
    service: Service,
    plain: SocketAddr,
    backend: Backend,
}

impl Site {
    fn new() -> Self {
        let plain = free_address();
        let backend = Backend::manual();
        Self {
            service: Service::start(Gateway::options(), manifests(plain, backend.address)),
            plain,
            backend,
        }
    }

    #[track_caller]
    fn link(&self, request: impl AsRef<[u8]>) -> (Peer, Peer) {
        let client = Peer::connect(self.plain);
        client.send(request);
        (client, self.backend.accept())
    }
}

fn post(headers: &str) -> String {
    format!("POST {TOKEN} HTTP/1.1\r\nHost: {HOST}\r\n{headers}\r\n")
}

/// The head that the backend gets in place of `head`.
fn closing(head: &str) -> String {
    format!("{}Connection: close\r\n\r\n", head.strip_suffix("\r\n").unwrap())
}

#[test]
fn only_a_path_that_every_server_reads_as_below_a_prefix_is_passed() {
    let site = Site::new();
    let absolute = format!("http://{HOST}{TOKEN}");
    for target in
        [TOKEN, PREFIX, "/open", "/opened/a..b/.c", "/open/a%20b%25", "/open?next=/../%2e", &absolute]
    {
        site.link(get(HOST, target)).1.expect(closing(&get(HOST, target)));
    }
    let below_open = [
        "..",
        "../admin",
        "./a",
        "a/..",
        "..;/admin",
        "..%20/admin",
        "..\\admin",
        "%2e%2e/admin",
        ".%2E/admin",
        "a%2fb",
        "a%2Fb",
        "..%5cadmin",
        "%252e%252e/admin",
        "%25252e",
        "%%32%65",
        "%2%65",
        "%25%32%65",
        "%u002e",
        "%c0%ae",
        "a%00",
        "a#/../../admin",
        "a#b",
    ];
    let others = ["/", "/.well-known/acme-challenge", "/OPEN", "//open", "/%6fpen", "/a/../open", "/?/open"];
    for path in below_open.iter().map(|rest| format!("/open/{rest}")).chain(others.map(String::from)) {
        ask(site.plain, get(HOST, &path)).redirects_to(&format!("https://{HOST}{path}"));
        let answer = ask(site.plain, get(HOST, &format!("http://{HOST}{path}")));
        assert!([308, 400].contains(&answer.status), "{path}: {answer:?}");
    }
    site.backend.assert_not_dialled();
}

#[test]
fn a_second_request_never_reaches_the_backend_and_its_client_is_let_go() {
    let site = Site::new();
    let [first, second] = [TOKEN, "/admin"].map(|path| get(HOST, path));
    // The second request comes with the first, before the answer, and after it.
    let links = [0, 1, 2].map(|moment| {
        let second_at = |now| if moment == now { &*second } else { "" };
        let (client, server) = site.link(first.clone() + second_at(0));
        server.expect(closing(&first));
        client.send(second_at(1));
        server.deliver(OK.as_bytes(), &client);
        client.send(second_at(2));
        (client, server)
    });
    for (client, server) in links {
        server.expect_rest("", End::Fin);
        drop(server);
        client.expect_rest("", End::Fin);
    }
}

#[test]
fn a_body_passes_to_its_last_byte_and_no_further() {
    let site = Site::new();
    for len in [0, 1, 100, 32 * KIB, 4 * MIB] {
        let head = post(&format!("Content-Length: {len}\r\n"));
        let body = noise(len);
        let client = Peer::connect(site.plain);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                client.send([head.as_bytes(), &body, get(HOST, "/admin").as_bytes(), &noise(MIB)].concat());
                client.fin();
            });
            let server = site.backend.accept();
            server.expect_rest([closing(&head).as_bytes(), &body].concat(), End::Fin);
            server.deliver(&noise(MIB), &client);
        });
    }
}

#[test]
fn a_head_is_passed_on_in_one_spelling_or_is_refused() {
    let site = Site::new();
    let request = format!(
        "POST {TOKEN} HTTP/1.1\nHost:{HOST}\ncontent-length:  010 \nConnection: keep-alive, Upgrade\n\
         Upgrade: h2c\nKeep-Alive: 5\nExpect: 100-continue\n\n"
    );
    let (client, server) = site.link(request);
    server.expect(closing(&post("Expect: 100-continue\r\nContent-Length: 10\r\n")));
    server.deliver(b"HTTP/1.1 100 Continue\r\n\r\n", &client);
    client.deliver(b"0123456789", &server);

    for (headers, status) in [
        ("Transfer-Encoding: chunked", 411),
        ("Content-Length: 5\r\ntransfer-encoding: identity", 411),
        ("Transfer_Encoding: chunked", 411),
        ("Transfer-Encoding : chunked", 400),
        ("X: y\r\n Transfer-Encoding: chunked", 400),
        ("X: y\rContent-Length: 5", 400),
        ("Content-Length: 5\r\nContent-Length: 5", 400),
        ("Content-Length: 5, 5", 400),
        ("Content_Length: 5", 400),
        ("Content-Length: +5", 400),
        ("Content-Length: -5", 400),
        ("Content-Length: 0x5", 400),
        ("Content-Length:", 400),
        ("Content-Length: 18446744073709551616", 400),
    ] {
        assert_eq!(ask(site.plain, post(&format!("{headers}\r\n"))).status, status, "{headers}");
    }
    site.backend.assert_not_dialled();
}

#[test]
fn a_client_that_pipelined_before_an_upgrade_is_let_go_after_it() {
    let mut site = Site::new();
    let first = get(HOST, TOKEN);
    let (client, server) = site.link(first.clone() + &get(HOST, "/admin"));
    server.expect(closing(&first));
    site.service.upgrade();
    server.deliver(OK.as_bytes(), &client);
    server.expect_rest("", End::Fin);
}

#[test]
fn what_is_left_of_a_body_is_known_after_an_upgrade() {
    let head = post("Content-Length: 10\r\n");
    let (slow, filler) = Backend::unresponsive();
    let mut site = Site::new();
    let relayed = site.link(format!("{head}012"));
    relayed.1.expect(closing(&head));
    relayed.0.send("34");
    relayed.1.expect("01234");
    site.service.gateway.reload(manifests(site.plain, slow.address));
    let dialing = Peer::connect(site.plain);
    dialing.send(format!("{head}01234"));
    site.service.wait_for_open(2);

    site.service.upgrade();
    drop((slow.accept(), filler));
    let its_server = slow.accept();
    its_server.expect(closing(&head) + "01234");
    for (client, server) in [relayed, (dialing, its_server)] {
        client.send(format!("56789{}", get(HOST, "/admin")));
        client.fin();
        server.expect_rest("56789", End::Fin);
    }
}

#[test]
fn it_has_a_proxy_protocol_of_its_own_and_without_paths_passes_every_byte() {
    let backend = Backend::manual();
    let plain = free_address();
    let requests = get(HOST, "/a") + &get(HOST, "/b");
    for (of_backend, of_http, header) in [
        ("v2", Some("none"), &b""[..]),
        ("none", Some("v1"), HEADER.as_bytes()),
        ("v1", None, HEADER.as_bytes()),
    ] {
        let mut http = json!({"destinations": [{"deploymentConfig": "shop"}]});
        if let Some(version) = of_http {
            http["proxyProtocol"] = version.into();
        }
        let gateway = Gateway::start(yaml![
            edge(plain).spec("acceptProxyProtocol", "127.0.0.1"),
            Manifest::route("shop", [shop().action("http", http)]),
            Manifest::deployment("shop", [backend.address]).spec("proxyProtocol", of_backend)
        ]);
        let client = Peer::connect(plain);
        client.send(format!("{HEADER}{requests}"));
        backend.accept().expect([header, requests.as_bytes()].concat());

        let _client = gateway.open([HEADER.as_bytes(), &Hello::to(HOST).bytes()].concat());
        let first_byte = match of_backend {
            "v1" => b"P",
            "v2" => b"\r",
            _ => b"\x16",
        };
        backend.accept().expect(first_byte);
    }
}

#[test]
fn a_wrong_setting_is_an_error() {
    let to_shop = json!([{"deploymentConfig": "shop"}]);
    let with_paths = |paths: Value| json!({"destinations": to_shop, "paths": paths});
    for (http, cause) in [
        (json!({"paths": [PREFIX]}), "where plain HTTP goes"),
        (json!({"destinations": [{"deploymentConfig": "missing"}]}), "missing"),
        (json!({"destinations": to_shop, "proxyProtocol": "v3"}), "v3"),
        (with_paths(json!([])), "list a prefix"),
        (with_paths(json!(["open"])), "the start of a path"),
        (with_paths(json!(["/open/*"])), "the start of a path"),
        (with_paths(json!(["/open/../a"])), "the start of a path"),
    ] {
        let manifests = yaml![edge(free_address()), routed([shop().action("http", http)])];
        Folder::with(manifests).check().exits(1).says(cause);
    }
}

#[test]
#[ignore = "needs nginx"]
fn nginx_on_a_unix_socket_gives_one_whole_answer_to_a_client_that_pipelines() {
    let folder = Folder::empty();
    let large = "0123456789abcdef".repeat(MIB);
    folder.write("open", &large);
    let socket = folder.path("http.sock");
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path .;"));
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
         http {{ access_log requests; {} server {{ listen unix:{}; root .;
           location {PREFIX} {{ return 200 $uri; }} location /admin {{ return 200 secret; }} }} }}",
        temporary.concat(),
        socket.display()
    );
    folder.write("nginx.conf", config);
    let _nginx =
        Process::spawn(Command::new("/usr/sbin/nginx").args(["-c", "nginx.conf", "-p"]).arg(folder.path("")));
    wait_until("nginx to listen", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
    let plain = free_address();
    let _gateway = Gateway::start(manifests(plain, format!("unix:{}", socket.display())));

    let answer = ask(plain, get(HOST, TOKEN) + &get(HOST, "/admin"));
    assert_eq!((&*answer.body, answer.header("connection")), (TOKEN, Some("close")));
    assert_eq!(ask(plain, get(HOST, &format!("{PREFIX}../../admin"))).status, 308);

    let client = Peer::connect(plain);
    client.send(get(HOST, "/open"));
    client.expect("HTTP/1.1 200");
    client.send(get(HOST, "/admin"));
    let (rest, end) = client.rest();
    assert!(end == End::Fin && rest.ends_with(large.as_bytes()), "{} bytes, then {end:?}", rest.len());
    let requests = || fs::read_to_string(folder.path("requests")).unwrap();
    wait_for("nginx's log", 2, || requests().lines().count());
    assert!(!requests().contains("admin"));
}
