//! Chromium with Caddy, ngtcp2 and aioquic.

use std::net::SocketAddr;
use std::process::Command;

use data_encoding::BASE64;
use rcgen::PublicKeyData;
use serde_json::json;

use super::wire::*;
use crate::harness::tls::Authority;
use crate::harness::*;

/// In the lab, its gateway offloads.
pub struct Site {
    pub gateway: Gateway,
    pub folder: Folder,
    server: SocketAddr,
    _process: Process,
}

impl Site {
    fn start(ingress: Manifest, server: impl FnOnce(SocketAddr, &Folder) -> Command) -> Self {
        let folder = Folder::empty();
        let mut address = free_address();
        let mut options = Gateway::options().workers(3);
        if lab::is_open() {
            address.set_ip(lab::BACKEND.into());
            options = options.relay(RelayPath::Offload);
        }
        let (certificate, key) = Authority::generate().issue_pem(HOST);
        folder.write("cert.pem", certificate);
        folder.write("key.pem", key);
        folder.write("www/file", &flood()[..300 * KIB]);
        let server = Process::spawn(server(address, &folder).current_dir(folder.path("")));
        let listed = format!("{:08X}:{:04X}", u32::from_le_bytes(octets(address)), address.port());
        wait_until("the server to listen", || {
            std::fs::read_to_string(server.proc("net/udp")).unwrap().contains(&listed)
        });
        // gtlsclient asks for this name whenever it is given an address.
        let manifests = shop(ingress, address) + &route("local", "localhost", address);
        Self { gateway: options.start(manifests), folder, server: address, _process: server }
    }

    pub fn ngtcp2(ingress: Manifest, flags: &[&str]) -> Self {
        Self::start(ingress, |address, _| {
            let mut command = command_on("backend", "/usr/sbin/gtlsserver");
            command.args(["-q", "-d", "www"]).args(flags);
            command.args([&address.ip().to_string(), &address.port().to_string(), "key.pem", "cert.pem"]);
            command
        })
    }

    pub fn caddy() -> Self {
        Self::start(ingress(), |address, folder| {
            let ip = address.ip();
            let port = address.port();
            folder.write(
                "Caddyfile",
                format!("{{\nadmin off\nauto_https off\n}}\n:{port} {{\nbind {ip}\ntls cert.pem key.pem\nrespond / \"served over {{http.request.proto}}\"\nroot * www\nfile_server\n}}\n"),
            );
            let mut command = command_on("backend", "caddy");
            command
                .arg("run")
                .env("HOME", folder.path(""))
                .env_remove("XDG_DATA_HOME")
                .env_remove("XDG_CONFIG_HOME");
            command
        })
    }

    fn client(&self, gateway: SocketAddr, flags: &[&str]) -> Output {
        let mut command = command_on("client", "gtlsclient");
        command.current_dir(self.folder.path("")).args([
            "--exit-on-all-streams-close",
            "--download=.",
            "--no-quic-dump",
            "--no-http-dump",
        ]);
        command.args(flags);
        run(command.args([
            gateway.ip().to_string(),
            gateway.port().to_string(),
            format!("https://{HOST}/file"),
        ]))
    }

    #[track_caller]
    fn download_at(&self, gateway: SocketAddr, flags: &[&str]) -> Output {
        let output = self.client(gateway, flags);
        assert!(std::fs::read(self.folder.path("file")).is_ok_and(|file| file == flood()[..300 * KIB]));
        self.folder.remove("file");
        output
    }

    #[track_caller]
    pub fn download(&self, flags: &[&str]) -> Output {
        self.download_at(self.gateway.address, flags)
    }

    /// Has Chromium print the page at `path`.
    pub fn browse(&self, path: &str) -> Output {
        let key =
            rcgen::KeyPair::from_pem(&std::fs::read_to_string(self.folder.path("key.pem")).unwrap()).unwrap();
        let pin = BASE64
            .encode(ring::digest::digest(&ring::digest::SHA256, &key.subject_public_key_info()).as_ref());
        let ip = self.gateway.address.ip();
        let port = self.gateway.address.port();
        let mut chromium = command_on("client", "chromium");
        chromium.args([
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--no-proxy-server",
            "--disable-background-networking",
            "--dump-dom",
        ]);
        chromium.args([
            format!("--user-data-dir={}", self.folder.path("profile").display()),
            format!("--origin-to-force-quic-on={HOST}:{port}"),
            format!("--ignore-certificate-errors-spki-list={pin}"),
            format!("--host-resolver-rules=MAP {HOST} {ip}, MAP * ~NOTFOUND"),
            format!("https://{HOST}:{port}{path}"),
        ]);
        run(&mut chromium)
    }
}

/// Outside the lab, every machine is this one.
fn command_on(machine: &str, program: &str) -> Command {
    namespace::on(lab::is_open().then_some(machine), program)
}

fn octets(address: SocketAddr) -> [u8; 4] {
    let SocketAddr::V4(address) = address else { panic!("{address} isn't IPv4") };
    address.ip().octets()
}

