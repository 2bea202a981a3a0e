//! The signatures, against what real clients send.

use std::process::Command;

use super::*;

/// A gateway whose only entry takes `protocol`, behind entries that refuse every other.
fn taking_only(protocol: &str, endpoint: std::net::SocketAddr) -> Gateway {
    let others = ["ssh", "http", "openvpn", "socks5", "rdp"].into_iter().filter(|other| *other != protocol);
    let mut entries = Vec::from_iter(others.map(|other| json!({"protocol": other, "refuse": true})));
    entries.push(json!({"protocol": protocol, "deploymentConfig": "server"}));
    let ingress = Manifest::ingress("edge").spec("nonTls", entries).spec("postgres", true);
    Gateway::start(yaml![ingress, Manifest::deployment("server", [endpoint])])
}

fn curl() -> Command {
    let mut command = Command::new("curl");
    command.args(["--disable", "--silent", "--show-error", "--noproxy", ""]);
    command
}

#[test]
#[ignore = "needs curl"]
fn curl_speaks_socks5() {
    let proxy = Backend::scripted(|client| {
        let count = client.receive(2)[1];
        client.receive(count.into());
        client.send(b"\x05\0");
        client.expect(b"\x05\x01\0\x03\x09shop.test\0\x50");
        client.send(b"\x05\0\0\x01\0\0\0\0\0\0");
        client.expect("GET / ");
        client.send("HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nproxied");
        client.rest();
    });
    let gateway = taking_only("socks5", proxy.address);
    for login in [&[][..], &["--proxy-user", "me:secret"]] {
        let through = ["--socks5-hostname", &gateway.address.to_string(), "http://shop.test/"];
        run(curl().args(login).args(through)).exits(0).prints("proxied");
    }
}

#[test]
#[ignore = "needs curl"]
fn curl_speaks_each_version_of_http() {
    let backend = Backend::manual();
    let gateway = taking_only("http", backend.address);
    for (version, line) in [
        ("--http1.0", "GET / HTTP/1.0"),
        ("--http1.1", "GET / HTTP/1.1"),
        ("--http2-prior-knowledge", "PRI * HTTP/2.0"),
    ] {
        let _curl =
            Process::spawn(curl().args(["--proxy", "", version, &format!("http://{}/", gateway.address)]));
        backend.accept().expect(line);
    }
}

#[test]
#[ignore = "needs openvpn and openssl"]
fn openvpn_connects_with_each_way_to_protect_its_control_channel() {
    let folder = Folder::empty();
    let command = |program: &str, args: &str| {
        let mut command = Command::new(program);
        command.current_dir(folder.path("")).args(args.split_whitespace());
        command
    };
    let request =
        "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=vpn -keyout key -out cert";
    run(&mut command("openssl", request)).exits(0);
    let long_metadata = "A".repeat(960);
    for args in [
        "--genkey secret shared",
        "--genkey tls-crypt-v2-server wrapping",
        "--tls-crypt-v2 wrapping --genkey tls-crypt-v2-client short",
        &format!("--tls-crypt-v2 wrapping --genkey tls-crypt-v2-client long {long_metadata}"),
    ] {
        run(&mut command("/usr/sbin/openvpn", args)).exits(0);
    }
    let openvpn = |args: String| {
        let common = "--dev null --disable-dco --ca cert --cert cert --key key --verb 3";
        Process::spawn(&mut command("/usr/sbin/openvpn", &format!("{common} {args}")))
    };
    for (server_key, client_key) in [
        ("", ""),
        ("--tls-auth shared 0 --auth SHA512", "--tls-auth shared 1 --auth SHA512"),
        ("--tls-crypt shared", "--tls-crypt shared"),
        ("--tls-crypt-v2 wrapping", "--tls-crypt-v2 short"),
        ("--tls-crypt-v2 wrapping", "--tls-crypt-v2 long"),
    ] {
        let address = free_address();
        let listen = format!("--proto tcp4-server --local {} --lport {}", address.ip(), address.port());
        let server = openvpn(format!("--tls-server --dh none {listen} {server_key}"));
        wait_until("the server to listen", || server.stdout().contains("Listening for incoming"));
        let gateway = taking_only("openvpn", address);
        let remote =
            format!("--proto tcp4-client --remote {} {}", gateway.address.ip(), gateway.address.port());
        let client = openvpn(format!("--tls-client {remote} {client_key}"));
        wait_until(&format!("a handshake with {client_key:?}"), || {
            client.stdout().contains("Peer Connection Initiated")
        });
    }
}
