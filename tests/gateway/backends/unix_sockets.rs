//! Endpoints that are Unix sockets.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

use super::{HOST, shop};
use crate::harness::*;

struct UnixBackend {
    listener: UnixListener,
    endpoint: String,
    _folder: Folder,
}

impl UnixBackend {
    fn new() -> Self {
        let folder = Folder::empty();
        let listener = UnixListener::bind(folder.path("s")).unwrap();
        socket2::SockRef::from(&listener).set_read_timeout(Some(PATIENCE)).unwrap();
        Self { listener, endpoint: format!("unix:{}", folder.path("s").display()), _folder: folder }
    }

    fn deployment(&self) -> Manifest {
        Manifest::deployment("shop", [&self.endpoint])
    }

    /// A [`Peer`] reads, writes and shuts down any stream socket.
    fn accept(&self) -> Peer {
        let (stream, _) = self.listener.accept().expect("a connection");
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Peer { stream: TcpStream::from(OwnedFd::from(stream)) }
    }

    /// Gives the client's end and the backend's.
    fn link(&self, gateway: &Gateway) -> (Peer, Peer) {
        let hello = Hello::to(HOST).bytes();
        let client = gateway.open(&hello);
        let server = self.accept();
        server.expect(hello);
        server.deliver(b"answer", &client);
        (client, server)
    }
}

fn row(gateway: &Gateway, endpoint: &str) -> Value {
    let status = gateway.json("/status");
    let mut rows = status["endpoints"].as_array().unwrap().iter();
    rows.find(|row| row["address"] == endpoint).cloned().unwrap_or_default()
}

#[test]
fn bulk_and_half_closes_are_relayed_and_logged() {
    for path in [RelayPath::Splice, RelayPath::Copy] {
        let backend = UnixBackend::new();
        let gateway =
            Gateway::options().relay(path).args(&["--access-log=log"]).start(shop(backend.deployment()));
        let (client, server) = backend.link(&gateway);
        client.deliver(&noise(8 * MIB), &server);
        client.fin();
        server.expect_rest("", End::Fin);
        server.deliver(&noise(8 * MIB), &client);
        server.send("last");
        drop(server);
        client.expect_rest("last", End::Fin);
        let line = &gateway.logged("log", 1)[0];
        assert_eq!([&line["outcome"], &line["endpoint"]], ["closed", &backend.endpoint]);
    }
}

#[test]
fn a_reset_ends_the_connection_from_either_side() {
    let backend = UnixBackend::new();
    let gateway = Gateway::start(shop(backend.deployment()));
    // The gateway doesn't wait for the backend to read what it has been sent.
    let (client, server) = backend.link(&gateway);
    client.send("unread");
    server.stream.peek(&mut [0]).unwrap();
    client.reset();
    gateway.wait_for_outcome("reset", 1);
    server.expect_rest("unread", End::Fin);

    let (client, server) = backend.link(&gateway);
    client.send("unread");
    server.stream.peek(&mut [0]).unwrap();
    server.send("last");
    drop(server);
    client.expect_rest("last", End::Reset);
}

