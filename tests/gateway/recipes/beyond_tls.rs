//! The recipe for several protocols on one port, with OpenSSH and OpenVPN at both ends.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

use super::Reader;
use crate::harness::namespace::is_isolated_as_root;
use crate::harness::*;
use crate::manual::shell;
use crate::shared_port::Sshd;

pub const ONE_PORT: &str = "SSH, OpenVPN and TLS on one port";

/// Both ends have the same key and trust only it. Neither needs a network device.
const KEYS: &str = r#"openssl req -x509 -newkey ed25519 -nodes -subj /CN=vpn -keyout vpn.key -out vpn.crt
    printf 'dev null\ncert vpn.crt\nkey vpn.key\nca vpn.crt\n' | tee server.ovpn > client.ovpn
    printf 'tls-server\ndh none\nproto tcp-server\nlocal 127.0.0.1\nport 1194\nverb 3\n' >> server.ovpn
    printf 'tls-client\n' >> client.ovpn"#;

fn local(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

#[test]
#[ignore = "needs curl, openssl, OpenSSH, OpenVPN and root"]
fn ssh_openvpn_and_tls_on_one_port() {
    if !is_isolated_as_root() {
        return;
    }
    // sshd runs as another user, which the namespace may let have port 22.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").unwrap();
    let sshd = Sshd::start(local(22));
    let mut reader = Reader::new();
    run(&mut shell(&reader.folder, KEYS)).exits(0);
    let _vpn =
        Process::spawn(&mut shell(&reader.folder, "exec openvpn --config server.ovpn --log server.log"));
    let log = reader.folder.path("server.log");
    wait_until("OpenVPN to listen", || {
        fs::read_to_string(&log).is_ok_and(|log| log.contains("Listening for incoming"))
    });

    reader.follow_recipe(ONE_PORT);
    let target = Backend::scripted(|peer| peer.send("through the tunnel"));
    sshd.tunnel(local(8443), target.address).exits(0).prints("through the tunnel");
}
