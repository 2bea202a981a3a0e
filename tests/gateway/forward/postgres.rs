//! PostgreSQL through `forward`, where a cancel request may be dialled to another endpoint than its session has.

use super::*;
use crate::postgres::Server;

const STARTUP: &[u8] = b"\0\0\0\x12\0\x03\0\0user\0me\0\0";
const CANCEL: &[u8] = b"\0\0\0\x10\x04\xd2\x16\x2epid.key.";

#[test]
fn a_cancel_request_follows_its_clients_sessions_by_the_same_ingress() {
    for header in ["", HEADER] {
        let [old, new, other] = [(); 3].map(|()| Backend::manual());
        let other_address = free_address();
        let manifests = |backend| {
            let peers: &[&str] = if header.is_empty() { &[] } else { &["127.0.0.1"] };
            let other_ingress = Manifest::ingress("other").listen([other_address]);
            yaml![
                edge().spec("acceptProxyProtocol", peers),
                db(backend),
                other_ingress
                    .spec("acceptProxyProtocol", peers)
                    .spec("forward", json!({"deploymentConfig": "other"})),
                Manifest::deployment("other", [other.address])
            ]
        };
        let mut service = Service::start(Gateway::options(), manifests(&old));
        let open = |address, backend: &Backend, first: &[u8]| {
            let client = Peer::connect(address);
            client.send([header.as_bytes(), first].concat());
            let server = backend.accept();
            server.expect(first);
            (client, server)
        };
        let address = service.gateway.address;
        let _sessions = [open(address, &old, STARTUP), open(other_address, &other, STARTUP)];
        open(address, &old, CANCEL);

        service.gateway.reload(manifests(&new));
        open(address, &old, CANCEL);
        service.upgrade();
        let (canceller, server) = open(address, &old, CANCEL);
        drop(server);
        canceller.expect_rest("", End::Fin);
        other.assert_not_dialled();
    }
}

#[test]
#[ignore = "needs PostgreSQL's server under /usr/lib/postgresql, psql and openssl"]
fn psql_queries_and_cancels_with_one_endpoint_and_with_several() {
    let servers = [Server::start(), Server::start()];
    for count in [1, 2] {
        let endpoints = servers[..count].iter().map(|server| server.address);
        let gateway = Gateway::start(yaml![edge(), Manifest::deployment("db", endpoints)]);
        for mode in ["disable", "require"] {
            let psql = |query| servers[0].psql(gateway.address, mode, query);
            run(&mut psql("select 6 * 7")).exits(0).prints("42");
            let mut sleeping = Process::spawn(&mut psql("select pg_sleep(600)"));
            wait_until("the query", || servers.iter().any(Server::has_sleeping_query));
            sleeping.signal(Signal::INT);
            sleeping.wait();
            assert!(
                sleeping.stderr().contains("canceling statement due to user request"),
                "{}",
                sleeping.stderr()
            );
        }
    }
}