#[test]
fn the_proxy_header_names_the_client() {
    let backend = UnixBackend::new();
    let gateway = Gateway::start(shop(backend.deployment().spec("proxyProtocol", "v1")));
    let hello = Hello::to(HOST).bytes();
    let client = gateway.open(&hello);
    let from = client.stream.local_addr().unwrap();
    let to = gateway.address;
    let server = backend.accept();
    server.expect(format!("PROXY TCP4 {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port()));
    server.expect(hello);
}

#[test]
fn an_http_check_follows_the_status() {
    let backend = UnixBackend::new();
    let status = Arc::new(Mutex::new(503));
    let head = Arc::new(Mutex::new(Vec::new()));
    let listener = backend.listener.try_clone().unwrap();
    let answer = status.clone();
    let last_head = head.clone();
    thread::spawn(move || {
        while let Ok((mut stream, _)) = listener.accept() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            *last_head.lock().unwrap() = lines.take_while(|line| !line.is_empty()).collect();
            let _ = write!(stream, "HTTP/1.1 {} X\r\nContent-Length: 0\r\n\r\n", answer.lock().unwrap());
        }
    });
    let check = json!({"protocol": "http", "interval": "50ms"});
    let gateway =
        Gateway::start(shop(backend.deployment().spec("proxyProtocol", "v1").spec("healthCheck", check)));
    wait_for("the state", json!("unhealthy"), || row(&gateway, &backend.endpoint)["state"].take());
    *status.lock().unwrap() = 200;
    wait_for("the state", json!("healthy"), || row(&gateway, &backend.endpoint)["state"].take());
    let expected = ["PROXY TCP4 127.0.0.1 127.0.0.1 443 443", "GET / HTTP/1.1", "Host: localhost"];
    assert_eq!(head.lock().unwrap()[..3], expected);
}

#[test]
fn a_missing_socket_rests_until_it_is_there() {
    let folder = Folder::empty();
    let endpoint = format!("unix:{}", folder.path("s").display());
    let other = Backend::named("other");
    let gateway =
        Gateway::start(shop(Manifest::deployment("shop", [endpoint.clone(), other.address.to_string()])));
    assert_eq!(gateway.who_serves(HOST), "other");
    assert_eq!(row(&gateway, &endpoint)["state"], "resting");
    let _listener = UnixListener::bind(folder.path("s")).unwrap();
    wait_for("the state", json!("healthy"), || row(&gateway, &endpoint)["state"].take());
}

#[test]
fn a_drained_socket_keeps_its_connection_through_an_upgrade() {
    let backend = UnixBackend::new();
    let other = Backend::named("other");
    let mut gateway = Gateway::options().args(&["--pid-file=pid"]).start(shop(backend.deployment()));
    let main = Main(gateway.folder.path("pid"));
    let (client, server) = backend.link(&gateway);
    let both = Manifest::deployment("shop", [backend.endpoint.clone(), other.address.to_string()]);
    gateway.reload(shop(both.spec("drain", json!([backend.endpoint]))));
    main.upgrade();
    gateway.process.wait();

    assert_eq!([(); 4].map(|()| gateway.who_serves(HOST)), ["other"; 4]);
    client.deliver(b"still", &server);
    server.deliver(b"open", &client);
    let drained = row(&gateway, &backend.endpoint);
    assert_eq!([&drained["state"], &drained["activeConnections"]], [&json!("draining"), &json!(1)]);
    gateway.ask(&["connections", "--endpoint", &backend.endpoint]).exits(0).prints(&backend.endpoint);
    gateway.ask(&["wait", "--drained", &backend.endpoint, "--timeout=300ms"]).exits(1);
    drop((client, server));
    gateway.ask(&["wait", "--drained", &backend.endpoint]).exits(0);
}

#[test]
fn the_control_socket_is_no_endpoint() {
    for name in ["control", "link"] {
        let folder = Folder::empty();
        folder.link("link", "control");
        let endpoint = format!("unix:{}", folder.path(name).display());
        let control = format!("--control={}", folder.path("control").display());
        let gateway = Gateway::options().args(&[&control]).start(site("shop", HOST, &endpoint));
        wait_until("the control socket", || folder.path("control").exists());
        assert_eq!(gateway.who_serves(HOST), "nobody");
        gateway.wait_for_outcome("connect_failed", 1);
        assert_eq!(row(&gateway, &endpoint)["error"], "it is the gateway's own control socket");
    }
}

#[test]
fn what_needs_an_ip_address_is_an_error() {
    let deployment = || Manifest::deployment("shop", ["10.0.0.5:443", "unix:/run/shop.sock"]);
    Folder::with(shop(deployment())).check().exits(0);
    for (field, value) in
        [("transparent", json!(true)), ("quic", json!(true)), ("healthCheck", json!({"port": 80}))]
    {
        Folder::with(shop(deployment().spec(field, value)))
            .check()
            .exits(1)
            .says("can't apply to a Unix socket");
    }
    for rule in [Rule::host(HOST).at_port("shop", 8443), Rule::host(HOST).to("shop").action("httpPort", 80)] {
        Folder::with(yaml![Manifest::route("shop", [rule]), deployment()])
            .check()
            .exits(1)
            .says("has no ports");
    }
    Folder::with(site("shop", HOST, "unix:shop.sock")).check().exits(1).says("absolute path");
}

#[test]
fn a_socket_behind_a_guard_has_no_side_door() {
    let with_open = |endpoint: &str| {
        let guarded = Rule::host("admin.test").to("admin").action("allow", json!(["10.0.0.0/8"]));
        let admin =
            Manifest::deployment("admin", ["unix:/run/shop.sock"]).spec("ports", json!({"8443": "tls"}));
        Folder::with(yaml![Manifest::route("admin", [guarded]), admin, site("shop", HOST, endpoint)])
    };
    with_open("unix:/run/other.sock").check().exits(0);
    with_open("unix:/run//shop.sock").check().exits(1).says("unix:/run/shop.sock");
}
