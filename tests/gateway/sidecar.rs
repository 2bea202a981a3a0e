//! `snigate sidecar` by itself.

use std::io::{ErrorKind, Read, Write};

use crate::harness::*;

const HOST: &str = "api.test";

struct Setup {
    sidecar: Sidecar,
    workload: Backend,
    folder: Folder,
    authority: tls::Authority,
}

impl Setup {
    fn start(args: &[&str]) -> Self {
        let (workload, folder, authority) = (Backend::manual(), Folder::empty(), tls::Authority::generate());
        write_pair(&folder, &authority);
        Self { sidecar: Sidecar::start(&folder.path(""), &workload, args), workload, folder, authority }
    }

    /// The client's and the workload's ends of a new connection.
    fn link(&self) -> (tls::Client, Peer) {
        let mut client = tls::connect(self.sidecar.address, HOST, &[], self.authority.client()).unwrap();
        client.write_all(b"ping").unwrap();
        let server = self.workload.accept();
        server.expect("ping");
        (client, server)
    }
}

fn write_pair(folder: &Folder, authority: &tls::Authority) {
    let (certificate, key) = authority.issue_pem(HOST);
    folder.replace("tls.crt", certificate);
    folder.replace("tls.key", key);
}

/// What is still to come, and the error if it doesn't end with a close_notify.
fn rest(client: &mut tls::Client) -> (Vec<u8>, Option<ErrorKind>) {
    let mut bytes = Vec::new();
    let error = client.read_to_end(&mut bytes).err();
    (bytes, error.map(|error| error.kind()))
}

fn close(client: &mut tls::Client) {
    client.conn.send_close_notify();
    client.flush().unwrap();
}

#[test]
fn either_side_can_end_while_the_other_goes_on() {
    let setup = Setup::start(&[]);
    let (mut client, server) = setup.link();
    close(&mut client);
    server.expect_rest("", End::Fin);
    let answer = noise(MIB);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            server.send(&answer);
            server.fin();
        });
        let (received, error) = rest(&mut client);
        assert_same(&received, &answer);
        assert_eq!(error, None);
    });

    let (mut client, server) = setup.link();
    server.fin();
    assert_eq!(rest(&mut client), (Vec::new(), None));
    client.write_all(b"more").unwrap();
    close(&mut client);
    server.expect_rest("more", End::Fin);
}

#[test]
fn a_cut_is_passed_on_as_a_reset_after_the_bytes_before_it() {
    let setup = Setup::start(&[]);
    let (mut client, server) = setup.link();
    server.send("last");
    server.flush();
    server.reset();
    assert_eq!(rest(&mut client), (b"last".to_vec(), Some(ErrorKind::ConnectionReset)));

    // Without a close_notify, anyone on the path may have ended the stream.
    let (mut client, server) = setup.link();
    client.write_all(b"last").unwrap();
    client.sock.shutdown(std::net::Shutdown::Write).unwrap();
    server.expect_rest("last", End::Reset);
}

#[test]
fn an_idle_connection_is_reset() {
    let setup = Setup::start(&["--idle-timeout", "1s"]);
    let (mut client, server) = setup.link();
    server.expect_rest("", End::Reset);
    assert_eq!(rest(&mut client).1, Some(ErrorKind::ConnectionReset));
}

#[test]
fn a_new_pair_cuts_no_connection_and_a_bad_one_is_ignored() {
    let setup = Setup::start(&[]);
    let (mut client, server) = setup.link();

    setup.folder.replace("tls.key", tls::new_key().serialize_pem());
    wait_until("a warning", || setup.sidecar.process.stderr().contains("can't load the certificate"));
    setup.link();

    let next = tls::Authority::generate();
    write_pair(&setup.folder, &next);
    wait_until("the new pair", || tls::connect(setup.sidecar.address, HOST, &[], next.client()).is_ok());
    client.write_all(b"still here").unwrap();
    server.expect("still here");
}

#[test]
fn a_client_ca_and_a_list_of_identities_need_each_other() {
    let (listen, forward) = (free_address().to_string(), free_address().to_string());
    let common = ["sidecar", "--listen", &listen, "--forward", &forward, "--cert-dir", "."];
    for (given, missing) in [(["--client-ca", "ca.crt"], "--allow"), (["--allow", "*"], "--client-ca")] {
        Folder::empty().snigate(&[&common[..], &given].concat()).exits(2).reports(missing);
    }
}