#[test]
#[ignore = "needs ngtcp2-client and ngtcp2-server"]
fn ngtcp2_resumes_with_early_data_and_is_refused_an_unknown_name() {
    let site = Site::ngtcp2(ingress(), &[]);
    let resuming = ["--session-file=session", "--tp-file=parameters"];
    site.download(&resuming);
    let log = site.download(&resuming).stderr;
    assert!(log.contains("0RTT STREAM") && !log.contains("Early data was rejected"));
    site.gateway.reload(shop(ingress(), free_address()));
    site.client(site.gateway.address, &[]).says("CONNECTION_CLOSE(0x1c) error_code=CRYPTO_ERROR(0x170)");
}

#[test]
#[ignore = "needs ngtcp2-client and ngtcp2-server"]
fn ngtcp2_passes_a_retry_a_rebinding_and_loss() {
    let site = Site::ngtcp2(ingress(), &["-V"]);
    site.download(&[]).says("type=Retry");
    for moves in 1..=4 {
        site.download(&["-q", "--change-local-addr=100ms", "--nat-rebinding", "--delay-stream=400ms"]);
        site.gateway.wait_for_metric("snigate_quic_rebindings_total", &[], moves);
    }
    let lossy = Site::ngtcp2(ingress().spec("helloTimeout", "20s"), &[]);
    (0..4).for_each(|_| _ = lossy.download(&["-q", "--tx-loss=0.05", "--rx-loss=0.05"]));
}

#[test]
#[ignore = "needs ngtcp2-client and ngtcp2-server"]
fn ngtcp2_reaches_a_wildcard_bind_over_both_families() {
    let port = free_address().port();
    let site = Site::ngtcp2(ingress().listen([format!(":{port}")]), &[]);
    for ip in ["127.0.0.7", "[::1]"] {
        site.download_at(format!("{ip}:{port}").parse().unwrap(), &["-q"]);
    }
}

#[test]
#[ignore = "needs ngtcp2-client and Caddy"]
fn nothing_of_caddys_is_dropped_after_a_rebinding_or_early_data_with_a_token() {
    let site = Site::caddy();
    site.download(&["-q", "--change-local-addr=300ms", "--nat-rebinding", "--delay-stream=600ms"]);
    site.gateway.wait_for_metric("snigate_quic_rebindings_total", &[], 1);
    let resuming = ["--session-file=session", "--tp-file=parameters", "--token-file=token"];
    site.download(&resuming);
    let log = site.download(&resuming).stderr;
    assert!(log.contains("0RTT STREAM") && !log.contains("Early data was rejected"));
    assert_eq!(site.gateway.metric(DROPPED, &[("reason", "amplification")]), 0);
}

#[test]
#[ignore = "needs ngtcp2-client, ngtcp2-server and Caddy"]
fn early_data_is_accepted_beside_silent_endpoints() {
    for site in [Site::caddy(), Site::ngtcp2(ingress(), &[])] {
        let silent = [Udp::backend(), Udp::backend()];
        let endpoints = [silent[0].address(), silent[1].address(), site.server];
        let route = Manifest::route("local", [Rule::host("localhost").to("local")]);
        site.gateway.reload(yaml![ingress(), route, deployment("local", endpoints)]);
        let resuming = ["--session-file=session", "--tp-file=parameters"];
        site.download(&resuming);
        for _ in 0..3 {
            let log = site.download(&resuming).stderr;
            assert!(log.contains("0RTT STREAM") && !log.contains("Early data was rejected"));
        }
    }
}

#[test]
#[ignore = "needs Chromium and Caddy"]
fn chromium_loads_a_page_over_http_3() {
    let site = Site::caddy();
    site.browse("/").prints("served over HTTP/3");
    assert_eq!(site.gateway.json("/connections")["connections"][0]["protocol"], json!("quic"));
}

/// Begins with version 2, and can do version 1 too.
const AIOQUIC: &str = "
import asyncio, ssl, sys
from aioquic.asyncio import connect
from aioquic.quic.configuration import QuicConfiguration
async def main(host, ip, port):
    v2 = 0x6b3343cf
    settings = QuicConfiguration(alpn_protocols=['h3'], server_name=host, verify_mode=ssl.CERT_NONE,
                                 supported_versions=[v2, 1], original_version=v2)
    async with connect(ip, int(port), configuration=settings) as client:
        await client.ping()
        print('answered in', hex(client._quic._version))
asyncio.run(main(*sys.argv[1:]))";

#[test]
#[ignore = "needs ngtcp2-server, and aioquic on PYTHONPATH"]
fn aioquic_falls_back_to_the_version_of_its_backend() {
    let site = Site::ngtcp2(ingress(), &[]);
    let ip = site.gateway.address.ip().to_string();
    let port = site.gateway.address.port().to_string();
    run(Command::new("python3").args(["-c", AIOQUIC, HOST, &ip, &port])).exits(0).prints("answered in 0x1");
}

#[test]
#[ignore = "needs Caddy, and aioquic on PYTHONPATH"]
fn aioquic_speaks_version_2() {
    let site = Site::caddy();
    let ip = site.gateway.address.ip().to_string();
    let port = site.gateway.address.port().to_string();
    run(Command::new("python3").args(["-c", AIOQUIC, HOST, &ip, &port]))
        .exits(0)
        .prints("answered in 0x6b3343cf");
    run(Command::new("python3").args(["-c", AIOQUIC, "other.test", &ip, &port]))
        .exits(1)
        .says("ConnectionError");
}
