//! PostgreSQL by SNI.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::hand_over::Service;
use crate::harness::*;

const HOST: &str = "db.example.com";
const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";
const GSSENC_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x30";
const CANCEL: &[u8] = b"\0\0\0\x10\x04\xd2\x16\x2epid.key.";

fn gateway_to(endpoints: &[SocketAddr]) -> Gateway {
    let route = Manifest::route("db", [Rule::host(HOST).to("db")]);
    Gateway::start(yaml![
        Manifest::ingress("edge").spec("postgres", true),
        route,
        Manifest::deployment("db", endpoints)
    ])
}

#[test]
fn the_preamble_is_answered_and_replayed_until_a_backend_agrees() {
    let [declining, agreeing] = [Backend::manual(), Backend::manual()];
    let gateway = gateway_to(&[declining.address, agreeing.address]);
    let hello = &include_bytes!("../hellos/psql-sslrequest.bin")[SSL_REQUEST.len()..];
    let client = gateway.open(GSSENC_REQUEST);
    client.expect("N");
    client.send(SSL_REQUEST);
    client.expect("S");
    client.send(hello);

    let [first, second] = [(&declining, "N"), (&agreeing, "S")].map(|(backend, answer)| {
        let server = backend.accept();
        server.expect(SSL_REQUEST);
        server.send(answer);
        server
    });
    first.expect_hang_up();
    second.expect(hello);
    second.deliver(b"server hello", &client);
}

#[test]
fn direct_tls_gets_no_preamble() {
    let backend = Backend::manual();
    let hello = include_bytes!("../hellos/psql-direct.bin");
    let gateway = gateway_to(&[backend.address]);
    let _client = gateway.open(hello);
    backend.accept().expect(hello);
}

#[test]
fn plain_text_is_refused_at_once_with_a_message() {
    let backend = Backend::manual();
    let gateway = gateway_to(&[backend.address]);
    let (answer, _) = gateway.open(b"\0\0\0\x12\0\x03\0\0user\0me\0\0").rest();
    assert!(answer[0] == b'E' && String::from_utf8_lossy(&answer).contains("sslmode=require"));
    gateway.wait_for_outcome("not_tls", 1);
    backend.assert_not_dialled();
}

#[test]
fn an_ingress_without_postgres_takes_no_preamble() {
    let gateway = Gateway::start(site("db", HOST, free_address()));
    gateway.open(SSL_REQUEST).expect_hang_up();
    gateway.wait_for_outcome("not_tls", 1);
}

/// Opens a connection as psql 15 does.
fn connect(gateway: &Gateway, source: [u8; 4], host: &str, backend: &Backend) -> (Peer, Peer) {
    let client = Peer::connect_from(source, gateway.address);
    client.send(SSL_REQUEST);
    client.expect("S");
    client.send(Hello::to(host).bytes());
    let server = backend.accept();
    server.expect(SSL_REQUEST);
    server.send("S");
    server.expect(Hello::to(host).bytes());
    server.deliver(b"server hello", &client);
    (client, server)
}

#[test]
fn a_cancel_request_goes_to_its_clients_databases_and_nowhere_else() {
    let [first, second, others, web] = std::array::from_fn(|_| Backend::manual());
    let manifests = yaml![
        Manifest::ingress("edge").spec("postgres", true),
        site("first", "first.test", first.address),
        site("second", "second.test", second.address),
        site("others", "others.test", others.address),
        site("web", "web.test", web.address)
    ];
    let mut service = Service::start(Gateway::options().workers(2), manifests);
    let gateway = &service.gateway;
    let client = [127, 0, 0, 7];
    let _twice = [(); 2].map(|()| connect(gateway, client, "first.test", &first));
    let to_second = connect(gateway, client, "second.test", &second);
    let _of_another = connect(gateway, [127, 0, 0, 8], "others.test", &others);
    let browser = Peer::connect_from(client, gateway.address);
    browser.send(Hello::to("web.test").alpn(&["h2", "postgresql"]).bytes());
    let web_server = web.accept();
    web_server.deliver(b"server hello", &browser);

    let cancel = |gateway: &Gateway, request: &[u8], backends: &[&Backend]| {
        let canceller = Peer::connect_from(client, gateway.address);
        canceller.send([request, b"and what follows it"].concat());
        for server in Vec::from_iter(backends.iter().map(|backend| backend.accept())) {
            server.expect(request);
            server.fin();
            server.expect_hang_up();
        }
        canceller.expect_hang_up();
        [&first, &second, &others, &web].into_iter().for_each(Backend::assert_not_dialled);
    };
    cancel(gateway, CANCEL, &[&first, &second]);
    // From protocol 3.2 on, the secret is longer.
    cancel(gateway, &[b"\0\0\0\x2c", &CANCEL[4..12], &[7; 32]].concat(), &[&first, &second]);
    service.upgrade();
    cancel(&service.gateway, CANCEL, &[&first, &second]);
    drop(to_second);
    service.wait_for_open(4);
    cancel(&service.gateway, CANCEL, &[&first]);

    let stranger = Peer::connect_from([127, 0, 0, 9], service.gateway.address);
    stranger.send(CANCEL);
    stranger.expect_hang_up();
    service.gateway.wait_for_log("its client has no connection to cancel in");
    first.assert_not_dialled();
}

