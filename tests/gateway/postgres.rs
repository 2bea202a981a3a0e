//! PostgreSQL by SNI.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::harness::*;

const HOST: &str = "db.example.com";
const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";
const GSSENC_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x30";

fn gateway_to(endpoints: &[std::net::SocketAddr]) -> Gateway {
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

#[test]
#[ignore = "needs PostgreSQL's server under /usr/lib/postgresql, psql and openssl"]
fn psql_reaches_a_real_server() {
    let bin = fs::read_dir("/usr/lib/postgresql")
        .unwrap()
        .map(|version| version.unwrap().path().join("bin"))
        .max()
        .unwrap();
    let folder = Folder::empty();
    let address = free_address();
    fs::set_permissions(folder.path(""), Permissions::from_mode(0o777)).unwrap();
    let in_folder = |program: &std::path::Path, args: &str| {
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
    let mut server = Process::spawn(&mut in_folder(&bin.join("postgres"), &settings));
    wait_until("the server", || server.stderr().contains("ready to accept"));

    let gateway = gateway_to(&[address]);
    let psql = |mode: &str| {
        let ip = gateway.address.ip();
        let port = gateway.address.port();
        let ca = folder.path("data/server.crt");
        let target = format!(
            "host={HOST} hostaddr={ip} port={port} user=tester dbname=postgres sslmode={mode} sslrootcert={}",
            ca.display()
        );
        run(Command::new(bin.join("psql")).args([
            &target,
            "-Atc",
            "select 6 * 7, ssl from pg_stat_ssl where pid = pg_backend_pid()",
        ]))
    };
    psql("verify-full").exits(0).prints("42|t");
    psql("disable").exits(2).reports("sslmode=require");
    server.signal(Signal::INT);
    server.wait();
}