#[test]
fn a_cancel_request_follows_direct_tls_and_has_a_proxy_header() {
    let backend = Backend::manual();
    let route = Manifest::route("db", [Rule::host(HOST).to("db")]);
    let gateway = Gateway::start(yaml![
        route,
        Manifest::deployment("db", [backend.address]).spec("proxyProtocol", "v1")
    ]);
    let client = gateway.open(include_bytes!("../hellos/psql-direct.bin"));
    let server = backend.accept();
    server.deliver(b"server hello", &client);

    let canceller = Peer::connect(gateway.address);
    CANCEL.chunks(1).for_each(|byte| canceller.send(byte));
    let from = canceller.stream.local_addr().unwrap();
    let to = gateway.address;
    let header = format!("PROXY TCP4 {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port());
    backend.accept().expect([header.as_bytes(), CANCEL].concat());
    canceller.expect_rest("", End::Fin);
    gateway.wait_for_outcome("closed", 1);

    drop(backend);
    gateway.open(CANCEL).expect_hang_up();
    gateway.wait_for_outcome("connect_failed", 1);
}

#[test]
fn a_client_at_a_limit_can_still_cancel_and_do_nothing_else() {
    let hello = include_bytes!("../hellos/psql-direct.bin");
    for limit in ["maxConnections", "maxConnectionsPerClient"] {
        for header in [&b""[..], b"PROXY TCP4 192.0.2.7 192.0.2.1 5000 5432\r\n"] {
            let backend = Backend::manual();
            let mut ingress = Manifest::ingress("edge").spec("postgres", true).spec(limit, 1);
            if !header.is_empty() {
                ingress = ingress.spec("acceptProxyProtocol", "127.0.0.1");
            }
            let gateway = Gateway::start(yaml![ingress, site("db", HOST, backend.address)]);
            let open = |bytes: &[u8]| gateway.open([header, bytes].concat());
            let client = open(hello);
            let server = backend.accept();
            server.deliver(b"server hello", &client);

            for other in [hello, SSL_REQUEST] {
                open(other).expect_hang_up();
            }
            gateway.wait_for_outcome("over_limit", 2);
            backend.assert_not_dialled();
            let _canceller = open(CANCEL);
            backend.accept().expect(CANCEL);
        }
    }
}

#[test]
fn a_flood_of_cancel_requests_is_refused() {
    let backend = Backend::named("db");
    let gateway = gateway_to(&[backend.address]);
    let client = gateway.open(include_bytes!("../hellos/psql-direct.bin"));
    client.greeting().unwrap();
    wait_until("a refusal", || {
        let _flood = Vec::from_iter((0..50).map(|_| gateway.open(CANCEL)));
        gateway.metric("snigate_connections_total", &[("outcome", "over_limit")]) > 0
    });
    gateway.wait_for_log("too many PostgreSQL cancel requests");
}

/// A real server, which takes TLS and plain text.
pub struct Server {
    pub address: SocketAddr,
    process: Process,
    bin: PathBuf,
    folder: Folder,
}

impl Server {
    pub fn start() -> Self {
        let versions = fs::read_dir("/usr/lib/postgresql").unwrap();
        let bin = versions.map(|version| version.unwrap().path().join("bin")).max().unwrap();
        let folder = Folder::empty();
        let address = free_address();
        fs::set_permissions(folder.path(""), Permissions::from_mode(0o777)).unwrap();
        let in_folder = |program: &Path, args: &str| {
            let mut command = unprivileged(program);
            command.current_dir(folder.path("")).args(args.split(' '));
            command
        };
        run(&mut in_folder(&bin.join("initdb"), "-D data -U tester --no-sync")).exits(0);
        let request = format!(
            "req -x509 -nodes -newkey rsa:2048 -subj /CN={HOST} -keyout data/server.key -out data/server.crt"
        );
        run(&mut in_folder("openssl".as_ref(), &request)).exits(0);
        let settings = format!("-D data -h {} -p {} -k . -c ssl=on", address.ip(), address.port());
        let process = Process::spawn(&mut in_folder(&bin.join("postgres"), &settings));
        wait_until("the server", || process.stderr().contains("ready to accept"));
        Self { address, process, bin, folder }
    }

    /// psql, which connects to `address` with the `sslmode` `mode`, and trusts this server's certificate.
    pub fn psql(&self, address: SocketAddr, mode: &str, query: &str) -> Command {
        let mut target = format!("host={HOST} hostaddr={} port={}", address.ip(), address.port());
        target += &format!(" user=tester dbname=postgres sslmode={mode}");
        if mode == "verify-full" {
            target += &format!(" sslrootcert={}", self.folder.path("data/server.crt").display());
        }
        let mut command = Command::new(self.bin.join("psql"));
        command.args([&target, "-Atc", query]);
        command
    }

    pub fn has_sleeping_query(&self) -> bool {
        let query = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
        run(&mut self.psql(self.address, "disable", query)).exits(0).stdout.trim() == "1"
    }
}

impl Drop for Server {
    /// A kill would leave the server's children running.
    fn drop(&mut self) {
        self.process.signal(Signal::INT);
        self.process.wait();
    }
}

#[test]
#[ignore = "needs PostgreSQL's server under /usr/lib/postgresql, psql and openssl"]
fn psql_reaches_a_real_server() {
    let server = Server::start();
    let gateway = gateway_to(&[server.address]);
    let psql = |mode, query| server.psql(gateway.address, mode, query);
    let query = "select 6 * 7, ssl from pg_stat_ssl where pid = pg_backend_pid()";
    run(&mut psql("verify-full", query)).exits(0).prints("42|t");
    run(&mut psql("disable", query)).exits(2).reports("sslmode=require");

    let ask = |query| run(&mut psql("require", query)).exits(0).stdout.trim().to_owned();
    ask("create table kept as select 1");
    let mut deleting =
        Process::spawn(&mut psql("require", "delete from kept where pg_sleep(600) is not null"));
    wait_until("the query", || server.has_sleeping_query());
    deleting.signal(Signal::INT);
    deleting.wait();
    assert!(deleting.stderr().contains("canceling statement due to user request"), "{}", deleting.stderr());
    assert_eq!(ask("select count(*) from kept"), "1");
}
